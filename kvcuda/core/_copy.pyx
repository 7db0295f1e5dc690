"""Copies between views, and between a view and NumPy."""

import numpy as np

from libc.stdint cimport int64_t, uintptr_t

from ._args cimport MAX_DIMS, MAX_INDEX, StridedCopyArgs, make_divisor, widest_vector
from ._backend cimport COPY, ZERO, new_command, new_launch
from ._dtypes cimport as_dtype
from ._stream cimport Event
from ._view cimport DEVICE, PINNED

cdef enum:
    THREADS = 256


cdef int copy(View dst, View src, Stream stream) except -1:
    """Queue a copy between views of one shape and dtype."""
    cdef View temporary
    if not dst.count():
        return 0
    if dst.overlaps(src):
        stream.refuse_capture("a copy between overlapping arrays")
        temporary = View.__new__(View)
        temporary.allocate(src.pool, src.get_shape(), src.element, DEVICE, False)
        copy(temporary, src, stream)
        src = temporary
    # The driver does a copy from host to host on the caller's thread, after waiting for the stream.
    by_driver = DEVICE in (dst.place, src.place) or not stream.timeline.backend.can_map
    if by_driver and dst.is_compact() and src.is_compact():
        command = new_command(COPY)
        command.dst, command.src, command.nbytes = dst.data, src.data, dst.high - dst.low
        stream.submit(&command, (dst,), (src,))
        return 0
    dst.require_reachable("the destination")
    src.require_reachable("the source")
    return copy_strided(dst, src, stream)


cdef int copy_strided(View dst, View src, Stream stream) except -1:
    cdef StridedCopyArgs args
    cdef int64_t sizes[MAX_DIMS + 1]
    cdef int64_t bits = <int64_t>dst.data | <int64_t>src.data, total = 1
    cdef int last = 0

    # Treat an element's bytes as the innermost axis, and merge axes that are contiguous in both.
    sizes[0] = dst.element.itemsize
    args.dst_stride_bytes[0] = args.src_stride_bytes[0] = 1
    for axis in reversed(range(dst.num_dims)):
        if dst.extent[axis] == 1:
            continue
        if (
            dst.stride[axis] != args.dst_stride_bytes[last] * sizes[last]
            or src.stride[axis] != args.src_stride_bytes[last] * sizes[last]
        ):
            last += 1
            sizes[last] = 1
            args.dst_stride_bytes[last] = dst.stride[axis]
            args.src_stride_bytes[last] = src.stride[axis]
            bits |= dst.stride[axis] | src.stride[axis]
        sizes[last] *= dst.extent[axis]

    args.vector_bytes = widest_vector(bits | sizes[0], 16)
    args.dst_stride_bytes[0] = args.src_stride_bytes[0] = args.vector_bytes
    sizes[0] //= args.vector_bytes
    for axis in range(last + 1):
        total *= sizes[axis]
    if total > MAX_INDEX:
        return copy_halves(dst, src, stream)
    for axis in range(last + 1):
        args.size[axis] = make_divisor(sizes[axis])
    args.dst, args.src, args.ndim, args.num_vectors = dst.data, src.data, last + 1, total
    cdef uintptr_t kernel = stream.timeline.backend.kernels["strided_copy"]
    command = new_launch(kernel, &args, sizeof(args), (total + THREADS - 1) // THREADS, THREADS)
    stream.submit(&command, (dst,), (src,))
    return 0


cdef int copy_halves(View dst, View src, Stream stream) except -1:
    """Split a copy along its longest axis, when one launch could not index all of it."""
    shape = dst.get_shape()
    outer, middle = (slice(None),) * shape.index(max(shape)), max(shape) // 2
    for half in slice(middle), slice(middle, None):
        copy_strided(part_of(dst, (*outer, half)), part_of(src, (*outer, half)), stream)
    return 0


cdef View part_of(View whole, key):
    cdef View part = View.__new__(View)
    part.share(whole)
    part.index(key)
    return part


cdef View to_device(View pinned, Stream stream):
    """A copy on the device for the work that is queued next on `stream`."""
    cdef View view = View.__new__(View)
    view.allocate(pinned.pool, pinned.get_shape(), pinned.element, DEVICE, False)
    copy(view, pinned, stream)
    return view


cdef View stage(array, MemoryPool pool, Stream stream, str name):
    """`to_device` for a NumPy array, which the caller may change as soon as this returns."""
    stream.refuse_capture(f"{name} is on the host, and host data")
    cdef View pinned = View.__new__(View)
    element = as_dtype(array.dtype.newbyteorder("="), f"the dtype of {name}")
    pinned.allocate(pool, array.shape, element, PINNED, False)
    pinned.host_array()[...] = array
    return to_device(pinned, stream)


cdef int wait_for_view(View view, bint reads) except -1:
    """Block until kvcuda's queued writes to a view have run, and with `reads` its reads too."""
    timeline = view.pool.timeline
    timeline.backend.check_process()
    for event in timeline.pending_on(view, reads):
        (<Event>event).join()
    return 0


cdef int copy_now(View view, array, bint uploading) except -1:
    """Copy between a compact device view and a compact NumPy array, and wait for the copy."""
    cdef char* host = <char*><uintptr_t>array.ctypes.data
    command = new_command(COPY)
    command.dst = view.data if uploading else host
    command.src = host if uploading else view.data
    command.nbytes = array.nbytes
    return view.pool.timeline.copier.submit(&command, (), (view, array)).join()


cdef int upload(View dst, array) except -1:
    """Fill a new, compact view from NumPy, and wait until it is filled."""
    if dst.place != DEVICE:
        dst.host_array()[...] = array
    elif dst.count():
        copy_now(dst, np.ascontiguousarray(array, dst.element.numpy), True)
    return 0


cdef int clear(View dst) except -1:
    """Zero a new, compact view, and wait until it is zeroed."""
    if dst.place != DEVICE:
        return upload(dst, 0)
    command = new_command(ZERO)
    command.dst, command.nbytes = dst.data, dst.high - dst.low
    return dst.pool.timeline.copier.submit(&command, (dst,), ()).join() if dst.count() else 0


cdef object download(View src):
    """A NumPy copy, taken after kvcuda's queued writes."""
    cdef View compact = src
    # The host waits, since a wait on the shared `copier` stream would delay other threads' copies.
    wait_for_view(src, False)
    if src.place != DEVICE:
        return src.host_array().copy()
    array = np.empty(src.get_shape(), src.element.numpy)
    if not src.is_compact():
        compact = View.__new__(View)
        compact.allocate(src.pool, array.shape, src.element, DEVICE, False)
        copy(compact, src, src.pool.timeline.copier)
    if array.size:
        copy_now(compact, array, False)
    return array
