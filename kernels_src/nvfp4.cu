// Stores of bfloat16 rows into NVFP4 pages, with norm and RoPE and without.
#include "store_heads.cuh"

HEAD_KERNELS(rotate_bfloat16_nvfp4, true, BFLOAT16, NVFP4)
HEAD_KERNELS(store_bfloat16_nvfp4, false, BFLOAT16, NVFP4)
