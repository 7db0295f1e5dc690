// Copies between two strided arrays of one shape, a vector a thread.
#include "platform.cuh"

KERNEL(strided_copy, StridedCopyArgs) {
  uint32_t rest = thread_index();
  if (rest >= args.num_vectors) return;
  const char* src = args.src;
  char* dst = args.dst;
#pragma unroll 1
  for (uint32_t axis = 0; axis < args.ndim; ++axis) {
    const uint32_t position = rest % args.size[axis];
    rest = rest / args.size[axis];
    src += position * args.src_stride_bytes[axis];
    dst += position * args.dst_stride_bytes[axis];
  }
  save(dst, load(src, args.vector_bytes), args.vector_bytes);
}
