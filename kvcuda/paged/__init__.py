"""Caches of blocks and of states, the pool that they can share, and the block table."""

from ._base import BlockCache

__all__ = ["BlockCache"]
