#include <fmt/format.h>

#include "planner/stacks/hf/rules.h"
#include "planner/stacks/stacks.h"
#include "support/units.h"

namespace headroom {

std::vector<Finding> obstacles(const Job& job, const Strategy& strategy) {
  const Cluster& cluster = job.cluster;
  const StackRules& rules = rules_of(strategy.stack);
  std::vector<Finding> found;
  const auto add = [&found](const char* code, std::string message, std::string fix) {
    found.push_back({code, Severity::error, std::move(message), std::move(fix)});
  };

  if (strategy.compute_dtype() == DType::bf16 && !cluster.is_cpu() && !cluster.gpu.has_bf16()) {
    add("unsupported-dtype", fmt::format("{} has no bf16; that needs Ampere or newer.", cluster.gpu.name),
        "--precision " + name_of(strategy.stack == Stack::native || strategy.stack == Stack::megatron
                                     ? native_precision(cluster, strategy.optimizer)
                                     : hf::in_fp16(strategy)));
  }
  if (const std::string cause = rules.why_attention_cannot_run(strategy.attention, job, strategy); !cause.empty()) {
    add("unsupported-attention", fmt::format("{} attention cannot run: {}.", name_of(strategy.attention), cause),
        "--attention " + name_of(best_attention(job, strategy)));
  }
  const int64_t ranks = data_ranks(job, strategy.degrees);
  if (strategy.sharding == Sharding::none && (strategy.stack == Stack::hf ? cluster.nodes : ranks) > 1) {
    const int64_t used = strategy.degrees.ranks();
    add("unused-gpus",
        fmt::format("Without data parallelism, only {} of the {} devices would work.",
                    used == 1 ? "one" : std::to_string(used), cluster.gpus),
        fmt::format("--sharding ddp, or --gpus {}", used));
  }
  const int64_t samples = samples_per_rank(job, strategy.degrees);
  const bool one_follows_from_the_other = strategy.grad_accum == ceil_div(samples, strategy.micro_batch) ||
                                          strategy.micro_batch == ceil_div(samples, strategy.grad_accum);
  if (!one_follows_from_the_other || std::max(strategy.micro_batch, strategy.grad_accum) > samples) {
    add("batch-mismatch",
        fmt::format("A micro-batch of {} x {} accumulation steps x {} {} is {} samples, but the global batch is {}.",
                    strategy.micro_batch, strategy.grad_accum, ranks,
                    ranks == cluster.gpus ? "devices" : "copies of the model",
                    strategy.micro_batch * strategy.grad_accum * ranks, job.workload.global_batch),
        "leave out --global-batch, or --micro-batch and --grad-accum");
  }
  if (has_position_limit(job, strategy) && job.workload.seq_len > job.model->max_positions) {
    add("long-sequence",
        fmt::format("The model has positions for {} tokens, not {}.", job.model->max_positions, job.workload.seq_len),
        fmt::format("--seq-len {}", job.model->max_positions));
  }
  if (rules.add_obstacles != nullptr) rules.add_obstacles(job, strategy, found);
  return found;
}

}  // namespace headroom
