// Copying one page of a plane. The grid's x is the block, y the plane, and z a part of the page.
#pragma once

#include "platform.cuh"

// The cache's page for this thread block, or for a parcel its piece of a page.
INLINE char* staged_page(const StageBlocksArgs& args, const Plane& plane) {
  const uint32_t piece = args.blocks[blockIdx.x];
  return plane.base + piece / args.pieces * plane.page_stride_bytes +
         piece % args.pieces * args.piece_tokens * plane.token_stride_bytes;
}

struct KeepVectors {
  INLINE void operator()(Vector&, uint32_t) const {}
};

// Without `has_source`, this reads nothing and writes zeros. `edit` may change each vector before
// it is written, and is told the vector's offset in a host cache's page.
template <class Edit = KeepVectors>
INLINE void copy_page(const Plane& plane, const char* from, PageStrides from_strides, char* to,
                      PageStrides to_strides, int bytes, bool has_source = true, Edit edit = {}) {
  const uint32_t piece = blockDim.x * PAGE_UNROLL;
#pragma unroll 1
  for (uint32_t first = blockIdx.z * piece + threadIdx.x; first < plane.page_vectors;
       first += gridDim.z * piece) {
    char* targets[PAGE_UNROLL];
    Vector vectors[PAGE_UNROLL];
    uint32_t host_offsets[PAGE_UNROLL];
#pragma unroll
    for (int i = 0; i < PAGE_UNROLL; ++i) {
      const uint32_t vector = first + i * blockDim.x, run = vector / plane.run_vectors;
      const auto offset = [&](PageStrides strides) {
        return run / plane.inner * strides.outer_bytes + run % plane.inner * strides.inner_bytes +
               static_cast<int64_t>(vector % plane.run_vectors) * bytes;
      };
      targets[i] = to + offset(to_strides);
      host_offsets[i] = offset(plane.host_strides);
      const bool wanted = has_source & (vector < plane.page_vectors);
      vectors[i] = load(from + offset(from_strides), bytes, wanted);
    }
#pragma unroll
    for (int i = 0; i < PAGE_UNROLL; ++i) {
      edit(vectors[i], host_offsets[i]);
      save(targets[i], vectors[i], bytes, first + i * blockDim.x < plane.page_vectors);
    }
  }
}
