#include "planner/stacks/hf/behaviour.h"

#include "models/tracing/trace.h"

namespace headroom::hf {
namespace {

// ms-swift's trainers derive from TRL's, and compute whole logits as TRL's did in this release.
constexpr int64_t kTrlWithoutFusedHead = version(0, 28);

}  // namespace

OptimizerImpl trainer_optimizer_impl(const Versions& versions, bool is_cpu) {
  if (versions.have(Trait::defaults_to_fused_adamw) && versions.have(Trait::fused_adam_is_mature))
    return OptimizerImpl::fused;
  const bool batches =
      versions.have(Trait::defaults_to_torch_adamw) && versions.have(Trait::has_foreach_adam) && !is_cpu;
  return batches ? OptimizerImpl::foreach : OptimizerImpl::single;
}

Behaviour::Behaviour(const Job& job, const Strategy& strategy)
    : versions(emulation::versions_of(strategy.settings)),
      dialect(dialect_of(*job.model)),
      is_hf(strategy.stack == Stack::hf),
      job_(job),
      strategy_(strategy),
      settled_(strategy.settings) {
  if (!is_hf) versions.transformers = emulation::kNewestTransformers;
  assume(Setting::torch, versions.torch);
  assume(Setting::transformers, versions.transformers);
  assume(Setting::deepspeed, versions.deepspeed);
  settle_objective();
  settle_checkpoint();
  settle_framework();
  settle_types();
  settle_model_code();
  settle_kernels();
  settle_deepspeed();
  settle_fsdp();
}

void Behaviour::assume(Setting setting, int64_t value) {
  if (settled_[setting].value_or(kAuto) == kAuto) settled_[setting] = value;
}

// The defaults are those of TRL's DPOConfig, KTOConfig and GRPOConfig.
void Behaviour::settle_objective() {
  const Objective objective = strategy_.objective;
  const bool has_own_trainers = !is_hf || is_under(Setting::llamafactory);
  if (objective != Objective::sft && !has_own_trainers) {
    assume(Setting::trl, is_under(Setting::ms_swift) ? kTrlWithoutFusedHead : emulation::kNewestTrl);
    versions.trl = value(Setting::trl);
  }
  assume(Setting::reference, objective == Objective::dpo || objective == Objective::kto ? 1 : 0);
  if (objective != Objective::grpo) return;
  assume(Setting::completion_tokens, std::min<int64_t>(512, job_.workload.seq_len - 1));
  assume(Setting::generation_batch,
         strategy_.micro_batch * (has(Trait::trl_generates_for_whole_update) ? strategy_.grad_accum : 1));
  assume(Setting::gather_for_generation, 1);
  assume(Setting::vllm_gpu_memory_utilization, 3 * kWholeShare / 10);
  assume(Setting::vllm_tensor_parallel_size, 1);
}

// Settles how transformers' quantizers load a checkpoint that is already quantised.
void Behaviour::settle_checkpoint() {
  const std::optional<Quantization>& stored = job_.model->quantization;
  if (!stored || !is_hf) return;
  // from_pretrained leaves zero.Init out for any such checkpoint, unless FSDP's way of storing it is asked for.
  if (stored->method != QuantizationMethod::bitsandbytes || !stored->is_stored_as_floats)
    settled_[Setting::zero_init] = 0;
  // MXFP4 has no backward pass, and FP8's products need compute capability 8.9.
  const bool is_fp8 = stored->method == QuantizationMethod::fp8;
  if (is_fp8 && job_.cluster.gpu.compute_capability < 89) settled_[Setting::dequantize] = 1;
  if (stored->method == QuantizationMethod::mxfp4) assume(Setting::dequantize, 1);
  if ((is_fp8 || stored->method == QuantizationMethod::mxfp4) && is_on(Setting::dequantize)) return;

  stored_quantization = &*stored;
  const bool is_bitsandbytes = stored->method == QuantizationMethod::bitsandbytes;
  settled_[Setting::quantization_bits] = is_bitsandbytes && stored->bits == 8 ? 1 : 0;
  settled_[Setting::double_quant] = stored->quantizes_scales ? 1 : 0;
  settled_[Setting::shards_quantized] = stored->is_stored_as_floats ? 1 : 0;
  if (is_fp8) assume(Setting::kbit_upcast, KbitUpcast::none);
}

// Each framework's own way of loading and preparing a model. What its options choose is in importers/frameworks/.
void Behaviour::settle_framework() {
  const bool is_bf16 = strategy_.compute_dtype() == DType::bf16;
  if (is_under(Setting::unsloth)) {
    for (const Setting setting :
         {Setting::fused_norm, Setting::fused_rope, Setting::fused_gate, Setting::fused_lora, Setting::use_reentrant})
      assume(setting, 1);
    assume(Setting::loss_kernel, LossKernel::unsloth);
    assume(Setting::adapter_dtype, DType::fp32);
    assume(Setting::padded, 0);
  }
  if (is_under(Setting::axolotl)) {
    assume(Setting::kbit_upcast, is_fsdp(strategy_.sharding) ? KbitUpcast::none : KbitUpcast::while_loading);
    assume(Setting::adapter_dtype, DType::fp32);
    assume(Setting::use_reentrant, 0);
    // It installs flash-linear-attention with itself.
    if (!job_.cluster.is_cpu()) assume(Setting::delta_kernels, 1);
  }
  if (is_under(Setting::llamafactory)) assume(Setting::use_reentrant, 1);
  if (is_under(Setting::ms_swift)) {
    assume(Setting::use_reentrant, strategy_.sharding == Sharding::ddp ? 0 : 1);
    assume(Setting::adapter_dtype, DType::fp32);
  }
  if (std::ranges::any_of(std::array{Setting::unsloth, Setting::axolotl, Setting::llamafactory, Setting::ms_swift},
                          [this](Setting framework) { return is_under(framework); })) {
    assume(Setting::kbit_upcast, KbitUpcast::none);
    for (const Setting setting : {Setting::loads_on_gpu, Setting::double_quant}) assume(setting, 1);
    assume(Setting::use_cache, 0);
  }
  if (!is_under(Setting::trl)) return;
  if (has(Trait::trl_prepares_for_kbit)) {
    assume(Setting::kbit_upcast, is_bf16 ? KbitUpcast::norms : KbitUpcast::all);
  } else {
    assume(Setting::kbit_upcast, KbitUpcast::none);
    if (strategy_.tuning == Tuning::qlora && is_bf16) assume(Setting::adapter_dtype, DType::bf16);
  }
  if (has(Trait::trl_turns_cache_off) || strategy_.objective != Objective::sft) assume(Setting::use_cache, 0);
  if (has(Trait::trl_avoids_reentrance)) assume(Setting::use_reentrant, 0);
  if (has(Trait::trl_fuses_head)) assume(Setting::loss_kernel, LossKernel::trl);
}

bool Behaviour::is_passed_over_by_liger() const {
  const bool has_liger_loss =
      strategy_.loss == Loss::fused && choice<LossKernel>(Setting::loss_kernel) == LossKernel::liger;
  return is_hf && !dialect.has_liger_kernels && (is_on(Setting::kernels) || has_liger_loss);
}

void Behaviour::settle_kernels() {
  const bool is_passed_over = is_passed_over_by_liger();
  for (const Setting part : {Setting::fused_norm, Setting::fused_rope, Setting::fused_gate}) {
    assume(part, value(Setting::kernels));
    if (is_passed_over) settled_[part] = 0;
  }
  const bool loses_fused_loss =
      is_passed_over && strategy_.loss == Loss::fused && choice<LossKernel>(Setting::loss_kernel) == LossKernel::liger;
  loss = loses_fused_loss ? Loss::plain : strategy_.loss;
}

void Behaviour::settle_types() {
  const Precision precision = strategy_.precision;
  const bool is_full = strategy_.tuning == Tuning::full;
  const bool is_unsharded = strategy_.sharding <= Sharding::ddp;
  // Under Trainer, only DeepSpeed keeps an fp32 master of a whole 16-bit model.
  uses_deepspeed = is_zero(strategy_.sharding) || (is_hf && is_unsharded && is_full && is_mixed(precision));

  const bool keeps_fp32_weights =
      is_fsdp(strategy_.sharding) ? false : is_amp(precision) || (is_mixed(precision) && is_full && !uses_deepspeed);
  weight_dtype = keeps_fp32_weights ? DType::fp32 : strategy_.compute_dtype();

  // --bf16 on 16-bit weights is usual. --fp16 is not, since the gradient scaler refuses 16-bit gradients.
  // With FSDP, either one would make accelerate keep fp32 shards.
  const bool usually_autocasts = is_hf && !uses_deepspeed && !(is_fsdp(strategy_.sharding) && is_pure(precision)) &&
                                 (precision != Precision::pure_fp16 || !is_full);
  assume(Setting::autocast, precision != Precision::fp32 && (keeps_fp32_weights || usually_autocasts) ? 1 : 0);
  if (is_on(Setting::autocast) && precision != Precision::fp32) autocast = strategy_.compute_dtype();

  checkpoint_dtype = job_.model->checkpoint_dtype.value_or(DType::bf16);
  const bool is_converted_later = is_mixed(precision) && is_full && is_hf;
  const DType library_dtype = has(Trait::is_version_5) ? checkpoint_dtype : DType::fp32;
  const DType stated_dtype = is_amp(precision) ? DType::fp32 : weight_dtype;
  assume(Setting::load_dtype, static_cast<int64_t>(is_converted_later ? library_dtype : stated_dtype));
  load_dtype = static_cast<DType>(value(Setting::load_dtype));
}

void Behaviour::settle_model_code() {
  // A lone sample has nothing to be padded to.
  const bool has_pairs = strategy_.objective != Objective::sft && strategy_.objective != Objective::kto;
  assume(Setting::padded, is_hf && !is_on(Setting::packed) && (strategy_.micro_batch > 1 || has_pairs) ? 1 : 0);
  assume(Setting::shards_quantized, 1);
  assume(Setting::experts, has(Trait::is_version_5) ? ExpertKernel::grouped_mm : ExpertKernel::eager);
  assume(Setting::low_bit_embeddings, is_hf ? 0 : 1);
  // torchtitan and torchtune raise the logits to fp32. The loops from before FSDP2, such as LitGPT's, did not.
  assume(Setting::upcast_logits, (is_hf ? reaches(dialect.fp32_logits_since) : has(Trait::has_fsdp2)) ? 1 : 0);
  assume(Setting::use_cache, has(Trait::is_version_5) ? 0 : 1);
  assume(Setting::use_reentrant, has(Trait::is_version_5) ? 0 : 1);
  assume(Setting::kbit_upcast, is_hf ? 1 : 0);
  assume(Setting::double_quant, is_hf ? 0 : 1);
  // Trainer evaluates eight samples at a time, whatever the training batch.
  assume(Setting::eval_batch, is_on(Setting::eval_samples) ? 8 : 0);

  // DeepSpeed has its own fused Adam, which the configs in transformers' documentation ask for.
  assume(Setting::optimizer_impl,
         static_cast<int64_t>(uses_deepspeed || !is_hf ? OptimizerImpl::fused
                                                       : trainer_optimizer_impl(versions, job_.cluster.is_cpu())));
}

// Defaults are those of deepspeed/runtime/zero/config.py, and "auto" is as HfTrainerDeepSpeedConfig fills it in.
void Behaviour::settle_deepspeed() {
  const int64_t hidden = job_.model->hidden_width();
  const auto assume_size = [this](Setting setting, int64_t fallback, int64_t automatic) {
    assume(setting, settled_[setting] == kAuto ? automatic : fallback);
  };
  assume_size(Setting::reduce_bucket_size, 500'000'000, hidden * hidden);
  assume_size(Setting::stage3_prefetch_bucket_size, 50'000'000, hidden * hidden * 9 / 10);
  assume_size(Setting::stage3_param_persistence_threshold, 100'000, 10 * hidden);
  assume(Setting::allgather_bucket_size, 500'000'000);
  assume(Setting::sub_group_size, 1'000'000'000);
  assume(Setting::stage3_model_persistence_threshold, INT64_MAX);
  assume(Setting::stage3_max_live_parameters, 1'000'000'000);
  assume(Setting::stage3_max_reuse_distance, 1'000'000'000);
  assume(Setting::buffer_count, 5);
  assume(Setting::buffer_size, 100'000'000);
  assume(Setting::max_in_cpu, 1'000'000'000);
  assume(Setting::zero_init, 1);
  assume(Setting::contiguous_gradients, 1);
  assume(Setting::overlap_comm, strategy_.sharding == Sharding::zero3 ? 1 : 0);
  assume(Setting::pin_memory, has(Trait::pins_by_default) ? 1 : 0);
}

void Behaviour::settle_fsdp() {
  assume(Setting::fsdp_version, has(Trait::defaults_to_fsdp2) && has(Trait::has_fsdp2) ? 2 : 1);
  assume(Setting::fsdp_wrap, 1);
  assume(Setting::fsdp_prefetch, static_cast<int64_t>(FsdpPrefetch::backward));
  assume(Setting::fsdp_no_sync, is_hf && has(Trait::accumulates_without_sync) ? 1 : 0);
  assume(Setting::fsdp_state_dict, is_hf ? 1 : 0);
  assume(Setting::cpu_ram_efficient_loading, is_hf ? 0 : 1);
  // torchtitan reduces in fp32. accelerate and DeepSpeed use the type of the arithmetic.
  const bool reduces_in_fp32 = !is_hf && value(Setting::fsdp_version) == 2 && !is_pure(strategy_.precision);
  assume(Setting::grad_dtype, static_cast<int64_t>(reduces_in_fp32 ? DType::fp32 : weight_dtype));
}

// SDPA has no way to take sinks. A traced model has only the kernels that transformers gives it.
Attention Behaviour::attention_for(const ops::Attention& op) const {
  if (const tracing::Trace* const trace = job_.model->trace.get()) {
    if (strategy_.attention == Attention::flash && trace->has_flash) return Attention::flash;
    return strategy_.attention != Attention::eager && trace->has_sdpa ? Attention::sdpa : Attention::eager;
  }
  return op.has_sinks && strategy_.attention == Attention::sdpa ? Attention::eager : strategy_.attention;
}

emulation::AttentionCall Behaviour::attention_call(const ops::Attention& op, int64_t samples, int64_t tokens,
                                                   std::optional<bool> is_masked) const {
  const AttentionShape& shape = op.shape;
  const bool is_windowed = shape.window_tokens > 0 && tokens >= shape.window_tokens;
  const Attention attention = attention_for(op);
  const bool is_flash = attention == Attention::flash;
  // Unsloth hands xformers the samples' lengths and repeated keys. torchtune gives packed samples to FlexAttention.
  const bool is_unsloth = is_under(Setting::unsloth);
  const bool separates_samples = is_hf && !is_unsloth && is_on(Setting::packed);
  const bool has_mask = !is_flash && is_masked.value_or(is_on(Setting::padded) || is_windowed || separates_samples);
  // torchtune and torchtitan repeat them for SDPA.
  const bool flash_groups = has(Trait::flash_takes_grouped_keys) || dialect.flash_always_groups_keys;
  const bool sdpa_groups =
      is_hf && !is_unsloth && has(Trait::sdpa_takes_grouped_keys) && !has_mask && shape.head_width <= 256;
  const bool is_grouped = is_flash ? flash_groups : attention == Attention::sdpa && sdpa_groups;
  return {.samples = samples,
          .tokens = tokens,
          .heads = shape.heads,
          .kv_heads = is_grouped ? shape.kv_heads : shape.heads,
          .head_width = shape.head_width,
          // flash-attn gets values that are padded to the keys' width.
          .narrower_value_width = is_flash ? 0 : shape.narrower_value_width,
          .dropout = op.dropout,
          .dtype = autocast.value_or(weight_dtype),
          .has_mask = has_mask};
}

emulation::AttentionKernel Behaviour::attention_kernel(const emulation::AttentionCall& call) const {
  if (attention_for({}) == Attention::flash) return emulation::AttentionKernel::flash;
  const bool is_first_release = !has(Trait::sdpa_takes_masks);
  return emulation::choose_kernel(call, {.compute_capability = job_.cluster.gpu.compute_capability,
                                         .has_sdpa = has(Trait::has_sdpa),
                                         .efficient_takes_masks = !is_first_release,
                                         .widest_flash_head = is_first_release ? 128 : 256});
}

}  // namespace headroom::hf
