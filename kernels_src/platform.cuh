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
INLINE void release_consumer() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ptxas moves the wait above any arithmetic that it does not depend on, which puts that arithmetic
// on the critical path. This exit is never taken, but it needs every address before the wait.
template <class... Pointers>
INLINE void finish_addresses(Pointers... pointers) {
  asm volatile("{ .reg .pred none; setp.eq.u64 none, %0, 0; @none exit; }" ::"l"(
      (reinterpret_cast<uint64_t>(pointers) | ...)));
}

// Volatile, so that a load stays where it is written, and never becomes ld.global.nc: that may
// run before wait_for_producer() and return what the producer has yet to overwrite.
INLINE Vector load(const void* address, int bytes) {
  Vector v = {};
  uint32_t* w = v.word;
  if (bytes == 16) {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(address));
  } else if (bytes == 8) {
    asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(address));
  } else if (bytes == 4) {
    asm volatile("ld.global.u32 %0, [%1];" : "=r"(w[0]) : "l"(address));
  } else if (bytes == 2) {
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(w[0]) : "l"(address));
  } else {
    asm volatile("ld.global.u8 %0, [%1];" : "=r"(w[0]) : "l"(address));
  }
  return v;
}

// Whole vectors are streamed, so that they displace less of what the caches hold.
INLINE void save(void* address, Vector v, int bytes) {
  const uint32_t* w = v.word;
  if (bytes == 16) {
    asm volatile("st.global.L1::no_allocate.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address),
                 "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
  } else if (bytes == 8) {
    asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(w[0]), "r"(w[1]));
  } else if (bytes == 4) {
    asm volatile("st.global.u32 [%0], %1;" ::"l"(address), "r"(w[0]));
  } else if (bytes == 2) {
    asm volatile("st.global.u16 [%0], %1;" ::"l"(address), "r"(w[0]));
  } else {
    asm volatile("st.global.u8 [%0], %1;" ::"l"(address), "r"(w[0]));
  }
}

#endif

INLINE uint32_t operator/(uint32_t n, const Divisor& d) { return divide(n, d); }

INLINE uint32_t operator%(uint32_t n, const Divisor& d) { return n - n / d * d.value; }

INLINE uint32_t thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

// A slot or a block id, int32 or int64. Its halves stay apart: joining them would make the loads
// that follow wait for this one.
struct Index {
  uint32_t low, high = 0;
  bool wide;

  INLINE Index(const char* address, uint32_t bytes) : wide(bytes == 8) {
    low = load(address, 4).word[0];
    if (wide) high = load(address + 4, 4).word[0];
  }

  // `limit` is under 2^31, so a negative int32 fails too.
  INLINE bool below(uint32_t limit) const { return (high == 0) & (low < limit); }

  // Leaves the index in `*fault` if it is neither below `limit` nor the padding -1.
  INLINE void report(uint32_t limit, int64_t* fault) const {
    const int64_t value = wide ? static_cast<int64_t>(uint64_t{high} << 32 | low) : int32_t(low);
    if (!below(limit) && value != -1) *fault = value;
  }
};
