"""A cache as the kernels that move whole blocks see it: a plane for each layer's K, and its V."""

from itertools import pairwise

import numpy as np

cimport cython
from libcpp.vector cimport vector

from ..core._args cimport (
    PAGE_UNROLL,
    TILE_UNROLL,
    TILE_VALUES,
    PageStrides,
    Plane,
    make_divisor,
    packed_body_bytes,
    widest_vector,
)

from ..core._ndarray import asarray

cdef int64_t MAX_THREADS = 256, MAX_GRID_Z = 65535


cdef int require_compact_heads(View view, str name) except -1:
    cdef int last = view.rank - 1
    if view.extent[last] > 1 and view.stride[last] != view.element.itemsize and view.count():
        raise ValueError(
            f"{name} has a stride of {view.stride[last] // view.element.itemsize} elements along "
            "a head, but must have 1"
        )
    return view.require_reachable(name)


cdef Plane describe(View view, int64_t vector_bytes, int64_t tokens) noexcept:
    """Walk a page in the order of memory, whatever the layout."""
    cdef int outer = 1 if abs(stride_of(view, 1)) >= abs(stride_of(view, 2)) else 2
    cdef int inner = 3 - outer
    cdef int64_t run_vectors = view.extent[3] * view.element.itemsize // vector_bytes
    cdef Plane plane
    plane.base, plane.page_stride_bytes = view.data, stride_of(view, 0)
    plane.strides = PageStrides(stride_of(view, outer), stride_of(view, inner))
    cdef int64_t head = run_vectors * vector_bytes, token = head * view.extent[2]
    plane.host_strides = PageStrides(token, head) if outer == 1 else PageStrides(head, token)
    plane.token_stride_bytes, plane.head_stride_bytes = stride_of(view, 1), stride_of(view, 2)
    plane.run_vectors, plane.heads = make_divisor(run_vectors), make_divisor(view.extent[2])
    plane.inner = make_divisor(tokens) if inner == 1 else plane.heads
    plane.page_vectors = run_vectors * tokens * view.extent[2]
    return plane


@cython.final
cdef class Planes:
    """Takes [P, N, H, D] views by name, layer after layer, and refuses any not fit to write.

    The kernels' pages have `piece_tokens` tokens: N, or for pieces of blocks a divisor of it.
    """

    def __init__(self, dict named, int64_t num_layers, int64_t piece_tokens):
        cdef View view
        cdef vector[Plane] table
        cdef int64_t bits = 0, offset = 0, packed_offset = 0
        starts = {}
        for name, view in named.items():
            view.require_writable(name)
            require_compact_heads(view, name)
            bits |= alignment_bits(view)
            starts[name] = view.low
        for name, other in pairwise(sorted(named, key=starts.get)):
            if (<View>named[name]).overlaps(named[other]):
                raise ValueError(f"{name} and {other} share memory")

        self.views = tuple(named.values())
        self.vector_bytes = widest_vector(bits, 16)
        self.per_layer, self.piece_tokens = len(named) // num_layers, piece_tokens
        self.pieces = make_divisor(self.views[0].shape[1] // piece_tokens)
        for view in self.views:
            plane = describe(view, self.vector_bytes, piece_tokens)
            plane.host_offset_bytes, plane.packed_offset_bytes = offset, packed_offset
            table.push_back(plane)
            page_bytes = <int64_t>plane.page_vectors * self.vector_bytes
            offset += page_bytes
            packed_offset += packed_body_bytes(page_bytes // 2)
            self.page_vectors = max(self.page_vectors, plane.page_vectors)
        raw = np.frombuffer((<char*>table.data())[:table.size() * sizeof(Plane)], np.uint8)
        self.table = asarray(raw, device=self.views[0].device)

    cdef uintptr_t kernel(self, str operation) except 0:
        width = 16 if self.vector_bytes == 16 else "any"
        return self.table.pool.timeline.backend.kernels[f"{operation}_{width}"]

    cdef void shape_launch(self, Command* command, int64_t num_planes) noexcept:
        """Spread each block of the grid's first axis over planes, and over pieces of a page."""
        cdef int64_t wanted = (self.page_vectors + PAGE_UNROLL - 1) // PAGE_UNROLL
        command.threads = min((wanted + 31) // 32 * 32, MAX_THREADS)
        command.grid[1] = num_planes
        command.grid[2] = min((wanted + command.threads - 1) // command.threads, MAX_GRID_Z)

    cdef void shape_tiles(self, Command* command, int64_t num_planes) noexcept:
        """Likewise for the packing kernels: a thread block to a tile."""
        cdef int64_t values = self.page_vectors * self.vector_bytes // 2
        cdef int64_t warp_values = 32 * 8 * TILE_UNROLL
        command.threads = (min(values, <int64_t>TILE_VALUES) + warp_values - 1) // warp_values * 32
        command.grid[1] = num_planes
        command.grid[2] = (values + TILE_VALUES - 1) // TILE_VALUES
