"""Moving blocks between a paged cache and host memory."""

from ._host_cache import least_host_bytes, shared_host_caches
from ._mover import queue_transfer
from ._packing import is_packable

__all__ = ["is_packable", "least_host_bytes", "queue_transfer", "shared_host_caches"]
