// One rule for each operator: what it saves, what it needs while it runs, and what it costs.
// The kernels in runtime/operators allocate exactly these outputs and temporaries, and the tests hold them to it.
#pragma once

#include "planner/job/job.h"
#include "planner/schedule/schedule.h"
#include "support/units.h"

namespace headroom {

// The longest micro-batch, and the kernels that it will meet.
struct RuleContext {
  int64_t samples = 0;  // So many samples of full length make up the tokens.
  int64_t seq_len = 0;
  DType dtype{};
  Attention attention{};
  int64_t loss_chunk_tokens = 0;
  bool is_cpu = false;
  int64_t threads = 1;
  int64_t most_samples = 0;  // Packing puts up to so many shorter ones in the same tokens.
  bool is_deterministic = false;
  int64_t tensor_ranks = 1;
  KernelSet kernels;
  int64_t tile_tokens = 0;  // It is 0 without tiles.
  bool has_pairs = false;   // The samples are DPO's chosen and rejected ones, by turns.
  bool is_tile = false;     // The operator sees one tile, and not the whole micro-batch.

  // A micro-batch is padded until the tensor group can share its tokens.
  int64_t tokens() const {
    if (is_tile) return tile_tokens;
    return tensor_ranks == 1 ? samples * seq_len : round_up(samples * seq_len, tensor_ranks);
  }
  bool is_16_bit() const { return dtype != DType::fp32; }
  int64_t value_bytes(int64_t width) const { return tokens() * width * bytes_of(dtype); }
};

RuleContext rule_context(const Job& job, const Strategy& strategy);

struct PassRule {
  Scratch scratch;
  Cost cost;
};

// Where backward leaves the gradients of an operator's inputs.
enum class InputGradients : uint8_t {
  made,        // Each input gets a new buffer.
  shared,      // All inputs have the same gradient, in one new buffer.
  passed,      // All inputs have the output's gradient itself.
  over_input,  // The only input was saved, and is overwritten with its gradient.
};

struct OperatorRule {
  SmallList<size_t, 4> saved_values;  // Backward reads these values of the block.
  SmallList<int64_t, 2> saved_bytes;  // Forward also makes tensors of these sizes for it, after its outputs.
  bool can_remake_saved = false;      // Backward can do without those, so they are no reason to recompute the operator.
  InputGradients input_gradients = InputGradients::made;
  bool adds_to_gradient = false;  // Backward can add to a gradient that its only input already has.
  bool overwrites_input = false;  // Forward works in place, and its outputs are views of its input.
  bool backward_reads_weights = false;
  bool trains_weights = false;
  bool mixes_tokens = false;  // A token's result depends on other tokens, so the operator cannot run in tiles.
  bool needs_rope_table = false;
  bool needs_router_sums = false;
  bool adds_to_loss = false;           // In training it has no forward step, since its backward step does both.
  bool runs_in_eval = true;            // Otherwise its output there is its input.
  bool is_redone_in_backward = false;  // A layer keeps its input, where it would have kept its output.
  size_t training_temporaries = 0;     // Evaluation does without this many of forward's last temporaries.
  PassRule forward;
  PassRule backward;
};

OperatorRule operator_rule(const Model& model, const Block& block, const Operator& op, const RuleContext& context);

// Whether an operator made the value for this one alone.
bool is_only_reader(const Block& block, const Operator& op, size_t value);

// One pass over `operands` values of this width.
PassRule elementwise_rule(int64_t width, double operands, double launches, const RuleContext& context);

}  // namespace headroom
