"""Slots, positions and block ids. The host checks those that it can see, and kernels the rest."""

cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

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


cdef Ids read_ids(ids, MemoryPool pool, Stream stream, str name, int64_t limit):
    """Read an argument. Ids on the host must be from -1, which is padding, to `limit - 1`."""
    cdef Ids result = Ids.__new__(Ids)
    found = adopt(ids, pool, stream, name)
    if not isinstance(found, View):
        stream.refuse_capture(f"{name} is on the host, and host data")
        read_ints(found, name, -1, limit - 1, result.host)
        result.pool, result.count = pool, result.host.size()
        return result
    check_ids(<View>found, name)
    result.device = <View>found
    result.count = result.device.extent[0]
    return result


cdef int check_ids(View view, str name) except -1:
    if view.element is not INT64 and view.element is not INT32:
        raise TypeError(f"{name} on the device is {view.element}, but must be int32 or int64")
    if view.num_dims != 1 or view.extent[0] > MAX_INDEX:
        raise ValueError(
            f"{name} has shape {view.get_shape()}, but must have one dimension, under 2**31"
        )
    return view.require_reachable(name)


cdef int refuse_repeats(
    const vector[int32_t]& ids, str name, int64_t null_block, int64_t per_block
) except -1:
    """Raise if an id is repeated: two writes to one place would race, and could leave a mix.

    Padding may repeat, and so may ids in `null_block`, where a block has `per_block` ids.
    """
    cdef vector[int32_t] seen  # A hash set: sorting would hold up the start of a large transfer.
    cdef size_t i, at, size = 4
    if ids.size() < 2:
        return 0
    while size < 4 * ids.size():
        size *= 2
    seen.resize(size, -1)
    for i in range(ids.size()):
        if ids[i] < 0:
            continue
        at = (<uint64_t>ids[i] * 0x9E3779B97F4A7C15ULL >> 32) & (size - 1)
        while seen[at] != -1 and seen[at] != ids[i]:
            at = (at + 1) & (size - 1)
        if seen[at] == ids[i] and ids[i] // per_block != null_block:
            raise ValueError(f"{name} has {ids[i]} more than once")
        seen[at] = ids[i]
    return 0
