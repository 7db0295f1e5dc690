// Copies whole blocks within a cache, or fills them with zeros.
#include "pages.cuh"

INLINE void copy_blocks(const CopyBlocksArgs& args, int bytes) {
  const Plane plane = args.planes[blockIdx.y];
  BlockPair pair;
  if (args.src.ids) {
    const Index src(args.src, blockIdx.x), dst(args.dst, blockIdx.x);
    if (!src.below(args.num_blocks) || !dst.below(args.num_blocks) || dst.low == args.null_block) {
      src.report(args.num_blocks, &args.faults->block);
      dst.report(args.num_blocks, &args.faults->block);
      return;
    }
    pair = {static_cast<int32_t>(src.low), static_cast<int32_t>(dst.low)};
  } else {
    pair = args.listed[blockIdx.x];
  }
  copy_page(plane, plane.base + pair.src * plane.page_stride_bytes, plane.strides,
            plane.base + pair.dst * plane.page_stride_bytes, plane.strides, bytes, pair.src >= 0);
}

KERNEL(copy_blocks_16, CopyBlocksArgs) { copy_blocks(args, 16); }
KERNEL(copy_blocks_any, CopyBlocksArgs) { copy_blocks(args, args.vector_bytes); }
