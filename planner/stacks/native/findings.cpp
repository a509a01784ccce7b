#include "planner/stacks/native/findings.h"

#include <fmt/format.h>

#include "support/units.h"

namespace headroom::native {

void add_findings(const Job& job, const Prediction& prediction, std::vector<Finding>& findings) {
  if (prediction.verdict != Verdict::gpu_oom) return;
  // A cause is named when it holds at least one part in this many of the peak.
  constexpr int64_t kNotableOneIn = 10;
  const Strategy& strategy = prediction.strategy;
  const BytesByKind& bytes = prediction.gpu.by_kind;
  const int64_t gpus = data_ranks(job, strategy.degrees);
  const auto add = [&](const char* code, int64_t held_bytes, const std::string& message, std::string fix) {
    if (held_bytes * kNotableOneIn < prediction.gpu.peak_allocated_bytes) return;
    findings.push_back({code, Severity::warning, fmt::format("{}: {}.", message, format_bytes(held_bytes)),
                        std::move(fix), held_bytes});
  };

  const int64_t state_bytes = bytes[MemoryKind::weights] + bytes[MemoryKind::gradients] + bytes[MemoryKind::optimizer];
  if (gpus > 1 && zero_stage(strategy.sharding) < 3 && !strategy.offload.params) {
    int64_t replicated_bytes = bytes[MemoryKind::weights];
    std::string what = "weights";
    if (strategy.sharding == Sharding::zero1 || (strategy.sharding == Sharding::ddp && strategy.offload.optimizer)) {
      replicated_bytes += bytes[MemoryKind::gradients];
      what = "weights and gradients";
    } else if (strategy.sharding == Sharding::ddp) {
      replicated_bytes = state_bytes;
      what = "weights, gradients and optimizer state";
    }
    add("replicated-model", replicated_bytes,
        gpus == job.cluster.gpus ? fmt::format("Each of the {} devices keeps a whole copy of the {}", gpus, what)
                                 : fmt::format("The {} copies of the model each keep their own {}", gpus, what),
        "--sharding zero3");
  } else {
    const char* const state_fix = strategy.offload.optimizer || strategy.tuning != Tuning::full
                                      ? "--offload optimizer,params"
                                      : "--offload optimizer";
    add("model-state", state_bytes,
        "Weights, gradients and optimizer state take this much of each device, whatever the batch",
        strategy.offload.params ? "more GPUs" : state_fix);
  }
  if (strategy.checkpointed_layers < job.model->layers) {
    add("no-checkpointing", bytes[MemoryKind::activations],
        fmt::format("{} keep their activations for the backward pass",
                    format_plural(job.model->layers - strategy.checkpointed_layers, "layer")),
        "--checkpointing full");
  }
  if (strategy.loss == Loss::plain) {
    add("large-logits", bytes[MemoryKind::logits], "The logits of a whole micro-batch are held at once",
        "--loss chunked");
  }
}

}  // namespace headroom::native
