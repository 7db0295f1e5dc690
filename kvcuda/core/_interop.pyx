"""Other libraries' arrays in, and ours out, with no copy and in stream order."""

import ml_dtypes
import numpy as np

from cpython.pycapsule cimport PyCapsule_CheckExact
from libc.stdint cimport int64_t, uintptr_t

from ._copy cimport join, stage
from ._dlpack cimport DL_CPU, DL_CUDA, DL_CUDA_HOST, DL_CUDA_MANAGED, capsule_device, consume
from ._dtypes cimport as_dtype
from ._view cimport DEVICE

from ._device import Device

cdef tuple HOST_DATA = (np.ndarray, list, tuple, range, np.generic, int, float)
cdef tuple DLPACK_VERSION = (1, 1)
# NumPy has no typestr for these. "V1" could be any 8-bit float, so it is not read.
cdef dict TYPESTRS = {"V2": ml_dtypes.bfloat16, "f1": ml_dtypes.float8_e5m2}


cdef int refuse_type(array, str name) except -1:
    raise TypeError(
        f"{name} must be a kvcuda or NumPy array, or have __dlpack__ or __cuda_array_interface__, "
        f"but it is {type(array)}"
    )


cdef (int, int) locate(array, str name) except *:
    """The DLPack device of a capsule or of a DLPack producer, or (0, 0) for anything else."""
    if PyCapsule_CheckExact(array):
        return capsule_device(array, name)
    method = getattr(array, "__dlpack_device__", None)
    if method is None:
        return 0, 0
    kind, ordinal = method()
    if kind not in (DL_CUDA, DL_CPU, DL_CUDA_HOST, DL_CUDA_MANAGED):
        raise ValueError(f"{name} is on DLPack device type {kind}, which is not CUDA or the host")
    return kind, ordinal


cdef object interface_ordinal(dict interface, str name):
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
    if isinstance(array, HOST_DATA):
        return None
    kind, ordinal = locate(array, name)
    if kind:
        return Device("cpu" if kind in (DL_CPU, DL_CUDA_HOST) else ordinal)
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        refuse_type(array, name)
    return Device(interface_ordinal(interface, name) or 0)


cdef int refuse_device(str name, found, Pool pool) except -1:
    raise ValueError(f"{name} is on {found}, but the work is on {pool.timeline.device}")


cdef object adopt(array, Pool pool, Stream stream, str name):
    """A View of an array on the pool's device, ready for work on `stream`; or else host data.

    Under capture the producer is not asked to order anything, since that would pull its own stream
    into the graph.
    """
    if isinstance(array, View):
        if (<View>array).pool is not pool:
            refuse_device(name, (<View>array).pool.timeline.device, pool)
        return array
    if isinstance(array, HOST_DATA):
        return array

    cdef View view = View.__new__(View)
    cdef int ours = pool.timeline.backend.ordinal
    kind, ordinal = locate(array, name)
    cdef bint on_host = kind == DL_CPU or kind == DL_CUDA_HOST
    view.pool = pool
    if not kind:
        read_interface(view, array, stream, name)
    elif kind == DL_CUDA and ordinal != ours or kind == DL_CUDA_MANAGED and ours < 0:
        refuse_device(name, f"GPU {ordinal}", pool)
    elif PyCapsule_CheckExact(array):
        consume(view, array, name)
    else:
        order = None if on_host else -1 if stream.is_capturing() else stream.handle
        try:
            capsule = array.__dlpack__(stream=order, max_version=DLPACK_VERSION)
        except TypeError:  # A producer from before DLPack 1.0.
            capsule = array.__dlpack__(stream=order)
        consume(view, capsule, name)
    check_layout(view, name)
    if on_host and ours >= 0:
        return view.host_array()
    stream.count_loan(view)
    return view


cdef int read_interface(View view, array, Stream stream, str name) except -1:
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        refuse_type(array, name)
    timeline = stream.timeline
    if timeline.backend.ordinal < 0:
        refuse_device(name, "a GPU", view.pool)
    ordinal = interface_ordinal(interface, name)
    if ordinal is not None and ordinal != timeline.backend.ordinal:
        refuse_device(name, f"GPU {ordinal}", view.pool)
    if interface.get("mask") is not None:
        raise ValueError(f"{name} is a masked array, which kvcuda does not take")
    typestr, strides = interface["typestr"], interface.get("strides")
    view.element = as_dtype(TYPESTRS.get(typestr.lstrip("<|"), typestr), f"the typestr of {name}")
    view.set_shape(interface["shape"])
    view.set_compact_strides()
    if strides is not None:
        if len(strides) != view.rank:
            raise ValueError(f"{name} has strides {strides}, but shape {view.get_shape()}")
        for axis in range(view.rank):
            view.stride[axis] = strides[axis]
    address, view.frozen = interface["data"]
    view.data, view.owner = <char*><uintptr_t>address, array
    if interface.get("stream") is not None and not stream.is_capturing():
        producer = timeline.resolve(interface["stream"])
        if producer.handle != stream.handle:
            producer.refuse_capture(f"waiting for {name} from outside the graph")
            stream.follow(producer.mark((), ()))
    return 0


cdef int check_layout(View view, str name) except -1:
    """Refuse what would fault a kernel."""
    cdef int64_t bits = <int64_t>view.data
    for axis in range(view.rank):
        if view.extent[axis] < 0:
            raise ValueError(f"{name} has shape {view.get_shape()}")
        bits |= view.stride[axis]
    if view.count() and (not view.data or bits % view.element.itemsize):
        raise ValueError(
            f"{name} has address {<uintptr_t>view.data:#x} and strides {view.get_strides()}, but "
            f"{view.element} needs a real address and multiples of {view.element.itemsize} bytes"
        )
    view.set_bounds()
    return 0


cdef View as_input(array, Pool pool, Stream stream, str name, list_dtype):
    """An operand to read. Host data is copied, and lists are read as `list_dtype`."""
    found = adopt(array, pool, stream, name)
    if isinstance(found, View):
        return <View>found
    if not isinstance(found, np.ndarray):
        found = np.asarray(found, list_dtype)
    return stage(found, pool, stream, name)


cdef View as_output(array, Pool pool, Stream stream, str name):
    found = adopt(array, pool, stream, name)
    if not isinstance(found, View):
        raise TypeError(
            f"{name} must be an array on {pool.timeline.device}, such as one from kv.asarray: "
            f"{type(array)} would be copied, and the writes lost"
        )
    (<View>found).require_writable(name)
    return <View>found


cdef (int, int) dlpack_device(View view) noexcept:
    cdef int ordinal = view.pool.timeline.backend.ordinal
    if ordinal < 0:
        return DL_CPU, 0
    if view.place != DEVICE:
        return DL_CUDA_HOST, 0
    return DL_CUDA, ordinal


cdef int hand_over(View view, Stream stream) except -1:
    """Make `stream`, or with None the host, wait until kvcuda has no work left on a view."""
    if stream is None:
        return join(view, True)
    for event in stream.timeline.pending_on(view, True):
        stream.follow(event)
    return 0


cdef dict cuda_array_interface(View view):
    timeline = view.pool.timeline
    timeline.backend.check_process()
    stream = None
    if timeline.pending_on(view, True):
        # The stream that we name must outlive the array, which the work's own may not.
        if timeline.exporter is None:
            timeline.exporter = timeline.create(0)
        hand_over(view, timeline.exporter)
        stream = timeline.exporter.handle
    return {
        "version": 3,
        "shape": view.get_shape(),
        "strides": None if view.is_compact() else view.get_strides(),
        "typestr": view.element.numpy.str,
        "data": (<uintptr_t>view.data if view.count() else 0, bool(view.frozen)),
        "stream": stream,
    }
