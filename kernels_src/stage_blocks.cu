// Moves some layers of some blocks between a cache and a staging buffer, which has them in the
// host cache's format, one block after another.
#include "pages.cuh"
#include "parcels.cuh"

template <class Edit = KeepVectors>
INLINE void stage_blocks(const StageBlocksArgs& args, const Plane plane, int bytes,
                         Edit edit = {}) {
  char* page = staged_page(args, plane);
  char* staged = args.staging + blockIdx.x * args.staged_block_bytes +
                 (plane.host_offset_bytes - args.first_offset_bytes);
  const bool in = args.to_cache;
  copy_page(plane, in ? staged : page, in ? plane.host_strides : plane.strides, in ? page : staged,
            in ? plane.strides : plane.host_strides, bytes, true, edit);
}

INLINE void stage_parcel(const StageBlocksArgs& args, int bytes) {
  const Plane plane = args.planes[blockIdx.y];
  PageChecksum checksum(args, plane);
  stage_blocks(args, plane, bytes, [&](Vector& v, uint32_t offset) {
    checksum.blank(v, offset);
    checksum.add(v, offset);
  });
  add_to_total(args.parcel.sum, checksum.sum);
}

KERNEL(stage_blocks_16, StageBlocksArgs) { stage_blocks(args, args.planes[blockIdx.y], 16); }
KERNEL(stage_blocks_any, StageBlocksArgs) {
  stage_blocks(args, args.planes[blockIdx.y], args.vector_bytes);
}

KERNEL(stage_parcel_16, StageBlocksArgs) { stage_parcel(args, 16); }
KERNEL(stage_parcel_any, StageBlocksArgs) { stage_parcel(args, args.vector_bytes); }

// Reports a parcel's checksum, and zeroes the sum. A copy would queue behind the Movers' copies.
KERNEL(report_checksum, ReportChecksumArgs) {
  *args.report = *args.sum;
  *args.sum = 0;
}
