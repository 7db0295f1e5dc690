"""kvcuda: the KV-cache data plane for LLM runtimes, on the CUDA driver API."""

from . import testing
from .core._device import Device
from .core._graph import Graph
from .core._ndarray import asarray, empty, ndarray, zeros
from .core._stream import Event, Stream
from .metrics._record import TransferRecord
from .metrics._recorder import Recorder
from .offload._host_cache import HostCache
from .offload._mover import Mover
from .offload._transfer import Transfer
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
    "HostCache",
    "Mover",
    "PagedCache",
    "Recorder",
    "Step",
    "Stream",
    "Transfer",
    "TransferRecord",
    "asarray",
    "empty",
    "ndarray",
    "testing",
    "zeros",
]
