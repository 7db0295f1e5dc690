"""Launches of the kernels that work on whole heads: the fused store, and those of scaled pages.

`CacheOps` has checked the arguments. kernels_src/heads.cuh says how the work is shared out.
"""

cimport cython

from ..core._args cimport (
    BFLOAT16,
    BLOCK_TOKENS,
    E4M3,
    FLOAT16,
    FLOAT32,
    KEYS,
    LANE_ELEMENTS,
    MAX_INDEX,
    NVFP4,
    NVFP4_GROUP,
    QUERIES,
    RAW,
    TOKEN_E4M3,
    TOKEN_INT8,
    VALUES,
    WARP_LANES,
    Faults,
    Pages,
    make_divisor,
    quad_bytes,
)
from ..core._backend cimport new_launch
from ._ids cimport id_array
from ._planes cimport Planes, alignment_bits, stride_of

cdef dict SCALED_FORMATS = {"int8": TOKEN_INT8, "float8_e4m3fn": TOKEN_E4M3, "uint8": NVFP4}
cdef dict FORMAT_NAMES = {
    RAW: "raw",
    FLOAT16: "float16",
    BFLOAT16: "bfloat16",
    E4M3: "e4m3",
    TOKEN_INT8: "token_int8",
    TOKEN_E4M3: "token_e4m3",
    NVFP4: "nvfp4",
}

cdef enum:
    TABLE_VECTOR_BYTES = 8  # What a lane loads at once of a weight, or of cos_sin.
    # A small launch ends soonest if each lane takes one head. Where that would need this many
    # warps, a lane takes two heads or four, which share its angles and addresses.
    TWO_HEADS_WARPS = 3072
    FOUR_HEADS_WARPS = 12288
    NO_NORM_WARPS = 1024  # From here on, a kernel that has no norm takes four heads.


cdef list find_specialised(dict kernels, str verb, uint32_t page_format):
    """By row format, the kernels whose lanes take one, two and four heads, or None."""
    found = []
    for rows in range(BFLOAT16 + 1):
        pages = RAW if rows == page_format else page_format
        name = f"{verb}_{FORMAT_NAMES.get(rows)}_{FORMAT_NAMES.get(pages)}"
        names = [f"{name}_{heads}" for heads in (1, 2, 4)]
        found.append(tuple([kernels[each] for each in names]) if names[0] in kernels else None)
    return found


cdef Pages describe_pages(View array) noexcept:
    cdef int64_t token = stride_of(array, 1)
    cdef int64_t gap = stride_of(array, 0) - array.extent[1] * token
    return Pages(array.data, stride_of(array, 2), token, gap)


cdef void describe_static_scales(HeadPart* part, View scales, int64_t layer) noexcept:
    part.static_scales = <float*>(scales.data + layer * stride_of(scales, 0))
    part.static_scale_stride = stride_of(scales, 1) // <int>sizeof(float)


cdef int64_t describe_rows(HeadPart* part, View rows) noexcept:
    part.rows = rows.data
    part.row_token_stride_bytes = stride_of(rows, 0)
    part.row_head_stride_bytes = stride_of(rows, 1) if rows.num_dims == 3 else 0
    return alignment_bits(rows)


cdef int64_t describe_weight(HeadPart* part, View weight) noexcept:
    if weight is None:
        return 0
    part.weight, part.weight_is_float32 = weight.data, weight.element.format == FLOAT32
    return <int64_t>weight.data


cdef inline int64_t widest(const HeadArgs* args) noexcept:
    return max(args.parts[<int>KEYS].width, args.parts[<int>VALUES].width)


cdef inline int64_t lanes_for(int64_t width) noexcept:
    return (width + LANE_ELEMENTS - 1) // LANE_ELEMENTS


@cython.final
cdef class HeadLayer:
    """What a launch needs of one layer, worked out once."""


@cython.final
cdef class HeadKernels:
    """Picks and launches a whole-head kernel for one cache.

    `k_scales` and `v_scales` are the static scales. `null_block` is 2**32 - 1 if there is none.
    """

    def __init__(self, Planes planes, View k_scales, View v_scales, View faults, null_block):
        cdef View first = planes.views[0]
        cdef HeadLayer layer
        cdef HeadPart* part
        cdef View array
        roles = [plane.role for plane in planes.format.layer_planes]
        self.is_scaled = "key_scales" in roles
        self.page_format = first.element.format
        if self.is_scaled:
            self.page_format = SCALED_FORMATS[str(first.element)]
        self.faults, self.k_scales, self.v_scales = faults, k_scales, v_scales
        kernels = first.pool.timeline.backend.kernels
        self.stores = find_specialised(kernels, "store", self.page_format)
        self.rotations = find_specialised(kernels, "rotate", self.page_format)
        self.without_norm = kernels.get(f"rope_{FORMAT_NAMES.get(self.page_format)}_raw")
        self.any_format, self.any_head = (kernels["rotate_any"],), (kernels["store_elements"],)
        self.gathers = (kernels["gather_scaled"],)
        self.args.faults, self.args.null_block = <Faults*>faults.data, null_block
        self.args.num_slots = first.extent[0] * first.extent[1]
        self.args.block_size = make_divisor(first.extent[1])

        self.layers = []
        for i in range(planes.format.num_layers):
            layer = HeadLayer()
            layer.arrays = planes.views[i * len(roles) : (i + 1) * len(roles)]
            for role, array in zip(roles, layer.arrays):
                part = &layer.k if role in ("keys", "key_scales") else &layer.v
                if role in ("key_scales", "value_scales"):
                    part.scales = describe_pages(array)
                    continue
                part.values, part.heads = describe_pages(array), array.extent[2]
                part.width = array.extent[3] * (2 if self.page_format == NVFP4 else 1)
                layer.alignment_bits |= alignment_bits(array)
            describe_static_scales(&layer.k, k_scales, i)
            describe_static_scales(&layer.v, v_scales, i)
            self.layers.append(layer)
        self.args.inverse_width = 1.0 / layer.k.width

    cdef int store(self, int index, View k, View v, View slots, Stream stream) except -1:
        """Queue a store into scaled pages."""
        cdef HeadLayer layer = self.layers[index]
        cdef HeadArgs args
        cdef int64_t row_bits = self.describe(&args, layer, k, v, slots)
        cdef int64_t lanes = lanes_for(widest(&args))
        kernels = self.stores[args.row_format]
        if kernels is None or not self.fits_lanes(&args, layer, row_bits, 2):
            kernels = self.any_format
            if not self.fits_lanes(&args, layer, row_bits, 1):
                kernels, lanes = self.any_head, WARP_LANES
        read = k, v, slots, self.k_scales, self.v_scales
        written = (*layer.arrays, self.faults)
        return self.launch(&args, kernels, lanes, stream, written, read)

    cdef int rotate_and_store(
        self, int index, Rotation rotation, View k, View v, View slots, Stream stream
    ) except -1:
        cdef HeadLayer layer = self.layers[index]
        cdef HeadArgs args
        cdef int64_t row_bits = self.describe(&args, layer, k, v, slots)
        cdef HeadPart* queries = &args.parts[<int>QUERIES]
        cdef HeadPart* keys = &args.parts[<int>KEYS]
        cdef View q = rotation.q, cos_sin = rotation.cos_sin
        row_bits |= describe_rows(queries, q)
        queries.values = Pages(q.data, queries.row_head_stride_bytes, stride_of(q, 0), 0)
        queries.heads = q.extent[1]
        queries.rotated = keys.rotated = cos_sin.extent[1]
        # Without a norm, the rest of a query is not even read.
        queries.width = queries.rotated if rotation.q_weight is None else keys.width
        args.positions, args.cos_sin = id_array(rotation.positions), cos_sin.data
        args.num_positions, args.cos_sin_stride_bytes = cos_sin.extent[0], stride_of(cos_sin, 0)
        args.interleaved, args.eps = rotation.interleaved, rotation.eps
        cdef int64_t table_bits = <int64_t>cos_sin.data | stride_of(cos_sin, 0)
        table_bits |= describe_weight(queries, rotation.q_weight)
        table_bits |= describe_weight(keys, rotation.k_weight)

        cdef int64_t lanes = lanes_for(widest(&args))
        kernels, without_norm = self.rotations[args.row_format] or self.any_format, None
        if table_bits % TABLE_VECTOR_BYTES or not self.fits_lanes(&args, layer, row_bits, 1):
            kernels, lanes = self.any_head, WARP_LANES
        elif args.cache_format == RAW and not (queries.weight or keys.weight):
            without_norm = self.without_norm
        read = (
            k, v, slots, self.k_scales, self.v_scales, rotation.positions, cos_sin,
            rotation.q_weight, rotation.k_weight,
        )
        written = (*layer.arrays, self.faults, q)
        return self.launch(&args, kernels, lanes, stream, written, read, without_norm)

    cdef int gather(self, int index, View k, View v, View slots, Stream stream) except -1:
        """Queue a gather from scaled pages."""
        cdef HeadLayer layer = self.layers[index]
        cdef HeadArgs args
        cdef int64_t row_bits = self.describe(&args, layer, k, v, slots)
        cdef bint in_quads = not (
            row_bits % quad_bytes(args.row_format)
            or layer.alignment_bits % quad_bytes(self.page_format)
        )
        args.vector_elements = 4 if in_quads else 1
        cdef int64_t lanes = min(lanes_for(widest(&args)), <int64_t>WARP_LANES)
        read = (*layer.arrays, slots, self.k_scales, self.v_scales)
        return self.launch(&args, self.gathers, lanes, stream, (k, v, self.faults), read)

    cdef int64_t describe(
        self, HeadArgs* args, HeadLayer layer, View k, View v, View slots
    ) noexcept:
        """Fill in what every launch has, and return the alignment bits of the rows."""
        args[0] = self.args
        args.parts[<int>KEYS], args.parts[<int>VALUES] = layer.k, layer.v
        args.slots = args.positions = id_array(slots)
        args.num_tokens, args.num_positions = slots.extent[0], MAX_INDEX
        args.row_format = k.element.format
        args.cache_format = RAW if args.row_format == self.page_format else self.page_format
        return describe_rows(&args.parts[<int>KEYS], k) | describe_rows(&args.parts[<int>VALUES], v)

    cdef bint fits_lanes(
        self, HeadArgs* args, HeadLayer layer, int64_t row_bits, int quads
    ) noexcept:
        """Whether a warp can hold each head, and move it in vectors of that many quads."""
        cdef HeadPart* keys = &args.parts[<int>KEYS]
        cdef int64_t sizes = keys.width | keys.rotated | args.parts[<int>VALUES].width
        # With single quads, a lane holds one from each half of the rotated part or of the rest.
        # No group of NVFP4 may straddle two halves, so each part must be a multiple of two groups.
        cdef bint splits_groups = self.page_format == NVFP4 and quads == 1
        return not (
            lanes_for(widest(args)) > WARP_LANES
            or sizes % (2 * NVFP4_GROUP if splits_groups else LANE_ELEMENTS)
            or row_bits % (quads * quad_bytes(args.row_format))
            or layer.alignment_bits % (quads * quad_bytes(self.page_format))
        )

    cdef int launch(
        self, HeadArgs* args, tuple kernels, int64_t lanes, Stream stream, tuple written,
        tuple read, without_norm=None,
    ) except -1:
        """Give each head at least `lanes` lanes. A lane of `kernels[i]` takes 2**i heads.

        `without_norm` is a kernel whose lanes take four, if the call can use it.
        """
        cdef int64_t tokens = args.num_tokens, heads = 0, token_warps = 0
        cdef int kind
        while 1 << args.lane_bits < lanes:
            args.lane_bits += 1
        for kind in range(3):
            heads += args.parts[kind].heads
        cdef int64_t side_by_side = WARP_LANES >> args.lane_bits  # The heads across a warp's lanes.
        cdef int64_t warps = tokens * heads // side_by_side
        cdef int heads_log2 = (warps >= TWO_HEADS_WARPS) + (warps >= FOUR_HEADS_WARPS)
        heads_log2 = min(heads_log2, len(kernels) - 1)
        kernel = kernels[heads_log2]
        if without_norm is not None and warps >= NO_NORM_WARPS:
            kernel, heads_log2 = without_norm, 2
        cdef int64_t warp_heads = side_by_side << heads_log2
        for kind in range(3):
            args.first_warps[kind] = token_warps
            token_warps += (args.parts[kind].heads + warp_heads - 1) // warp_heads
        cdef int64_t blocks = (tokens + BLOCK_TOKENS - 1) // BLOCK_TOKENS * token_warps
        if blocks > MAX_INDEX:
            most = MAX_INDEX // token_warps * BLOCK_TOKENS
            raise ValueError(f"slots has {tokens:,} entries, but one call takes {most:,}")
        args.token_warps = make_divisor(token_warps)
        threads = min(tokens, <int64_t>BLOCK_TOKENS) * WARP_LANES
        command = new_launch(kernel, args, sizeof(HeadArgs), blocks, threads)
        command.overlap = True
        stream.submit(&command, written, read)
        return 0
