// What a transfer session adds to the kernels that stage blocks: it blanks the tokens past the
// request's end, and sums the KV as it leaves the sender's cache or enters the receiver's.
//
// The checksum is a sum of 32-bit words, each times an odd factor that depends on the parcel's seed
// and the word's place in the parcel. Words may be added in any order, and a word's bytes one by
// one. So both ends get the same number, whatever their layouts and vector widths, packed or not.
#pragma once

#include "platform.cuh"

INLINE uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x2c1b3c6du;
  return x ^ x >> 15;
}

// One thread's share of a page's checksum. Offsets count bytes as the page lies outside the GPU.
struct PageChecksum {
  uint32_t key, kept_bytes;
  uint64_t sum = 0;

  INLINE PageChecksum(const StageBlocksArgs& args, const Plane& plane) {
    const ParcelArgs& parcel = args.parcel;
    const uint32_t piece = parcel.first_piece + blockIdx.x;
    key = scramble(scramble(scramble(parcel.seed) + piece) + parcel.first_plane + blockIdx.y);
    kept_bytes = plane.page_vectors * args.vector_bytes;
    if (piece != parcel.short_piece) return;
    kept_bytes = kept_bytes / args.piece_tokens * parcel.short_tokens;
  }

  // Zeroes the vector's bytes that lie past the request's end.
  INLINE void blank(Vector& v, uint32_t offset) const {
    if (offset + sizeof(Vector) <= kept_bytes) return;
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      const uint32_t first = offset + 4 * i, kept = first < kept_bytes ? kept_bytes - first : 0;
      if (kept < 4) v.word[i] &= (1u << 8 * kept) - 1;
    }
  }

  // A vector of under 16 bytes is padded with zeros, which add nothing.
  INLINE void add(const Vector& v, uint32_t offset) {
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      const uint32_t factor = scramble((offset / 4 + i) * 0x9e3779b1u ^ key) | 1;
      sum += uint64_t{i ? v.word[i] : v.word[0] << offset % 4 * 8} * factor;
    }
  }
};
