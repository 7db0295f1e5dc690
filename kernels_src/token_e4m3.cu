// Stores of bfloat16 rows into fp8 pages with token scales, with norm and RoPE and without.
#include "store_heads.cuh"

HEAD_KERNELS(rotate_bfloat16_token_e4m3, true, BFLOAT16, TOKEN_E4M3)
HEAD_KERNELS(store_bfloat16_token_e4m3, false, BFLOAT16, TOKEN_E4M3)
