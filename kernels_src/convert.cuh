// Conversion between float formats, through float32, rounding to nearest even.
#pragma once

#include "platform.cuh"

INLINE int element_bytes(uint32_t format) {
  return format == FLOAT32 ? 4 : format == FLOAT16 || format == BFLOAT16 ? 2 : 1;
}

INLINE bool is_fp8(uint32_t format) { return format == E4M3 || format == E5M2; }

// Rounds to a format of `kBits` bits. Magnitudes stop at `kTop`: the code of infinity, or of the
// largest number where the format saturates. NaN becomes all ones, as it does in hardware.
template <int kBits, int kMantissa, uint32_t kTop>
INLINE uint32_t narrow(float x) {
  constexpr int kBias = (1 << (kBits - kMantissa - 2)) - 1;
  constexpr int kDropped = 23 - kMantissa;
  const uint32_t magnitude = __float_as_uint(x) & 0x7fffffff;
  if (magnitude > 0x7f800000) return (1u << (kBits - 1)) - 1;
  uint32_t code;
  if (magnitude < (128u - kBias) << 23) {
    // Subnormal. Adding a number whose last place is the format's step lets the adder round.
    constexpr uint32_t kAnchor = (128u - kBias + kDropped) << 23;
    code = __float_as_uint(__uint_as_float(magnitude) + __uint_as_float(kAnchor)) - kAnchor;
  } else {
    const uint32_t half = (1u << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1);
    code = (magnitude - ((127u - kBias) << 23) + half) >> kDropped;
  }
  return (code < kTop ? code : kTop) | __float_as_uint(x) >> 31 << (kBits - 1);
}

// The inverse of `narrow`, for finite codes. Shifted into a float32, a code has its value but for
// the exponent's bias, which one multiplication corrects.
template <int kBits, int kMantissa>
INLINE float widen_finite(uint32_t code) {
  constexpr int kBias = (1 << (kBits - kMantissa - 2)) - 1;
  const uint32_t sign = code >> (kBits - 1) << 31;
  const uint32_t magnitude = (code & ((1u << (kBits - 1)) - 1)) << (23 - kMantissa);
  return __uint_as_float(sign | magnitude) * __uint_as_float((254u - kBias) << 23);
}

INLINE float widen_float16(uint32_t code) {
#ifdef __CUDA_ARCH__
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(static_cast<uint16_t>(code)));
  return x;
#else
  if ((code & 0x7c00) != 0x7c00) return widen_finite<16, 10>(code);
  return __uint_as_float(code >> 15 << 31 | 0x7f800000 | (code & 0x3ff) << 13);
#endif
}

INLINE float widen_e4m3(uint32_t code) {
  return (code & 0x7f) == 0x7f ? __uint_as_float(0x7fffffff) : widen_finite<8, 3>(code);
}

// Two values side by side, `low` first in memory, which is how the hardware converts them.
INLINE uint32_t narrow_pair(float low, float high, uint32_t format) {
#ifdef __CUDA_ARCH__
  uint32_t pair;
  if (format == FLOAT16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  if (format == BFLOAT16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
#else
  if (format == FLOAT16) return narrow<16, 10, 0x7c00>(low) | narrow<16, 10, 0x7c00>(high) << 16;
  if (format == BFLOAT16) return narrow<16, 7, 0x7f80>(low) | narrow<16, 7, 0x7f80>(high) << 16;
#endif
#if __CUDA_ARCH__ >= 890
  uint16_t bytes;
  if (format == E4M3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  }
  return bytes;
#else
  if (format == E4M3) return narrow<8, 3, 0x7e>(low) | narrow<8, 3, 0x7e>(high) << 8;
  return narrow<8, 2, 0x7b>(low) | narrow<8, 2, 0x7b>(high) << 8;
#endif
}

// The fast paths of rcp.rn and div.rn, which give IEEE results wherever no step comes near
// underflow. The instructions themselves would add a branch to a slow path, and div.rn would refine
// the reciprocal anew for each element. An infinite divisor gives 0 or NaN.
#ifdef __CUDA_ARCH__
INLINE float reciprocal(float divisor) {
  float rough;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(rough) : "f"(divisor));
  return fmaf(fmaf(-divisor, rough, 1.0f), rough, rough);
}

// The signs are arranged so that -0 stays -0.
INLINE float quotient(float x, float divisor, float inverse) {
  const float rough = x * inverse, exact = fmaf(-fmaf(rough, divisor, -x), inverse, rough);
  return fabsf(rough) < 0x1p126f ? exact : rough;  // Refining an infinity would give NaN.
}
#else
INLINE float reciprocal(float divisor) { return 1 / divisor; }
INLINE float quotient(float x, float divisor, float) { return x / divisor; }
#endif

// The elements of one vector, as float32.
struct Floats {
  float at[CONVERT_WIDTH];

  INLINE Floats() : at{} {}

  INLINE Floats(const Vector& v, uint32_t format) {
    if (format == FLOAT32) {
      each([&](int i) { at[i] = __uint_as_float(v.word[i]); });
    } else if (format == FLOAT16) {
      each([&](int i) { at[i] = widen_float16(v.word[i / 2] >> i % 2 * 16 & 0xffff); });
    } else if (format == BFLOAT16) {
      each([&](int i) { at[i] = __uint_as_float(v.word[i / 2] >> i % 2 * 16 << 16); });
    } else if (format == E4M3) {
      each([&](int i) { at[i] = widen_e4m3(v.word[0] >> i * 8 & 0xff); });
    } else {  // e5m2 is the upper byte of a float16.
      each([&](int i) { at[i] = widen_float16((v.word[0] >> i * 8 & 0xff) << 8); });
    }
  }

  INLINE Vector to(uint32_t format) const {
    Vector v = {};
    if (format == FLOAT32) {
      each([&](int i) { v.word[i] = __float_as_uint(at[i]); });
    } else if (is_fp8(format)) {
      each<2>([&](int i) { v.word[0] |= narrow_pair(at[i], at[i + 1], format) << i * 8; });
    } else {
      each<2>([&](int i) { v.word[i / 2] = narrow_pair(at[i], at[i + 1], format); });
    }
    return v;
  }

  INLINE void multiply(float scale) {
    each([&](int i) { at[i] *= scale; });
  }

  // IEEE division, wherever the quotient is within reach of an fp8.
  INLINE void divide(float scale) {
    const float inverse = reciprocal(scale);
    each([&](int i) { at[i] = quotient(at[i], scale, inverse); });
  }

  template <int kStep = 1, class Body>
  static INLINE void each(Body body) {
#pragma unroll
    for (int i = 0; i < CONVERT_WIDTH; i += kStep) body(i);
  }
};

// Converts values to a page's float format. Only fp8 is divided by `scale`.
INLINE Vector encode(Floats values, uint32_t format, float scale) {
  if (is_fp8(format)) values.divide(scale);
  return values.to(format);
}

INLINE Vector encode(const Vector& vector, uint32_t row_format, uint32_t format, float scale) {
  return format == RAW ? vector : encode(Floats(vector, row_format), format, scale);
}

INLINE bool is_scale(float scale) { return (scale >= MIN_SCALE) & (scale <= MAX_SCALE); }

INLINE void report_scale(float scale, Faults* faults) {
  if (!is_scale(scale)) faults->scale = int64_t{1} << 32 | __float_as_uint(scale);
}
