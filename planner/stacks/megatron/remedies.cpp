#include "planner/stacks/megatron/remedies.h"

#include <fmt/format.h>

#include "planner/job/model_parallelism.h"
#include "planner/stacks/megatron/rules.h"
#include "planner/stacks/stacks.h"
#include "support/units.h"

namespace headroom::megatron {
namespace {

// The global batch stays, so fewer copies of the model each take more micro-batches.
void double_degree(const Job& job, int64_t Degrees::* degree, Strategy& strategy) {
  Degrees degrees = strategy.degrees;
  degrees.*degree *= 2;
  Choices choices = with_degrees(choices_of(strategy), degrees);
  choices.stage_layers.clear();
  choices.grad_accum.reset();
  const bool stays_in_node = job.cluster.gpus_per_node() % degrees.tensor == 0 || degree != &Degrees::tensor;
  if (stays_in_node && degrees.pipeline <= kMostStages && why_not_parallel(job, choices).empty())
    strategy = with_defaults(job, choices);
}

}  // namespace

std::vector<Remedy> remedies(const Job& job, const Prediction& current) {
  std::vector<Remedy> found;
  const auto add = [&](const char* code, const char* cause, const std::function<void(Strategy&)>& apply) {
    Strategy changed = current.strategy;
    apply(changed);
    if (changed != current.strategy) found.push_back({apply, code, cause});
  };
  add("no-checkpointing", "The layers keep their activations for the backward pass", [&job](Strategy& strategy) {
    strategy.checkpointed_layers = job.model->layers;
    strategy.checkpointing_is_selective = false;
  });
  add("replicated-model", "Without the distributed optimizer, every copy of the model has all of its optimizer state",
      [&job](Strategy& strategy) {
        if (data_ranks(job, strategy.degrees) > 1) strategy.sharding = Sharding::zero1;
      });
  add("no-sequence-parallel",
      "Without sequence parallelism, every rank of a tensor group keeps all tokens between sublayers",
      [](Strategy& strategy) {
        if (strategy.degrees.tensor > 1) strategy.settings[Setting::sequence_parallel] = 1;
      });
  add("", "", [&job](Strategy& strategy) { strategy.attention = megatron::best_attention(job, strategy); });
  add("", "", [&job](Strategy& strategy) {
    if (strategy.micro_batch > 1) strategy = with_micro_batch(job, strategy, 1);
  });
  for (const auto degree : {&Degrees::tensor, &Degrees::pipeline})
    add("", "", [&job, degree](Strategy& strategy) { double_degree(job, degree, strategy); });
  return found;
}

void add_findings(const Job& job, const Prediction& prediction, std::vector<Finding>& findings) {
  const int64_t ranks = prediction.strategy.degrees.tensor;
  if (prediction.strategy.settings[Setting::sequence_parallel] != 1 || job.workload.seq_len % ranks == 0) return;
  findings.push_back({"uneven-sequence", Severity::warning,
                      "With sequence parallelism, these trainers need a length that --tp divides.",
                      fmt::format("--seq-len {}", ceil_div(job.workload.seq_len, ranks) * ranks)});
}

}  // namespace headroom::megatron
