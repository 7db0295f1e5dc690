// Writes rows of K and V to their slots in one layer of a cache.
#include "rows.cuh"

INLINE Vector encode(const Vector& vector, Codec codec, float scale) {
  if (codec.cache_format == RAW) return vector;
  Floats values(vector, codec.row_format);
  if (is_fp8(codec.cache_format)) values.divide(scale);
  return values.to(codec.cache_format);
}

INLINE void store(const RowArgs& args, Codec codec) {
  if (thread_index() >= args.num_vectors) return;
  const Thread at(args, codec);

  // Every load is issued before any is used, so a small store costs one trip to memory. Leaving
  // early on a bad slot would let ptxas move the rows' loads behind the slot's.
  const Index slot(at.slot, args.slot_bytes);
  Vector key = {}, value = {};
  if (at.k.active) key = load(at.k.row, codec.row_bytes());
  if (at.v.active) value = load(at.v.row, codec.row_bytes());
  const float k_scale = at.k.load_scale(codec), v_scale = at.v.load_scale(codec);

  key = encode(key, codec, k_scale);
  value = encode(value, codec, v_scale);
  const uint32_t page = slot.low / args.block_size;
  const bool wanted = slot.below(args.num_slots) & (page != args.null_block) & is_scale(k_scale) &
                      is_scale(v_scale);
  if (wanted & at.k.active) save(at.k.in_cache(args.k, slot.low, page), key, codec.cache_bytes());
  if (wanted & at.v.active) save(at.v.in_cache(args.v, slot.low, page), value, codec.cache_bytes());
  if (!wanted) report(args, slot, k_scale, v_scale);
}

// Named <operation>_<row format>_<cache format>; each takes whole vectors only.
KERNEL(store_raw_raw, RowArgs) { store(args, {16, RAW, RAW}); }
KERNEL(store_bfloat16_e4m3, RowArgs) { store(args, {CONVERT_WIDTH, BFLOAT16, E4M3}); }
KERNEL(store_bfloat16_e5m2, RowArgs) { store(args, {CONVERT_WIDTH, BFLOAT16, E5M2}); }
KERNEL(store_float16_e4m3, RowArgs) { store(args, {CONVERT_WIDTH, FLOAT16, E4M3}); }
KERNEL(store_float16_e5m2, RowArgs) { store(args, {CONVERT_WIDTH, FLOAT16, E5M2}); }
KERNEL(store_any, RowArgs) { store(args, any_codec(args)); }
