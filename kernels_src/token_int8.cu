// Stores of bfloat16 rows into int8 pages with token scales, with norm and RoPE and without.
#include "store_heads.cuh"

HEAD_KERNELS(rotate_bfloat16_token_int8, true, BFLOAT16, TOKEN_INT8)
HEAD_KERNELS(store_bfloat16_token_int8, false, BFLOAT16, TOKEN_INT8)
