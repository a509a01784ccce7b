#include "planner/stacks/hf/findings.h"

#include <fmt/format.h>

#include "planner/stacks/emulation/pytorch_process.h"
#include "planner/stacks/hf/behaviour.h"
#include "planner/stacks/hf/rules.h"

namespace headroom::hf {

void add_findings(const Job& job, const Prediction& prediction, std::vector<Finding>& findings) {
  const Strategy& strategy = prediction.strategy;
  const Behaviour behaviour(job, strategy);
  const auto add = [&findings](const char* code, std::string message, std::string fix) {
    findings.push_back({code, Severity::warning, std::move(message), std::move(fix)});
  };
  const bool falls_back = std::ranges::any_of(job.model->all<ops::Attention>(), [&](const ops::Attention& op) {
    return behaviour.attention_for(op) != strategy.attention;
  });
  const std::string library =
      "transformers " + format_setting_value(Setting::transformers, behaviour.versions.transformers);
  if (behaviour.versions.transformers < behaviour.dialect.since &&
      behaviour.dialect.since > emulation::kOldestTransformers) {
    add("newer-than-library",
        fmt::format("{} has no {} model, so it is taken to be patched in.", library, job.model->family),
        "--set " + format_setting(Setting::transformers, behaviour.dialect.since));
  } else if (!library_has(strategy.attention, job, strategy) &&
             emulation::why_attention_cannot_run(strategy.attention, job, strategy).empty()) {
    add("newer-than-library",
        fmt::format("These versions have no {} attention for {}, so it is taken to be {}.", name_of(strategy.attention),
                    job.model->family, falls_back ? "eager" : "patched in"),
        "--attention " + name_of(hf::best_attention(job, strategy)));
  }
  if (strategy.sharding == Sharding::zero3 && job.model->quantization && !behaviour.is_on(Setting::zero_init)) {
    add("zero-init-off",
        "transformers does not partition a quantised checkpoint as it loads, so every rank holds the whole model.",
        "save the dequantised model once, and train from that copy");
  }
  if (behaviour.is_passed_over_by_liger() && !job.model->trace) {
    add("ignored-option", fmt::format("Liger has no kernels for {}, and leaves the model as it is.", job.model->family),
        "a smaller --micro-batch, if the logits are too large");
  }
  if (strategy.tuning == Tuning::qlora && is_fsdp(strategy.sharding) && !behaviour.is_on(Setting::shards_quantized) &&
      behaviour.value(Setting::fsdp_version) == 2) {
    add("replicated-model", "FSDP2 leaves quantised weights that are stored as integers whole on every GPU.",
        "--set shards_quantized=true");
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
        "--precision " + name_of(job.cluster.gpu.has_bf16() ? Precision::pure_bf16 : in_fp16(strategy)));
  }
}

}  // namespace headroom::hf
