// Sums and maxima over a block's threads. Their order is fixed, so a kernel gives the same bits on every run.
#pragma once

#include "runtime/kernels/cuda/platform.h"

namespace headroom::cuda {

// Every thread of the block must call this, and each gets the result.
template <typename Combine>
float reduce_block(float value, Combine combine) {
  for (int lane_mask = kWarpThreads / 2; lane_mask > 0; lane_mask /= 2)
    value = combine(value, shuffle_xor(value, lane_mask));
  if (thread_count() == kWarpThreads) return value;

  float* const by_warp = shared_by_warp();
  if (thread_index() % kWarpThreads == 0) by_warp[thread_index() / kWarpThreads] = value;
  sync_block();
  value = by_warp[0];
  for (int warp = 1; warp < thread_count() / kWarpThreads; ++warp) value = combine(value, by_warp[warp]);
  sync_block();  // Otherwise a fast warp's next reduction would overwrite what a slow one has yet to read.
  return value;
}

inline float block_sum(float value) {
  return reduce_block(value, [](float left, float right) { return left + right; });
}

inline float block_max(float value) {
  return reduce_block(value, [](float left, float right) { return fmaxf(left, right); });
}

}  // namespace headroom::cuda
