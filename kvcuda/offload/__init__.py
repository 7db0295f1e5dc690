"""Copying blocks out of a cache and back: to host memory, or to a flat buffer for a peer.

Start at `_mover.pyx`. docs/internals/offload.md follows one transfer through the modules.
"""

from ._host_cache import least_host_bytes, shared_host_caches
from ._mover import queue_transfer
from ._packing import is_packable

__all__ = ["is_packable", "least_host_bytes", "queue_transfer", "shared_host_caches"]
