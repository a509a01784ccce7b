// What transformers' own model does in a forward pass, as models/tracing/tracer/ records it.
// One trace serves every job: sizes are formulas, types are rules, and each step says what its backward pass needs.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "support/json.h"

namespace headroom::tracing {

// These are places in Trace::sizes, and among a program's values.
using SizeId = int32_t;
using ValueId = int32_t;
inline constexpr int32_t kAbsent = -1;

// It is `scale * samples^i * length^j + offset`, where the length is first capped and rounded.
struct Factor {
  double scale = 0;
  int samples_power = 0;
  int length_power = 0;
  double offset = 0;
  bool offset_is_per_sample = false;
  int64_t length_multiple = 1;  // A negative one stands for rounding down.
  int64_t most_length = 0;      // There is no cap at 0.
};

struct Size {
  double constant = 0;
  std::vector<Factor> factors;
};

// A float's type is promoted from the step's inputs, unless one of these rules or `type_of` gives it.
enum class TypeRule : uint8_t { promoted, fp32, weights };
constexpr auto names_of(TypeRule /*tag*/) { return spellings("promoted", "fp32", "weights"); }

struct Output {
  ValueId value = 0;
  SizeId size = 0;
  int32_t shares = kAbsent;   // It has the memory of the input at this place.
  bool is_view = false;       // Otherwise sharing means a write in place.
  int64_t element_bytes = 0;  // It is 0 for a float that follows the job's precision.
  TypeRule type{};
  ValueId type_of = kAbsent;
};

struct Allocation {
  SizeId size = 0;
  int64_t element_bytes = 0;  // It is 0 for the type of the step's result.
};

// This is what it takes to compute the gradient of one input.
struct Gradient {
  size_t input = 0;
  std::vector<size_t> saved;  // These are places among the inputs, and then the outputs.
  std::vector<Allocation> saved_copies;
  std::vector<Allocation> temporaries;
  std::optional<Allocation> result;  // Without one, it is the output's gradient or a view of that.
  bool is_view = false;
};

enum class StepKind : uint8_t {
  input,      // One of a layer's arguments.
  parameter,  // A parameter that the code uses by itself, and not through a linear layer.
  constant,   // A buffer, or part of the batch.
  any_operator,
  cast,
  softmax,
  dropout,
  cross_entropy,
  weighted_sum,  // Sums the outputs of each token's experts.
  linear,
  adapter,  // Adds any adapter's result to that of a subclass of Linear, whose own code was recorded.
  mask,
  attention,  // The model's eager attention follows, up to `end_of_attention`. A fused kernel replaces those steps.
  end_of_attention,
  sdpa,      // The model's own call of scaled_dot_product_attention.
  embedded,  // Marks the embeddings, which checkpointing makes need a gradient.
  enter,     // A module's call begins.
  leave,
  layer,
};
constexpr auto names_of(StepKind /*tag*/) {
  return spellings("input", "parameter", "constant", "operator", "cast", "softmax", "dropout", "cross_entropy",
                   "weighted_sum", "linear", "adapter", "mask", "attention", "end_of_attention", "sdpa", "embedded",
                   "enter", "leave", "layer");
}

enum class Autocast : uint8_t { none, lower, raise };
constexpr auto names_of(Autocast /*tag*/) { return spellings("none", "lower", "raise"); }

// Its inputs are the queries, keys, values, mask and bias.
struct AttentionStep {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_width = 0;
  int64_t value_width = 0;
  SizeId samples = 0;
  SizeId queries = 0;  // of each sample
  SizeId keys = 0;
  bool query_is_head_major = false;
  bool keys_are_head_major = false;
};

// A step in a loop whose turns depend on the shape is recorded for only a few turns.
struct Loop {
  SizeId turns = 0;
  int64_t traced_turns = 0;
  bool is_middle = false;  // This turn also stands for those that were not recorded.
  bool outlasts = false;   // Python keeps every turn's output until the loop ends.
};

struct Step {
  StepKind kind{};
  std::vector<ValueId> inputs;
  std::vector<Output> outputs;
  std::vector<ValueId> frees;  // Python lets go of these once the step is done.
  // These are places in the program's list of parameters. A `layer` step gives that list, as places in the model's.
  std::vector<size_t> parameters;
  std::vector<Gradient> gradients;
  std::vector<size_t> promoted;  // The inputs at these places decide the type of the outputs.
  Autocast autocast{};
  bool has_graph = true;
  bool leads_to_side_result = false;
  bool only_copies_batches = false;  // With one sample, the input is already laid out as the output is.
  SizeId terms = kAbsent;            // This is the length of each of its sums.
  std::optional<Loop> loop;
  std::optional<AttentionStep> attention;
  double dropout = 0;
  bool is_head = false;  // The head begins here, with this step's first input.
  int64_t window_tokens = 0;
  bool is_always_built = false;  // A mask is built even where a fused kernel could do without one.
  size_t index = 0;              // of the argument, or of the layer
  size_t program = 0;            // of the layer
  bool has_side_values = false;  // The layer takes or leaves tensors other than through its call.
};

// An outer program runs all that lies around the layers, and its results are the loss and the logits.
struct Program {
  size_t values = 0;
  std::vector<Step> steps;
  std::vector<ValueId> results;
  std::vector<ValueId> side_results;  // A layer leaves these results for later ones, in an object that it was given.
  std::vector<size_t> parameters;     // Only an outer program has its own list.
};

// Says where in the forward pass a parameter is first used.
enum class Stage : uint8_t { before_layers, layer, after_layers, head };

struct TracedParameter {
  std::string name;
  std::vector<int64_t> shape;
  int64_t in_width = 0;      // It is 0 unless this is the weight of a linear layer.
  int64_t other_owners = 0;  // So many more linear layers share it.
  bool is_quantizable = false;
  bool is_embedding = false;
  bool is_frozen = false;
  bool is_idle = false;  // The loss has no gradient for it.
  bool is_fp32 = false;
  std::vector<std::string> former_modules;  // peft adapts this bare parameter where a job names these.
  Stage stage{};
  size_t layer = 0;

  int64_t elements() const;
};

struct Trace {
  std::string transformers_version;
  std::vector<std::string> kernel_packages;  // The model would use these installed packages, which the trace did not.
  std::vector<TracedParameter> parameters;
  size_t embedding = 0;
  size_t head = 0;
  std::optional<size_t> head_bias;
  size_t layers = 0;  // They include those of towers, which never run.
  std::vector<Size> sizes;
  std::vector<Program> programs;
  std::array<std::array<size_t, 2>, 2> outer_programs{};  // by fused attention, and then by padding
  int64_t buffer_bytes = 0;
  int64_t most_positions = 0;  // It is 0 where the config states none.
  bool positions_are_a_table = false;
  int64_t firm_length = 0;    // If it is not 0, longer samples take steps that the programs lack.
  int64_t firm_multiple = 1;  // So do samples whose length is no multiple of this.
  bool has_sdpa = false;
  bool has_flash = false;
  bool has_checkpointing = false;
  bool has_softcapped_logits = false;
  std::string lora_targets;  // These are the default, separated by commas. It is empty for all-linear.
  std::vector<std::string> unadaptable_modules;  // peft refuses these linear layers, or fails on them.

  const Program& outer(bool has_fused_attention = false, bool is_padded = false) const {
    return programs[outer_programs.at(has_fused_attention ? 1 : 0).at(is_padded ? 1 : 0)];
  }
  std::vector<int64_t> sizes_at(int64_t samples, int64_t length) const;
  // Counts the multiplications in one sample's forward pass, other than those of attention steps.
  double products_of_a_sample(int64_t length) const;
  bool has_experts() const;
};

Trace read_trace(const Json& json);

}  // namespace headroom::tracing
