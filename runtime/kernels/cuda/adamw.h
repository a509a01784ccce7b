// AdamW in one pass, which unscales, clips, updates, and writes the 16-bit weights.
#pragma once

#include "runtime/kernels/adamw_factors.h"
#include "runtime/kernels/cuda/packs.h"

namespace headroom::cuda {

template <typename Weight>
struct AdamW {
  int64_t count = 0;
  AdamWFactors factors{};
  const float* gradients = nullptr;
  float* master = nullptr;
  float* first_moment = nullptr;
  float* second_moment = nullptr;
  Weight* weights = nullptr;  // It gets a copy of the new master, unless it is null.

  Grid grid() const { return grid_over_elements(count); }

  void run() const {
    const int64_t first = first_own_element();
    if (first >= count) return;
    const int64_t left = count - first;
    const Pack scaled = load(gradients + first, left);
    Pack values = load(master + first, left);
    Pack means = load(first_moment + first, left);
    Pack squares = load(second_moment + first, left);
    for (int index = 0; index < kPackElements; ++index) {
      const float gradient = scaled.at[index] * factors.gradient;
      means.at[index] += (gradient - means.at[index]) * factors.first_share;
      squares.at[index] = (squares.at[index] * factors.second_kept) + (gradient * gradient * factors.second_share);
      const float deviation = (sqrtf(squares.at[index]) * factors.root) + factors.epsilon;
      values.at[index] = (values.at[index] * factors.decay) - (factors.step * means.at[index] / deviation);
    }
    store(master + first, left, values);
    store(first_moment + first, left, means);
    store(second_moment + first, left, squares);
    if (weights != nullptr) store(weights + first, left, values);
  }
};

}  // namespace headroom::cuda
