// stage_blocks for packed bfloat16. A thread block takes one tile of a page, and a thread takes
// groups of 8 values. docs/internals/formats.md has the format.
//
// These kernels run while the link copies, so their speed matters less than the time that the
// driver takes to compile them. So they are kept short: one kernel serves every vector width.
#include "pages.cuh"
#include "parcels.cuh"

#define FOR_EACH_GROUP(i) _Pragma("unroll") for (int i = 0; i < TILE_UNROLL; ++i)
#define FOR_EACH_VALUE(j) _Pragma("unroll") for (int j = 0; j < 8; ++j)

constexpr uint32_t ZERO_CODE = 15;  // Lower codes count down from the tile's top exponent.
constexpr uint32_t FIXED_HEAD_BYTES = 8;
constexpr uint32_t RAW_FLAG = 1 << 8;

struct Tile {
  const Plane plane;
  const int bytes;
  char *page, *head, *codes, *rests;
  uint32_t first, num_values, num_groups, head_bytes;  // Groups include the padding.

  INLINE explicit Tile(const StageBlocksArgs& args)
      : plane(args.planes[blockIdx.y]), bytes(args.vector_bytes) {
    const uint32_t page_values = plane.page_vectors * (bytes / 2);
    first = blockIdx.z * TILE_VALUES;
    const uint32_t left = first < page_values ? page_values - first : 0;
    num_values = left < TILE_VALUES ? left : TILE_VALUES;
    num_groups = padded_values(num_values) / 8;
    head_bytes = tile_head_bytes(num_values);
    page = staged_page(args, plane);
    head = args.staging + blockIdx.x * args.staged_block_bytes +
           (plane.packed_offset_bytes - args.first_offset_bytes) + packed_body_bytes(first);
    codes = head + head_bytes;
    rests = codes + num_groups * 4;
  }

  INLINE uint32_t max_exceptions() const { return (head_bytes - FIXED_HEAD_BYTES) / 2; }

  INLINE uint32_t offset_of(uint32_t group) const { return (first + group * 8) * 2; }

  INLINE char* address(uint32_t value) const {
    const uint32_t byte = (first + value) * 2, vector = byte >> (__ffs(bytes) - 1);
    const uint32_t run = vector / plane.run_vectors;
    return page + run / plane.heads * plane.token_stride_bytes +
           run % plane.heads * plane.head_stride_bytes + vector % plane.run_vectors * bytes +
           (byte & (bytes - 1));
  }

  // Padding reads as zeros. Without whole vectors, values are shifted in and out one by one.
  INLINE Vector read(uint32_t group) const {
    if (bytes == 16) return load(address(group * 8), 16, group * 8 < num_values);
    Vector v = {};
#pragma unroll 1
    for (uint32_t value = group * 8; value < group * 8 + 8; ++value) {
      v = shift_in(v, load(address(value), 2, value < num_values).word[0]);
    }
    return v;
  }

  INLINE void write(uint32_t group, Vector v) const {
    if (bytes == 16) return save(address(group * 8), v, 16, group * 8 < num_values);
#pragma unroll 1
    for (uint32_t value = group * 8; value < group * 8 + 8; ++value, v = shift_in(v, 0)) {
      save(address(value), v, 2, value < num_values);
    }
  }

  static INLINE Vector shift_in(Vector v, uint32_t value) {
    const uint32_t* w = v.word;
    return {{w[0] >> 16 | w[1] << 16, w[1] >> 16 | w[2] << 16, w[2] >> 16 | w[3] << 16,
             w[3] >> 16 | value << 16}};
  }
};

INLINE uint32_t group_of(int i) { return threadIdx.x + i * blockDim.x; }

INLINE uint32_t exponent_of(Vector v, int j) { return v.word[j / 2] >> (j % 2 * 16 + 7) & 255; }

INLINE uint32_t nibble(uint32_t word, int j) { return word >> j * 4 & 15; }

INLINE Vector one_word(uint32_t word) { return {{word}}; }

// The "rests" of two values: a byte each, of the sign and the mantissa.
INLINE uint32_t rests_of(uint32_t pair) {
  const uint32_t spread = (pair & 0x007f007f) | (pair >> 8 & 0x00800080);
  return (spread | spread >> 8) & 0xffff;
}

KERNEL(pack_blocks, StageBlocksArgs) {
  __shared__ uint32_t top, num_exceptions, spill_offset;
  __shared__ uint16_t exceptions[TILE_VALUES / 64];
  const Tile tile(args);
  if (!tile.num_values) return;

  Vector values[TILE_UNROLL];
  FOR_EACH_GROUP(i) values[i] = tile.read(group_of(i));
  if (args.parcel.sum) {
    PageChecksum checksum(args, tile.plane);
    FOR_EACH_GROUP(i) {
      checksum.blank(values[i], tile.offset_of(group_of(i)));
      checksum.add(values[i], tile.offset_of(group_of(i)));
    }
    add_to_total(args.parcel.sum, checksum.sum);
  }
  if (threadIdx.x == 0) top = num_exceptions = spill_offset = 0;
  uint32_t largest = 0;
  FOR_EACH_GROUP(i) FOR_EACH_VALUE(j) largest = max(largest, exponent_of(values[i], j));
  __syncthreads();
  atomicMax(&top, largest);
  __syncthreads();

  largest = top;
  // A nibble for each value: the halves of its exponent, its code, and 1 if it is an exception.
  // `own` counts this thread's exceptions.
  uint32_t lows[TILE_UNROLL], highs[TILE_UNROLL], codes[TILE_UNROLL], missed[TILE_UNROLL], own = 0;
  FOR_EACH_GROUP(i) {
    lows[i] = highs[i] = codes[i] = missed[i] = 0;
    Vector v = values[i];
#pragma unroll 1
    for (int shift = 0; shift < 32; shift += 4, v = Tile::shift_in(v, 0)) {
      const uint32_t e = exponent_of(v, 0), misses = e && largest - e >= ZERO_CODE;
      lows[i] |= (e & 15) << shift;
      highs[i] |= e >> 4 << shift;
      codes[i] |= (misses ? e & 15 : e ? largest - e : ZERO_CODE) << shift;
      missed[i] |= misses << shift;
      own += misses;
    }
  }
  uint32_t at = own ? atomicAdd(&num_exceptions, own) : 0;
  if (own && at + own <= tile.max_exceptions()) {
    FOR_EACH_GROUP(i) {
#pragma unroll 1
      for (int j = 0; j < 8; ++j) {
        const uint32_t entry = (group_of(i) * 8 + j) << 4 | nibble(highs[i], j);
        if (nibble(missed[i], j)) exceptions[at++] = entry;
      }
    }
  }
  __syncthreads();

  const bool raw = num_exceptions > tile.max_exceptions();
  const uint32_t listed = raw ? 0 : num_exceptions, owner = blockIdx.x * args.spill_step;
  char* spill = nullptr;
  if (raw) {
    if (threadIdx.x == 0) spill_offset = atomicAdd(&args.spilled[owner], tile.num_groups * 4);
    spill = args.spills[owner].address;
    __syncthreads();
    spill += spill_offset;
  }

  FOR_EACH_GROUP(i) {
    const uint32_t group = group_of(i), *w = values[i].word;
    const Vector rests = {
        {rests_of(w[0]) | rests_of(w[1]) << 16, rests_of(w[2]) | rests_of(w[3]) << 16}};
    save(tile.codes + group * 4, one_word(raw ? lows[i] : codes[i]), 4, group < tile.num_groups);
    save(tile.rests + group * 8, rests, 8, group < tile.num_groups);
    save(spill + group * 4, one_word(highs[i]), 4, raw && group < tile.num_groups);
  }

  // Unused entries are zeroed, or they would carry other blocks' bytes to a disk or a peer.
  const auto entry = [&](uint32_t index) -> uint32_t {
    return index < listed ? exceptions[index] : 0;
  };
  uint32_t word = threadIdx.x ? spill_offset : largest | raw * RAW_FLAG | listed << 16;
  if (threadIdx.x >= 2) word = entry(threadIdx.x * 2 - 4) | entry(threadIdx.x * 2 - 3) << 16;
  save(tile.head + threadIdx.x * 4, one_word(word), 4, threadIdx.x * 4 < tile.head_bytes);
}

// The tile may be damaged or hostile. Its count and its offset are checked, and nothing else in it
// decides an address.
KERNEL(unpack_blocks, StageBlocksArgs) {
  const Tile tile(args);
  if (!tile.num_values) return;

  const Vector head = load(tile.head, FIXED_HEAD_BYTES);
  const uint32_t top = head.word[0] & 255, offset = head.word[1] & ~3u;
  const bool raw = head.word[0] & RAW_FLAG;
  Spill spill = {};
  if (raw) spill = args.spills[blockIdx.x * args.spill_step];

  // `whole` marks the values whose code is the low half of their exponent. `highs` has the rest.
  uint32_t codes[TILE_UNROLL], highs[TILE_UNROLL], whole[TILE_UNROLL];
  Vector rests[TILE_UNROLL];
  FOR_EACH_GROUP(i) {
    const uint32_t group = group_of(i), present = group < tile.num_groups;
    const int64_t at = int64_t{offset} + group * 4;
    codes[i] = load(tile.codes + group * 4, 4, present).word[0];
    rests[i] = load(tile.rests + group * 8, 8, present);
    highs[i] = load(spill.address + at, 4, present && at + 4 <= spill.nbytes).word[0];
    whole[i] = raw ? ~0u : 0;
  }

  const uint32_t listed = min(head.word[0] >> 16, tile.max_exceptions());
#pragma unroll 1
  for (uint32_t index = 0; index < listed; ++index) {
    const uint32_t entry = load(tile.head + FIXED_HEAD_BYTES + index * 2, 2).word[0];
    const uint32_t shift = (entry >> 4) % 8 * 4;
    FOR_EACH_GROUP(i) {
      const uint32_t mask = (entry >> 4) / 8 == group_of(i) ? 15u << shift : 0;
      whole[i] |= mask;
      highs[i] |= entry << shift & mask;
    }
  }

  PageChecksum checksum(args, tile.plane);
  FOR_EACH_GROUP(i) {
    Vector v = {};
    const uint64_t bytes = uint64_t{rests[i].word[1]} << 32 | rests[i].word[0];
#pragma unroll 1
    for (int j = 0; j < 8; ++j) {
      const uint32_t code = nibble(codes[i], j), rest = bytes >> j * 8;
      const uint32_t e = nibble(whole[i], j)  ? nibble(highs[i], j) << 4 | code
                         : code == ZERO_CODE ? 0
                                             : (top - code) & 255;
      v = Tile::shift_in(v, (rest & 128) << 8 | e << 7 | (rest & 127));
    }
    if (args.parcel.sum) {
      checksum.blank(v, tile.offset_of(group_of(i)));  // The padding too.
      if (group_of(i) < tile.num_groups) checksum.add(v, tile.offset_of(group_of(i)));
    }
    tile.write(group_of(i), v);
  }
  if (args.parcel.sum) add_to_total(args.parcel.sum, checksum.sum);
}
