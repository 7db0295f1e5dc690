// Moves some layers of some blocks between a cache and a staging buffer, which has them in the
// host cache's format, one block after another.
#include "pages.cuh"

INLINE void stage_blocks(const StageBlocksArgs& args, int bytes) {
  const Plane plane = args.planes[blockIdx.y];
  char* page = staged_page(args, plane);
  char* staged = args.staging + blockIdx.x * args.staged_block_bytes +
                 (plane.host_offset_bytes - args.first_offset_bytes);
  const bool in = args.to_cache;
  copy_page(plane, in ? staged : page, in ? plane.host_strides : plane.strides, in ? page : staged,
            in ? plane.strides : plane.host_strides, bytes);
}

KERNEL(stage_blocks_16, StageBlocksArgs) { stage_blocks(args, 16); }
KERNEL(stage_blocks_any, StageBlocksArgs) { stage_blocks(args, args.vector_bytes); }
