// Writes rows of K and V to their slots in one layer of a cache.
#include "rows.cuh"

INLINE void store(const RowArgs& args, Codec codec) {
  const Thread at(args, codec);
  EXIT_IF_NULL(at.slot);
  wait_for_producer();
  release_consumer();  // Releasing it any later is slower.

  // Every load is issued before any is used, so a small store costs one trip to memory. Leaving
  // early on a bad slot would let ptxas move the rows' loads behind the slot's.
  const Index slot(at.slot, codec.slot_bytes);
  Vector key = load(at.k.row, codec.row_bytes(), at.k.active);
  Vector value = load(at.v.row, codec.row_bytes(), at.v.active);
  const float k_scale = at.k.load_scale(codec), v_scale = at.v.load_scale(codec);

  key = encode(key, codec.row_format, codec.cache_format, k_scale);
  value = encode(value, codec.row_format, codec.cache_format, v_scale);
  const uint32_t page = slot.low / args.block_size;
  const bool wanted = slot.below(args.num_slots) & (page != args.null_block) & is_scale(k_scale) &
                      is_scale(v_scale);
  save(at.k.in_cache(args.k, slot.low, page), key, codec.cache_bytes(), wanted & at.k.active);
  save(at.v.in_cache(args.v, slot.low, page), value, codec.cache_bytes(), wanted & at.v.active);
  if (!wanted) report(args, slot, k_scale, v_scale);
}

ROW_KERNELS(store_raw_raw, store, 16, RAW, RAW)
ROW_KERNELS(store_bfloat16_e4m3, store, CONVERT_WIDTH, BFLOAT16, E4M3)
ROW_KERNELS(store_bfloat16_e5m2, store, CONVERT_WIDTH, BFLOAT16, E5M2)
ROW_KERNELS(store_float16_e4m3, store, CONVERT_WIDTH, FLOAT16, E4M3)
ROW_KERNELS(store_float16_e5m2, store, CONVERT_WIDTH, FLOAT16, E5M2)
KERNEL(store_any, RowArgs) { store(args, any_codec(args)); }
