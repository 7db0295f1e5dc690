# The kernels' argument structs. kernels_src/args.h says what the fields mean.

from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t


cdef extern from "args.h" nogil:
    enum Format:
        RAW, FLOAT32, FLOAT16, BFLOAT16, E4M3, E5M2, TOKEN_INT8, TOKEN_E4M3, NVFP4

    int quad_bytes(uint32_t format)

    enum:
        MAX_DIMS, CONVERT_WIDTH, PAGE_UNROLL, TILE_VALUES, TILE_UNROLL, MAX_STAGED_BLOCKS
        SHARED_SLOT_VECTORS, MAX_LISTED_PAIRS
        WARP_LANES, BLOCK_TOKENS, MAX_HEAD_DIM, LANE_ELEMENTS, NVFP4_GROUP
        QUERIES, KEYS, VALUES

    const float MIN_SCALE
    const float MAX_SCALE

    struct Divisor:
        uint32_t value

    Divisor make_divisor(uint32_t value)
    uint32_t divide(uint32_t n, Divisor divisor)

    struct Faults:
        int64_t slot, block, position, scale

    struct RowPart:
        char* rows
        char* cache
        const float* scales
        int64_t row_token_stride_bytes, row_head_stride_bytes
        int64_t head_stride_bytes, token_stride_bytes, page_gap_bytes, scale_stride
        uint32_t head_vectors

    struct RowArgs:
        RowPart k, v
        const char* slots
        int64_t slot_stride_bytes
        Faults* faults
        uint32_t slot_bytes, num_slots, null_block, num_vectors
        Divisor block_size, token_vectors, head_vectors
        uint32_t vector_elements, row_format, cache_format

    struct PageStrides:
        int64_t outer_bytes, inner_bytes

    struct Plane:
        char* base
        int64_t page_stride_bytes, host_offset_bytes, packed_offset_bytes
        int64_t token_stride_bytes, head_stride_bytes
        PageStrides strides, host_strides
        Divisor run_vectors, inner, heads
        uint32_t page_vectors

    struct IdArray:
        const char* ids
        int64_t stride_bytes
        uint32_t id_bytes

    struct Pages:
        char* base
        int64_t head_stride_bytes, token_stride_bytes, page_gap_bytes

    struct HeadPart:
        char* rows
        int64_t row_token_stride_bytes, row_head_stride_bytes
        Pages values, scales
        const char* weight
        const float* static_scales
        int64_t static_scale_stride
        uint32_t weight_is_float32, heads, width, rotated

    struct HeadArgs:
        HeadPart parts[3]
        IdArray slots, positions
        const char* cos_sin
        Faults* faults
        uint32_t cos_sin_stride_bytes, num_tokens, num_slots, num_positions, null_block
        Divisor block_size, token_warps
        uint32_t lane_bits, vector_elements, row_format, cache_format, interleaved
        uint32_t first_warps[3]
        float eps, inverse_width

    struct BlockPair:
        int32_t src, dst

    struct CopyBlocksArgs:
        const Plane* planes
        IdArray src, dst
        Faults* faults
        uint32_t num_blocks, null_block, vector_bytes
        BlockPair listed[MAX_LISTED_PAIRS]

    struct CopySlotsArgs:
        const Plane* planes
        IdArray src, dst
        Faults* faults
        char* scratch
        uint32_t num_pairs, num_tasks, num_slots, null_block, vector_bytes
        Divisor block_size, task_columns, plane_tasks

    uint32_t padded_values(uint32_t values)
    uint32_t packed_body_bytes(uint32_t values)

    struct Spill:
        char* address
        int64_t nbytes

    struct ParcelArgs:
        uint64_t* sum
        uint32_t seed, first_piece, first_plane, short_piece, short_tokens

    struct ReportChecksumArgs:
        uint64_t* sum
        uint64_t* report

    struct StageBlocksArgs:
        const Plane* planes
        char* staging
        int64_t staged_block_bytes, first_offset_bytes
        const Spill* spills
        uint32_t* spilled
        uint32_t spill_step, vector_bytes, to_cache, piece_tokens
        Divisor pieces
        ParcelArgs parcel
        uint32_t blocks[MAX_STAGED_BLOCKS]

    struct BatchRow:
        int32_t place, num_blocks, start, ids_end, tokens_end, indices_end

    struct CommitArgs:
        const BatchRow* batch
        const int32_t* ids
        int32_t* table
        int32_t* block_table
        int32_t* num_shown
        int32_t* seq_lens
        int64_t* slot_mapping
        int64_t* positions
        int32_t* query_starts
        int32_t* indptr
        int32_t* indices
        int32_t* last_page_len
        int64_t max_blocks
        Divisor block_size
        int32_t pad, num_tokens, num_stale_tokens

    struct StridedCopyArgs:
        const char* src
        char* dst
        int64_t src_stride_bytes[MAX_DIMS + 1]
        int64_t dst_stride_bytes[MAX_DIMS + 1]
        Divisor size[MAX_DIMS + 1]
        uint32_t ndim, num_vectors, vector_bytes


cdef extern from *:
    int trailing_zeros "__builtin_ctzll"(unsigned long long)


cdef enum:
    MAX_INDEX = 0x7fffffff  # The largest dividend for which a Divisor is exact.


cdef inline int64_t widest_vector(int64_t bits, int64_t limit) noexcept:
    """The largest power of two, up to `limit`, that divides all the numbers ORed into `bits`."""
    bits |= limit
    return bits & -bits


cdef inline int64_t in_units(int64_t number, int64_t power_of_two) noexcept:
    return number >> trailing_zeros(power_of_two)
