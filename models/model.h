// A model, described once: blocks of typed operators over [tokens, width] values.
// The planner has one rule for each kind of operator, and the runtime one forward and one backward.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "models/rope.h"
#include "support/dtype.h"

namespace headroom {

enum class InitialValue : uint8_t { normal, zeros, ones, uniform };

// How tensor parallelism divides a parameter. Each of the whole's equal pieces, as Q, K and V are in one matrix, is
// divided by itself. What the last ranks hold past a piece's end is padding, and stays zero.
struct ParameterCut {
  size_t dimension = 0;
  int64_t whole_size = 0;
  int64_t pieces = 1;
};

struct Parameter {
  std::string name;  // as transformers saves it
  std::vector<int64_t> shape;
  InitialValue initial_value = InitialValue::normal;
  double initial_deviation = 0;  // of `uniform`, its bound
  bool trainable = true;
  std::vector<std::string> tied_names;  // its other owners
  std::optional<ParameterCut> cut;      // `shape` is then one rank's part

  int64_t rows() const { return shape.front(); }
  int64_t row_elements() const { return shape.size() > 1 ? shape[1] : 1; }
  int64_t elements() const { return rows() * row_elements(); }
  // As in Trainer: biases and norms are not decayed.
  bool decays() const { return shape.size() > 1; }
};

// Parameters that are gathered, reduced and updated together. Blocks with tied weights share one group.
struct ParameterGroup {
  std::vector<Parameter> parameters;

  bool is_trainable() const { return parameters.front().trainable; }
};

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
  gated_activation,  // gate, up -> f(gate) * up
  add,
  dropout,
  scale,    // x -> x times a constant
  experts,  // x -> the sum of the gated MLPs that a router picks for each token
  gather,   // a rank's tokens -> all tokens
  scatter,  // a rank's term of a sum -> the sum, at that rank's tokens
  loss,     // x -> (); the output projection and cross-entropy together, so logits never outlive it
};
constexpr auto names_of(OperatorKind /*tag*/) {
  return spellings("embedding", "position embedding", "RMS norm", "layer norm", "linear", "split", "RoPE", "attention",
                   "activation", "gated activation", "add", "dropout", "scale", "experts", "gather", "scatter", "loss");
}

// The composed GELU has the values of `gelu_tanh`, but transformers writes it out in seven operators.
enum class Activation : uint8_t { silu, gelu, gelu_tanh, gelu_tanh_composed, relu };

struct ExpertShape {
  int64_t count = 0;
  int64_t per_token = 0;
  int64_t inner_width = 0;
};

struct AttentionShape {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_width = 0;
  int64_t window_tokens = 0;  // how many keys a query sees, its own included; 0 is all
  double scale = 0;

  bool is_windowed_at(int64_t length_tokens) const { return window_tokens > 0 && window_tokens < length_tokens; }
};

inline constexpr size_t kNone = SIZE_MAX;

// What tensor parallelism divides among the ranks in one operator. Heads and the vocabulary count as outputs.
enum class TensorParallelSplit : uint8_t { none, tokens, inputs, outputs };

struct Operator {
  OperatorKind kind{};
  std::vector<size_t> inputs;  // values of the block
  std::vector<size_t> outputs;
  size_t weight = kNone;  // parameters of the block's group
  size_t bias = kNone;
  size_t adapter = kNone;  // linear: LoRA's A in the block's adapter group, with B after it
  double adapter_scale = 0;

  bool weight_is_in_by_out = false;   // linear: GPT-2 stores its matrices transposed
  int64_t slice_width = 0;            // norms and RoPE act on each slice of a row this wide
  int64_t rotary_width = 0;           // RoPE: how much of each slice it turns
  double softcap = 0;                 // attention's scores and the logits are squashed to within this; 0 leaves them
  ExpertShape experts;                // their router is `weight`, followed by all gates and ups, and all downs
  double epsilon = 0;                 // norms
  double dropout = 0;                 // dropout, attention and adapters
  Activation activation{};            // both activations
  AttentionShape attention;           // attention
  std::optional<int64_t> padding_id;  // embedding: this row gets no gradient from the lookup
  TensorParallelSplit cut = TensorParallelSplit::none;
  int64_t uncut_size = 0;  // the whole input's width, or else all heads, or the whole vocabulary
};

enum class BlockRole : uint8_t { embedding, positions, layer, final_norm, head };
constexpr auto names_of(BlockRole /*tag*/) {
  return spellings("embedding", "positions", "layer", "final norm", "head");
}

inline constexpr size_t kBlockInput = 0;

struct Block {
  std::string name;
  BlockRole role{};
  int64_t layer = 0;  // among the blocks whose role is `layer`
  size_t group = 0;
  size_t adapter_group = kNone;
  std::vector<int64_t> value_widths;  // value kBlockInput comes from the block before, and the last goes to the next
  std::vector<Operator> operators;
};

struct Model {
  std::string name;         // as the user gave it
  std::string family;       // config.json's model_type
  std::string base_prefix;  // some checkpoints leave this off their tensors' names
  int64_t layers = 0;
  int64_t vocabulary = 0;
  int64_t max_positions = 0;
  bool max_positions_is_hard = false;  // false for RoPE that merely was not trained further
  std::optional<Rope> rope;            // only where the runtime can compute it
  std::optional<DType> checkpoint_dtype;
  std::string why_not_native;          // what the runtime lacks to train it; empty if nothing
  bool is_approximate = false;         // an unknown decoder, described as the nearest Llama
  int64_t undescribed_parameters = 0;  // in the checkpoint, but in no operator
  std::vector<ParameterGroup> groups;
  std::vector<Block> blocks;

  int64_t parameter_count() const;
  int64_t trainable_parameter_count() const;
  int64_t hidden_width() const;
  // The first layer's; layers differ only in window and scale.
  const Operator& attention() const;
};

}  // namespace headroom
