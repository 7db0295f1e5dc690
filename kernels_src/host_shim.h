// Lets the kernels compile as plain C++ for the host device. platform.cuh includes it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "host_kernels.h"

#define INLINE inline __attribute__((always_inline))
#define __shared__ static  // Thread blocks run one at a time.

#define KERNEL(name, Args)                                                                 \
  static void name(const Args& args);                                                      \
  static const bool name##_is_listed = [] {                                                \
    host_kernels()[#name] = [](const void* args) { name(*static_cast<const Args*>(args)); }; \
    return true;                                                                           \
  }();                                                                                     \
  static void name(const Args& args)

struct Dim3 {
  uint32_t x, y, z;
};

static Dim3 gridDim, blockDim, blockIdx, threadIdx;
static bool misaligned;

static void __syncthreads();

// A fiber that yields is resumed only once every other has had its turn. So a warp's barrier is the
// block's, as long as no kernel uses both.
INLINE void __syncwarp() { __syncthreads(); }

// A lane may post its next value before a slower one has read the last, so posts alternate.
INLINE float exchange(float x, uint32_t bit) {
  static float posted[2][1024];
  static bool turns[1024];
  const bool turn = turns[threadIdx.x] ^= true;
  posted[turn][threadIdx.x] = x;
  __syncwarp();
  return posted[turn][threadIdx.x ^ bit];
}

INLINE const char* opaque(const char* address) { return address; }
INLINE uint32_t choose(bool condition, uint32_t a, uint32_t b) { return condition ? a : b; }
INLINE bool in_whole_warp(bool condition) { return condition; }

using std::max;
using std::min;

INLINE int __ffs(int x) { return __builtin_ffs(x); }
INLINE float __fadd_rn(float a, float b) { return a + b; }
INLINE float __fmul_rn(float a, float b) { return a * b; }
INLINE float __saturatef(float x) { return x > 0 ? min(x, 1.0f) : 0; }
INLINE uint32_t __funnelshift_l(uint32_t low, uint32_t high, uint32_t bits) {
  return (uint64_t{high} << 32 | low) << bits >> 32;
}
INLINE float rsqrtf(float x) { return 1 / std::sqrt(x); }
INLINE float max_or_nan(float a, float b) { return std::isunordered(a, b) ? NAN : max(a, b); }
INLINE int __float2int_rz(float x) { return std::isnan(x) ? 0 : static_cast<int>(x); }

// Only one thread runs at a time.
INLINE uint32_t atomicAdd(uint32_t* to, uint32_t amount) { return (*to += amount) - amount; }
INLINE void add_to_total(uint64_t* total, uint64_t share) { *total += share; }
INLINE void atomicMax(uint32_t* to, uint32_t value) { *to = max(*to, value); }

INLINE void wait_for_producer() {}
INLINE void release_consumer() {}

#define EXIT_IF_NULL(pointer) \
  if (!(pointer)) return

// A GPU faults on a vector that is not aligned to its width, so the host notes it too.
INLINE void check_alignment(const void* address, int bytes) {
  if (reinterpret_cast<uintptr_t>(address) & (bytes - 1)) misaligned = true;
}

INLINE Vector load(const void* address, int bytes, bool wanted = true) {
  Vector v = {};
  if (!wanted) return v;
  check_alignment(address, bytes);
  std::memcpy(&v, address, bytes);
  return v;
}

INLINE void save(void* address, Vector v, int bytes, bool wanted = true, bool = false) {
  if (!wanted) return;
  check_alignment(address, bytes);
  std::memcpy(address, &v, bytes);
}

INLINE uint32_t __float_as_uint(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, 4);
  return bits;
}

INLINE float __uint_as_float(uint32_t bits) {
  float x;
  std::memcpy(&x, &bits, 4);
  return x;
}
