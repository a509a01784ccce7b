#include "planner/job/validity.h"

#include <fmt/format.h>

#include "planner/hf/rules.h"
#include "planner/job/choices.h"
#include "support/units.h"

namespace headroom {
namespace {

// Empty where the kernel can run. The limits of the CUDA kernels are those of PyTorch's sdp_utils.cpp.
std::string why_not(Attention kernel, const Job& job, const Strategy& strategy) {
  if (kernel == Attention::eager) return "";
  if (strategy.stack != Stack::native) return hf::why_attention_cannot_run(kernel, job, strategy);
  const Operator& op = job.model->attention();
  if (op.dropout > 0) return "the model drops attention weights, and only eager draws the same ones under every plan";
  if (job.cluster.is_cpu()) return kernel == Attention::flash ? "it needs a GPU" : "";
  if (op.attention.head_width % 8 != 0) return "it needs a head size that is a multiple of 8";
  if (kernel == Attention::sdpa) return "";
  if (!job.cluster.gpu.has_flash_attention())
    return fmt::format("it needs Ampere or newer, and {} is older", job.cluster.gpu.name);
  if (strategy.precision == Precision::fp32) return "it needs a 16-bit precision";
  return op.attention.head_width > 192 ? "its backward pass takes heads of at most 192 on some cards" : "";
}

}  // namespace

Attention best_attention(const Job& job, const Strategy& strategy) {
  if (strategy.stack == Stack::megatron)
    return why_not(Attention::flash, job, strategy).empty() ? Attention::flash : Attention::eager;
  if (strategy.stack != Stack::native) return hf::best_attention(job, strategy);
  for (const Attention kernel : {Attention::flash, Attention::sdpa}) {
    if (why_not(kernel, job, strategy).empty()) return kernel;
  }
  return Attention::eager;
}

bool has_position_limit(const Job& job, const Strategy& strategy) {
  // transformers recomputes dynamic RoPE as it goes, which our runtime does not.
  return job.model->max_positions_is_hard && (strategy.stack == Stack::native || !job.model->rope);
}

std::vector<Finding> obstacles(const Job& job, const Strategy& strategy) {
  const Cluster& cluster = job.cluster;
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
  if (const std::string cause = why_not(strategy.attention, job, strategy); !cause.empty()) {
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
  if (strategy.stack == Stack::native && strategy.optimizer == Optimizer::lomo && strategy.grad_accum > 1) {
    add("unsupported-optimizer", "LOMO updates each layer as its gradient appears, so it cannot accumulate.",
        fmt::format("--micro-batch {} --grad-accum 1 --global-batch {}", strategy.micro_batch,
                    strategy.micro_batch * ranks));
  }
  if (strategy.stack == Stack::hf || strategy.stack == Stack::torch) hf::add_obstacles(job, strategy, found);
  return found;
}

}  // namespace headroom
