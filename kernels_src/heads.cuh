// What the kernels that work on whole heads share. A warp takes some heads of one token, all of Q,
// of K or of V. The warps of a thread block take the same heads of different tokens, so the
// compiler can tell that they all branch alike, and keeps their strides out of registers.
#pragma once

#include "quantise.cuh"

// Tells the compiler that rows have one of three formats, so that it drops the others' code.
INLINE uint32_t wide_format(uint32_t format) {
  return format == FLOAT32 ? FLOAT32 : format == FLOAT16 ? FLOAT16 : BFLOAT16;
}

// A thread's share of the work: `lane_heads` heads from `head` on, `head_step` apart. The caller
// skips any that are past the part's last head.
struct Share {
  uint32_t token, kind, head, head_step;
  uint32_t lane;  // Among the lanes of its head.

  INLINE Share(const HeadArgs& args, uint32_t lane_heads) {
    const uint32_t in_token = blockIdx.x % args.token_warps, in_warp = threadIdx.x % WARP_LANES;
    const uint32_t first_key = args.first_warps[KEYS], first_value = args.first_warps[VALUES];
    token = blockIdx.x / args.token_warps * BLOCK_TOKENS + threadIdx.x / WARP_LANES;
    kind = in_token >= first_value ? VALUES : in_token >= first_key ? KEYS : QUERIES;
    const uint32_t first = kind == VALUES ? first_value : kind == KEYS ? first_key : 0;
    head_step = WARP_LANES >> args.lane_bits;
    head = (in_token - first) * head_step * lane_heads + (in_warp >> args.lane_bits);
    lane = in_warp & ((1u << args.lane_bits) - 1);
  }

  INLINE uint32_t nth_head(uint32_t i) const { return head + i * head_step; }

  INLINE char* row(const HeadPart& part) const {
    return part.rows + token * part.row_token_stride_bytes + head * part.row_head_stride_bytes;
  }

  INLINE char* in_first_slot(const Pages& pages) const {
    return pages.base + head * pages.head_stride_bytes;
  }
};

INLINE int64_t slot_offset(const Pages& pages, uint32_t slot, uint32_t page) {
  return slot * pages.token_stride_bytes + page * pages.page_gap_bytes;
}

// A token's slot and position, and whether they allow it to be stored.
struct Destination {
  Index position, slot;

  INLINE uint32_t page(const HeadArgs& args) const { return slot.low / args.block_size; }

  INLINE bool has_slot(const HeadArgs& args) const {
    return slot.below(args.num_slots) & (page(args) != args.null_block);
  }

  INLINE bool is_wanted(const HeadArgs& args) const {
    return has_slot(args) & position.below(args.num_positions);
  }

  // Reports the bad slot or position of a skipped token. Padding may have any position.
  INLINE void report(const HeadArgs& args) const {
    slot.report(args.num_slots, &args.faults->slot);
    if (has_slot(args)) args.faults->position = position.value();
  }

  INLINE const char* cosines(const HeadArgs& args) const {
    return args.cos_sin + uint64_t{position.low} * args.cos_sin_stride_bytes;
  }
};

// A head's static scales. As in a plain store, a bad one of K or of V skips both.
struct StaticScales {
  float k = 1, v = 1;

  INLINE StaticScales() {}

  INLINE StaticScales(const HeadArgs& args, uint32_t head, bool wanted) {
    const auto read = [&](const HeadPart& part) {
      const float* address = part.static_scales + head * part.static_scale_stride;
      return __uint_as_float(load(address, 4, wanted).word[0]);
    };
    k = read(args.parts[KEYS]);
    v = read(args.parts[VALUES]);
  }

  // The scale of `kind`. If the other scale is bad, returns that one, so that both parts skip.
  INLINE float of(uint32_t kind) const {
    const float own = kind == KEYS ? k : v, other = kind == KEYS ? v : k;
    return is_scale(other) ? own : other;
  }
};

// Combines each of `x` over 2^bits neighbouring lanes, all of which get the same result.
// A needless exchange costs less than a branch around it, so there are always `kMaxBits` of them.
template <int kMaxBits = WARP_BITS, int kCount, class Combine>
INLINE void reduce(float (&x)[kCount], uint32_t bits, Combine combine) {
#pragma unroll
  for (uint32_t bit = 0; bit < kMaxBits; ++bit) {
#pragma unroll
    for (float& each : x) {
      const float other = exchange(each, 1 << bit);
      each = bit < bits ? combine(each, other) : each;
    }
  }
}

template <int kMaxBits = WARP_BITS>
INLINE float max_over_lanes(float own, uint32_t bits = kMaxBits) {
  float x[] = {own};
  reduce<kMaxBits>(x, bits, [](float a, float b) { return max_or_nan(a, b); });
  return x[0];
}

// A head is cut into pairs of a low and a high element, and a lane holds four neighbouring pairs.
// In NeoX's style these are the pairs that rotate together, so rotation needs no other lane. The
// rest of the head, or all of it in the interleaved style, is cut in halves.
struct PairColumns {
  uint32_t low, high;

  INLINE PairColumns(const HeadArgs& args, const HeadPart& part, uint32_t pair) {
    const uint32_t neox_pairs = args.interleaved ? 0 : part.rotated / 2;
    low = pair < neox_pairs ? pair : neox_pairs + pair;
    high = pair < neox_pairs ? pair + neox_pairs : pair + part.width / 2;
  }
};

// Turns a lane's sums of squares into the RMS norm's factors, for several heads side by side. A
// lane adds its low elements and then its high ones in every kernel, so a result does not depend on
// which kernel the layout allows.
template <int kHeads>
INLINE void squares_to_factors(const HeadArgs& args, float (&x)[kHeads]) {
  reduce(x, args.lane_bits, [](float a, float b) { return a + b; });
#pragma unroll
  for (float& each : x) each = rsqrtf(fmaf(each, args.inverse_width, args.eps));
}

INLINE float normalised(float x, float factor, float weight) {
  return __fmul_rn(__fmul_rn(x, factor), weight);
}

INLINE void rotate_pair(float& a, float& b, float cosine, float sine) {
  const float first = fmaf(a, cosine, -__fmul_rn(b, sine));
  b = fmaf(b, cosine, __fmul_rn(a, sine));
  a = first;
}
