"""A cache as the kernels that move whole blocks see it: an address and strides for each plane."""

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
    cdef int last = view.num_dims - 1
    if view.extent[last] > 1 and view.stride[last] != view.element.itemsize and view.count():
        raise ValueError(
            f"{name} has a stride of {view.stride[last] // view.element.itemsize} elements along "
            "a head, but must have 1"
        )
    return view.require_reachable(name)


cdef int64_t first_run_bytes(View rows) noexcept:
    """How many bytes from its start an array covers without a gap."""
    cdef int64_t run = rows.element.itemsize if rows.count() else 0
    cdef int axis
    for axis in reversed(range(rows.num_dims)):
        if rows.extent[axis] > 1 and rows.stride[axis] != run:
            break
        run *= rows.extent[axis]
    return run


cdef int refuse_overlap(View rows, str name, View other, str other_name) except -1:
    """A per-step check of each array's first gapless run only: arrays with gaps may interleave."""
    if rows.data < other.data + first_run_bytes(other):
        if other.data < rows.data + first_run_bytes(rows):
            raise ValueError(f"{name} and {other_name} share memory")
    return 0


cdef View as_pages(view, bint has_tokens):
    """A plane's array as [P, N, H, D]. A state is one token of one head."""
    if not has_tokens:
        return view.reshape(len(view), 1, 1, -1)
    return view if view.ndim == 4 else view[..., None]


cdef int64_t head_bytes(View pages) noexcept:
    return pages.extent[3] * pages.element.itemsize


cdef bint is_one_run(View pages) noexcept:
    """Whether a page is a gapless [N, H, D], as it is in a host cache."""
    cdef int64_t head = head_bytes(pages)
    return stride_of(pages, 2) in (0, head) and stride_of(pages, 1) in (0, head * pages.extent[2])


cdef int64_t page_bits(View pages, int64_t tokens) noexcept:
    """Like `alignment_bits`, but lets vectors span heads, so 132-byte rows get 16-byte vectors."""
    if not is_one_run(pages):
        return alignment_bits(pages)
    return <int64_t>pages.data | stride_of(pages, 0) | tokens * pages.extent[2] * head_bytes(pages)


cdef Plane describe_plane(View view, int64_t vector_bytes, int64_t tokens) noexcept:
    """The kernels' Plane for a view. They walk a page in memory order, whatever the layout."""
    cdef int outer = 1 if abs(stride_of(view, 1)) >= abs(stride_of(view, 2)) else 2
    cdef int inner = 3 - outer
    cdef int64_t heads = view.extent[2], head = head_bytes(view)
    if head % vector_bytes:  # Only a page that is one run has vectors that span heads.
        head, heads, tokens = tokens * heads * head, 1, 1
    cdef int64_t run_vectors = head // vector_bytes, token = head * heads
    cdef Plane plane
    plane.base, plane.page_stride_bytes = view.data, stride_of(view, 0)
    plane.strides = PageStrides(stride_of(view, outer), stride_of(view, inner))
    plane.host_strides = PageStrides(token, head) if outer == 1 else PageStrides(head, token)
    plane.token_stride_bytes, plane.head_stride_bytes = stride_of(view, 1), stride_of(view, 2)
    plane.run_vectors, plane.heads = make_divisor(run_vectors), make_divisor(heads)
    plane.inner = make_divisor(tokens) if inner == 1 else plane.heads
    plane.page_vectors = run_vectors * tokens * heads
    return plane


cdef int require_apart(dict named) except -1:
    starts = {name: (<View>view).low for name, view in named.items()}
    for name, other in pairwise(sorted(named, key=starts.get)):
        if (<View>named[name]).overlaps(named[other]):
            raise ValueError(f"{name} and {other} share memory")
    return 0


def require_separate(caches):
    """Refuse caches, given as their Planes, of which any two share memory."""
    require_apart({
        f"{plane.name} of cache {i}": view
        for i, planes in enumerate(caches)
        for plane, view in zip(planes.format.planes, planes.views)
    })


@cython.final
cdef class Planes:
    """A [blocks, *shape] view for each plane of a format. Views must be writable and not overlap.

    The format may have fewer tokens than the views. The kernels then move pieces of blocks.
    With `by_slot` no vector spans two heads, so a kernel can also move single tokens.
    """

    def __init__(self, block_format, views, *, bint by_slot=False):
        cdef View view
        cdef vector[Plane] table
        cdef int64_t bits = 0, offset = 0, packed_offset = 0
        self.format, self.views = block_format, tuple(views)
        self.per_layer, self.num_blocks = len(block_format.layer_planes), len(views[0])
        self.piece_tokens = block_format.num_tokens or 1
        named = {
            described.name: as_pages(array, block_format.num_tokens is not None)
            for described, array in zip(block_format.planes, self.views, strict=True)
        }
        for name, view in named.items():
            view.require_writable(name)
            require_compact_heads(view, name)
            bits |= alignment_bits(view) if by_slot else page_bits(view, self.piece_tokens)
        require_apart(named)

        self.vector_bytes = widest_vector(bits, 16)
        for view in named.values():
            self.pieces = make_divisor(view.extent[1] // self.piece_tokens)
            self.spans_heads |= head_bytes(view) % self.vector_bytes != 0
            plane = describe_plane(view, self.vector_bytes, self.piece_tokens)
            plane.host_offset_bytes, plane.packed_offset_bytes = offset, packed_offset
            table.push_back(plane)
            page_bytes = <int64_t>plane.page_vectors * self.vector_bytes
            offset += page_bytes
            packed_offset += packed_body_bytes(page_bytes // 2)
            self.page_vectors = max(self.page_vectors, plane.page_vectors)
        raw = np.frombuffer((<char*>table.data())[:table.size() * sizeof(Plane)], np.uint8)
        self.table = asarray(raw, device=self.views[0].device)

    cdef Planes for_slots(self):
        """These planes, with vectors narrow enough to move single tokens."""
        return Planes(self.format, self.views, by_slot=True) if self.spans_heads else self

    def spans(self):
        """The ranges of addresses that hold the planes, as (low, high)."""
        return [((<View>view).low, (<View>view).high) for view in self.views]

    cdef uintptr_t kernel(self, str operation) except 0:
        width = 16 if self.vector_bytes == 16 else "any"
        return self.table.pool.timeline.backend.kernels[f"{operation}_{width}"]

    cdef void shape_launch(self, Command* command, int64_t num_planes) noexcept:
        """Set the threads, the grid's y to planes and its z to parts of a page. x counts blocks."""
        cdef int64_t wanted = (self.page_vectors + PAGE_UNROLL - 1) // PAGE_UNROLL
        command.threads = min((wanted + 31) // 32 * 32, MAX_THREADS)
        command.grid[1] = num_planes
        command.grid[2] = min((wanted + command.threads - 1) // command.threads, MAX_GRID_Z)

    cdef void shape_tiles(self, Command* command, int64_t num_planes) noexcept:
        """`shape_launch` for the packing kernels, in which a thread block takes one tile."""
        cdef int64_t values = self.page_vectors * self.vector_bytes // 2
        cdef int64_t warp_values = 32 * 8 * TILE_UNROLL
        command.threads = (min(values, <int64_t>TILE_VALUES) + warp_values - 1) // warp_values * 32
        command.grid[1] = num_planes
        command.grid[2] = (values + TILE_VALUES - 1) // TILE_VALUES
