// Reads slots of scaled pages into rows of K and V. A skipped slot reads as zeros.
#include "heads.cuh"

KERNEL(gather_scaled, HeadArgs) {
  const Share share(args, 1);
  const HeadPart& part = args.parts[share.kind];
  if (share.token >= args.num_tokens || share.head >= part.heads) return;
  wait_for_producer();
  release_consumer();

  const bool is_nvfp4 = args.cache_format == NVFP4, in_quads = args.vector_elements == 4;
  const Index slot(args.slots, share.token);
  const StaticScales static_scales(args, share.head, is_nvfp4);
  const float static_scale = is_nvfp4 ? static_scales.of(share.kind) : 1;
  const bool wanted = slot.below(args.num_slots) & is_scale(static_scale);
  const uint32_t page = slot.low / args.block_size, row_format = wide_format(args.row_format);
  const char* values = share.in_first_slot(part.values) + slot_offset(part.values, slot.low, page);
  const char* scales = share.in_first_slot(part.scales) + slot_offset(part.scales, slot.low, page);
  const int row_bytes = element_bytes(row_format);

#pragma unroll 1
  for (uint32_t column = share.lane * args.vector_elements; column < part.width;
       column += args.vector_elements << args.lane_bits) {
    uint32_t codes;
    float scale;
    if (is_nvfp4) {
      codes = load(values + column / 2, in_quads ? 2 : 1, wanted).word[0] >> column % 2 * 4;
      scale = widen_e4m3(load(scales + column / NVFP4_GROUP, 1, wanted).word[0]);
    } else {
      codes = load(values + column, in_quads ? 4 : 1, wanted).word[0];
      scale = __uint_as_float(load(scales, 4, wanted).word[0]);
    }
    Floats x = widen_codes(codes, args.cache_format);
    x.multiply(scale);
    x.multiply(wanted ? static_scale : 1);
    char* target = share.row(part) + column * row_bytes;
    save(target, x.to(row_format), in_quads ? 4 * row_bytes : row_bytes);
  }
  slot.report(args.num_slots, &args.faults->slot);
  report_scale(static_scale, args.faults);
}
