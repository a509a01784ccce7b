#include "planner/advice/findings.h"

#include <fmt/format.h>

#include "planner/stacks/emulation/pytorch_process.h"
#include "planner/stacks/hf/behaviour.h"
#include "planner/stacks/hf/rules.h"
#include "planner/stacks/stacks.h"
#include "support/units.h"

namespace headroom {
namespace {

// A cause is named when it holds at least one part in this many of the peak.
constexpr int64_t kNotableOneIn = 10;

void add_gpu_causes(const Job& job, const Prediction& prediction, std::vector<Finding>& findings) {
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

void add_library_notes(const Job& job, const Strategy& strategy, std::vector<Finding>& findings) {
  const hf::Behaviour behaviour(job, strategy);
  const auto add = [&findings](const char* code, std::string message, std::string fix) {
    findings.push_back({code, Severity::warning, std::move(message), std::move(fix)});
  };
  const std::string library =
      "transformers " + format_setting_value(Setting::transformers, behaviour.versions.transformers);
  if (job.model->is_approximate) {
    add("approximate-model",
        fmt::format("'{}' is no known family, so this answer is approximate: it is for the Llama of the same sizes.",
                    job.model->family),
        "leave room to spare; with the model's safetensors files beside its config.json, the parameter count is exact");
  } else if (behaviour.versions.transformers < behaviour.dialect.since &&
             behaviour.dialect.since > emulation::kOldestTransformers) {
    add("newer-than-library",
        fmt::format("{} has no {} model, so it is taken to be patched in.", library, job.model->family),
        "--set " + format_setting(Setting::transformers, behaviour.dialect.since));
  } else if (!hf::library_has(strategy.attention, job, strategy) &&
             emulation::why_attention_cannot_run(strategy.attention, job, strategy).empty()) {
    add("newer-than-library",
        fmt::format("These versions have no {} attention for {}, so it is taken to be patched in.",
                    name_of(strategy.attention), job.model->family),
        "--attention " + name_of(hf::best_attention(job, strategy)));
  }
  if (const int64_t stages = behaviour.value(Setting::device_map); stages > 1 && job.cluster.gpus == 1) {
    add("device-map",
        fmt::format("device_map spreads the layers over {} GPUs, of which only one works at a time.", stages),
        fmt::format("--gpus {} --sharding zero3 --set device_map=1", stages));
  }
  if (strategy.sharding == Sharding::zero3 && job.workload.saves &&
      !behaviour.is_on(Setting::stage3_gather_16bit_weights_on_model_save)) {
    add("sharded-save",
        "ZeRO-3 will save shards, which from_pretrained cannot load until zero_to_fp32.py has joined them.",
        "--set stage3_gather_16bit_weights_on_model_save=true");
  }
  if (strategy.precision == Precision::pure_fp16 && strategy.tuning == Tuning::full && !behaviour.autocast &&
      !behaviour.uses_deepspeed && strategy.optimizer == Optimizer::adamw) {
    add("loss-scale", "With fp16 weights and no loss scaling, small gradients and AdamW's epsilon round to zero.",
        "--precision " + name_of(job.cluster.gpu.has_bf16() ? Precision::pure_bf16 : hf::in_fp16(strategy)));
  }
}

}  // namespace

std::vector<Finding> diagnose(const Job& job, const Prediction& prediction, const std::vector<Finding>& causes) {
  std::vector<Finding> findings = obstacles(job, prediction.strategy);
  if (prediction.strategy.stack != Stack::native) {
    findings.insert(findings.end(), causes.begin(), causes.end());
    if (prediction.strategy.stack != Stack::megatron) add_library_notes(job, prediction.strategy, findings);
  } else if (prediction.verdict == Verdict::gpu_oom) {
    add_gpu_causes(job, prediction, findings);
  }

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
  if (prediction.strategy.stack == Stack::megatron && prediction.strategy.settings[Setting::sequence_parallel] == 1 &&
      workload.seq_len % degrees.tensor != 0) {
    findings.push_back({"uneven-sequence", Severity::warning,
                        "With sequence parallelism, these trainers need a length that --tp divides.",
                        fmt::format("--seq-len {}", ceil_div(workload.seq_len, degrees.tensor) * degrees.tensor)});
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
