// Copies slots within a cache, as if every source were read before any destination is written.
//
// A column is one vector of a slot's row, in one plane. Data never moves between columns, so a task
// takes a few columns of all the pairs. Its thread block reads them, meets at a barrier, and writes
// them: no thread block has to wait for another.
#include "platform.cuh"

// Aligned, so that it is stored in one access.
struct alignas(16) AlignedVector {
  Vector vector;
};

KERNEL(copy_slots, CopySlotsArgs) {
  __shared__ AlignedVector shared[SHARED_SLOT_VECTORS];
  const uint32_t task_vectors = args.num_pairs * args.task_columns.value;
  AlignedVector* held = shared;
  if (args.scratch) {
    held = reinterpret_cast<AlignedVector*>(args.scratch) + uint64_t{blockIdx.x} * task_vectors;
  }
#pragma unroll 1
  for (uint32_t task = blockIdx.x; task < args.num_tasks; task += gridDim.x) {
    const Plane plane = args.planes[task / args.plane_tasks];
    const uint32_t first_column = task % args.plane_tasks * args.task_columns.value;
#pragma unroll 1
    for (int writing = 0; writing < 2; ++writing) {
      // Each thread uses only its own entries of `held`, so no barrier is needed between tasks.
      if (writing) __syncthreads();
#pragma unroll 1
      for (uint32_t i = threadIdx.x; i < task_vectors; i += blockDim.x) {
        const uint32_t pair = i / args.task_columns, column = first_column + i % args.task_columns;
        const Index src(args.src, pair), dst(args.dst, pair);
        if (!src.below(args.num_slots) || !dst.below(args.num_slots)) {
          src.report(args.num_slots, &args.faults->slot);
          dst.report(args.num_slots, &args.faults->slot);
          continue;
        }
        const uint32_t head = column / plane.run_vectors, slot = writing ? dst.low : src.low;
        const bool moves = src.low != dst.low && dst.low / args.block_size != args.null_block;
        if (!moves || head >= plane.heads.value) continue;
        char* address = plane.base + slot / args.block_size * plane.page_stride_bytes +
                        slot % args.block_size * plane.token_stride_bytes +
                        head * plane.head_stride_bytes +
                        column % plane.run_vectors * args.vector_bytes;
        if (writing) save(address, held[i].vector, args.vector_bytes);
        else held[i].vector = load(address, args.vector_bytes);
      }
    }
  }
}
