// One forward and one backward for each operator, the same on every device, with no autograd.
// Each allocates exactly the outputs and temporaries that its rule in planner/rules declares; change them together.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "data/batches.h"
#include "planner/operators/operator_rules.h"
#include "runtime/collectives/collectives.h"

namespace headroom {

// A micro-batch on the device, with the host's copy for its sizes and seeds.
struct DeviceBatch {
  const MicroBatch* host = nullptr;
  at::Tensor bytes;

  int64_t tokens() const { return host->tokens(); }
  size_t samples() const { return host->samples.size(); }
  at::Tensor ids() const { return field(0, tokens(), at::kLong); }
  at::Tensor labels() const { return field(layout().labels_offset_bytes(), tokens(), at::kLong); }
  at::Tensor positions() const { return field(layout().positions_offset_bytes(), tokens(), at::kLong); }
  at::Tensor target_weights() const { return field(layout().weights_offset_bytes(), tokens(), at::kFloat); }
  at::Tensor starts() const { return field(layout().starts_offset_bytes(), layout().samples + 1, at::kInt); }
  // One sample's part of a value, along the dimension that counts tokens.
  at::Tensor rows_of(size_t sample, const at::Tensor& value, int64_t dimension = 0) const {
    return value.slice(dimension, host->starts[sample], host->starts[sample + 1]);
  }

 private:
  BatchLayout layout() const { return {tokens(), std::ssize(host->samples)}; }
  at::Tensor field(int64_t offset_bytes, int64_t count, at::ScalarType type) const {
    return bytes.narrow(0, offset_bytes, count * static_cast<int64_t>(c10::elementSize(type))).view(type);
  }
};

// LoRA's A and B.
struct Adapter {
  at::Tensor down;
  at::Tensor up;
};

// Values are [tokens, width]. What a pass does not use is undefined. Parameters' gradients are fp32, and are added to.
struct OperatorCall {
  const Operator& op;
  const RuleContext& context;
  DeviceBatch batch;
  bool is_training = true;
  uint64_t site = 0;  // tells this operator's dropout from the others'
  Tensors inputs;
  Tensors output_gradients;
  at::Tensor input_gradient;  // to add to, in place of making one
  at::Tensor output;
  at::Tensor statistics;
  at::Tensor weight;
  at::Tensor bias;
  at::Tensor weight_gradient;
  at::Tensor bias_gradient;
  Adapter adapter;
  Adapter adapter_gradient;
  at::Tensor rope_table;
  at::Tensor loss_sum;
  Collectives* tensor_group = nullptr;
  int64_t tensor_rank = 0;
};

// The outputs, then the statistics if the rule has any.
Tensors run_forward(const OperatorCall& call);
// The inputs' gradients, unless the rule passes the output's through or the call has one to add to.
Tensors run_backward(const OperatorCall& call);

}  // namespace headroom
