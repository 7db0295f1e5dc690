// The argument struct of every kernel. The kernels and the Cython that launches them both compile
// this one header, so their layouts cannot drift apart.
#pragma once

#ifdef __CUDACC_RTC__  // NVRTC has no standard headers.
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;
#else
#include <stdint.h>
#endif

// How a kernel reads the bits of an element. RAW bytes are moved and never interpreted.
// The last three are scaled pages: their values are codes, and each token brings its own scales.
enum Format { RAW, FLOAT32, FLOAT16, BFLOAT16, E4M3, E5M2, TOKEN_INT8, TOKEN_E4M3, NVFP4 };

// The bytes of a quad, which is four neighbouring elements.
inline int quad_bytes(uint32_t format) {
  if (format == FLOAT16 || format == BFLOAT16) return 8;
  return format == FLOAT32 ? 16 : format == NVFP4 ? 2 : 4;
}

// Inside these bounds no step of the kernels' division by a scale overflows or underflows.
#define MIN_SCALE 0x1p-60f
#define MAX_SCALE 0x1p60f

#define MAX_DIMS 8

// Elements that a thread converts at once.
#define CONVERT_WIDTH 4

// Divides a number under 2^31 by `value` with one multiplication and one shift.
struct Divisor {
  uint32_t value;
  uint32_t multiplier;
  uint32_t shift;
};

inline uint32_t divide(uint32_t n, const Divisor& d) {
  return static_cast<uint64_t>(n) * d.multiplier >> d.shift;
}

#ifndef __CUDACC_RTC__
inline Divisor make_divisor(uint32_t value) {
  uint32_t shift = 0;
  while ((uint64_t{1} << shift) < value) ++shift;
  const uint64_t multiplier = ((uint64_t{1} << (31 + shift)) + value - 1) / value;
  return {value, static_cast<uint32_t>(multiplier), 31 + shift};
}
#endif

// Where kernels report bad input that they skipped. A field is zero while there has been none.
struct Faults {
  int64_t slot;      // A slot out of range; never 0, which every cache has.
  int64_t block;     // A block id out of range, likewise.
  int64_t position;  // A position outside cos_sin, likewise.
  int64_t scale;     // The bits of a bad scale, with bit 32 set.
};

// K or V in a store or gather: the caller's rows, and one layer of the cache.
struct RowPart {
  char* rows;
  int64_t row_token_stride_bytes;
  int64_t row_head_stride_bytes;
  char* cache;
  int64_t head_stride_bytes;
  int64_t token_stride_bytes;
  int64_t page_gap_bytes;  // The page stride, less block_size token strides.
  const float* scales;     // Read only to convert to or from fp8.
  int64_t scale_stride;
  uint32_t head_vectors;
};

struct RowArgs {
  RowPart k;
  RowPart v;
  const char* slots;
  int64_t slot_stride_bytes;
  Faults* faults;
  uint32_t slot_bytes;
  uint32_t num_slots;
  uint32_t null_block;  // 2^32 - 1 if there is none.
  uint32_t num_vectors;
  Divisor block_size;
  Divisor token_vectors;
  Divisor head_vectors;  // Of the wider of K and V.
  uint32_t vector_elements;  // Bytes, if the formats are RAW.
  uint32_t row_format;
  uint32_t cache_format;
};

struct PageStrides {
  int64_t outer_bytes;
  int64_t inner_bytes;
};

// One array of a layer, such as its K. A page is `outer` by `inner` contiguous runs of vectors:
// a run is a head, and the two axes are tokens and heads, in the order that they have in memory.
struct Plane {
  char* base;
  int64_t page_stride_bytes;
  PageStrides strides;
  int64_t host_offset_bytes;  // Within a block of a host cache, where a page is [N, H, D].
  PageStrides host_strides;   // Of the same two axes, in a host cache's page.
  int64_t packed_offset_bytes;  // Likewise, within a packed block's body.
  int64_t token_stride_bytes;
  int64_t head_stride_bytes;
  Divisor run_vectors;
  Divisor inner;
  Divisor heads;
  uint32_t page_vectors;
};

// Slots, positions or block ids, int32 or int64.
struct IdArray {
  const char* ids;
  int64_t stride_bytes;
  uint32_t id_bytes;
};

#define WARP_LANES 32
#define WARP_BITS 5
#define BLOCK_TOKENS 4      // The tokens of a thread block, in the kernels that take HeadArgs.
#define MAX_HEAD_DIM 512    // The widest head that those kernels take.
#define LANE_ELEMENTS 8     // What a lane holds of a head in registers: two quads.
#define NVFP4_GROUP 16      // The elements that share a scale.

enum PartKind { QUERIES, KEYS, VALUES };

// One layer's K, V or scales, addressed by slot and head.
struct Pages {
  char* base;
  int64_t head_stride_bytes;
  int64_t token_stride_bytes;
  int64_t page_gap_bytes;  // The page stride, less block_size token strides.
};

// Q, K or V in a kernel that works on whole heads. The fields that only quantised pages need come
// last, here and in HeadArgs, since each 64 bytes of arguments that a warp reads cost a cache miss.
struct HeadPart {
  char* rows;
  int64_t row_token_stride_bytes;
  int64_t row_head_stride_bytes;
  Pages values;        // For Q these are its own rows, with the token in place of a slot.
  const char* weight;  // Null if the part has no norm.
  uint32_t weight_is_float32;  // Otherwise it has the rows' format.
  uint32_t heads;
  uint32_t width;
  uint32_t rotated;  // How many of a head's first elements are rotated.
  Pages scales;
  const float* static_scales;
  int64_t static_scale_stride;
};

struct HeadArgs {
  IdArray slots;
  IdArray positions;  // A plain store passes its slots here, and MAX_INDEX as num_positions.
  const char* cos_sin;
  uint32_t cos_sin_stride_bytes;
  uint32_t num_tokens;
  uint32_t num_slots;
  uint32_t num_positions;
  uint32_t null_block;
  Divisor block_size;
  Divisor token_warps;
  uint32_t first_warps[3];  // Of each part, among the warps of a token.
  uint32_t lane_bits;       // A head has 2^lane_bits lanes.
  uint32_t interleaved;
  float eps;
  float inverse_width;  // Of the heads that are normalised.
  uint32_t row_format;
  uint32_t cache_format;     // RAW if the pages have the rows' format.
  uint32_t vector_elements;  // What a lane of a gather moves at once: 4 or 1.
  Faults* faults;
  HeadPart parts[3];  // By PartKind. A part that the call lacks has no heads, and so no warps.
};

// Vectors of a page that a thread has in flight.
#define PAGE_UNROLL 4

// A kernel's arguments are at most 4 KiB.
#define MAX_LISTED_PAIRS 448

// A `src` of -1 fills `dst` with zeros.
struct BlockPair {
  int32_t src;
  int32_t dst;
};

struct CopyBlocksArgs {
  const Plane* planes;
  IdArray src;  // If its ids are null, the pairs are `listed` instead.
  IdArray dst;
  Faults* faults;
  uint32_t num_blocks;
  uint32_t null_block;
  uint32_t vector_bytes;
  // Checked by the host. They are arguments, since an upload would queue behind transfers' copies.
  BlockPair listed[MAX_LISTED_PAIRS];
};

// The vectors that a thread block of copy_slots can hold in shared memory: 48 KiB.
#define SHARED_SLOT_VECTORS 3072

struct CopySlotsArgs {
  const Plane* planes;
  IdArray src;
  IdArray dst;
  Faults* faults;
  char* scratch;  // Null, or where thread blocks hold their vectors instead of in shared memory.
  uint32_t num_pairs;
  uint32_t num_tasks;
  uint32_t num_slots;
  uint32_t null_block;
  uint32_t vector_bytes;
  Divisor block_size;
  Divisor task_columns;
  Divisor plane_tasks;  // The tasks of a plane: enough for the widest.
};

// Packing cuts a page into tiles, of which only the last may be short.
#define TILE_VALUES 4096
#define TILE_UNROLL 4  // Groups of 8 values that a thread takes.

inline uint32_t padded_values(uint32_t values) { return (values + 31) / 32 * 32; }

inline uint32_t tile_head_bytes(uint32_t values) { return (values + 511) / 512 * 16; }

inline uint32_t packed_body_bytes(uint32_t values) {
  return tile_head_bytes(values) + padded_values(values) / 2 * 3;
}

// Mapped host memory for the high nibbles of raw tiles, for which a packed body has no room.
struct Spill {
  char* address;
  int64_t nbytes;
};

#define MAX_STAGED_BLOCKS 512

// What a launch needs if its blocks are pieces of a session's parcel.
struct ParcelArgs {
  uint64_t* sum;  // The running checksum. Null if the launch is not for a parcel.
  uint32_t seed;
  uint32_t first_piece;  // Where the launch starts in the parcel.
  uint32_t first_plane;
  uint32_t short_piece;  // The piece in which the request ends, after `short_tokens`; or 2^32 - 1.
  uint32_t short_tokens;
};

struct ReportChecksumArgs {
  uint64_t* sum;
  uint64_t* report;
};

struct StageBlocksArgs {
  const Plane* planes;
  char* staging;
  int64_t staged_block_bytes;
  int64_t first_offset_bytes;  // The host offset of planes[0], or its packed offset.
  const Spill* spills;
  uint32_t* spilled;    // The bytes that each spill has taken so far.
  uint32_t spill_step;  // 1, or 0 if the blocks share a spill.
  uint32_t vector_bytes;
  uint32_t to_cache;
  // For a parcel, each block of the cache is cut into `pieces` of `piece_tokens` tokens. The planes
  // then describe one piece, and `blocks` holds ids of pieces. Otherwise a block is one piece.
  uint32_t piece_tokens;
  Divisor pieces;
  ParcelArgs parcel;
  // The ids are arguments, since an upload would queue behind other transfers' copies.
  uint32_t blocks[MAX_STAGED_BLOCKS];
};

// A commit's diff is an entry of zeros, one of these for each row of the batch, and then the rows'
// new block ids. The `_end` fields are running totals: a row starts where the entry before it ends.
struct BatchRow {
  int32_t place;  // The row's index in the device's table.
  int32_t num_blocks;
  int32_t start;
  int32_t ids_end;  // The diff has the row's last ids. The device has the earlier ones.
  int32_t tokens_end;
  int32_t indices_end;  // CSR indices: the blocks up to seq_len, less any that left a window.
};

struct CommitArgs {
  const BatchRow* batch;
  const int32_t* ids;
  int32_t* table;
  int32_t* block_table;
  int32_t* num_shown;  // How much of each row of block_table is not padding.
  int32_t* seq_lens;
  int64_t* slot_mapping;
  int64_t* positions;
  int32_t* query_starts;
  int32_t* indptr;
  int32_t* indices;
  int32_t* last_page_len;
  int64_t max_blocks;
  Divisor block_size;
  int32_t pad;
  int32_t num_tokens;
  int32_t num_stale_tokens;  // The tokens from num_tokens up to here become padding.
};

// Axes run from the innermost outwards, and sizes count vectors.
struct StridedCopyArgs {
  const char* src;
  char* dst;
  int64_t src_stride_bytes[MAX_DIMS + 1];
  int64_t dst_stride_bytes[MAX_DIMS + 1];
  Divisor size[MAX_DIMS + 1];
  uint32_t ndim;
  uint32_t num_vectors;
  uint32_t vector_bytes;
};
