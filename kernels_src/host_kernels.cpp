// Runs the kernels on the host, one thread block at a time. A block's threads are fibers that take
// turns from one barrier to the next.
#undef _FORTIFY_SOURCE  // A fortified longjmp refuses to jump to another stack.
#include <setjmp.h>
#include <ucontext.h>

#include <memory>
#include <stdexcept>
#include <vector>

#include "commit.cu"
#include "copy_blocks.cu"
#include "copy_slots.cu"
#include "gather.cu"
#include "gather_scaled.cu"
#include "nvfp4.cu"
#include "pack_blocks.cu"
#include "rope_raw.cu"
#include "rotate_any.cu"
#include "rotate_e4m3.cu"
#include "rotate_raw.cu"
#include "stage_blocks.cu"
#include "store.cu"
#include "store_elements.cu"
#include "strided_copy.cu"
#include "token_e4m3.cu"
#include "token_int8.cu"

namespace {

// A fiber is made once, and then entered by jumps: swapcontext makes a system call each time.
struct Fiber {
  jmp_buf place;
  bool finished;
  alignas(16) char stack[64 << 10];
};

std::vector<std::unique_ptr<Fiber>> fibers;
jmp_buf scheduler;
HostKernel running_kernel;
const void* running_args;

__attribute__((noinline)) void pass(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

void run_fiber() {
  for (Fiber& fiber = *fibers.back();; fiber.finished = true) {
    pass(fiber.place, scheduler);
    running_kernel(running_args);
  }
}

__attribute__((noinline)) void add_fiber() {
  Fiber& fiber = *fibers.emplace_back(new Fiber);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack;
  context.uc_stack.ss_size = sizeof fiber.stack;
  makecontext(&context, run_fiber, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Runs a thread to its next barrier, and returns whether it has finished instead.
bool resume(unsigned thread) {
  threadIdx.x = thread;
  if (!fibers[thread]->finished) pass(scheduler, fibers[thread]->place);
  return fibers[thread]->finished;
}

bool start(unsigned thread) {
  while (thread >= fibers.size()) add_fiber();
  fibers[thread]->finished = false;
  return resume(thread);
}

// Every other thread block runs its threads backwards, so that tests catch a missing barrier
// whichever order it depends on.
void run_block() {
  const bool backwards = (blockIdx.x + blockIdx.y + blockIdx.z) % 2;
  const auto thread = [&](unsigned turn) { return backwards ? blockDim.x - 1 - turn : turn; };
  static std::vector<unsigned> waiting;
  // All of a warp's threads meet a barrier or none does, so the first tells if fibers are needed.
  bool needs_fibers = false;
  for (unsigned turn = 0; turn < blockDim.x; ++turn) {
    if (needs_fibers || !turn || thread(turn) / WARP_LANES != thread(turn - 1) / WARP_LANES) {
      needs_fibers = !start(thread(turn));
      if (needs_fibers) waiting.push_back(thread(turn));
    } else {
      threadIdx.x = thread(turn);
      running_kernel(running_args);
    }
  }
  while (!waiting.empty()) {
    waiting.erase(std::remove_if(waiting.begin(), waiting.end(), resume), waiting.end());
  }
}

}  // namespace

static void __syncthreads() { pass(fibers[threadIdx.x]->place, scheduler); }

std::map<std::string, HostKernel>& host_kernels() {
  static std::map<std::string, HostKernel> kernels;
  return kernels;
}

void run_host_kernel(HostKernel kernel, const unsigned grid[3], unsigned threads,
                     const void* args) {
  running_kernel = kernel;
  running_args = args;
  gridDim = {grid[0], grid[1], grid[2]};
  blockDim = {threads, 1, 1};
  misaligned = false;
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z) {
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block();
    }
  }
  if (misaligned) throw std::runtime_error("a kernel made a misaligned access: a bug in kvcuda");
}
