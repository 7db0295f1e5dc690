// What kernels need of the machine, in PTX. host_shim.h offers the same names in plain C++.
#pragma once

#include "args.h"

// Up to 16 bytes in registers. Functions take the width as an argument: they are all inlined, so
// a constant width costs nothing, and one known only at run time costs a uniform branch.
struct Vector {
  uint32_t word[4];
};

#ifndef __CUDACC_RTC__
#include "host_shim.h"
#else

#define INLINE __device__ __forceinline__
#define KERNEL(name, Args) extern "C" __global__ void name(const __grid_constant__ Args args)

// Programmatic dependent launch. Our kernel may start while its producer still runs, so it must
// touch no global memory before this returns.
INLINE void wait_for_producer() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start. Its own wait still lasts until all of this kernel has finished.
// Call this only after wait_for_producer(): the next kernel may read our producer's output before
// its own wait, as FlashInfer's decode reads the queries. So a kernel that rewrites the queries
// never calls it.
INLINE void release_consumer() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Ends the thread if `pointer` is null, which forces `pointer` to be computed by this point. ptxas
// would otherwise move the wait above that arithmetic, and so put it on the critical path.
#define EXIT_IF_NULL(pointer) \
  asm volatile("{ .reg .pred none; setp.eq.u64 none, %0, 0; @none exit; }" ::"l"(pointer))

// Hides how an address was computed, so that the compiler cannot put off that arithmetic until a
// later offset is added.
INLINE const char* opaque(const char* address) {
  asm volatile("" : "+l"(address));
  return address;
}

// Accesses are predicated, since ptxas moves loads into a branch that needs them, one after the
// other. They are volatile so that they never become ld.global.nc, which may run before
// wait_for_producer() and return what the producer has yet to overwrite.
#define WHEN(operand, access) "{ .reg .pred on; setp.ne.u32 on, " operand ", 0; @on " access "; }"

// A kernel may ask for loads that ptxas leaves in their order, and on their side of an exit.
#ifdef ORDERED_LOADS
#define LOAD_ORDER "relaxed.cta."
#else
#define LOAD_ORDER ""
#endif

// Loads `bytes` bytes. If not `wanted`, it touches no memory and returns zeros.
INLINE Vector load(const void* address, int bytes, uint32_t wanted = true) {
  Vector v = {};
  uint32_t* w = v.word;
#define LOAD(access)                                            \
  asm volatile(WHEN("%5", "ld." LOAD_ORDER "global." access ", [%4]")         \
               : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3]) \
               : "l"(address), "r"(wanted))
  if (bytes == 16) LOAD("v4.u32 {%0, %1, %2, %3}");
  else if (bytes == 8) LOAD("v2.u32 {%0, %1}");
  else if (bytes == 4) LOAD("u32 %0");
  else if (bytes == 2) LOAD("u16 %0");
  else LOAD("u8 %0");
  return v;
}

// Stores `bytes` bytes, if `wanted`. Stores of 16 bytes are not allocated in L1, so that they
// displace less of it. Stores of 8 bytes do the same if `streamed`.
INLINE void save(void* address, Vector v, int bytes, uint32_t wanted = true,
                 bool streamed = false) {
  const uint32_t* w = v.word;
#define SAVE(access)                                                                       \
  asm volatile(WHEN("%5", "st.global." access)::"r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), \
               "l"(address), "r"(wanted))
  if (bytes == 16) SAVE("L1::no_allocate.v4.u32 [%4], {%0, %1, %2, %3}");
  else if (bytes == 8 && streamed) SAVE("L1::no_allocate.v2.u32 [%4], {%0, %1}");
  else if (bytes == 8) SAVE("v2.u32 [%4], {%0, %1}");
  else if (bytes == 4) SAVE("u32 [%4], %0");
  else if (bytes == 2) SAVE("u16 [%4], %0");
  else SAVE("u8 [%4], %0");
}

// The value of the lane whose number differs by `bit`. Every lane of the warp must call it.
INLINE float exchange(float x, uint32_t bit) { return __shfl_xor_sync(0xffffffff, x, bit); }

// Adds every thread's `share`, with one atomic for the thread block. All its threads must call it.
INLINE void add_to_total(uint64_t* total, uint64_t share) {
  __shared__ uint64_t by_warp[WARP_LANES];
#pragma unroll
  for (int bit = 1; bit < WARP_LANES; bit *= 2) share += __shfl_xor_sync(0xffffffff, share, bit);
  if (threadIdx.x % WARP_LANES == 0) by_warp[threadIdx.x / WARP_LANES] = share;
  __syncthreads();
  if (threadIdx.x) return;
#pragma unroll 1
  for (uint32_t warp = 1; warp < blockDim.x / WARP_LANES; ++warp) share += by_warp[warp];
  atomicAdd(total, share);
}

// For a condition that is the same in every lane. It lets ptxas know that a branch keeps the warp
// together.
INLINE bool in_whole_warp(bool condition) { return __all_sync(0xffffffff, condition); }

// `condition ? a : b`, which the compiler cannot turn into a branch.
INLINE uint32_t choose(uint32_t condition, uint32_t a, uint32_t b) {
  asm("{ .reg .pred on; setp.ne.u32 on, %2, 0; selp.b32 %0, %0, %1, on; }"
      : "+r"(a)
      : "r"(b), "r"(condition));
  return a;
}

// Unlike fmaxf, returns NaN if either operand is NaN.
INLINE float max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

#endif

INLINE uint32_t operator/(uint32_t n, const Divisor& d) { return divide(n, d); }

INLINE uint32_t operator%(uint32_t n, const Divisor& d) { return n - n / d * d.value; }

// Combines several addresses and numbers, so that one EXIT_IF_NULL forces them all to be computed.
template <class... Values>
INLINE uint64_t bits_of(Values... values) {
  return (uint64_t(values) | ...);
}

INLINE uint32_t thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

INLINE const char* address_of(const IdArray& array, uint32_t i) {
  return array.ids + i * array.stride_bytes;
}

// A slot, a position or a block id, int32 or int64.
struct Index {
  uint32_t low, high;
  bool wide;

  Index() = default;

  INLINE Index(const char* address, uint32_t bytes) : wide(bytes == 8) {
    const Vector halves = load(address, wide ? 8 : 4);
    low = halves.word[0];
    high = halves.word[1];
  }

  // For a width that is known only at run time: two predicated loads need no branch.
  INLINE Index(const IdArray& array, const char* address) : wide(array.id_bytes == 8) {
    low = load(address, 4).word[0];
    high = load(address + 4, 4, wide).word[0];
  }

  INLINE Index(const IdArray& array, uint32_t i) : Index(array, address_of(array, i)) {}

  INLINE int64_t value() const {
    return wide ? static_cast<int64_t>(uint64_t{high} << 32 | low) : int32_t(low);
  }

  // `limit` is under 2^31, so a negative int32 fails too.
  INLINE bool below(uint32_t limit) const { return (high == 0) & (low < limit); }

  // Leaves the index in `*fault` if it is neither below `limit` nor the padding -1.
  INLINE void report(uint32_t limit, int64_t* fault) const {
    const int64_t index = value();
    if (!below(limit) && index != -1) *fault = index;
  }
};
