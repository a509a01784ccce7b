#include "planner/advice/findings.h"

#include <fmt/format.h>

#include "planner/stacks/stacks.h"
#include "support/units.h"

namespace headroom {

std::vector<Finding> diagnose(const Job& job, const Prediction& prediction, const std::vector<Finding>& causes) {
  std::vector<Finding> findings = obstacles(job, prediction.strategy);
  findings.insert(findings.end(), causes.begin(), causes.end());
  rules_of(prediction.strategy.stack).add_findings(job, prediction, findings);

  if (!job.cluster.is_cpu() && job.cluster.gpu.capacity_bytes > job.cluster.card_bytes) {
    findings.push_back({"oversized-gpu", Severity::warning,
                        fmt::format("This answer is for GPUs of {} each, but one {} offers only {}.",
                                    format_bytes(job.cluster.gpu.capacity_bytes), job.cluster.gpu.name,
                                    format_bytes(job.cluster.card_bytes)),
                        "leave out --gpu-memory, unless your cards are larger"});
  }
  const Workload& workload = job.workload;
  const Degrees& degrees = prediction.strategy.degrees;
  if (const int64_t ranks = data_ranks(job, degrees); workload.global_batch < ranks) {
    findings.push_back(
        {"unused-gpus", Severity::warning,
         fmt::format("A global batch of {} leaves {} of the {} devices with no sample.", workload.global_batch,
                     (ranks - workload.global_batch) * degrees.ranks(), job.cluster.gpus),
         fmt::format("--global-batch {}", ranks)});
  }
  if (prediction.strategy.grad_accum < degrees.pipeline) {
    findings.push_back(
        {"short-pipeline", Severity::warning,
         fmt::format("With {} an update, the {} stages never all work at once. More would take more memory.",
                     prediction.strategy.grad_accum == 1
                         ? "one micro-batch"
                         : fmt::format("{} micro-batches", prediction.strategy.grad_accum),
                     degrees.pipeline),
         "a larger --global-batch, or a smaller --micro-batch or --pp"});
  }
  if (degrees.tensor > 1 && job.cluster.nodes > 1 && job.cluster.gpus_per_node() % degrees.tensor != 0) {
    findings.push_back(
        {"tensor-across-nodes", Severity::warning, "A tensor group spans nodes, so every layer waits for the network.",
         fmt::format("a --tp that divides the {} GPUs of a node, with a larger --pp", job.cluster.gpus_per_node())});
  }
  if (!has_position_limit(job, prediction.strategy) && workload.seq_len > job.model->max_positions) {
    findings.push_back(
        {"long-sequence", Severity::warning,
         fmt::format("The model was made for {} tokens, not {}.", job.model->max_positions, workload.seq_len),
         "set rope_scaling in config.json, or lower --seq-len"});
  }
  return findings;
}

}  // namespace headroom
