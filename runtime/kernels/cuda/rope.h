// RoPE, which pairs column i of a head with column i + width / 2, as transformers does. A block takes one token.
#pragma once

#include "runtime/kernels/cuda/packs.h"

namespace headroom::cuda {

template <typename Value>
struct Rope {
  int64_t tokens = 0;
  int heads = 0;
  int head_width = 0;
  const int64_t* positions = nullptr;
  const Value* table = nullptr;  // For each position, it has a head's cosines and then its sines.
  float direction = 1;           // Backward turns the gradient back, with -1.
  const Value* input = nullptr;
  Value* output = nullptr;  // It may be the input, since one thread reads and writes both halves of a pair.

  Grid grid() const { return {tokens, threads_for_row(int64_t{heads} * head_width / 2)}; }

  void run() const {
    const int half = head_width / 2;
    const int packs_per_half = (half + kPackElements - 1) / kPackElements;
    const Value* const angles = table + (positions[block_index()] * head_width);
    for (int pack = thread_index(); pack < heads * packs_per_half; pack += thread_count()) {
      const int column = pack % packs_per_half * kPackElements;
      const int left = half - column;
      const int64_t first = (((block_index() * heads) + (pack / packs_per_half)) * head_width) + column;
      const Pack cosines = load(angles + column, left);
      const Pack sines = load(angles + half + column, left);
      Pack low = load(input + first, left);
      Pack high = load(input + first + half, left);
      for (int index = 0; index < kPackElements; ++index) {
        const float sine = direction * sines.at[index];
        const float turned_low = (low.at[index] * cosines.at[index]) - (high.at[index] * sine);
        high.at[index] = (high.at[index] * cosines.at[index]) + (low.at[index] * sine);
        low.at[index] = turned_low;
      }
      store(output + first, left, low);
      store(output + first + half, left, high);
    }
  }
};

}  // namespace headroom::cuda
