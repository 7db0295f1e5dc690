// RoPE and store with no norm, as Llama has it, where the pages have the rows' own 16-bit format.
// With no norm, a lane that takes four heads is already faster in a step of a few dozen tokens.
#include "store_heads.cuh"

KERNEL(rope_bfloat16_raw, HeadArgs) { store_heads<4>(args, true, BFLOAT16, RAW, false); }
KERNEL(rope_float16_raw, HeadArgs) { store_heads<4>(args, true, FLOAT16, RAW, false); }
