// Norm, RoPE and store for any rows and pages. With nothing to rotate, it is also a plain store.
#include "store_heads.cuh"

KERNEL(rotate_any, HeadArgs) {
  store_heads<1>(args, true, wide_format(args.row_format), args.cache_format);
}
