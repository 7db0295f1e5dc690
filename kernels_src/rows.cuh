// What store and gather share: a thread moves one vector of K and the same vector of V.
#pragma once

#include "convert.cuh"

// What a vector holds, on the caller's side and in the cache, and how wide a slot is. A kernel that
// builds its Codec from constants is specialised for them. With `any_codec` it takes anything.
struct Codec {
  uint32_t elements, row_format, cache_format, slot_bytes;

  INLINE int row_bytes() const { return elements * element_bytes(row_format); }
  INLINE int cache_bytes() const { return elements * element_bytes(cache_format); }
};

INLINE Codec any_codec(const RowArgs& args) {
  return {args.vector_elements, args.row_format, args.cache_format, args.slot_bytes};
}

// One thread's vector of K, or of V.
struct Lane {
  char* row;
  char* cache;  // In slot 0.
  const float* scale;
  bool active;  // False past the end of the narrower of K and V.

  INLINE Lane() {}

  INLINE Lane(const RowPart& part, Codec codec, uint32_t token, uint32_t head, uint32_t column) {
    row = part.rows + token * part.row_token_stride_bytes + head * part.row_head_stride_bytes +
          static_cast<int64_t>(column) * codec.row_bytes();
    cache = part.cache + head * part.head_stride_bytes +
            static_cast<int64_t>(column) * codec.cache_bytes();
    scale = part.scales + head * part.scale_stride;
    active = column < part.head_vectors;
  }

  INLINE char* in_cache(const RowPart& part, uint32_t slot, uint32_t page) const {
    return cache + slot * part.token_stride_bytes + page * part.page_gap_bytes;
  }

  INLINE float load_scale(Codec codec) const {
    return is_fp8(codec.cache_format) ? __uint_as_float(load(scale, 4).word[0]) : 1.0f;
  }
};

// A thread's addresses. None depends on memory, so they are worked out while the producer runs.
struct Thread {
  Lane k, v;
  const char* slot;  // Null for a thread past the end.

  INLINE Thread(const RowArgs& args, Codec codec) {
    const uint32_t token = thread_index() / args.token_vectors;
    const uint32_t in_token = thread_index() % args.token_vectors;
    const uint32_t head = in_token / args.head_vectors, column = in_token % args.head_vectors;
    k = Lane(args.k, codec, token, head, column);
    v = Lane(args.v, codec, token, head, column);
    slot = args.slots + token * args.slot_stride_bytes;
    if (thread_index() >= args.num_vectors) slot = nullptr;
  }
};

// A kernel for each index type, named <operation>_<row format>_<cache format>_<bytes of a slot>.
#define ROW_KERNELS(name, operation, ...)                                 \
  KERNEL(name##_4, RowArgs) { operation(args, Codec{__VA_ARGS__, 4}); } \
  KERNEL(name##_8, RowArgs) { operation(args, Codec{__VA_ARGS__, 8}); }

// Reports the bad slot or scale for which a row was skipped. Padding is not a fault.
INLINE void report(const RowArgs& args, Index slot, float k_scale, float v_scale) {
  slot.report(args.num_slots, &args.faults->slot);
  report_scale(is_scale(k_scale) ? v_scale : k_scale, args.faults);
}
