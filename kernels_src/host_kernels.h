// The kernels, compiled for the host device. Call these under one lock: the GIL.
#pragma once

#include <map>
#include <string>

using HostKernel = void (*)(const void* args);

std::map<std::string, HostKernel>& host_kernels();

// Runs a whole grid. Throws if a thread made an access that would have faulted on a GPU.
void run_host_kernel(HostKernel kernel, const unsigned grid[3], unsigned threads, const void* args);
