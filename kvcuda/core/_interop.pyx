"""Importing other libraries' arrays and exporting ours, with no copy and in stream order."""

import sys
from contextlib import nullcontext

import ml_dtypes
import numpy as np

from cpython.pycapsule cimport PyCapsule_CheckExact
from libc.stdint cimport int64_t, uintptr_t

from ._backend cimport DEFAULT_STREAM
from ._copy cimport stage, wait_for_view
from ._dlpack cimport DL_CPU, DL_CUDA, DL_CUDA_HOST, DL_CUDA_MANAGED, capsule_device, consume
from ._dtypes cimport as_dtype
from ._stream cimport Timeline
from ._view cimport DEVICE

from ._device import Device

cdef type NUMPY_ARRAY = np.ndarray, NUMPY_SCALAR = np.generic
cdef type cupy_array = None  # Found when the first CuPy array comes.
cdef object cupy_stream = None
cdef tuple DLPACK_VERSION = (1, 1)
# The typestrs that ml_dtypes gives and NumPy cannot parse back. "V1" is left out, since it could
# be any of several 8-bit floats.
cdef dict TYPESTRS = {"V2": ml_dtypes.bfloat16, "f1": ml_dtypes.float8_e5m2}


cdef int refuse_type(array, str name) except -1:
    raise TypeError(
        f"{name} must be a kvcuda or NumPy array, or have __dlpack__ or __cuda_array_interface__, "
        f"but it is {type(array)}"
    )


cdef inline bint is_host_data(array) except -1:
    if isinstance(array, NUMPY_ARRAY) or isinstance(array, NUMPY_SCALAR):
        return True
    return isinstance(array, (list, tuple, int, float)) or type(array) is range


cdef object interface_ordinal(dict interface, str name):
    """The GPU of a `__cuda_array_interface__`, or None if the array is empty."""
    from ._driver import gpu_of

    address = interface["data"][0]
    ordinal = gpu_of(address) if 0 not in interface["shape"] else None
    if ordinal is None and 0 not in interface["shape"]:
        raise ValueError(f"{name} points to {address:#x}, which is not memory that a GPU can reach")
    return ordinal


cpdef object device_of(array, str name):
    """The device that an array is on, or None for data that would have to be uploaded."""
    if isinstance(array, View):
        return (<View>array).pool.timeline.device
    if is_host_data(array):
        return None
    cdef bint is_capsule = PyCapsule_CheckExact(array)
    if is_capsule or hasattr(array, "__dlpack_device__"):
        kind, ordinal = capsule_device(array, name) if is_capsule else array.__dlpack_device__()
        return Device(ordinal if kind in (DL_CUDA, DL_CUDA_MANAGED) else "cpu")
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        refuse_type(array, name)
    return Device(interface_ordinal(interface, name) or 0)


cdef int refuse_device(str name, found, Timeline timeline) except -1:
    raise ValueError(f"{name} is on {found}, but the work is on {timeline.device}")


cdef object adopt(array, MemoryPool pool, Stream stream, str name, bint in_place=False):
    """A View of `array`, ready for work on `stream`. Host data is returned without an upload.

    `in_place` refuses a copy that the producer makes, since our writes to that would be lost. Under
    capture the producer is not asked to order anything, since that would pull its own stream into
    the graph.
    """
    if isinstance(array, View):
        if (<View>array).pool is not pool:
            refuse_device(name, (<View>array).pool.timeline.device, pool.timeline)
        return array
    if is_host_data(array):
        return array

    cdef View view = View.__new__(View)
    cdef int ours = pool.timeline.backend.ordinal, kind = DL_CUDA, ordinal
    view.pool = pool
    if is_cupy(array):
        read_cupy(view, array, stream, name)
    elif (capsule := ask_for_capsule(array, stream, name, in_place)) is None:
        read_interface(view, array, stream, name)
    else:
        kind, ordinal = capsule_device(capsule, name)
        check_device(kind, ordinal, pool.timeline, name)
        consume(view, capsule, name, in_place)
    check_layout(view, name)
    if ours >= 0 and (kind == DL_CPU or kind == DL_CUDA_HOST):
        return view.host_array()
    # Each MiB brings the next sweep one call closer, as its owner cannot reuse it until then.
    pool.timeline.credit -= (view.high - view.low) >> 20
    return view


cdef int check_device(int kind, int ordinal, Timeline timeline, str name) except -1:
    cdef int ours = timeline.backend.ordinal
    if kind == DL_CUDA and ordinal != ours or kind == DL_CUDA_MANAGED and ours < 0:
        refuse_device(name, f"GPU {ordinal}", timeline)
    if kind not in (DL_CUDA, DL_CPU, DL_CUDA_HOST, DL_CUDA_MANAGED):
        refuse_device(name, f"DLPack device type {kind}", timeline)
    return 0


cdef object ask_for_capsule(array, Stream stream, str name, bint in_place):
    """Returns None if the array is not a DLPack producer."""
    if PyCapsule_CheckExact(array):
        return array
    export = getattr(array, "__dlpack__", None)
    if export is None:
        return None
    kind, ordinal = array.__dlpack_device__()
    check_device(kind, ordinal, stream.timeline, name)
    order = None
    if kind != DL_CPU and kind != DL_CUDA_HOST:
        order = -1 if stream.is_capturing() else stream.handle
    try:
        return call_export(export, order, in_place)
    except BufferError:  # torch exports only from the thread's current GPU.
        pass
    try:
        with stream.timeline.backend.as_current(), as_current_in_torch(array, kind, ordinal):
            return call_export(export, order, in_place)
    except BufferError as error:
        how = " without a copy, which would lose our writes" if in_place else ""
        raise BufferError(f"{name} cannot be exported{how}: {error}") from error


cdef object as_current_in_torch(array, int kind, int ordinal):
    """Set torch's current GPU too, which it may keep apart from the thread's CUDA context."""
    torch = sys.modules.get("torch")
    is_theirs = kind == DL_CUDA and isinstance(array, getattr(torch, "Tensor", ()))
    return torch.cuda.device(ordinal) if is_theirs else nullcontext()


cdef object call_export(export, order, bint in_place):
    if in_place:
        try:
            return export(stream=order, max_version=DLPACK_VERSION, copy=False)
        except TypeError:  # The producer has no `copy=`, but its capsule may still flag a copy.
            pass
    try:
        return export(stream=order, max_version=DLPACK_VERSION)
    except TypeError:  # A producer from before DLPack 1.0.
        return export(stream=order)


cdef int read_interface(View view, array, Stream stream, str name) except -1:
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        refuse_type(array, name)
    timeline = stream.timeline
    if timeline.backend.ordinal < 0:
        refuse_device(name, "a GPU", timeline)
    ordinal = interface_ordinal(interface, name)
    if ordinal is not None and ordinal != timeline.backend.ordinal:
        refuse_device(name, f"GPU {ordinal}", timeline)
    if interface.get("mask") is not None:
        raise ValueError(f"{name} is a masked array, which kvcuda does not take")
    typestr, strides = interface["typestr"], interface.get("strides")
    view.element = as_dtype(TYPESTRS.get(typestr.lstrip("<|"), typestr), f"the typestr of {name}")
    view.set_shape(interface["shape"])
    view.set_compact_strides()
    if strides is not None:
        if len(strides) != view.num_dims:
            raise ValueError(f"{name} has strides {strides}, but shape {view.get_shape()}")
        for axis in range(view.num_dims):
            view.stride[axis] = strides[axis]
    address, view.frozen = interface["data"]
    view.data, view.owner = <char*><uintptr_t>address, array
    producer = interface.get("stream")
    return 0 if producer is None else follow_producer(view, producer, stream, name)


cdef bint is_cupy(array) except -1:
    global cupy_array, cupy_stream
    if cupy_array is None and "cupy" in sys.modules:
        cupy = sys.modules["cupy"]
        if isinstance(array, getattr(cupy, "ndarray", ())):
            cupy_array, cupy_stream = cupy.ndarray, cupy.cuda.get_current_stream
    return cupy_array is not None and isinstance(array, cupy_array)


cdef int read_cupy(View view, array, Stream stream, str name) except -1:
    """Read CuPy's own attributes, which is several times faster than either protocol.

    An export of a bfloat16 array takes 3 µs.
    """
    pointer = array.data
    ordinal = pointer.device_id
    cdef tuple shape = array.shape, strides = array.strides
    if ordinal != -1 or stream.timeline.backend.ordinal < 0:  # An empty array may have no device.
        check_device(DL_CUDA, max(<int>ordinal, 0), stream.timeline, name)
    view.element = as_dtype(array.dtype, name)
    view.set_shape(shape)
    for axis in range(view.num_dims):
        view.stride[axis] = strides[axis]
    view.data, view.owner = <char*><uintptr_t>pointer.ptr, array
    return follow_producer(view, cupy_stream(stream.timeline.backend.ordinal).ptr, stream, name)


cdef int follow_producer(View view, handle, Stream stream, str name) except -1:
    """Order the call after the producer's queued work, and the producer's later work after it."""
    if (<uintptr_t>handle or DEFAULT_STREAM) == stream.handle or stream.is_capturing():
        return 0
    producer = stream.timeline.resolve(handle)
    if producer.is_capturing():
        raise RuntimeError(f"{name} comes from a stream under capture; pass that one as stream=")
    view.producer, stream.timeline.has_producers = producer, True
    return stream.follow(producer.mark((), ()))


cdef int check_layout(View view, str name) except -1:
    """Refuse a shape, address or stride that would fault a kernel, and set the view's bounds."""
    cdef int64_t bits = <int64_t>view.data
    for axis in range(view.num_dims):
        if view.extent[axis] < 0:
            raise ValueError(f"{name} has shape {view.get_shape()}")
        bits |= view.stride[axis]
    if view.count() and (not view.data or bits & (view.element.itemsize - 1)):
        raise ValueError(
            f"{name} has address {<uintptr_t>view.data:#x} and strides {view.get_strides()}, but "
            f"{view.element} needs a real address and multiples of {view.element.itemsize} bytes"
        )
    view.set_bounds()
    return 0


cdef View as_input(array, MemoryPool pool, Stream stream, str name, list_dtype):
    """An operand to read. Host data is uploaded.

    Lists and Python numbers become `list_dtype`, but floats are never truncated to integers: they
    stay floats, for the caller's check of the dtype to refuse.
    """
    found = adopt(array, pool, stream, name)
    if isinstance(found, View):
        return <View>found
    host = np.asarray(found)
    typed = isinstance(found, (np.ndarray, np.generic))
    if not typed and not (host.dtype.kind == "f" and host.size and list_dtype.kind in "biu"):
        host = np.asarray(found, list_dtype)
    return stage(host, pool, stream, name)


cdef int refuse_host_data(array, str name, where) except -1:
    raise TypeError(
        f"{name} must be an array on {where}, such as one from kv.asarray: {type(array)} would be "
        "copied, and the writes lost"
    )


cdef View as_output(array, MemoryPool pool, Stream stream, str name):
    found = adopt(array, pool, stream, name, True)
    if not isinstance(found, View):
        refuse_host_data(array, name, pool.timeline.device)
    (<View>found).require_writable(name)
    return <View>found


cdef (int, int) dlpack_device(View view) noexcept:
    cdef int ordinal = view.pool.timeline.backend.ordinal
    if ordinal < 0:
        return DL_CPU, 0
    if view.place != DEVICE:
        return DL_CUDA_HOST, 0
    return DL_CUDA, ordinal


cdef int order_consumer(View view, Stream stream) except -1:
    """Make `stream`, or with None the host, wait until kvcuda has no work left on a view."""
    if stream is None:
        return wait_for_view(view, True)
    for event in stream.timeline.pending_on(view, True):
        stream.follow(event)
    return 0


cdef dict cuda_array_interface(View view):
    timeline = view.pool.timeline
    timeline.backend.check_process()
    stream = None
    if timeline.pending_on(view, True):
        # The stream that we name must outlive the array, and the work's own stream may not.
        if timeline.exporter is None:
            timeline.exporter = timeline.create(0)
        order_consumer(view, timeline.exporter)
        stream = timeline.exporter.handle
    return {
        "version": 3,
        "shape": view.get_shape(),
        "strides": None if view.is_compact() else view.get_strides(),
        "typestr": view.element.numpy.str,
        "data": (<uintptr_t>view.data if view.count() else 0, bool(view.frozen)),
        "stream": stream,
    }
