// The model code of Megatron-LM and nanotron, for one rank, on the emulation of PyTorch.
#pragma once

#include <deque>
#include <map>
#include <span>

#include "planner/job/model_parallelism.h"
#include "planner/stacks/emulation/engine.h"
#include "planner/stacks/megatron/rules.h"

namespace headroom::megatron {

using emulation::Tensor;

// A matrix. Products that share their input share one, as Q, K and V do.
struct Weight {
  int64_t elements = 0;
  emulation::Leaf leaf;
};

struct Rank {
  const Job& job;
  const Strategy& strategy;
  const Details& details;
  const Model& model;  // It is already split for the tensor group.
  BlockRange blocks;
  emulation::Engine& engine;
};

class StageModel {
 public:
  explicit StageModel(const Rank& rank);

  std::deque<Weight>& weights() { return weights_; }
  // Norms and biases, whose gradients are too small to follow one by one.
  int64_t vector_elements() const { return vector_elements_; }
  // Returns the size of the activation that passes between two stages.
  int64_t boundary_elements() const;

  // Returns the loss on the last stage.
  Tensor forward(Tensor input);

 private:
  using Values = SmallList<Tensor, 32>;

  Tensor run_block(size_t index, const Tensor& input);
  void run_column_products(size_t index, const Operator& gather, Values& values);
  Tensor run_operator(size_t index, const Operator& op, const Values& values);
  Tensor run_attention(const ops::Attention& op, const Tensor& query, const Tensor& key, const Tensor& value) const;
  Tensor run_loss(Tensor logits) const;
  Tensor column_product(const Tensor& input, Weight& weight, int64_t in_width);
  Tensor scatter(const Tensor& term);

  Tensor use(Weight& weight) const;
  Weight& weight_of(size_t block, const Operator& op) {
    return *by_parameter_.at({rank_.model.blocks[block].group, op.weight()});
  }
  StepId start_collective(Action action, const Tensor& whole, const Tensor& share = {}) const;
  void use_gather_buffer(int64_t elements);

  const Rank& rank_;
  emulation::Engine& engine_;
  int64_t tokens_;
  int64_t tensor_ranks_;
  DType dtype_;
  std::vector<int64_t> turns_;
  std::deque<Weight> weights_;
  std::map<std::pair<size_t, size_t>, Weight*> by_parameter_;
  int64_t vector_elements_ = 0;
  Tensor gather_buffer_;  // both libraries keep one for the whole run
};

}  // namespace headroom::megatron
