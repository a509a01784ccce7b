// Tensor parallelism as a change to a model's description, after Shoeybi et al. 2019 and Korthikanti et al. 2022.
#pragma once

#include "models/model.h"

namespace headroom {

struct TensorSplit {
  int64_t ranks = 1;
  bool splits_tokens = true;    // sequence parallelism; without it, `gather` does nothing and `scatter` only sums
  int64_t vocabulary_unit = 8;  // A rank's part is a multiple of this, as cuBLAS's fast kernels need.
};

// Returns an empty text where so many ranks can share the model's layers.
std::string why_not_divisible(const Model& model, int64_t ranks);
// Returns an empty text if the runtime can divide each of the operators among ranks, and otherwise the reason.
std::string why_operators_are_indivisible(const Model& model);

// Returns what one rank holds and computes. A sublayer's first products are cut by their outputs and its last by its
// inputs, and the embedding and the loss by the vocabulary. Between sublayers, a rank has its share of the tokens, and
// such a value's width is its share of the elements for each token. Parameters that are not cut get a part of their
// gradient on each rank.
Model split_across_ranks(Model model, const TensorSplit& split);

}  // namespace headroom
