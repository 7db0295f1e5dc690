// Reads slots of one layer of a cache into rows of K and V. A skipped slot reads as zeros.
#include "rows.cuh"

INLINE Vector decode(const Vector& vector, Codec codec, float scale) {
  if (codec.cache_format == RAW) return vector;
  Floats values(vector, codec.cache_format);
  if (is_fp8(codec.cache_format)) values.multiply(scale);
  return values.to(codec.row_format);
}

INLINE void gather(const RowArgs& args, Codec codec) {
  const Thread at(args, codec);
  EXIT_IF_NULL(at.slot);
  wait_for_producer();
  release_consumer();

  const Index slot(at.slot, codec.slot_bytes);
  const float k_scale = at.k.load_scale(codec), v_scale = at.v.load_scale(codec);
  const uint32_t page = slot.low / args.block_size;
  const bool wanted = slot.below(args.num_slots) & is_scale(k_scale) & is_scale(v_scale);
  const int bytes = codec.cache_bytes();
  const Vector key = load(at.k.in_cache(args.k, slot.low, page), bytes, wanted & at.k.active);
  const Vector value = load(at.v.in_cache(args.v, slot.low, page), bytes, wanted & at.v.active);

  save(at.k.row, decode(key, codec, wanted ? k_scale : 1), codec.row_bytes(), at.k.active);
  save(at.v.row, decode(value, codec, wanted ? v_scale : 1), codec.row_bytes(), at.v.active);
  if (!wanted) report(args, slot, k_scale, v_scale);
}

ROW_KERNELS(gather_raw_raw, gather, 16, RAW, RAW)
ROW_KERNELS(gather_bfloat16_e4m3, gather, CONVERT_WIDTH, BFLOAT16, E4M3)
ROW_KERNELS(gather_float16_e4m3, gather, CONVERT_WIDTH, FLOAT16, E4M3)
KERNEL(gather_any, RowArgs) { gather(args, any_codec(args)); }
