// Norm, RoPE, quantisation and store, with each head in the registers of up to 32 lanes. A lane
// holds two quads of it. store_elements.cu takes the heads that are too wide or not aligned.
//
// A small launch lasts as long as one warp takes from the wait to its last store. So that stretch
// is kept short: formats and the number of heads are constants, and it has two trips to memory.
#pragma once

#define ORDERED_LOADS

#include "heads.cuh"

template <int kCount, class Body>
INLINE void repeat(Body body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
}

struct Quads {
  Vector low, high;
};

// Where a lane's quads are in a head, counted in quads. If `split` they are the two sides of its
// PairColumns. Otherwise they are neighbours, and move as one vector, which needs 16-bit rows.
struct QuadColumns {
  uint32_t low, high;
  bool split, active;

  INLINE QuadColumns(const HeadArgs& args, const HeadPart& part, uint32_t lane, bool split)
      : split(split), active(lane * LANE_ELEMENTS < part.width) {
    const PairColumns pairs(args, part, 4 * lane);
    low = split ? pairs.low / 4 : 2 * lane;
    high = split ? pairs.high / 4 : low + 1;
  }
};

// The addresses of a lane's quads, which have `bytes` each.
struct QuadAddresses {
  char *low, *high;
  int bytes;
  bool split;

  INLINE QuadAddresses(const char* head, QuadColumns columns, int bytes)
      : low(const_cast<char*>(head) + columns.low * bytes),
        high(const_cast<char*>(head) + (columns.split ? columns.high : columns.low) * bytes),
        bytes(bytes),
        split(columns.split) {}

  INLINE void advance(int64_t step_bytes) {
    low += step_bytes;
    high += step_bytes;
  }

  INLINE Quads read(bool wanted) const {
    if (!split) {
      const Vector both = load(low, 16, wanted);
      return {{both.word[0], both.word[1]}, {both.word[2], both.word[3]}};
    }
    // A float32 quad takes a second load, so that a run-time format needs no branch.
    const auto quad = [&](const char* at) {
      const Vector first = load(at, 8, wanted), second = load(at + 8, 8, wanted & (bytes == 16));
      return Vector{first.word[0], first.word[1], second.word[0], second.word[1]};
    };
    return {quad(low), quad(high)};
  }

  // `width` is `bytes`, from a caller that knows it as a constant.
  INLINE void write(const Quads& quads, int width, bool wanted, bool streamed = false) const {
    const uint32_t *first = quads.low.word, *second = quads.high.word;
    if (split) {
      save(low, quads.low, width, wanted, streamed);
      save(high, quads.high, width, wanted, streamed);
    } else if (width == 8) {
      save(low, {first[0], first[1], second[0], second[1]}, 16, wanted);
    } else if (width == 4) {
      save(low, {first[0], second[0]}, 8, wanted);
    } else {
      save(low, {first[0] | second[0] << 16}, 4, wanted);
    }
  }
};

// A lane's share of the norm's weight, which serves all its heads.
struct Norm {
  QuadAddresses addresses;
  Quads bits;

  INLINE Norm(const HeadPart& part, QuadColumns columns, uint32_t row_format)
      : addresses(part.weight, columns, part.weight_is_float32 ? 16 : quad_bytes(row_format)) {}

  INLINE void load_weight(const HeadPart& part, QuadColumns columns) {
    bits = addresses.read(columns.active & (part.weight != nullptr));
  }

  template <int kHeads>
  INLINE void apply(const HeadArgs& args, const HeadPart& part, uint32_t format,
                    Quads (&heads)[kHeads]) const {
    float factors[kHeads] = {};
    repeat<kHeads>([&](int head) {
      const Floats low(heads[head].low, format), high(heads[head].high, format);
      Floats::each([&](int i) { factors[head] = fmaf(low.at[i], low.at[i], factors[head]); });
      Floats::each([&](int i) { factors[head] = fmaf(high.at[i], high.at[i], factors[head]); });
    });
    squares_to_factors(args, factors);
    const auto weigh = [&](Vector& quad, float factor, const Vector& weight) {
      const Floats wide(weight, FLOAT32), narrow(weight, format);
      Floats x(quad, format);
      Floats::each([&](int i) {
        x.at[i] = normalised(x.at[i], factor, part.weight_is_float32 ? wide.at[i] : narrow.at[i]);
      });
      quad = x.to(format);
    };
    repeat<kHeads>([&](int head) {
      weigh(heads[head].low, factors[head], bits.low);
      weigh(heads[head].high, factors[head], bits.high);
    });
  }
};

// The angles of a lane's four pairs, which serve all its heads. Each Vector holds two angles.
struct Rope {
  const char *cosines[2], *sines[2];  // At position 0.
  Vector cosine[2], sine[2];
  bool rotates[2];  // Whether the low quad is rotated, and the high one.

  INLINE Rope(const HeadArgs& args, const HeadPart& part, QuadColumns columns) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const uint32_t quad = side ? columns.high : columns.low;
      const uint32_t pair = args.interleaved ? 2 * quad : 4 * columns.low + 2 * side;
      rotates[side] = columns.active & (4 * quad < part.rotated);
      cosines[side] = opaque(args.cos_sin + 4 * pair);
      sines[side] = opaque(cosines[side] + 2 * part.rotated);
    }
  }

  INLINE uint64_t addresses() const { return bits_of(cosines[0], cosines[1], sines[0], sines[1]); }

  // A bad position reads the last row. Nothing is stored for it.
  INLINE void load_angles(const HeadArgs& args, Index position) {
    const uint32_t row = min(position.low, args.num_positions - 1);
    const uint64_t offset = uint64_t{row} * args.cos_sin_stride_bytes;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      cosine[side] = load(cosines[side] + offset, 8, rotates[side]);
      sine[side] = load(sines[side] + offset, 8, rotates[side]);
    }
  }

  // A quad that is not rotated keeps its bits.
  INLINE void apply(bool interleaved, uint32_t format, Quads& x) const {
    Floats low(x.low, format), high(x.high, format);
    const auto turn = [&](int pair, float& a, float& b) {
      const uint32_t c = cosine[pair / 2].word[pair % 2], s = sine[pair / 2].word[pair % 2];
      rotate_pair(a, b, __uint_as_float(c), __uint_as_float(s));
    };
    if (interleaved) {
      Floats::each<2>([&](int i) {
        turn(i / 2, low.at[i], low.at[i + 1]);
        turn(i / 2 + 2, high.at[i], high.at[i + 1]);
      });
    } else {
      Floats::each([&](int i) { turn(i, low.at[i], high.at[i]); });
    }
    const Quads turned = {low.to(format), high.to(format)};
    repeat<4>([&](int i) {
      if (4 * i >= quad_bytes(format)) return;
      x.low.word[i] = choose(rotates[0], turned.low.word[i], x.low.word[i]);
      x.high.word[i] = choose(rotates[1], turned.high.word[i], x.high.word[i]);
    });
  }
};

// Writes a lane's quads as `format` holds them. `scales` is the address of its head's first scale.
INLINE void write_encoded(const HeadArgs& args, QuadColumns columns, const Quads& x,
                          uint32_t row_format, uint32_t format, float static_scale,
                          const QuadAddresses& values, char* scales, bool wanted) {
  const Floats low(x.low, row_format), high(x.high, row_format);
  const float low_largest = largest_magnitude(low), high_largest = largest_magnitude(high);
  const float largest = max_or_nan(low_largest, high_largest);
  if (has_token_scales(format)) {
    const TokenScale scale(max_over_lanes(largest, args.lane_bits), format);
    values.write({scale.codes(low, format), scale.codes(high, format)}, 4, wanted);
    save(scales, {__float_as_uint(scale.value)}, 4, wanted & (columns.low == 0));
  } else if (format == NVFP4) {
    // A group of 16 is one quad from each of four lanes if `split`, or else both quads of two.
    const bool split = columns.split, leads = wanted & (columns.low % 4 == 0);
    const GroupScale first(split ? max_over_lanes<2>(low_largest) : max_over_lanes<1>(largest),
                           static_scale);
    const GroupScale second =
        split ? GroupScale(max_over_lanes<2>(high_largest), static_scale) : first;
    values.write({first.codes(low), second.codes(high)}, 2, wanted);
    save(scales + columns.low / 4, {first.code}, 1, leads);
    if (split) save(scales + columns.high / 4, {second.code}, 1, leads);
  } else {
    const Quads converted = {encode(low, format, static_scale), encode(high, format, static_scale)};
    values.write(converted, CONVERT_WIDTH * element_bytes(format), wanted);
  }
}

// A lane takes `kHeads` heads. Without `rotates`, the call is a plain store.
template <int kHeads>
INLINE void store_heads(const HeadArgs& args, bool rotates, uint32_t row_format,
                        uint32_t cache_format, bool may_normalise = true) {
  // A plain store works out its addresses while its producer runs. A rotation starts only as its
  // producer ends, so it loads the position first, and works out its addresses during that load.
  const Share share(args, kHeads);
  Index position;
  if (rotates) {
    if (share.token >= args.num_tokens) return;
    wait_for_producer();
    position = Index(args.positions, share.token);
  }
  const HeadPart& part = args.parts[share.kind];
  const bool is_query = rotates && share.kind == QUERIES;
  const QuadColumns columns(args, part, share.lane, rotates);
  QuadAddresses row(share.row(part), columns, quad_bytes(row_format));
  QuadAddresses values(share.in_first_slot(part.values), columns,
                       quad_bytes(is_query || cache_format == RAW ? row_format : cache_format));
  char* scales = share.in_first_slot(part.scales);
  Norm norm(part, columns, row_format);
  Rope rope(args, part, columns);
  const char* slot = address_of(args.slots, share.token);
  const auto has_head = [&](uint32_t i) -> bool {
    return columns.active & (share.nth_head(i) < part.heads);
  };
  if (!rotates) {
    EXIT_IF_NULL(share.token < args.num_tokens ? bits_of(slot, row.low, row.high) : 0);
    wait_for_producer();
    release_consumer();
    position = Index(args.slots, slot);  // With no positions, the slot stands in for one.
  }

  // The first trip to memory fetches all but the angles, which need the position.
  Quads heads[kHeads];
  repeat<kHeads>([&](int i) {
    heads[i] = row.read(has_head(i));
    row.advance(share.head_step * part.row_head_stride_bytes);
  });
  const Destination to = {position, rotates ? Index(args.slots, slot) : position};
  StaticScales static_scales[kHeads];
  if (has_static_scale(cache_format)) {
    repeat<kHeads>([&](int i) {
      static_scales[i] = StaticScales(args, share.nth_head(i), !is_query & has_head(i));
    });
  }
  if (rotates) {
    if (may_normalise) norm.load_weight(part, columns);
    // This exit is never taken. It keeps ptxas from moving loads to the second trip.
    EXIT_IF_NULL(rope.addresses() | args.num_positions);
    rope.load_angles(args, to.position);
  }

  // Work that needs no angle goes here, while the angles load.
  if (!in_whole_warp(to.is_wanted(args))) return to.report(args);
  values.advance(slot_offset(part.values, is_query ? share.token : to.slot.low, to.page(args)));
  scales += slot_offset(part.scales, to.slot.low, to.page(args));
  // Each step rounds to the rows' format, as separate kernels would.
  if (rotates && may_normalise && part.weight) norm.apply(args, part, row_format, heads);
  if (rotates && part.rotated) {
    if (args.interleaved) repeat<kHeads>([&](int i) { rope.apply(true, row_format, heads[i]); });
    else repeat<kHeads>([&](int i) { rope.apply(false, row_format, heads[i]); });
  }

  const auto write = [&](uint32_t format) {
    repeat<kHeads>([&](int i) {
      if (format == RAW) {
        // Only launches too large for the caches take four heads, and streaming helps those.
        values.write(heads[i], quad_bytes(row_format), has_head(i), kHeads == 4);
      } else {
        const float scale = has_static_scale(format) ? static_scales[i].of(share.kind) : 1;
        write_encoded(args, columns, heads[i], row_format, format, scale, values, scales,
                      has_head(i) & is_scale(scale));
        if (has_head(i)) report_scale(scale, args.faults);
      }
      values.advance(share.head_step * part.values.head_stride_bytes);
      scales += share.head_step * part.scales.head_stride_bytes;
    });
  };
  if (is_query && cache_format != RAW) write(RAW);
  else write(cache_format);
}

// A kernel for each number of heads that a lane can take.
#define HEAD_KERNELS(name, ...)                                     \
  KERNEL(name##_1, HeadArgs) { store_heads<1>(args, __VA_ARGS__); } \
  KERNEL(name##_2, HeadArgs) { store_heads<2>(args, __VA_ARGS__); } \
  KERNEL(name##_4, HeadArgs) { store_heads<4>(args, __VA_ARGS__); }
