// Reads slots of one layer of a cache into rows of K and V. A skipped slot reads as zeros.
#include "rows.cuh"

INLINE Vector decode(const Vector& vector, Codec codec, float scale) {
  if (codec.cache_format == RAW) return vector;
  Floats values(vector, codec.cache_format);
  if (is_fp8(codec.cache_format)) values.multiply(scale);
  return values.to(codec.row_format);
}

INLINE void gather(const RowArgs& args, Codec codec) {
  if (thread_index() >= args.num_vectors) return;
  const Thread at(args, codec);

  const Index slot(at.slot, args.slot_bytes);
  const float k_scale = at.k.load_scale(codec), v_scale = at.v.load_scale(codec);
  const uint32_t page = slot.low / args.block_size;
  const bool wanted = slot.below(args.num_slots) & is_scale(k_scale) & is_scale(v_scale);
  Vector key = {}, value = {};
  if (wanted & at.k.active) key = load(at.k.in_cache(args.k, slot.low, page), codec.cache_bytes());
  if (wanted & at.v.active) value = load(at.v.in_cache(args.v, slot.low, page), codec.cache_bytes());

  if (at.k.active) save(at.k.row, decode(key, codec, wanted ? k_scale : 1), codec.row_bytes());
  if (at.v.active) save(at.v.row, decode(value, codec, wanted ? v_scale : 1), codec.row_bytes());
  if (!wanted) report(args, slot, k_scale, v_scale);
}

// Named as in store.cu.
KERNEL(gather_raw_raw, RowArgs) { gather(args, {16, RAW, RAW}); }
KERNEL(gather_bfloat16_e4m3, RowArgs) { gather(args, {CONVERT_WIDTH, BFLOAT16, E4M3}); }
KERNEL(gather_float16_e4m3, RowArgs) { gather(args, {CONVERT_WIDTH, FLOAT16, E4M3}); }
KERNEL(gather_any, RowArgs) { gather(args, any_codec(args)); }
