// Norm, RoPE and store, where the pages have the rows' own 16-bit format.
#include "store_heads.cuh"

HEAD_KERNELS(rotate_bfloat16_raw, true, BFLOAT16, RAW)
HEAD_KERNELS(rotate_float16_raw, true, FLOAT16, RAW)
