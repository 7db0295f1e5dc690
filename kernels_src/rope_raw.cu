// RoPE and store with no norm, as Llama has it, where the pages have the rows' own 16-bit format.
// Without the norm's code, four heads to a lane already pay in a decode step of a few dozen tokens.
#include "store_heads.cuh"

KERNEL(rope_bfloat16_raw, HeadArgs) { store_heads<4>(args, true, BFLOAT16, RAW, false); }
KERNEL(rope_float16_raw, HeadArgs) { store_heads<4>(args, true, FLOAT16, RAW, false); }
