// What store and gather share: a thread moves one vector of K and the same vector of V.
#pragma once

#include "convert.cuh"

// What a vector holds, on the caller's side and in the cache. A kernel that passes constants is
// specialised for them; one that passes its arguments takes anything.
struct Codec {
  uint32_t elements, row_format, cache_format;

  INLINE int row_bytes() const { return elements * element_bytes(row_format); }
  INLINE int cache_bytes() const { return elements * element_bytes(cache_format); }
};

INLINE Codec any_codec(const RowArgs& args) {
  return {args.vector_elements, args.row_format, args.cache_format};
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

// A thread's addresses. Constructing it waits for the producer: nothing here depends on memory, so
// it is all worked out while the producer still runs.
struct Thread {
  Lane k, v;
  const char* slot;

  INLINE Thread(const RowArgs& args, Codec codec) {
    const uint32_t token = thread_index() / args.token_vectors;
    const uint32_t in_token = thread_index() % args.token_vectors;
    const uint32_t head = in_token / args.head_vectors, column = in_token % args.head_vectors;
    k = Lane(args.k, codec, token, head, column);
    v = Lane(args.v, codec, token, head, column);
    slot = args.slots + token * args.slot_stride_bytes;
    finish_addresses(slot, k.row, v.row, k.cache, v.cache);
    if (is_fp8(codec.cache_format)) finish_addresses(k.scale, v.scale);
    wait_for_producer();
    release_consumer();  // Sooner, or after the loads, is slower.
  }
};

INLINE bool is_scale(float scale) { return (scale >= MIN_SCALE) & (scale <= MAX_SCALE); }

// Says why a row was skipped, unless it is padding.
INLINE void report(const RowArgs& args, Index slot, float k_scale, float v_scale) {
  slot.report(args.num_slots, &args.faults->slot);
  const float suspect = is_scale(k_scale) ? v_scale : k_scale;
  if (!is_scale(suspect)) args.faults->scale = int64_t{1} << 32 | __float_as_uint(suspect);
}
