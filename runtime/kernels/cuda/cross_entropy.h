// Cross-entropy and its gradient, in place on the logits: two reads and one write. A block takes one token.
#pragma once

#include "runtime/kernels/cuda/packs.h"
#include "runtime/kernels/cuda/reduce.h"

namespace headroom::cuda {

template <typename Value>
struct CrossEntropy {
  int64_t tokens = 0;
  int64_t vocabulary = 0;
  Value* logits = nullptr;  // They become weight x (softmax - one-hot).
  const int64_t* labels = nullptr;
  const float* weights = nullptr;
  float* losses = nullptr;  // Each token's loss, times its weight.

  Grid grid() const { return {tokens, threads_for_row(vocabulary), true}; }

  void run() const {
    const int64_t token = block_index();
    Value* const row = logits + (token * vocabulary);
    const float weight = weights[token];
    if (weight == 0) {
      for_own_packs(vocabulary, [&](int64_t column, int64_t left) { store(row + column, left, Pack{}); });
      if (thread_index() == 0) losses[token] = 0;
      return;
    }

    // The sum is kept relative to the highest logit so far, so that one read finds both. The start is finite, so that a
    // thread with no columns subtracts no infinities.
    constexpr float kBelowAnyLogit = -3e38F;
    float own_highest = kBelowAnyLogit;
    float own_sum = 0;
    for_own_packs(vocabulary, [&](int64_t column, int64_t left) {
      const Pack pack = load(row + column, left, kBelowAnyLogit);
      const float before = own_highest;
      for (const float logit : pack.at) own_highest = fmaxf(own_highest, logit);
      own_sum *= expf(before - own_highest);
      for (const float logit : pack.at) own_sum += expf(logit - own_highest);
    });
    const float highest = block_max(own_highest);
    const float sum = block_sum(own_sum * expf(own_highest - highest));

    const int64_t label = labels[token];
    const float factor = weight / sum;
    for_own_packs(vocabulary, [&](int64_t column, int64_t left) {
      Pack pack = load(row + column, left);
      for (int index = 0; index < kPackElements; ++index) {
        const float shifted = pack.at[index] - highest;
        const bool is_label = column + index == label;
        // The thread that is about to overwrite the label's logit is the only one that may read it.
        if (is_label) losses[token] = weight * (logf(sum) - shifted);
        pack.at[index] = (factor * expf(shifted)) - (is_label ? weight : 0);
      }
      store(row + column, left, pack);
    });
  }
};

}  // namespace headroom::cuda
