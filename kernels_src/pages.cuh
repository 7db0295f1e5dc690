// Copying one page of a plane. The grid is blocks by planes by pieces of a page.
#pragma once

#include "platform.cuh"

INLINE char* staged_page(const StageBlocksArgs& args, const Plane& plane) {
  const uint32_t piece = args.blocks[blockIdx.x];
  return plane.base + piece / args.pieces * plane.page_stride_bytes +
         piece % args.pieces * args.piece_tokens * plane.token_stride_bytes;
}

// Without a source, it reads nothing and writes zeros.
INLINE void copy_page(const Plane& plane, const char* from, PageStrides from_strides, char* to,
                      PageStrides to_strides, int bytes, bool has_source = true) {
  const uint32_t piece = blockDim.x * PAGE_UNROLL;
#pragma unroll 1
  for (uint32_t first = blockIdx.z * piece + threadIdx.x; first < plane.page_vectors;
       first += gridDim.z * piece) {
    char* targets[PAGE_UNROLL];
    Vector vectors[PAGE_UNROLL];
#pragma unroll
    for (int i = 0; i < PAGE_UNROLL; ++i) {
      const uint32_t vector = first + i * blockDim.x, run = vector / plane.run_vectors;
      const auto offset = [&](PageStrides strides) {
        return run / plane.inner * strides.outer_bytes + run % plane.inner * strides.inner_bytes +
               static_cast<int64_t>(vector % plane.run_vectors) * bytes;
      };
      targets[i] = to + offset(to_strides);
      const bool wanted = has_source & (vector < plane.page_vectors);
      vectors[i] = load(from + offset(from_strides), bytes, wanted);
    }
#pragma unroll
    for (int i = 0; i < PAGE_UNROLL; ++i) {
      save(targets[i], vectors[i], bytes, first + i * blockDim.x < plane.page_vectors);
    }
  }
}
