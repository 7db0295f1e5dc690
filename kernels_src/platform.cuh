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
// its own wait, as FlashInfer's decode reads the queries.
INLINE void release_consumer() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Ends the thread if `pointer` is null, and has it worked out by now. ptxas would otherwise move
// the wait above all arithmetic that it does not depend on, and so put that on the critical path.
#define EXIT_IF_NULL(pointer) \
  asm volatile("{ .reg .pred none; setp.eq.u64 none, %0, 0; @none exit; }" ::"l"(pointer))

// Accesses are predicated, since ptxas moves loads into a branch that needs them, one after the
// other. They are volatile so that they never become ld.global.nc, which may run before
// wait_for_producer() and return what the producer has yet to overwrite.
#define WHEN(operand, access) "{ .reg .pred on; setp.ne.u32 on, " operand ", 0; @on " access "; }"

// Zeros, unless `wanted`.
INLINE Vector load(const void* address, int bytes, uint32_t wanted = true) {
  Vector v = {};
  uint32_t* w = v.word;
#define LOAD(access)                                            \
  asm volatile(WHEN("%5", "ld.global." access ", [%4]")         \
               : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3]) \
               : "l"(address), "r"(wanted))
  if (bytes == 16) LOAD("v4.u32 {%0, %1, %2, %3}");
  else if (bytes == 8) LOAD("v2.u32 {%0, %1}");
  else if (bytes == 4) LOAD("u32 %0");
  else if (bytes == 2) LOAD("u16 %0");
  else LOAD("u8 %0");
  return v;
}

// Whole vectors are streamed, so that they displace less of what the caches hold.
INLINE void save(void* address, Vector v, int bytes, uint32_t wanted = true) {
  const uint32_t* w = v.word;
#define SAVE(access)                                                                       \
  asm volatile(WHEN("%5", "st.global." access)::"r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), \
               "l"(address), "r"(wanted))
  if (bytes == 16) SAVE("L1::no_allocate.v4.u32 [%4], {%0, %1, %2, %3}");
  else if (bytes == 8) SAVE("v2.u32 [%4], {%0, %1}");
  else if (bytes == 4) SAVE("u32 [%4], %0");
  else if (bytes == 2) SAVE("u16 [%4], %0");
  else SAVE("u8 [%4], %0");
}

#endif

INLINE uint32_t operator/(uint32_t n, const Divisor& d) { return divide(n, d); }

INLINE uint32_t operator%(uint32_t n, const Divisor& d) { return n - n / d * d.value; }

INLINE uint32_t thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

// A slot or a block id, int32 or int64.
struct Index {
  uint32_t low, high;
  bool wide;

  INLINE Index(const char* address, uint32_t bytes) : wide(bytes == 8) {
    const Vector halves = load(address, wide ? 8 : 4);
    low = halves.word[0];
    high = halves.word[1];
  }

  INLINE Index(const IdArray& array, uint32_t i)
      : Index(array.ids + i * array.stride_bytes, array.id_bytes) {}

  // `limit` is under 2^31, so a negative int32 fails too.
  INLINE bool below(uint32_t limit) const { return (high == 0) & (low < limit); }

  // Leaves the index in `*fault` if it is neither below `limit` nor the padding -1.
  INLINE void report(uint32_t limit, int64_t* fault) const {
    const int64_t value = wide ? static_cast<int64_t>(uint64_t{high} << 32 | low) : int32_t(low);
    if (!below(limit) && value != -1) *fault = value;
  }
};
