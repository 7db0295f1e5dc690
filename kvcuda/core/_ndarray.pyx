"""The public array, and the functions that make one."""

import numpy as np

cimport cython
from cpython.number cimport PyIndex_Check
from libc.stdint cimport uintptr_t

from ._copy cimport clear, copy as queue_copy, download, upload, wait_for_view
from ._dlpack cimport DL_CPU, DL_CUDA, produce
from ._dtypes cimport as_dtype
from ._interop cimport (
    adopt,
    as_input,
    as_output,
    cuda_array_interface,
    device_of,
    dlpack_device,
    order_consumer,
    refuse_host_data,
)
from ._memory cimport Allocation, MemoryPool
from ._stream cimport Stream
from ._view cimport DEVICE, MAPPED, Memory

from ._device import Device

cdef tuple MEMORY_NAMES = ("device", "pinned", "mapped")  # In the order of Memory.


cdef ndarray alias(View view):
    cdef ndarray array = ndarray.__new__(ndarray)
    array.share(view)
    return array


cdef void note_export(View view) noexcept:
    """Keep the pool from reusing memory whose address another library has."""
    if isinstance(view.owner, Allocation):
        (<Allocation>view.owner).exported = True


cdef tuple as_tuple(tuple numbers):
    """Both f(1, 2) and f((1, 2)) give (1, 2)."""
    return tuple(numbers[0]) if len(numbers) == 1 and hasattr(numbers[0], "__len__") else numbers


@cython.final
@cython.no_gc
cdef class ndarray(View):
    """A strided array on a device. Indexing and reshaping give views; there is no arithmetic."""

    def __init__(self, *args, **kwargs):
        raise TypeError("arrays come from kv.asarray(), kv.zeros() or kv.empty()")

    def __repr__(self):
        return (
            f"kvcuda.ndarray(shape={self.shape}, dtype={self.element}, device={self.device}, "
            f"memory={self.memory!r})"
        )

    @property
    def shape(self):
        return self.get_shape()

    @property
    def strides(self):
        """In bytes."""
        return self.get_strides()

    @property
    def ndim(self):
        return self.num_dims

    @property
    def size(self):
        return self.count()

    @property
    def nbytes(self):
        return self.count() * self.element.itemsize

    @property
    def dtype(self):
        return self.element.numpy

    @property
    def device(self):
        return self.pool.timeline.device

    @property
    def memory(self):
        return MEMORY_NAMES[self.place]

    @property
    def readonly(self):
        return self.frozen

    @property
    def ptr(self):
        """The address of the first element, for the runtime's own kernels. It orders nothing."""
        note_export(self)
        return <uintptr_t>self.data

    def __len__(self):
        if not self.num_dims:
            raise TypeError("an array with no dimensions has no length")
        return self.extent[0]

    def __bool__(self):
        raise TypeError("an array on a device has no truth value; look at .size or .numpy()")

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key):
        array = alias(self)
        array.index(key)
        return array

    def reshape(self, *shape):
        """A view with another shape. Raises ValueError where that would take a copy."""
        array = alias(self)
        array.change_shape(as_tuple(shape))
        return array

    def transpose(self, *axes):
        """A view with its axes in this order, by default reversed."""
        array = alias(self)
        array.permute(as_tuple(axes) if axes else range(self.num_dims)[::-1])
        return array

    def view(self, dtype):
        """The same bytes as another dtype. The last axis grows or shrinks to fit."""
        array = alias(self)
        array.change_dtype(as_dtype(dtype))
        return array

    def copy(self, *, stream=None, memory=None):
        """Queue a copy into a new, compact array, by default in the same kind of memory."""
        cdef Stream queue = self.pool.timeline.resolve(stream)
        cdef ndarray array = ndarray.__new__(ndarray)
        place = self.place if memory is None else place_of(memory, self.pool)
        array.allocate(self.pool, self.get_shape(), self.element, place, True)
        queue_copy(array, self, queue)
        return array

    def copy_from(self, source, *, stream=None):
        """Queue a copy of `source`, which has this dtype and broadcasts to this shape."""
        cdef Stream queue = self.pool.timeline.resolve(stream)
        self.require_writable("this array")
        view = alias(as_input(source, self.pool, queue, "source", self.element.numpy))
        if view.element is not self.element:
            raise TypeError(f"source is {view.element}, but this array is {self.element}")
        view.broadcast(self, "source")
        queue_copy(self, view, queue)

    def numpy(self):
        """A NumPy copy. Blocks until kvcuda's queued writes to this array have run."""
        return download(self)

    def __array__(self, dtype=None, copy=None):
        """A view of pinned or mapped memory, once kvcuda's work on it has run; else a copy."""
        if self.place != DEVICE:
            wait_for_view(self, True)
            note_export(self)
            return np.array(self.host_array(), dtype, copy=copy)
        if copy is not None and not copy:
            raise ValueError("device memory reaches NumPy only as a copy")
        return np.asarray(download(self), dtype)

    def __dlpack_device__(self):
        return dlpack_device(self)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        timeline = self.pool.timeline
        timeline.backend.check_process()
        cdef ndarray array = self
        cdef tuple device = dlpack_device(self)
        if dl_device is not None and tuple(dl_device) != device:
            device = tuple(dl_device)
            as_mapped = self.place == MAPPED and device == (DL_CUDA, self.device.ordinal)
            if device[0] == DL_CPU and self.place == DEVICE and copy is not False:
                array, stream = asarray(download(self), device="cpu"), None
            elif not (as_mapped or device[0] == DL_CPU and self.place != DEVICE):
                raise BufferError(f"{self!r} cannot be exported to DLPack device {dl_device}")

        cdef bint unordered = isinstance(stream, int) and stream == -1
        cdef Stream consumer = None  # The host.
        if not unordered and (stream is not None or device[0] == DL_CUDA):
            consumer = timeline.resolve(stream)
        if copy and array is self:
            order_consumer(self, consumer)
            array = self.copy(stream=timeline.copier if consumer is None else consumer)
        if array is not self or not unordered:
            order_consumer(array, consumer)
        note_export(array)
        versioned = max_version is not None and max_version[0] >= 1
        return produce(array, device[0], device[1], versioned, array is not self)

    @property
    def __cuda_array_interface__(self):
        if self.device.ordinal is None or self.place not in (DEVICE, MAPPED):
            raise AttributeError(f"{self!r} has no __cuda_array_interface__: it is not on a GPU")
        note_export(self)
        return cuda_array_interface(self)


cdef Memory place_of(memory, MemoryPool pool) except *:
    if memory not in MEMORY_NAMES:
        raise ValueError(f'memory must be "device", "pinned" or "mapped", not {memory!r}')
    if memory == "mapped" and not pool.timeline.backend.can_map:
        raise RuntimeError(
            f'{pool.timeline.device} cannot map host memory at its own address; use "pinned" '
            "memory and copy it"
        )
    return <Memory><int>MEMORY_NAMES.index(memory)


def empty(shape, dtype, *, device, memory="device"):
    """A compact array with arbitrary contents, aligned to 256 bytes."""
    cdef MemoryPool pool = Device(device)._pool
    cdef ndarray array = ndarray.__new__(ndarray)
    if not hasattr(shape, "__len__"):
        if not PyIndex_Check(shape):
            raise TypeError(f"shape must be an integer or a tuple of them, not {shape!r}")
        shape = (shape,)
    array.allocate(pool, shape, as_dtype(dtype), place_of(memory, pool), True)
    return array


def zeros(shape, dtype, *, device, memory="device"):
    """Like `empty`, but cleared by the time it returns."""
    array = empty(shape, dtype, device=device, memory=memory)
    clear(array)
    return array


def asarray(x, dtype=None, *, device=None, memory=None, stream=None):
    """A view of an array that is on the device already, or an upload of anything else.

    An upload has finished when this returns. For a view, `stream` waits for the producer's pending
    work, and so do kvcuda's later calls with the array on any stream.
    """
    if device is None:
        device = device_of(x, "x")
        if device is None:
            raise TypeError(f"device= must say where to upload {type(x)}")
    cdef MemoryPool pool = Device(device)._pool
    cdef Stream queue = pool.timeline.resolve(stream)
    cdef ndarray array
    found = adopt(x, pool, queue, "x")
    if not isinstance(found, View):
        host = np.asarray(found, None if dtype is None else as_dtype(dtype).numpy)
        native = host.dtype.newbyteorder("=")
        array = empty(host.shape, native, device=device, memory=memory or "device")
        upload(array, host)
        return array

    array = found if isinstance(found, ndarray) else alias(found)
    if dtype is not None and as_dtype(dtype) is not array.element:
        raise TypeError(f"x is {array.element}, and only an upload converts to {as_dtype(dtype)}")
    if memory is not None and place_of(memory, pool) != array.place:
        raise ValueError(f"x is in {array.memory} memory, not {memory}; use copy(memory=)")
    if found is not x:
        keep_import(array, found, queue)
    return array


def wrap_array(x, str name, stream):
    """`asarray` for memory that kvcuda will write and its owner read, so it is never a copy."""
    device = device_of(x, name)
    if device is None:
        refuse_host_data(x, name, "a device")
    cdef MemoryPool pool = device._pool
    cdef Stream queue = pool.timeline.resolve(stream)
    cdef View found = as_output(x, pool, queue, name)
    if found is x:
        return x
    array = alias(found)
    keep_import(array, found, queue)
    return array


cdef int keep_import(ndarray array, View found, Stream queue) except -1:
    """Prepare an imported array to outlive the call that imported it.

    The producer's stream may be destroyed before the array, so forget it. Later work on the array
    waits for an event on `queue` instead.
    """
    array.producer = found.producer = None
    if queue.timeline.backend.ordinal >= 0 and not queue.is_capturing():
        queue.mark_import(array, found)
    return 0
