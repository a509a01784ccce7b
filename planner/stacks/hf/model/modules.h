// transformers', peft's and bitsandbytes' modules, line by line as far as they allocate.
#pragma once

#include <map>

#include "planner/stacks/emulation/ops.h"
#include "planner/stacks/hf/process.h"

namespace headroom::hf {

// Names the output that the model computes from its last hidden states.
enum class Head : uint8_t { loss, logits, fused_log_probs };

// One call of the model.
struct ModelCall {
  int64_t samples = 0;
  int64_t length = 0;  // Each sample has so many tokens.
  Head head = Head::loss;
  int64_t kept_tokens = 0;  // The head sees only so many of each sample's last tokens, or all of them where this is 0.
  bool disables_adapters = false;
  bool fills_cache = false;  // It does so whatever use_cache says.
};

struct SideValues {
  // The key is the block that exports one, and its value there.
  std::map<std::pair<size_t, size_t>, Tensor> values;
  std::vector<Tensor> graphs;

  // A recomputed value is exported again, and keeps alive all that its own graph has saved.
  void keep_graph(const emulation::Frame& frame, size_t first_node) {
    for (size_t node = first_node; node < frame.refilled; ++node)
      graphs.insert(graphs.end(), frame.nodes[node]->saved.begin(), frame.nodes[node]->saved.end());
  }
};

struct RopeTable {
  int64_t rotary_width = 0;
  Tensor cosines;
  Tensor sines;
};

// Holds the state that the layers of one forward pass share.
struct Pass : ModelCall {
  const Process& process;
  Wrapper& wrapper;
  SmallList<RopeTable, 2> rope_tables;
  Tensor mask;
  Tensor window_mask;
  std::vector<Tensor>* key_value_cache = nullptr;
  std::shared_ptr<SideValues> side_values;  // Each checkpoint keeps them until its backward pass.

  int64_t tokens() const { return samples * length; }
  bool is_checkpointed() const { return process.engine.modes.is_training && process.strategy.checkpointed_layers > 0; }
  // Returns an empty tensor for a null weight.
  Tensor use(Weight* weight) const;

  // Runs a module's forward function between the wrapper's hooks.
  template <typename Forward>
  Tensor call(const Module& module, const Tensor& input, const Forward& forward) const {
    wrapper.enter_module(module, input.requires_grad());
    Tensor output = forward();
    wrapper.leave_module(module, output.requires_grad());
    return output;
  }
};

// `follows_gate` marks the last product of a gated MLP.
Tensor run_linear(const Pass& pass, const LinearModule& module, const Tensor& x, bool follows_gate = false);
// Adds the adapter's change to the base layer's result.
Tensor with_adapter(const Pass& pass, const LinearModule& module, const Tensor& x, Tensor result);
Tensor run_norm(const Pass& pass, const ops::Norm& op, const Module& module, const Tensor& x, const Tensor& gate = {});
Tensor run_activation(const Pass& pass, Activation function, const Tensor& x);
// The activation has been applied to `gate` unless the kernels are fused.
Tensor run_gate(const Pass& pass, const Tensor& gate, const Tensor& up);
Tensor run_softcap(Tensor x);
Tensor run_router(const Pass& pass, const ops::Route& op, const LinearModule& router, const Tensor& x);
Tensor run_experts(const Pass& pass, const ops::Experts& op, const OperatorModules& modules, const Tensor& x,
                   const Tensor& shares);
// peft builds an adapted copy of a bare parameter in each forward pass, and the product saves that copy.
Tensor adapted(const Pass& pass, const LinearModule& module);
// Sums the `per_token` rows of each token, each times its share.
Tensor weighted_sum(const Tensor& rows, const Tensor& shares, int64_t per_token);
Tensor run_convolution(const Pass& pass, const ops::Convolution& op, const Module& module, const Tensor& x);
Tensor run_delta_rule(const Pass& pass, const ops::DeltaRule& op, const Module& module, const Tensor& heads,
                      const Tensor& strength, const Tensor& decay);
Tensor run_rope(const Pass& pass, const ops::Rotation& rope, const Tensor& x);

struct Heads {
  Tensor query;
  Tensor key;
  Tensor value;
  bool query_is_head_major = false;
  bool keys_are_head_major = false;
};

struct Attended {
  Tensor output;
  Tensor probabilities;  // eager attention returns them, and the layer holds them to its end
};
// Each rope is null where that input is not turned, or has been already. `sinks` is null for attention without them.
Attended run_attention(const Pass& pass, const ops::Attention& op, std::array<const ops::Rotation*, 2> ropes,
                       Weight* sinks, Tensor query, Tensor key, Tensor value);

// The same from the cache on, for queries and keys that are ready.
Attended attend(const Pass& pass, const ops::Attention& op, const emulation::AttentionCall& call, Heads heads,
                const Tensor& mask, Weight* sinks);

struct ModelOutput {
  Tensor loss;    // For some objectives, this is each token's log-probability.
  Tensor logits;  // empty where the loss never builds them
  std::vector<Tensor> key_value_cache;
};
ModelOutput run_head(const Pass& pass, const ops::Loss& op, const LinearModule& head, const Tensor& x);
// Returns the loss that this pass takes, which in evaluation may not be the job's.
Loss loss_of(const Pass& pass);
// Runs the head on the tokens that the call keeps, and then whatever the call asks for.
ModelOutput run_last_block(Pass pass, Tensor hidden);
// enable_input_require_grads: checkpointing needs a path for gradients through frozen layers.
Tensor requiring_gradient(const Tensor& x);
// Runs a layer, under a checkpoint if the job gives this block one.
Tensor run_checkpointed(const Pass& pass, size_t block, const Tensor& input,
                        const std::function<Tensor(const Tensor&)>& layer);
// Runs the head and the loss as one kernel that never builds all logits.
Tensor run_fused_head(const Pass& pass, const LinearModule& head, const Tensor& x);

ModelOutput run_model(const Process& process, Wrapper& wrapper, const ModelCall& call);
// The same under the job's autocast, with the output as Trainer gets it.
ModelOutput call_model(const Process& process, Wrapper& wrapper, const ModelCall& call);
// The buffers that older versions keep in every layer.
std::vector<Tensor> make_model_buffers(const Process& process);

}  // namespace headroom::hf
