// The arithmetic of scaled pages: a scale from a largest magnitude, codes from values, and back.
// The GPU and the host must give the same bits. So a product that is to be rounded before a sum is
// written with __fmul_rn, which the compiler never fuses.
#pragma once

#include "convert.cuh"

INLINE bool has_token_scales(uint32_t format) {
  return format == TOKEN_INT8 || format == TOKEN_E4M3;
}

INLINE bool has_static_scale(uint32_t format) { return is_fp8(format) || format == NVFP4; }

INLINE float largest_magnitude(const Floats& x) {
  return max_or_nan(max_or_nan(fabsf(x.at[0]), fabsf(x.at[1])),
                    max_or_nan(fabsf(x.at[2]), fabsf(x.at[3])));
}

// The scale of one token's head. An infinity or a NaN in the head makes the scale infinite or NaN,
// and every code zero, so that the whole head reads as NaN.
struct TokenScale {
  float value, inverse;

  INLINE TokenScale(float largest, uint32_t format) {
    const float top_code = format == TOKEN_INT8 ? 127.0f : 448.0f;
    const float per_code = format == TOKEN_INT8 ? 1 / 127.0f : 1 / 448.0f;
    value = max_or_nan(quotient(largest, top_code, per_code), 1e-6f);
    inverse = reciprocal(value);
  }

  INLINE Vector codes(Floats x, uint32_t format) const {
    Floats::each([&](int i) { x.at[i] = __fmul_rn(x.at[i], inverse); });
    uint32_t word = 0;
    if (format == TOKEN_INT8) {
      // Halves round away from zero. No magnitude reaches 127.5, so none needs clamping.
      Floats::each([&](int i) {
        word |= (__float2int_rz(__fadd_rn(x.at[i], copysignf(0.5f, x.at[i]))) & 0xffu) << 8 * i;
      });
    } else {
      word = x.to(E4M3).word[0];
    }
    return {inverse > 0 ? word : 0};
  }
};

// The e2m1 code of a magnitude, in the low three bits. The codes stand for 0, 0.5, 1, 1.5, 2, 3, 4
// and 6, so the code is the least of three straight lines, rounded. Adding 2^23 does the rounding,
// to even. Above the code are only bits 24 and up.
//
// An NVFP4 store is bound by its instructions, not by memory. So the last line stops at 7 by the
// saturation that a multiply-add has for free, and sm_90 takes the least of three integers at once.
INLINE uint32_t narrow_e2m1(float magnitude) {
  constexpr float kAnchor = 0x1p23f;
  const float to_two = fmaf(magnitude, 2, kAnchor), to_four = magnitude + (kAnchor + 2);
  const float to_six = __saturatef(fmaf(magnitude, 0.5f, -2)) + (kAnchor + 6);
  return min(min(__float_as_uint(to_two), __float_as_uint(to_four)), __float_as_uint(to_six));
}

// The scale of NVFP4's group of 16. A scale of zero or NaN makes every code zero.
struct GroupScale {
  uint32_t code;  // An e4m3.
  float inverse;

  INLINE GroupScale(float largest, float static_scale) {
    const float top = 6 * static_scale;
    code = narrow_pair(quotient(largest, top, reciprocal(top)), 0, E4M3);
    const float scale = widen_finite<8, 3>(code & 0x7f) * static_scale;
    inverse = (scale > 0) & (largest == largest) ? reciprocal(scale) : 0;
  }

  INLINE Vector codes(const Floats& x) const {
    uint32_t word = 0;
    Floats::each([&](int i) {  // From the last element down, shift in its sign and then its code.
      const float value = x.at[CONVERT_WIDTH - 1 - i];
      word = __funnelshift_l(__float_as_uint(value), word, 1);
      word = word * 8 + narrow_e2m1(fabsf(__fmul_rn(value, inverse)));
    });
    return {inverse > 0 ? word & 0xffff : 0};
  }
};

// A quad of a scaled page's codes, before any scale.
INLINE Floats widen_codes(uint32_t word, uint32_t format) {
  Floats x({word}, E4M3);
  if (format == TOKEN_INT8) {
    Floats::each([&](int i) { x.at[i] = static_cast<signed char>(word >> 8 * i); });
  } else if (format == NVFP4) {
    Floats::each([&](int i) { x.at[i] = widen_finite<4, 1>(word >> 4 * i & 0xf); });
  }
  return x;
}
