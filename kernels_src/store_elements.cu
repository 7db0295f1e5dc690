// What store_heads.cuh does, for a head of any size and alignment, with the same results. A warp
// holds one head in shared memory, and moves it an element at a time.
#include "heads.cuh"

// A head in shared memory. It is held in the rows' format, so every `set` rounds as a separate
// kernel would, and an element that is never set keeps its bits.
struct HeldHead {
  uint32_t* bits;
  uint32_t format, width, lane;

  INLINE float operator[](uint32_t column) const { return Floats({bits[column]}, format).at[0]; }

  INLINE void set(uint32_t column, float value) const {
    bits[column] = Floats({__float_as_uint(value)}, FLOAT32).to(format).word[0];
  }

  // Calls `body` for this lane's share of the numbers below `count`, and then waits for the warp.
  template <class Body>
  INLINE void spread(uint32_t count, Body body) const {
#pragma unroll 1
    for (uint32_t i = lane; i < count; i += WARP_LANES) body(i);
    __syncwarp();
  }
};

INLINE Vector load_element(const char* row, uint32_t column, uint32_t format) {
  return format == FLOAT32 ? load(row + 4 * column, 4) : load(row + 2 * column, 2);
}

INLINE void normalise(const HeadArgs& args, const HeadPart& part, const HeldHead& head) {
  float squares = 0;
  head.spread((head.width + LANE_ELEMENTS - 1) / LANE_ELEMENTS, [&](uint32_t lane) {
#pragma unroll 1
    for (uint32_t i = 0; i < LANE_ELEMENTS; ++i) {
      const uint32_t pair = 4 * lane + i % 4;
      const PairColumns columns(args, part, pair);
      const float x = pair < head.width / 2 ? head[i < 4 ? columns.low : columns.high] : 0;
      squares = fmaf(x, x, squares);
    }
  });
  float factor[] = {squares};
  squares_to_factors(args, factor);
  const uint32_t format = part.weight_is_float32 ? FLOAT32 : head.format;
  head.spread(head.width, [&](uint32_t column) {
    const float weight = Floats(load_element(part.weight, column, format), format).at[0];
    head.set(column, normalised(head[column], factor[0], weight));
  });
}

INLINE void rotate(const HeadArgs& args, uint32_t pairs, const char* angles, const HeldHead& head) {
  head.spread(pairs, [&](uint32_t pair) {
    const uint32_t first = args.interleaved ? 2 * pair : pair;
    const uint32_t second = first + (args.interleaved ? 1 : pairs);
    const auto angle = [&](uint32_t i) { return __uint_as_float(load(angles + 4 * i, 4).word[0]); };
    float a = head[first], b = head[second];
    rotate_pair(a, b, angle(pair), angle(pairs + pair));
    head.set(first, a);
    head.set(second, b);
  });
}

INLINE void write_nvfp4(const HeldHead& head, float static_scale, char* values, char* scales) {
  head.spread(head.width / 2, [&](uint32_t byte) {
    const uint32_t group = 2 * byte / NVFP4_GROUP;
    float largest = 0;
#pragma unroll 1
    for (uint32_t i = 0; i < NVFP4_GROUP; ++i) {
      largest = max_or_nan(largest, fabsf(head[group * NVFP4_GROUP + i]));
    }
    const GroupScale scale(largest, static_scale);
    Floats pair;
    pair.at[0] = head[2 * byte];
    pair.at[1] = head[2 * byte + 1];
    save(values + byte, scale.codes(pair), 1);
    save(scales + group, {scale.code}, 1, 2 * byte % NVFP4_GROUP == 0);
  });
}

INLINE void write_with_token_scale(const HeadArgs& args, const HeldHead& head, char* values,
                                   char* scales) {
  float largest = 0;
  head.spread(head.width, [&](uint32_t i) { largest = max_or_nan(largest, fabsf(head[i])); });
  const TokenScale scale(max_over_lanes(largest, args.lane_bits), args.cache_format);
  head.spread(head.width, [&](uint32_t i) {
    save(values + i, scale.codes(Floats({head.bits[i]}, head.format), args.cache_format), 1);
  });
  save(scales, {__float_as_uint(scale.value)}, 4, head.lane == 0);
}

KERNEL(store_elements, HeadArgs) {
  __shared__ uint32_t held[BLOCK_TOKENS][MAX_HEAD_DIM];
  const Share share(args, 1);
  if (share.token >= args.num_tokens) return;
  const HeadPart& part = args.parts[share.kind];
  const uint32_t format = share.kind == QUERIES ? RAW : args.cache_format;
  wait_for_producer();

  const Destination to = {{args.positions, share.token}, {args.slots, share.token}};
  const StaticScales static_scales(args, share.head, has_static_scale(format));
  const float static_scale = has_static_scale(format) ? static_scales.of(share.kind) : 1;
  report_scale(static_scale, args.faults);
  if (!to.is_wanted(args)) return to.report(args);
  if (!is_scale(static_scale)) return;

  const HeldHead head = {held[threadIdx.x / WARP_LANES], wide_format(args.row_format), part.width,
                         share.lane};
  head.spread(head.width, [&](uint32_t column) {
    head.bits[column] = load_element(share.row(part), column, head.format).word[0];
  });
  if (part.weight) normalise(args, part, head);
  rotate(args, part.rotated / 2, to.cosines(args), head);

  const uint32_t slot = share.kind == QUERIES ? share.token : to.slot.low;
  char* values = share.in_first_slot(part.values) + slot_offset(part.values, slot, to.page(args));
  char* scales = share.in_first_slot(part.scales) + slot_offset(part.scales, slot, to.page(args));
  if (format == NVFP4) return write_nvfp4(head, static_scale, values, scales);
  if (has_token_scales(format)) return write_with_token_scale(args, head, values, scales);
  const int bytes = element_bytes(format == RAW ? head.format : format);
  head.spread(head.width, [&](uint32_t i) {
    save(values + i * bytes, encode({head.bits[i]}, head.format, format, static_scale), bytes);
  });
}
