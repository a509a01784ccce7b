// One rule for each operator: what it saves, what it needs while it runs, and what it costs.
// The kernels in runtime/operators allocate exactly these outputs and temporaries, and the tests hold them to it.
#pragma once

#include "planner/job/job.h"
#include "planner/schedule/schedule.h"
#include "support/units.h"

namespace headroom {

// The longest micro-batch, and the kernels that it will meet.
struct RuleContext {
  int64_t samples = 0;  // of full length
  int64_t seq_len = 0;
  DType dtype{};
  Attention attention{};
  int64_t loss_chunk_tokens = 0;
  bool is_cpu = false;
  int64_t threads = 1;
  int64_t most_samples = 0;  // shorter ones, packed into the same tokens
  bool is_deterministic = false;
  int64_t tensor_ranks = 1;

  // A micro-batch is padded until the tensor group can share its tokens.
  int64_t tokens() const { return tensor_ranks == 1 ? samples * seq_len : round_up(samples * seq_len, tensor_ranks); }
  bool is_16_bit() const { return dtype != DType::fp32; }
  int64_t value_bytes(int64_t width) const { return tokens() * width * bytes_of(dtype); }
};

RuleContext rule_context(const Job& job, const Strategy& strategy);

struct PassRule {
  Scratch scratch;
  Cost cost;
};

struct OperatorRule {
  bool saves_inputs = false;
  bool saves_output = false;
  int64_t statistics_bytes = 0;   // a further fp32 output, kept for backward
  bool passes_gradient = false;   // the inputs' gradient is the output's, not a new buffer
  bool adds_to_gradient = false;  // backward can add to one that its only input already has
  bool backward_reads_weights = false;
  bool trains_weights = false;
  PassRule forward;
  PassRule backward;  // for the loss, both directions at once
};

OperatorRule operator_rule(const Model& model, const Block& block, const Operator& op, const RuleContext& context);

// One pass over `operands` values of this width.
PassRule elementwise_rule(int64_t width, double operands, double launches, const RuleContext& context);

}  // namespace headroom
