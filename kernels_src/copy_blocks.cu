// Copies whole blocks within a cache. The grid is pairs by planes by pieces of a page.
#include "platform.cuh"

INLINE int64_t offset_in_page(const Plane& plane, uint32_t vector, int bytes) {
  const uint32_t run = vector / plane.run_vectors;
  return run / plane.inner * plane.outer_stride_bytes +
         run % plane.inner * plane.inner_stride_bytes +
         static_cast<int64_t>(vector % plane.run_vectors) * bytes;
}

INLINE void copy_blocks(const CopyBlocksArgs& args, int bytes) {
  const Index src(args.src.ids + blockIdx.x * args.src.stride_bytes, args.src.id_bytes);
  const Index dst(args.dst.ids + blockIdx.x * args.dst.stride_bytes, args.dst.id_bytes);
  const Plane plane = args.planes[blockIdx.y];
  if (!src.below(args.num_blocks) || !dst.below(args.num_blocks) || dst.low == args.null_block) {
    src.report(args.num_blocks, &args.faults->block);
    dst.report(args.num_blocks, &args.faults->block);
    return;
  }
  const char* from = plane.base + src.low * plane.page_stride_bytes;
  char* to = plane.base + dst.low * plane.page_stride_bytes;

  const uint32_t piece = blockDim.x * PAGE_UNROLL;
  for (uint32_t first = blockIdx.z * piece + threadIdx.x; first < plane.page_vectors;
       first += gridDim.z * piece) {
    int64_t offsets[PAGE_UNROLL];
    Vector vectors[PAGE_UNROLL];
#pragma unroll
    for (int i = 0; i < PAGE_UNROLL; ++i) {
      const uint32_t vector = first + i * blockDim.x;
      offsets[i] = offset_in_page(plane, vector, bytes);
      vectors[i] = load(from + offsets[i], bytes, vector < plane.page_vectors);
    }
#pragma unroll
    for (int i = 0; i < PAGE_UNROLL; ++i) {
      save(to + offsets[i], vectors[i], bytes, first + i * blockDim.x < plane.page_vectors);
    }
  }
}

KERNEL(copy_blocks_16, CopyBlocksArgs) { copy_blocks(args, 16); }
KERNEL(copy_blocks_any, CopyBlocksArgs) { copy_blocks(args, args.vector_bytes); }
