// Norm, RoPE and store of bfloat16 rows into fp8 pages with static scales.
#include "store_heads.cuh"

HEAD_KERNELS(rotate_bfloat16_e4m3, true, BFLOAT16, E4M3)
