// One operator of a block, over [tokens, width] values.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "models/rope.h"
#include "support/names.h"

namespace headroom {

inline constexpr size_t kNone = SIZE_MAX;

enum class OperatorKind : uint8_t {
  embedding,           // () -> weight[token]
  position_embedding,  // x -> x + weight[position]
  rms_norm,
  layer_norm,
  linear,
  split,  // x -> its columns, cut to the outputs' widths
  rope,
  attention,         // q, k, v -> causal attention within each sample
  activation,        // x -> f(x)
  gated_activation,  // gate, up -> f(gate) * up; the two may lie side by side in one input
  add,
  dropout,
  scale,        // x -> x times a constant
  multiply,     // x, y -> x * y, where y may be one number for each token
  slice,        // x -> some of its columns, or all of them
  join_heads,   // x, y -> each head of x with y's beside it, where all heads may share one y
  route,        // x, or the experts' scores -> each token's share for the experts that it is sent to
  experts,      // x, shares -> the weighted sum of the gated MLPs that were chosen for each token
  convolution,  // x -> SiLU of a short causal convolution over each channel
  delta_rule,   // Q, K and V side by side, b, a -> the gated delta rule's output (Yang et al., 2024)
  gather,       // a rank's tokens -> all tokens
  scatter,      // a rank's term of a sum -> the sum, at that rank's tokens
  loss,         // x -> (); the output projection and cross-entropy together, so logits never outlive it
  traced,       // a whole layer of transformers' own model, which the model's trace describes
  // Only the native stack's fusion makes these two.
  add_and_norm,  // x, y -> x + y, and the norm of that sum
  qkv_rope,      // Q, K and V side by side -> Q and K after their norms and RoPE, and V
};
constexpr auto names_of(OperatorKind /*tag*/) {
  return spellings("embedding", "position embedding", "RMS norm", "layer norm", "linear", "split", "RoPE", "attention",
                   "activation", "gated activation", "add", "dropout", "scale", "multiply", "slice", "join heads",
                   "route", "experts", "convolution", "delta rule", "gather", "scatter", "loss", "traced",
                   "add and norm", "Q/K/V with RoPE");
}

// The composed GELU has the values of `gelu_tanh`, but transformers writes it out in seven operators.
enum class Activation : uint8_t { silu, gelu, gelu_tanh, gelu_tanh_composed, relu, sigmoid };

struct ExpertShape {
  int64_t count = 0;
  int64_t per_token = 0;
  int64_t inner_width = 0;

  bool operator==(const ExpertShape&) const = default;
};

struct AttentionShape {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_width = 0;
  int64_t window_tokens = 0;  // A query sees this many keys, its own included. With 0 it sees all.
  double scale = 0;
  int64_t narrower_value_width = 0;  // It is 0 where values are as wide as keys.

  int64_t value_width() const { return narrower_value_width > 0 ? narrower_value_width : head_width; }
  bool is_windowed_at(int64_t length_tokens) const { return window_tokens > 0 && window_tokens < length_tokens; }
  bool operator==(const AttentionShape&) const = default;
};

// An RMS norm works in fp32. This says how it applies its weight, if it has one.
enum class NormWeight : uint8_t {
  after_cast,   // The result is cast back, and then multiplied.
  before_cast,  // It is multiplied in fp32, and then cast.
  plus_one,     // The same, by one more than the weight.
};

// How a router turns scores into shares.
enum class Routing : uint8_t {
  softmax,            // It is taken over all experts, before the best are chosen.
  softmax_of_chosen,  // It is taken over the best alone.
  sigmoid,
};

// The attributes of each family of operators. A soft cap squashes values to within itself, unless it is 0.
namespace ops {

struct Embedding {
  std::optional<int64_t> padding_id;  // This row gets no gradient from the lookup.
  bool is_by_position = false;
  int64_t spare_rows = 0;  // OPT's first position has the row after these.

  bool operator==(const Embedding&) const = default;
};

struct Norm {
  int64_t slice_width = 0;  // Each slice of a row is normalised by itself.
  double epsilon = 0;
  bool subtracts_mean = false;
  NormWeight weight = NormWeight::after_cast;

  float weight_offset() const { return weight == NormWeight::plus_one ? 1 : 0; }
  bool operator==(const Norm&) const = default;
};

struct Linear {
  bool weight_is_in_by_out = false;  // GPT-2 stores its matrices transposed.
  double adapter_scale = 0;
  double adapter_dropout = 0;
  // Several linear operators on one input can be joined, with their outputs side by side. These were their ids.
  std::vector<size_t> joined_ids;
  bool is_router = false;  // transformers keeps a router's matrix as a bare parameter, which is never quantised.

  bool operator==(const Linear&) const = default;
};

struct Rotation {
  int64_t head_width = 0;
  int64_t rotary_width = 0;            // Only this many leading columns of each head turn.
  std::shared_ptr<const Rope> angles;  // It is null where the runtime cannot compute them.
  Norm norm;                           // This is for the heads' own norms, where they are fused in.

  bool operator==(const Rotation&) const = default;
};

struct Attention {
  AttentionShape shape;
  double dropout = 0;
  double softcap = 0;
  bool has_sinks = false;  // Each head has a learnt score that takes a share of the softmax.
  bool has_alibi = false;

  bool operator==(const Attention&) const = default;
};

struct Pointwise {
  Activation function{};
  bool is_gated = false;

  bool operator==(const Pointwise&) const = default;
};

struct Dropout {
  double probability = 0;

  bool operator==(const Dropout&) const = default;
};

struct Scale {
  double factor = 1;
  bool rounds_factor = false;  // The factor is first rounded to the type of the values, as Gemma was trained.
  bool is_stored = false;      // The factor is the block's stored one.

  bool operator==(const Scale&) const = default;
};

// This is for splits and slices.
struct Columns {
  int64_t first = 0;
  int64_t heads = 1;  // Each head's columns are split by themselves.

  // Layers are compared to find those that cost the same, which where a slice starts does not change.
  bool operator==(const Columns& other) const { return heads == other.heads; }
};

// The loss that spreads tokens over the experts (Fedus et al., 2021), taken over all routed layers together.
struct Balance {
  double weight = 0;  // There is none at 0.
  int64_t layers = 0;
  int64_t experts = 0;

  bool operator==(const Balance&) const = default;
};

struct Route {
  ExpertShape shape;
  Routing routing{};
  bool scores_in_fp32 = false;
  bool keeps_fp32_shares = false;
  bool renormalizes = false;  // A token's shares are scaled to a sum of 1.
  Balance balance;

  bool operator==(const Route&) const = default;
};

struct Convolution {
  int64_t kernel_tokens = 0;

  bool operator==(const Convolution&) const = default;
};

struct DeltaRule {
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_width = 0;  // Each head has so many columns.
  int64_t value_width = 0;

  bool operator==(const DeltaRule&) const = default;
};

struct Experts {
  ExpertShape shape;
  Activation function{};
  double clamp = 0;  // gpt-oss keeps the gate and the up values within this.
  // gpt-oss stores its matrices transposed, with the gate and the up columns taking turns.
  bool weight_is_in_by_out = false;
  // Checkpoints and peft know the gate, up and down matrices by these names, if each expert was once a module.
  std::array<std::string_view, 3> former_modules{};
  double adapter_scale = 0;
  std::optional<Route> router;  // Once routers are lowered, the second input is the scores, and this routes by them.

  bool operator==(const Experts&) const = default;
};

struct Loss {
  double softcap = 0;
  std::optional<double> logit_scale;
  Balance balance;

  bool operator==(const Loss&) const = default;
};

struct Traced {
  size_t layer = 0;  // This is its place among the trace's layers.
  size_t program = 0;

  // Layers are compared to find those that cost the same.
  bool operator==(const Traced& other) const { return program == other.program; }
};

using Attributes = std::variant<std::monostate, Embedding, Norm, Linear, Rotation, Attention, Pointwise, Dropout, Route,
                                Experts, Convolution, DeltaRule, Loss, Scale, Columns, Traced>;

}  // namespace ops

// Attention's sinks are its `weight`, and so is the delta rule's decay. LoRA's A and B are `adapter_down` and
// `adapter_up`.
enum class ParameterRole : uint8_t {
  weight,
  bias,
  expert_gate_up,
  expert_down,
  expert_gate_up_bias,
  expert_down_bias,
  expert_scale,
  query_norm,
  key_norm,
  adapter_down,
  adapter_up
};

struct ParameterUse {
  ParameterRole role{};
  size_t index = 0;              // This is its place in the block's own group, or in the block's adapter group.
  size_t part = 0;               // This tells joined linear operators apart, and the experts' two adapters.
  bool is_trained_copy = false;  // It is trained in full beside the adapters, as peft's modules_to_save are.

  bool is_in_adapter_group() const { return is_trained_copy || role >= ParameterRole::adapter_down; }
  bool operator==(const ParameterUse&) const = default;
};

// Names the dimension of an operator that tensor parallelism divides. Heads and the vocabulary count as outputs.
enum class TensorParallelSplit : uint8_t { none, tokens, inputs, outputs };

struct Operator {
  OperatorKind kind{};
  // This is its place in the block as the family described it. Dropout draws from it, so no later pass may change it.
  size_t id = kNone;
  std::vector<size_t> inputs;  // These are values of the block.
  std::vector<size_t> outputs;
  std::vector<ParameterUse> parameters;
  ops::Attributes attributes;
  TensorParallelSplit cut = TensorParallelSplit::none;
  int64_t uncut_size = 0;  // This is the whole input's width, or else all heads, or the whole vocabulary.

  template <typename Attributes>
  const Attributes& as() const {
    return std::get<Attributes>(attributes);
  }
  // Returns null for an operator of another family.
  template <typename Attributes>
  const Attributes* try_as() const {
    return std::get_if<Attributes>(&attributes);
  }
  // Returns the parameter's index in its group, or kNone.
  size_t parameter(ParameterRole role) const;
  bool has(ParameterRole role) const { return parameter(role) != kNone; }
  size_t weight() const { return parameter(ParameterRole::weight); }
  size_t bias() const { return parameter(ParameterRole::bias); }
  // Returns the share of elements that training drops, of whatever this operator drops.
  double dropout() const;

  bool operator==(const Operator&) const = default;
};

}  // namespace headroom
