// Applies a block table's diff, and writes a step's arrays. Each thread block takes one batch row.
#include "platform.cuh"

// Calls `use(i, ids[i])` for each i below `count`, with several loads in flight per thread.
template <class Use>
INLINE void for_each_id(const int32_t* ids, int32_t count, Use use) {
  constexpr int kUnroll = 4;
  const int32_t threads = blockDim.x;
#pragma unroll 1
  for (int32_t first = threadIdx.x; first < count; first += kUnroll * threads) {
    int32_t loaded[kUnroll] = {};
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      if (first + i * threads < count) loaded[i] = ids[first + i * threads];
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      if (first + i * threads < count) use(first + i * threads, loaded[i]);
    }
  }
}

KERNEL(commit, CommitArgs) {
  wait_for_producer();

  // The diff is in host memory, where every read crosses the link, so the row's entry and the
  // one before it are read once, into shared memory.
  __shared__ BatchRow entries[2];
  const int32_t num_stale = args.num_shown[blockIdx.x];
  if (threadIdx.x < 2 * sizeof(BatchRow) / sizeof(int32_t)) {
    reinterpret_cast<int32_t*>(entries)[threadIdx.x] =
        reinterpret_cast<const int32_t*>(args.batch + blockIdx.x)[threadIdx.x];
  }
  __syncthreads();
  const BatchRow before = entries[0], row = entries[1];
  const int32_t num_ids = row.ids_end - before.ids_end;
  int32_t* blocks = args.table + row.place * args.max_blocks;
  for_each_id(args.ids + before.ids_end, num_ids,
              [&](int32_t i, int32_t id) { blocks[row.num_blocks - num_ids + i] = id; });
  __syncthreads();

  // The step covers the row's blocks up to seq_len. Those before `first` have left a window.
  const int32_t num_covered = row.indices_end - before.indices_end;
  const int32_t count = row.tokens_end - before.tokens_end, block_size = args.block_size.value;
  const uint32_t seq_len = row.start + count;
  const int32_t first = (seq_len + block_size - 1) / args.block_size - num_covered;
  int32_t* shown = args.block_table + blockIdx.x * args.max_blocks;
  for_each_id(blocks + first, row.num_blocks - first, [&](int32_t i, int32_t id) {
    shown[first + i] = id;
    if (i < num_covered) args.indices[before.indices_end + i] = id;
  });
#pragma unroll 1
  for (int32_t i = threadIdx.x; i < first; i += blockDim.x) shown[i] = args.pad;
#pragma unroll 1
  for (int32_t i = row.num_blocks + threadIdx.x; i < num_stale; i += blockDim.x) {
    shown[i] = args.pad;
  }

#pragma unroll 1
  for (int32_t i = threadIdx.x; i < count; i += blockDim.x) {
    const uint32_t position = row.start + i;
    const int64_t block = blocks[position / args.block_size];
    args.slot_mapping[before.tokens_end + i] = block * block_size + position % args.block_size;
    args.positions[before.tokens_end + i] = position;
  }
#pragma unroll 1
  for (int64_t i = args.num_tokens + thread_index(); i < args.num_stale_tokens;
       i += gridDim.x * blockDim.x) {
    args.slot_mapping[i] = -1;
    args.positions[i] = 0;
  }

  if (threadIdx.x == 0) {
    args.num_shown[blockIdx.x] = row.num_blocks;
    args.seq_lens[blockIdx.x] = seq_len;
    args.query_starts[blockIdx.x + 1] = row.tokens_end;
    args.indptr[blockIdx.x + 1] = row.indices_end;
    args.last_page_len[blockIdx.x] = seq_len ? (seq_len - 1) % args.block_size + 1 : 0;
  }
}
