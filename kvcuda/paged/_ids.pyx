"""Slots and block ids. Those on the host are checked here, those on the device by the kernel."""

cimport cython
from libc.string cimport memcpy
from libcpp.algorithm cimport sort

from ..core._args cimport MAX_INDEX
from ..core._copy cimport to_device
from ..core._dtypes cimport DType, as_dtype
from ..core._integers cimport read_ints
from ..core._interop cimport adopt
from ..core._view cimport PINNED

cdef DType INT32 = as_dtype("int32"), INT64 = as_dtype("int64")


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Ids:
    cdef View on_device(self, Stream stream):
        cdef View pinned
        if self.device is None:
            pinned = View.__new__(View)
            pinned.allocate_flat(self.pool, self.count, INT32, PINNED)
            if self.count:
                memcpy(pinned.data, self.host.data(), self.count * sizeof(int32_t))
            self.device = to_device(pinned, stream)
        return self.device


cdef Ids read_ids(ids, Pool pool, Stream stream, str name, int64_t limit):
    """Take ids from -1, which is padding, to below `limit`."""
    cdef Ids result = Ids.__new__(Ids)
    found = adopt(ids, pool, stream, name)
    if not isinstance(found, View):
        stream.refuse_capture(f"{name} is on the host, and host data")
        read_ints(found, name, -1, limit - 1, result.host)
        result.pool, result.count = pool, result.host.size()
        return result
    cdef View view = <View>found
    if view.element is not INT64 and view.element is not INT32:
        raise TypeError(f"{name} on the device is {view.element}, but must be int32 or int64")
    if view.rank != 1 or view.extent[0] > MAX_INDEX:
        raise ValueError(
            f"{name} has shape {view.get_shape()}, but must have one dimension, under 2**31"
        )
    view.require_reachable(name)
    result.device, result.count = view, view.extent[0]
    return result


cdef int refuse_repeats(
    vector[int32_t] ids, str name, int64_t null_block, int64_t per_block
) except -1:
    """Two writes to one place would race, and could leave a mix of both."""
    sort(ids.begin(), ids.end())
    for i in range(1, ids.size()):
        if ids[i] == ids[i - 1] >= 0 and ids[i] // per_block != null_block:
            raise ValueError(f"{name} has {ids[i]} more than once")
    return 0
