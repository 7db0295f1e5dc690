// Applies a block table's diff and writes the batch's arrays, a thread block a batch row.
#include "platform.cuh"

// Calls `use(i, ids[i])` for each i below `count`, with several loads in flight a thread.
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
  // The diff is in host memory, where every read crosses the link: each word is read once.
  __shared__ BatchRow row;
  if (threadIdx.x < sizeof(BatchRow) / 4) {
    reinterpret_cast<int32_t*>(&row)[threadIdx.x] =
        reinterpret_cast<const int32_t*>(args.batch + blockIdx.x)[threadIdx.x];
  }
  __syncthreads();
  int32_t* blocks = args.table + row.row * args.max_blocks;
  for_each_id(args.ids + row.ids_offset, row.num_blocks - row.num_applied,
              [&](int32_t i, int32_t id) { blocks[row.num_applied + i] = id; });
  __syncthreads();

  const uint32_t seq_len = row.start + row.count, block_size = args.block_size.value;
  const int32_t num_covered = (seq_len + block_size - 1) / args.block_size;
  int32_t* shown = args.block_table + blockIdx.x * args.max_blocks;
  int32_t* indices = args.indices + row.csr_offset;
  for_each_id(blocks, row.num_blocks, [&](int32_t i, int32_t id) {
    shown[i] = id;
    if (i < num_covered) indices[i] = id;
  });
#pragma unroll 1
  for (int32_t i = row.num_blocks + threadIdx.x; i < row.num_stale; i += blockDim.x) {
    shown[i] = args.pad;
  }

#pragma unroll 1
  for (int32_t i = threadIdx.x; i < row.count; i += blockDim.x) {
    const uint32_t position = row.start + i;
    const int64_t block = blocks[position / args.block_size];
    args.slot_mapping[row.token_offset + i] = block * block_size + position % args.block_size;
  }
#pragma unroll 1
  for (int64_t i = args.num_tokens + thread_index(); i < args.num_stale_tokens;
       i += gridDim.x * blockDim.x) {
    args.slot_mapping[i] = -1;
  }

  if (threadIdx.x == 0) {
    args.seq_lens[blockIdx.x] = seq_len;
    args.indptr[blockIdx.x + 1] = row.csr_offset + num_covered;
    args.last_page_len[blockIdx.x] = seq_len ? seq_len - (num_covered - 1) * block_size : 0;
  }
}
