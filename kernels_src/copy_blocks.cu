// Copies whole blocks within a cache.
#include "pages.cuh"

INLINE void copy_blocks(const CopyBlocksArgs& args, int bytes) {
  const Index src(args.src, blockIdx.x), dst(args.dst, blockIdx.x);
  const Plane plane = args.planes[blockIdx.y];
  if (!src.below(args.num_blocks) || !dst.below(args.num_blocks) || dst.low == args.null_block) {
    src.report(args.num_blocks, &args.faults->block);
    dst.report(args.num_blocks, &args.faults->block);
    return;
  }
  copy_page(plane, plane.base + src.low * plane.page_stride_bytes, plane.strides,
            plane.base + dst.low * plane.page_stride_bytes, plane.strides, bytes);
}

KERNEL(copy_blocks_16, CopyBlocksArgs) { copy_blocks(args, 16); }
KERNEL(copy_blocks_any, CopyBlocksArgs) { copy_blocks(args, args.vector_bytes); }
