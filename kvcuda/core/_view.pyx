"""Strided memory with an owner. The public ndarray adds its methods to this."""

import math
from types import SimpleNamespace

import numpy as np

cimport cython
from cpython.number cimport PyIndex_Check
from cpython.slice cimport PySlice_GetIndicesEx
from libc.stdint cimport INT64_MAX, uintptr_t
from libc.string cimport memcpy

from ._integers cimport read_int
from ._memory cimport Allocation

cdef int64_t MAX_BYTES = <int64_t>1 << 60


cdef int check_num_dims(Py_ssize_t num_dims) except -1:
    if num_dims > MAX_DIMS:
        raise ValueError(f"an array has at most {<int>MAX_DIMS} dimensions, not {num_dims}")
    return 0


@cython.no_gc
cdef class View(Region):
    """A view must not change once it is handed out.

    `index`, `permute`, `change_shape`, `change_dtype` and `broadcast` work in place, so call them
    only on a new View that `share` has filled in.
    """

    cdef int allocate(
        self, MemoryPool pool, shape, DType element, Memory place, bint may_trim
    ) except -1:
        self.element = element
        self.set_shape(shape)
        return self.take_memory(pool, place, may_trim)

    cdef int allocate_flat(
        self, MemoryPool pool, int64_t count, DType element, Memory place
    ) except -1:
        """A 1-D buffer for per-step calls. It waits for the device only if memory has run out."""
        self.element, self.num_dims, self.extent[0] = element, 1, count
        return self.take_memory(pool, place, False)

    cdef int take_memory(self, MemoryPool pool, Memory place, bint may_trim) except -1:
        self.pool, self.place = pool, place
        self.set_compact_strides()
        cdef Allocation allocation = pool.allocate(
            self.count() * self.element.itemsize, place != DEVICE, may_trim
        )
        self.owner, self.data = allocation, allocation.address
        self.set_bounds()
        return 0

    cdef void share(self, View other) noexcept:
        self.pool, self.owner, self.ready = other.pool, other.owner, other.ready
        self.producer = other.producer
        self.data, self.low, self.high = other.data, other.low, other.high
        self.element, self.place, self.frozen = other.element, other.place, other.frozen
        self.num_dims = other.num_dims
        memcpy(self.extent, other.extent, sizeof(self.extent))
        memcpy(self.stride, other.stride, sizeof(self.stride))

    cdef int set_shape(self, shape) except -1:
        cdef double nbytes = self.element.itemsize
        check_num_dims(len(shape))
        self.num_dims = len(shape)
        for axis in range(self.num_dims):
            self.extent[axis] = read_int(shape[axis], "a size in shape", 0, INT64_MAX)
            nbytes *= max(self.extent[axis], 1)
        if nbytes > MAX_BYTES:
            raise ValueError(f"shape {tuple(shape)} is larger than any memory")
        return 0

    cdef void set_compact_strides(self) noexcept:
        cdef int64_t stride = self.element.itemsize
        for axis in reversed(range(self.num_dims)):
            self.stride[axis] = stride
            stride *= max(self.extent[axis], 1)

    cdef void set_bounds(self) noexcept:
        self.low = self.high = <uintptr_t>self.data
        if self.count():
            self.high += self.element.itemsize
            for axis in range(self.num_dims):
                if self.stride[axis] < 0:
                    self.low += self.stride[axis] * (self.extent[axis] - 1)
                else:
                    self.high += self.stride[axis] * (self.extent[axis] - 1)

    cdef int64_t count(self) noexcept:
        cdef int64_t count = 1
        for axis in range(self.num_dims):
            count *= self.extent[axis]
        return count

    cdef tuple get_shape(self):
        return tuple([self.extent[axis] for axis in range(self.num_dims)])

    cdef tuple get_strides(self):
        return tuple([self.stride[axis] for axis in range(self.num_dims)])

    cdef bint is_compact(self) noexcept:
        cdef int64_t stride = self.element.itemsize
        for axis in reversed(range(self.num_dims)):
            if self.extent[axis] != 1 and self.stride[axis] != stride:
                return self.count() == 0
            stride *= self.extent[axis]
        return True

    cdef bint overlaps(self, View other) except -1:
        if self.high <= other.low or other.high <= self.low:
            return False
        # NumPy works this out from addresses and strides alone, so they may be a GPU's.
        return np.may_share_memory(self.host_array(), other.host_array(), max_work=100_000)

    cdef int require_writable(self, str name) except -1:
        """Refuse a read-only view, and one whose elements may share memory."""
        cdef int64_t reach
        if self.frozen:
            raise ValueError(f"{name} is read-only, but kvcuda would write to it")
        if self.is_compact():
            return 0
        for axis in range(self.num_dims):
            reach = self.element.itemsize  # The bytes that the axes with smaller strides span.
            for other in range(self.num_dims):
                if other != axis and abs(self.stride[other]) <= abs(self.stride[axis]):
                    reach += abs(self.stride[other]) * (self.extent[other] - 1)
            if self.extent[axis] > 1 and abs(self.stride[axis]) < reach:
                raise ValueError(
                    f"{name} overlaps itself (shape {self.get_shape()}, strides "
                    f"{self.get_strides()} bytes), but kvcuda would write to it"
                )
        return 0

    cdef int require_reachable(self, str name) except -1:
        if self.place != DEVICE and not self.pool.timeline.backend.can_map:
            raise ValueError(
                f"{name} is in host memory, which kernels on {self.pool.timeline.device} cannot "
                "reach; copy it to the device first"
            )
        return 0

    cdef object host_array(self):
        """A NumPy view of memory that the host can reach. It waits for nothing."""
        if not self.count():
            return np.empty(self.get_shape(), self.element.numpy)
        interface = {
            "version": 3,
            "data": (<uintptr_t>self.data, bool(self.frozen)),
            "shape": self.get_shape(),
            "strides": self.get_strides(),
            "typestr": f"u{self.element.itemsize}",
        }
        holder = SimpleNamespace(__array_interface__=interface, owner=self.owner)
        return np.asarray(holder).view(self.element.numpy)

    cdef int index(self, key) except -1:
        cdef tuple keys = key if isinstance(key, tuple) else (key,)
        cdef int64_t extent[MAX_DIMS]
        cdef int64_t stride[MAX_DIMS]
        cdef Py_ssize_t start = 0, stop = 0, step = 0, length = 0
        cdef int axis = 0, ellipsis_axes = self.num_dims, ellipses = 0
        for key in keys:
            ellipses += key is Ellipsis
            ellipsis_axes -= key is not Ellipsis and key is not None
        if ellipsis_axes < 0 or ellipses > 1:
            raise IndexError(f"too many indices for shape {self.get_shape()}: {keys}")
        memcpy(extent, self.extent, sizeof(extent))
        memcpy(stride, self.stride, sizeof(stride))
        self.num_dims = 0
        for key in keys if ellipses else keys + (Ellipsis,):
            if key is Ellipsis:
                for _ in range(ellipsis_axes):
                    push_axis(self, extent[axis], stride[axis])
                    axis += 1
                continue
            if key is None:
                push_axis(self, 1, 0)
                continue
            if isinstance(key, slice):
                PySlice_GetIndicesEx(key, extent[axis], &start, &stop, &step, &length)
                push_axis(self, length, stride[axis] * (step if length > 1 else 1))
                start = start if length else 0
            elif PyIndex_Check(key) and not isinstance(key, (bool, np.ndarray)):
                if not -extent[axis] <= key < extent[axis]:
                    raise IndexError(f"index {key} is outside axis {axis} of size {extent[axis]}")
                start = key
                start += extent[axis] if start < 0 else 0
            else:
                raise TypeError(f"an index must be an integer, a slice, None or ..., not {key!r}")
            self.data += start * stride[axis]
            axis += 1
        self.set_bounds()
        return 0

    cdef int permute(self, axes) except -1:
        cdef int count = self.num_dims
        order = [read_int(axis, "axis", -count, count - 1) % count for axis in axes]
        if sorted(order) != list(range(self.num_dims)):
            raise ValueError(f"axes {tuple(axes)} must name each of {self.num_dims} axes once")
        shape, strides = self.get_shape(), self.get_strides()
        for axis in range(self.num_dims):
            self.extent[axis], self.stride[axis] = shape[order[axis]], strides[order[axis]]
        return 0

    cdef int change_shape(self, shape) except -1:
        cdef View old = View.__new__(View)
        old.share(self)
        sizes = [read_int(size, "a size in shape", -1, INT64_MAX) for size in shape]
        if sizes.count(-1) == 1 and 0 not in sizes:
            sizes[sizes.index(-1)] = old.count() // -math.prod(sizes)
        if -1 in sizes or math.prod(sizes) != old.count():
            raise ValueError(f"cannot reshape {old.get_shape()} to {tuple(shape)}")
        self.set_shape(sizes)
        self.set_compact_strides()
        if old.is_compact():
            return 0
        # From the last axis to the first, each new axis must fall within a run of old axes whose
        # elements are evenly spaced. `left` is the part of that run's length not yet given out.
        cdef int64_t left = 1, stride = self.element.itemsize
        cdef int source = old.num_dims
        for axis in reversed(range(self.num_dims)):
            while left % self.extent[axis]:
                source -= 1
                if left == 1:
                    stride = old.stride[source]
                elif old.extent[source] != 1 and old.stride[source] != stride * left:
                    raise ValueError(
                        f"cannot view shape {old.get_shape()} with strides {old.get_strides()} as "
                        f"{self.get_shape()}; copy() it first"
                    )
                left *= old.extent[source]
            self.stride[axis] = stride
            stride *= self.extent[axis]
            left //= self.extent[axis]
        return 0

    cdef int change_dtype(self, DType element) except -1:
        cdef int last = self.num_dims - 1, before = self.element.itemsize, after = element.itemsize
        cdef int64_t bits = <int64_t>self.data
        if before != after:
            if last < 0 or self.extent[last] > 1 and self.stride[last] != before:
                raise ValueError(f"viewing {self.element} as {element} needs a compact last axis")
            for axis in range(last):
                bits |= self.stride[axis] if self.extent[axis] > 1 else 0
            if (bits if self.count() else 0) % after or self.extent[last] * before % after:
                raise ValueError(
                    f"cannot view {self.element} of shape {self.get_shape()} as {element}: its "
                    f"address, strides and last axis must be multiples of {after} bytes"
                )
            for axis in range(last):
                self.stride[axis] -= self.stride[axis] % after
            self.extent[last], self.stride[last] = self.extent[last] * before // after, after
        self.element = element
        return 0

    cdef int broadcast(self, View target, str name) except -1:
        shape, strides = self.get_shape(), self.get_strides()
        cdef int missing = target.num_dims - self.num_dims
        if missing < 0 or any(
            [size not in (1, target.extent[missing + axis]) for axis, size in enumerate(shape)]
        ):
            raise ValueError(f"{name} has shape {shape}, which does not fit {target.get_shape()}")
        self.num_dims = target.num_dims
        for axis in range(target.num_dims):
            self.extent[axis] = target.extent[axis]
            repeated = axis < missing or shape[axis - missing] == 1
            self.stride[axis] = 0 if repeated else strides[axis - missing]
        return 0


cdef int push_axis(View view, int64_t extent, int64_t stride) except -1:
    check_num_dims(view.num_dims + 1)
    view.extent[view.num_dims], view.stride[view.num_dims] = extent, stride
    view.num_dims += 1
    return 0
