// A Llama model's kernels, in float32. CuPy cannot capture cuBLAS, so projections are here too.
// The compiler is given HIDDEN, HEADS, KV_HEADS, HEAD_DIM, BLOCK_SIZE and TILE.
//
// A step is the new tokens of its rows, laid end to end, and then padding.

constexpr int WARP = 32, QKV_HEADS = HEADS + 2 * KV_HEADS, PICKERS = 1024;
constexpr float LOWEST = -3e38f;

__device__ float warp_sum(float x) {
  for (int step = WARP / 2; step; step /= 2) x += __shfl_xor_sync(~0u, x, step);
  return x;
}

__device__ float warp_max(float x) {
  for (int step = WARP / 2; step; step /= 2) x = fmaxf(x, __shfl_xor_sync(~0u, x, step));
  return x;
}

__device__ float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// out = source[ids], for rows of HIDDEN. A thread block for each id.
extern "C" __global__ void take(const int* ids, const float* source, float* out) {
  const size_t row = blockIdx.x, id = ids[row];
  for (int i = threadIdx.x; i < HIDDEN; i += blockDim.x)
    out[row * HIDDEN + i] = source[id * HIDDEN + i];
}

// A warp a token.
extern "C" __global__ void rms_norm(const float* x, const float* weight, float* out,
                                    float epsilon) {
  const size_t row = blockIdx.x;
  x += row * HIDDEN;
  float squares = 0;
  for (int i = threadIdx.x; i < HIDDEN; i += WARP) squares += x[i] * x[i];
  const float size = sqrtf(warp_sum(squares) / HIDDEN + epsilon);
  for (int i = threadIdx.x; i < HIDDEN; i += WARP) out[row * HIDDEN + i] = x[i] / size * weight[i];
}

// out = x @ weight.T, or with `add` +=. A warp for one output of TILE tokens.
extern "C" __global__ void project(const float4* x, const float4* weight, float* out, int tokens,
                                   int inputs, int add) {
  const size_t output = blockIdx.x;
  const int first = blockIdx.y * TILE, vectors = inputs / 4;
  float sums[TILE] = {};
#pragma unroll 4
  for (int i = threadIdx.x; i < vectors; i += WARP) {
    const float4 w = weight[output * vectors + i];
#pragma unroll
    for (int t = 0; t < TILE; t++) sums[t] += dot(w, x[min(first + t, tokens - 1) * vectors + i]);
  }
  float mine = 0;  // Lane t writes token t.
#pragma unroll
  for (int t = 0; t < TILE; t++) {
    const float sum = warp_sum(sums[t]);
    if (t == threadIdx.x) mine = sum;
  }
  const size_t token = first + threadIdx.x;
  if (threadIdx.x < TILE && token < tokens) {
    float* target = out + token * gridDim.x + output;
    *target = add ? *target + mine : mine;
  }
}

// Causal attention over an NHD cache. A warp for each token and head, whose lanes share out the
// context. Each keeps a running softmax, and they are merged at the end.
extern "C" __global__ void attend(const float4* qkv, const float4* keys, const float4* values,
                                  const int* block_table, const long long* positions,
                                  const int* query_starts, float* out, int rows, int max_blocks) {
  constexpr int VECTORS = HEAD_DIM / 4;
  const size_t token = blockIdx.x;
  // The token's row is the number of rows that end before it. For padding that is all of them.
  float ended = 0;
  for (int i = threadIdx.x; i < rows; i += WARP) ended += query_starts[i + 1] <= (int)token;
  const int own_row = warp_sum(ended);
  const int head = blockIdx.y, length = own_row < rows ? positions[token] + 1 : 0;
  const int* blocks = block_table + own_row * max_blocks;
  const float4* q = qkv + (token * QKV_HEADS + head) * VECTORS;

  float highest = LOWEST, total = 0, mixed[HEAD_DIM] = {};
  for (int at = threadIdx.x; at < length; at += WARP) {
    const size_t slot = blocks[at / BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE;
    const size_t row = (slot * KV_HEADS + head / (HEADS / KV_HEADS)) * VECTORS;
    float score = 0;
#pragma unroll
    for (int i = 0; i < VECTORS; i++) score += dot(q[i], keys[row + i]);
    score /= sqrtf(HEAD_DIM);
    const float top = fmaxf(highest, score), kept = expf(highest - top), share = expf(score - top);
    highest = top;
    total = total * kept + share;
#pragma unroll
    for (int i = 0; i < VECTORS; i++) {
      const float4 v = values[row + i];
      const float parts[] = {v.x, v.y, v.z, v.w};
      for (int j = 0; j < 4; j++) mixed[4 * i + j] = mixed[4 * i + j] * kept + share * parts[j];
    }
  }

  const float kept = expf(highest - warp_max(highest));
  total = warp_sum(total * kept);
  out += (token * HEADS + head) * HEAD_DIM;
#pragma unroll
  for (int i = 0; i < HEAD_DIM; i++) {
    const float sum = warp_sum(mixed[i] * kept);
    if (i % WARP == threadIdx.x) out[i] = length > 0 ? sum / total : 0;
  }
}

// out = silu(gate) * up. A thread block a token.
extern "C" __global__ void activate(const float* gate_up, float* out, int width) {
  const size_t token = blockIdx.x;
  const float *gate = gate_up + token * 2 * width, *up = gate + width;
  for (int i = threadIdx.x; i < width; i += blockDim.x)
    out[token * width + i] = up[i] * gate[i] / (1 + expf(-gate[i]));
}

// Each row's likeliest token. A thread block of PICKERS threads a row.
extern "C" __global__ void pick(const float* logits, int* tokens, int vocabulary) {
  __shared__ float scores[PICKERS];
  __shared__ int ids[PICKERS];
  const size_t row = blockIdx.x;
  const int me = threadIdx.x;
  float score = LOWEST;
  int id = 0;
  for (int i = me; i < vocabulary; i += PICKERS) {
    const float logit = logits[row * vocabulary + i];
    if (logit > score) score = logit, id = i;
  }
  scores[me] = score, ids[me] = id;
  for (int step = PICKERS / 2; step; step /= 2) {
    __syncthreads();
    if (me < step && scores[me + step] > scores[me])
      scores[me] = scores[me + step], ids[me] = ids[me + step];
  }
  if (me == 0) tokens[row] = ids[0];
}
