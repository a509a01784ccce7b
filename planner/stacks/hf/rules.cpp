#include "planner/stacks/hf/rules.h"

#include <fmt/format.h>

#include <algorithm>

#include "planner/stacks/emulation/pytorch_process.h"
#include "planner/stacks/hf/objectives/generation.h"
#include "planner/stacks/hf/optimizers.h"
#include "planner/stacks/hf/traced/limits.h"
#include "support/errors.h"
#include "support/units.h"

namespace headroom::hf {
namespace {

// Trainer with neither --bf16 nor --fp16 computes in the type that the model was loaded in.
Precision default_precision(const Job& job, const Strategy& strategy) {
  const bool has_bf16 = !job.cluster.is_cpu() && job.cluster.gpu.has_bf16();
  if (strategy.stack == Stack::torch) return has_bf16 ? Precision::mixed_bf16 : Precision::fp32;
  const bool loads_as_stored = emulation::versions_of(strategy.settings).have(Trait::is_version_5);
  DType dtype = loads_as_stored ? job.model->checkpoint_dtype.value_or(DType::fp32) : DType::fp32;
  if (dtype == DType::fp32) return Precision::fp32;
  if (!has_bf16 && !job.cluster.is_cpu()) dtype = DType::fp16;
  if (is_zero(strategy.sharding)) return dtype == DType::bf16 ? Precision::mixed_bf16 : Precision::mixed_fp16;
  return dtype == DType::bf16 ? Precision::pure_bf16 : Precision::pure_fp16;
}

Loss default_loss(const Behaviour& behaviour, Objective objective) {
  if (objective == Objective::reward || objective == Objective::orpo) return Loss::plain;
  if (behaviour.has(Trait::trl_fuses_head)) return Loss::fused;
  if (behaviour.is_under(Setting::unsloth) && (objective == Objective::sft || objective == Objective::grpo))
    return Loss::fused;
  if (objective != Objective::sft) return Loss::plain;
  if (behaviour.is_on(Setting::kernels)) return Loss::fused;
  return behaviour.has(Trait::trl_chunks_loss) ? Loss::chunked : Loss::plain;
}

// vLLM refuses to start unless its share holds its own copy of the weights, and the cache of one whole sequence.
int64_t least_vllm_bytes(const Job& job, const Behaviour& behaviour) {
  const int64_t elements = job.model->parameter_count() + cached_elements_per_token(*job.model) * job.workload.seq_len;
  return 2 * elements / behaviour.value(Setting::vllm_tensor_parallel_size);
}

void add_quantization_obstacles(const Job& job, const Strategy& strategy, const Behaviour& behaviour,
                                std::vector<Finding>& found) {
  if (!job.model->quantization) return;
  const QuantizationMethod method = job.model->quantization->method;
  const auto add = [&](std::string_view cause, const char* fix) {
    found.push_back({"quantized-checkpoint", Severity::error,
                     fmt::format("This checkpoint is quantised with {}, {}.", name_of(method), cause), fix});
  };
  if (behaviour.stored_quantization == nullptr) {
    // Unsloth turns to a copy of its own.
    if (strategy.tuning == Tuning::qlora && !behaviour.is_under(Setting::unsloth))
      add("and transformers does not quantise it again", "--tuning lora");
  } else if (method == QuantizationMethod::mxfp4) {
    add("which has no backward pass", "--set dequantize=true");
  } else if (strategy.tuning == Tuning::full) {
    add("so Trainer can train only adapters on it",
        method == QuantizationMethod::fp8 ? "--set dequantize=true" : "--tuning lora");
  }
}

}  // namespace

std::vector<Unmodelled> not_modelled(const Job& job, const Strategy& strategy) {
  const Model& model = *job.model;
  const Behaviour behaviour(job, strategy);
  if (model.trace) return beyond_the_trace(job, strategy, behaviour);
  const bool has_experts = !model.all<ops::Experts>().empty();
  if (behaviour.is_under(Setting::unsloth) &&
      (has_experts || model.has_side_values() || !model.all<ops::DeltaRule>().empty()))
    return {{"unsloth",
             fmt::format("Unsloth runs {} with code of its own, and the figures are for transformers'.", model.family),
             true}};
  const Quantization* const stored = behaviour.stored_quantization;
  if (has_experts && stored != nullptr && stored->method != QuantizationMethod::fp8 && behaviour.has_fused_experts())
    return {{"quantization", "The checkpoint's experts may be quantised, and the figures take them to be in 16 bits.",
             true}};
  return {};
}

std::optional<UnsupportedOption> first_unsupported(const Job& job, const Choices& choices) {
  if (choices.stack == Stack::torch && job.model->quantization &&
      job.model->quantization->method != QuantizationMethod::mxfp4)
    return UnsupportedOption{"--model", job.model->name};
  const Sharding sharding = choices.sharding.value_or(Sharding::none);
  if (choices.stack == Stack::torch && is_zero(sharding)) return UnsupportedOption{"--sharding", name_of(sharding)};
  if (choices.stack == Stack::torch && choices.objective > Objective::dpo)
    return UnsupportedOption{"--objective", name_of(choices.objective)};
  return std::nullopt;
}

void take_defaults(const Job& job, const Choices& choices, Strategy& strategy) {
  strategy.precision = choices.precision.value_or(default_precision(job, strategy));
  strategy.attention =
      choices.attention.value_or(library_has(Attention::sdpa, job, strategy) ? Attention::sdpa : Attention::eager);
  if (!choices.loss) strategy.loss = default_loss(Behaviour(job, strategy), strategy.objective);
  // TRL's _CHUNKED_LM_HEAD_CHUNK_SIZE.
  if (!choices.loss_chunk_tokens && strategy.settings[Setting::trl]) strategy.loss_chunk_tokens = 256;
  // These two set the allocator's variable themselves.
  if ((strategy.settings[Setting::unsloth] || strategy.settings[Setting::axolotl]) &&
      !strategy.settings[Setting::expandable_segments])
    strategy.settings[Setting::expandable_segments] = 1;
  if (strategy.tuning == Tuning::full) return;
  if (job.model->quantization && Behaviour(job, strategy).stored_quantization != nullptr)
    strategy.tuning = Tuning::qlora;
  std::string& targets = strategy.lora.targets;
  if (split(targets, ',').empty()) targets = dialect_of(*job.model).lora_targets;
  check_lora_targets(*job.model, targets, adaptable_modules(*job.model));
}

bool library_has(Attention kernel, const Job& job, const Strategy& strategy) {
  const Versions versions = emulation::versions_of(strategy.settings);
  if (kernel == Attention::eager) return true;
  if (strategy.stack == Stack::torch) return kernel == Attention::flash || versions.have(Trait::has_sdpa);
  const Dialect dialect = dialect_of(*job.model);
  if (kernel == Attention::flash) return versions.transformers >= dialect.flash_since;
  return versions.have(Trait::sdpa_takes_masks) && versions.transformers >= dialect.sdpa_since &&
         versions.transformers < dialect.sdpa_until;
}

Attention best_attention(const Job& job, const Strategy& strategy) {
  for (const Attention kernel : {Attention::flash, Attention::sdpa}) {
    if (library_has(kernel, job, strategy) && emulation::why_attention_cannot_run(kernel, job, strategy).empty())
      return kernel;
  }
  return Attention::eager;
}

Precision in_fp16(const Strategy& strategy) {
  if (strategy.tuning != Tuning::full && is_pure(strategy.precision)) return Precision::pure_fp16;
  return strategy.sharding > Sharding::ddp || is_mixed(strategy.precision) ? Precision::mixed_fp16
                                                                           : Precision::amp_fp16;
}

void add_obstacles(const Job& job, const Strategy& strategy, std::vector<Finding>& found) {
  const Behaviour behaviour(job, strategy);
  const Sharding sharding = strategy.sharding;
  const auto add = [&found](const char* code, std::string message, std::string fix) {
    found.push_back({code, Severity::error, std::move(message), std::move(fix)});
  };
  add_quantization_obstacles(job, strategy, behaviour, found);
  if (job.model->trace) add_adapter_obstacle(*job.model, strategy, found);
  if (strategy.checkpointed_layers > 0 && !job.model->can_checkpoint)
    add("unsupported-checkpointing", fmt::format("transformers cannot checkpoint the layers of {}.", job.model->family),
        "--checkpointing none");
  if (behaviour.value(Setting::device_map) > 1 && (job.cluster.gpus > 1 || sharding != Sharding::none))
    add("device-map", "device_map spreads one model over the GPUs, which accelerate refuses under a launcher.",
        "--set device_map=1");
  if (behaviour.has(Trait::trl_fuses_head) && nn_data_parallel_gpus(job, strategy) > 1 && !behaviour.uses_deepspeed)
    add("unsupported-sharding", "This TRL refuses one process that sees several GPUs.", "--sharding ddp");
  if (strategy.tuning == Tuning::qlora && is_fsdp(sharding) && !behaviour.is_on(Setting::shards_quantized) &&
      behaviour.value(Setting::fsdp_version) == 1)
    add("unsupported-sharding", "FSDP1 cannot flatten quantised weights that are stored as integers.",
        "--set shards_quantized=true");
  if (strategy.objective == Objective::grpo && behaviour.value(Setting::completion_tokens) >= job.workload.seq_len)
    add("long-sequence", "The completion leaves no room for a prompt.",
        "a --seq-len that holds the prompt and the completion");
  // Unsloth's vLLM uses the trainer's own weights.
  if (strategy.objective == Objective::grpo &&
      behaviour.choice<Generation>(Setting::generation) == Generation::colocate &&
      !behaviour.is_under(Setting::unsloth) && least_vllm_bytes(job, behaviour) > vllm_bytes(job, behaviour))
    add("vllm-share",
        fmt::format("vLLM needs at least {} for its own weights and cache, and its share of the card is {}.",
                    format_bytes(least_vllm_bytes(job, behaviour)), format_bytes(vllm_bytes(job, behaviour))),
        "a larger vllm_gpu_memory_utilization or vllm_tensor_parallel_size, or a vLLM server on other GPUs");
  if (strategy.offload.params && sharding < Sharding::zero3)
    add("unsupported-offload", "Only ZeRO-3 and FSDP can keep the weights on the host.", "--sharding zero3");
  if (strategy.offload.optimizer && behaviour.is_hf && sharding <= Sharding::ddp)
    add("unsupported-offload", "Trainer offloads the optimizer only through ZeRO or FSDP.", "--sharding zero2");
  const bool has_own_gradients =
      sharding == Sharding::none && nn_data_parallel_gpus(job, strategy) == 1 && !behaviour.uses_deepspeed;
  if (updates_in_hooks(strategy.optimizer) && !has_own_gradients && sharding != Sharding::zero3) {
    add("unsupported-optimizer",
        fmt::format(
            "{} updates each weight as its gradient appears, so it needs one GPU with no fp32 master, or ZeRO-3.",
            name_of(strategy.optimizer)),
        "--sharding zero3");
  }
  if (behaviour.is_on(Setting::optimizer_in_backward) && !has_own_gradients && !is_fsdp(sharding))
    add("unsupported-optimizer", "An optimizer step in the backward pass needs one GPU, or FSDP.",
        "--set optimizer_in_backward=false");
  if (behaviour.is_hf && strategy.precision == Precision::pure_fp16 && strategy.tuning == Tuning::full &&
      behaviour.autocast && !behaviour.uses_deepspeed) {
    add("loss-scale", "Trainer's gradient scaler refuses the fp16 gradients of a model that was loaded in fp16.",
        "--precision " + name_of(in_fp16(strategy)));
  }
}

std::vector<std::string> packages(const Job& job, const Strategy& strategy) {
  const Behaviour behaviour(job, strategy);
  const auto has_loss = [&](LossKernel kernel) {
    return behaviour.loss == Loss::fused && behaviour.choice<LossKernel>(Setting::loss_kernel) == kernel;
  };
  const bool has_bitsandbytes_state =
      strategy.optimizer == Optimizer::adamw_8bit || strategy.optimizer == Optimizer::paged_adamw;
  const QuantizationMethod method = job.model->quantization.value_or(Quantization()).method;
  std::vector<std::string> needed;
  for (const auto& [name, is_needed] :
       {std::pair("deepspeed", behaviour.uses_deepspeed),
        {"peft", behaviour.is_hf && strategy.tuning != Tuning::full},
        {"bitsandbytes",
         (strategy.tuning == Tuning::qlora && method == QuantizationMethod::bitsandbytes) || has_bitsandbytes_state},
        {"gptqmodel", method == QuantizationMethod::gptq || method == QuantizationMethod::awq},
        {"flash-linear-attention",
         behaviour.is_on(Setting::delta_kernels) && !job.model->all<ops::DeltaRule>().empty()},
        {"torchao", strategy.optimizer == Optimizer::adamw_4bit},
        {"lomo-optim", updates_in_hooks(strategy.optimizer)},
        {"flash-attn", strategy.attention == Attention::flash},
        {"liger-kernel", behaviour.is_on(Setting::kernels) || has_loss(LossKernel::liger)},
        {"cut-cross-entropy", has_loss(LossKernel::cut_cross_entropy)}}) {
    if (is_needed) needed.emplace_back(name);
  }
  return needed;
}

std::vector<std::string> assumed_settings(const Job& job, const Strategy& strategy) {
  using enum Setting;
  const Behaviour behaviour(job, strategy);
  const bool is_stage_3 = strategy.sharding == Sharding::zero3;
  const bool offloads = strategy.offload.optimizer || strategy.offload.params;
  std::vector<std::string> assumed;
  const auto note = [&](bool matters, std::initializer_list<Setting> settings) {
    for (const Setting setting : settings) {
      if (matters && !strategy.settings[setting]) assumed.push_back(format_setting(setting, behaviour.value(setting)));
    }
  };
  note(true, {torch});
  note(behaviour.is_hf, {transformers});
  note(behaviour.is_under(trl), {trl});
  note(strategy.objective == Objective::grpo, {completion_tokens, generation_batch, generation, reference});
  note(behaviour.choice<Generation>(generation) == Generation::colocate, {vllm_gpu_memory_utilization});
  note(!behaviour.is_hf, {upcast_logits});
  note(behaviour.uses_deepspeed, {deepspeed, reduce_bucket_size, overlap_comm});
  note(behaviour.uses_deepspeed && offloads, {pin_memory});
  note(is_stage_3,
       {zero_init, sub_group_size, stage3_max_live_parameters, stage3_max_reuse_distance, stage3_prefetch_bucket_size});
  note(is_fsdp(strategy.sharding), {fsdp_version, fsdp_wrap, fsdp_prefetch, cpu_ram_efficient_loading});
  note(is_fsdp(strategy.sharding) && strategy.grad_accum > 1, {fsdp_no_sync});
  note(is_mixed(strategy.precision) && strategy.tuning == Tuning::full, {load_dtype});
  note(is_pure(strategy.precision), {Setting::autocast});
  note(strategy.optimizer == Optimizer::adamw && !offloads, {optimizer_impl});
  note(strategy.tuning == Tuning::qlora, {kbit_upcast, double_quant});
  note(!job.model->all<ops::Experts>().empty(), {experts});
  note(!job.model->all<ops::DeltaRule>().empty(), {delta_kernels});
  note(job.model->quantization && behaviour.is_on(dequantize), {dequantize});
  note(strategy.attention != Attention::eager, {padded});
  note(!job.cluster.is_cpu(), {expandable_segments});
  note(true, {eval_batch});
  return assumed;
}

}  // namespace headroom::hf
