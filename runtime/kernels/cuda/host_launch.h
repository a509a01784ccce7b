// Runs a CUDA kernel on the host, to find wrong indices, arithmetic and barriers without a card. It says nothing of
// speed.
#pragma once

#include <functional>

#include "runtime/kernels/cuda/platform.h"

namespace headroom::cuda {

// Each warp runs as far as it can before the next starts, and the seed orders the warps and their lanes. Shared memory
// starts as NaN. It throws std::logic_error where the lanes of a warp do not reach a shuffle together.
void run_grid_on_host(const Grid& grid, const std::function<void()>& run_thread, uint64_t seed);

template <typename Kernel>
void launch_on_host(const Kernel& kernel, uint64_t seed = 0) {
  run_grid_on_host(kernel.grid(), [&kernel] { kernel.run(); }, seed);
}

}  // namespace headroom::cuda
