"""kvcuda: the KV-cache data plane for LLM runtimes, on the CUDA driver API."""

from . import testing
from .core._device import Device
from .core._graph import Graph
from .core._ndarray import asarray, empty, ndarray, zeros
from .core._stream import Event, Stream
from .paged._cache import PagedCache
from .paged._spec import CacheSpec
from .paged._table import BlockTable, Step

__version__ = "0.1.0"

__all__ = [
    "BlockTable",
    "CacheSpec",
    "Device",
    "Event",
    "Graph",
    "PagedCache",
    "Step",
    "Stream",
    "asarray",
    "empty",
    "ndarray",
    "testing",
    "zeros",
]
