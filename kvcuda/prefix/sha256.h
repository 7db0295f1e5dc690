// SHA-256 with the x86 SHA extensions. A block's key is a digest of about 100 bytes, for which
// hashlib's set-up takes ten times as long as the hashing, and a decode step needs many of them.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifndef __x86_64__

inline bool has_sha_instructions() { return false; }
inline void sha256_digest(const void*, size_t, void*) {}

#else

#include <cpuid.h>
#include <immintrin.h>
#include <math.h>
#include <string.h>

inline bool has_sha_instructions() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & bit_SHA);
}

// FIPS 180-4 defines the constants as the first 32 fractional bits of roots of the first primes.
struct Sha256Constants {
  alignas(16) uint32_t rounds[64];
  uint32_t initial[8];

  Sha256Constants() {
    const auto fraction = [](double root) { return uint32_t((root - floor(root)) * 0x1p32); };
    for (int count = 0, number = 2; count < 64; ++number) {
      bool is_prime = true;
      for (int divisor = 2; divisor < number; ++divisor) is_prime &= number % divisor != 0;
      if (!is_prime) continue;
      if (count < 8) initial[count] = fraction(sqrt(number));
      rounds[count++] = fraction(cbrt(number));
    }
  }
};

static const Sha256Constants kSha256;

// The instructions keep the state's words a to h in two vectors, each with its first word on top.
struct Sha256State {
  __m128i abef, cdgh;
};

__attribute__((target("sha,ssse3"))) inline void sha256_compress(Sha256State& state,
                                                                 const uint8_t* block) {
  const __m128i big_endian = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
  __m128i abef = state.abef, cdgh = state.cdgh, words[16];  // The schedule, four words to a vector.
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) {
    if (i < 4) {
      words[i] = _mm_shuffle_epi8(_mm_loadu_si128((const __m128i*)block + i), big_endian);
    } else {
      const __m128i seven_back = _mm_alignr_epi8(words[i - 1], words[i - 2], 4);
      const __m128i oldest = _mm_sha256msg1_epu32(words[i - 4], words[i - 3]);
      words[i] = _mm_sha256msg2_epu32(_mm_add_epi32(oldest, seven_back), words[i - 1]);
    }
    // Two rounds turn the old abef into cdgh, so the two vectors swap roles and then swap back.
    const __m128i inputs = _mm_add_epi32(words[i], ((const __m128i*)kSha256.rounds)[i]);
    cdgh = _mm_sha256rnds2_epu32(cdgh, abef, inputs);
    abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_srli_si128(inputs, 8));
  }
  state = {_mm_add_epi32(abef, state.abef), _mm_add_epi32(cdgh, state.cdgh)};
}

// Writes 32 bytes. Call it only if has_sha_instructions().
inline void sha256_digest(const void* message, size_t size, void* digest) {
  const uint32_t* h = kSha256.initial;
  Sha256State state = {_mm_set_epi32(h[0], h[1], h[4], h[5]),
                       _mm_set_epi32(h[2], h[3], h[6], h[7])};
  const size_t rest = size % 64, whole = size - rest, tail_size = rest < 56 ? 64 : 128;
  for (size_t at = 0; at < whole; at += 64) sha256_compress(state, (const uint8_t*)message + at);

  uint8_t tail[128] = {};
  const uint64_t bits = __builtin_bswap64(size * 8);
  memcpy(tail, (const uint8_t*)message + whole, rest);
  tail[rest] = 0x80;
  memcpy(tail + tail_size - sizeof bits, &bits, sizeof bits);
  for (size_t at = 0; at < tail_size; at += 64) sha256_compress(state, tail + at);

  uint32_t lanes[8], words[8];
  const int lane_of_word[8] = {3, 2, 7, 6, 1, 0, 5, 4};
  memcpy(lanes, &state, sizeof lanes);
  for (int i = 0; i < 8; ++i) words[i] = __builtin_bswap32(lanes[lane_of_word[i]]);
  memcpy(digest, words, sizeof words);
}

#endif
