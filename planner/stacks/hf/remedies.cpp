#include "planner/stacks/hf/remedies.h"

#include <fmt/format.h>

#include <algorithm>

#include "planner/stacks/hf/behaviour.h"
#include "planner/stacks/hf/optimizers.h"
#include "planner/stacks/hf/rules.h"
#include "planner/stacks/hf/search.h"

namespace headroom::hf {
namespace {

auto set(Setting setting, int64_t value) {
  return [=](Strategy& strategy) { strategy.settings[setting] = value; };
}

template <typename Value, typename Owner>
auto set(Value Owner::* member, Value value) {
  return [=](Strategy& strategy) { strategy.*member = value; };
}

class Catalogue {
 public:
  Catalogue(const Job& job, const Prediction& current)
      : job_(job), current_(current), strategy_(current.strategy), behaviour_(job, current.strategy) {
    add_for_set_up();
    add_for_activations();
    add_for_model_state();
    add_for_deepspeed();
    add_for_the_rest_of_the_job();
  }

  std::vector<Remedy> remedies;

 private:
  void add(bool applies, Remedy remedy) {
    if (applies) remedies.push_back(std::move(remedy));
  }
  bool is_on(Setting setting) const { return behaviour_.is_on(setting); }

  void add_for_set_up() {
    const int64_t gpus = job_.cluster.gpus;
    const bool uses_fsdp = is_fsdp(strategy_.sharding);
    add(strategy_.sharding == Sharding::none && gpus > 1,
        {set(&Strategy::sharding, Sharding::ddp), "unused-gpus",
         strategy_.tuning == Tuning::qlora
             ? "Without a launcher, a quantised model trains on one GPU and leaves the others idle"
             : "Without a launcher, Trainer uses DataParallel: one GPU holds all state and every GPU's logits",
         true});
    add(uses_fsdp && !is_on(Setting::fsdp_wrap),
        {set(Setting::fsdp_wrap, 1), "no-wrap",
         "FSDP has one unit, so every GPU gathers all weights and holds all gradients at once", true});
    add(strategy_.sharding == Sharding::zero3 && !is_on(Setting::zero_init) && !job_.model->quantization,
        {set(Setting::zero_init, 1), "zero-init-off",
         fmt::format("The model is loaded before TrainingArguments is built, so zero.Init never runs: every rank loads "
                     "the whole model{}",
                     behaviour_.has(emulation::Trait::always_replaces_linear)
                         ? ""
                         : ", and the forward pass keeps every weight that it gathers"),
         true});
    add(uses_fsdp && strategy_.grad_accum > 1 && is_on(Setting::fsdp_no_sync),
        {set(Setting::fsdp_no_sync, 0), "fsdp-no-sync",
         "While it accumulates, FSDP keeps the whole model's gradients on every GPU, unless sync_each_batch is set"});
    add(strategy_.tuning != Tuning::full && is_amp(strategy_.precision),
        {.apply = set(&Strategy::precision,
                      strategy_.compute_dtype() == DType::bf16 ? Precision::pure_bf16 : Precision::pure_fp16),
         .code = "fp32-weights",
         .cause = "The frozen weights are loaded in fp32, and cast to 16 bits for every product"});
    add(!job_.cluster.is_cpu() && !is_on(Setting::expandable_segments) &&
            behaviour_.has(emulation::Trait::has_expandable_segments),
        {set(Setting::expandable_segments, 1), "fragmentation",
         "The allocator's free memory is in pieces too small to use, unless PYTORCH_CUDA_ALLOC_CONF is "
         "expandable_segments:True"});
  }

  void add_for_activations() {
    const int64_t layers = job_.model->layers;
    std::vector saved_kinds = {MemoryKind::activations, MemoryKind::weight_copies, MemoryKind::temporaries};
    const bool saves_weights = strategy_.sharding == Sharding::zero3 && !is_on(Setting::zero_init) &&
                               !behaviour_.has(emulation::Trait::always_replaces_linear);
    if (saves_weights) saved_kinds.push_back(MemoryKind::communication);
    add((strategy_.checkpointed_layers < layers || strategy_.checkpointing_is_selective) && job_.model->can_checkpoint,
        {.apply =
             [layers](Strategy& strategy) {
               strategy.checkpointed_layers = layers;
               strategy.checkpointing_is_selective = false;
             },
         .code = "no-checkpointing",
         .cause = fmt::format("The layers keep their activations{} for the backward pass",
                              saves_weights ? " and gathered weights" : ""),
         .blamed_kinds = saved_kinds});
    const bool can_fuse = !job_.cluster.is_cpu() && (can_add_liger(job_, strategy_) || !behaviour_.is_hf);
    add(strategy_.objective == Objective::sft &&
            (can_fuse ? strategy_.loss != Loss::fused : strategy_.loss == Loss::plain),
        {set(&Strategy::loss, can_fuse ? Loss::fused : Loss::chunked), "large-logits",
         fmt::format("The loss holds several copies of a micro-batch's logits{}",
                     can_fuse ? ", which Liger's fused loss never builds" : "")});
    add(can_add_liger(job_, strategy_) && !is_on(Setting::kernels) && strategy_.objective == Objective::sft,
        {[](Strategy& strategy) {
          strategy.settings[Setting::kernels] = 1;
          strategy.loss = Loss::fused;
        }});

    add(!job_.cluster.is_cpu() && !is_on(Setting::delta_kernels) && !job_.model->all<ops::DeltaRule>().empty(),
        {set(Setting::delta_kernels, 1), "missing-kernels",
         "Without flash-linear-attention, transformers runs each delta-net layer in fp32, a chunk at a time", true});

    const Attention best = hf::best_attention(job_, strategy_);
    const bool is_math = strategy_.attention == Attention::sdpa &&
                         std::ranges::any_of(job_.model->all<ops::Attention>(), [this](const ops::Attention& op) {
                           return behaviour_.attention_kernel(behaviour_.attention_call(
                                      op, 1, job_.workload.seq_len)) == emulation::AttentionKernel::math;
                         });
    const char* const cause =
        is_math ? "No fused SDPA kernel takes this job on this card, so PyTorch builds every attention score in fp32"
                : "Eager attention builds every attention score";
    const bool builds_scores = is_math || strategy_.attention == Attention::eager;
    add(best > strategy_.attention,
        {set(&Strategy::attention, best), builds_scores ? "attention-scores" : "", cause, is_math});
    // With a mask, transformers repeats grouped keys, and the memory-efficient kernel then takes them.
    add(is_math && best == Attention::sdpa && !is_on(Setting::padded),
        {set(Setting::padded, 1), "attention-scores", cause, true});

    add(is_on(Setting::packed) && strategy_.attention != Attention::flash && best == Attention::flash,
        {set(&Strategy::attention, best), "attention-scores",
         "Without flash attention, packed samples need a mask over every pair of tokens"});
    add(behaviour_.choice<Generation>(Setting::generation) == Generation::colocate && !is_on(Setting::vllm_sleep),
        {set(Setting::vllm_sleep, 1), "vllm-share", "vLLM keeps its share of the card while the model trains"});

    const Job* const job = &job_;
    const auto at_most = [job](int64_t micro_batch) {
      return [=](Strategy& strategy) {
        // It must divide a GPU's samples, or else the global batch would change.
        int64_t samples = std::min(micro_batch, strategy.micro_batch);
        while (samples_per_rank(*job, strategy.degrees) % samples != 0) --samples;
        strategy = with_micro_batch(*job, strategy, samples);
      };
    };
    add(strategy_.micro_batch > 3, {at_most(strategy_.micro_batch / 2)});
    add(strategy_.micro_batch > 1, {at_most(1)});
  }

  void add_for_model_state() {
    const Sharding sharding = strategy_.sharding;
    const bool is_many = job_.cluster.gpus > 1;
    const Sharding sharded = is_fsdp(sharding) || !behaviour_.is_hf ? Sharding::fsdp_full : Sharding::zero3;
    // DeepSpeed turns --bf16 and --fp16 into 16-bit weights with an fp32 master.
    const auto shard = [](Strategy& strategy, Sharding target) {
      if (is_zero(strategy.sharding) || is_zero(target)) {
        if (strategy.precision != Precision::fp32)
          strategy.precision = strategy.compute_dtype() == DType::bf16 ? Precision::mixed_bf16 : Precision::mixed_fp16;
      }
      strategy.sharding = target;
    };
    const std::string cause =
        fmt::format("Each of the {} GPUs keeps a whole copy of the {}", job_.cluster.gpus,
                    sharding <= Sharding::ddp ? "weights, gradients and optimizer state" : "weights");
    const bool keeps_16_bit_state = is_pure(strategy_.precision) && !behaviour_.uses_deepspeed;
    const Sharding target = keeps_16_bit_state ? Sharding::fsdp_full : sharded;
    add(is_many && sharding != Sharding::zero3 && sharding != Sharding::fsdp_full,
        {[=](Strategy& strategy) { shard(strategy, target); },
         "replicated-model",
         cause,
         false,
         false,
         {MemoryKind::weights, MemoryKind::weight_copies, MemoryKind::gradients, MemoryKind::optimizer,
          MemoryKind::communication, MemoryKind::temporaries}});
    add(is_many && behaviour_.is_hf && sharding < Sharding::zero2,
        {[=](Strategy& strategy) { shard(strategy, std::max(strategy.sharding, Sharding::zero2)); }});

    const bool is_hf = behaviour_.is_hf;
    // Weights count too where offload takes their fp32 copy off the GPU, or with FSDP all of them.
    std::vector state_kinds = {MemoryKind::gradients, MemoryKind::optimizer};
    if (strategy_.tuning == Tuning::full || is_fsdp(sharding))
      state_kinds.insert(state_kinds.end(), {MemoryKind::weights, MemoryKind::weight_copies, MemoryKind::communication,
                                             MemoryKind::temporaries});
    add(!strategy_.offload.optimizer && !updates_in_hooks(strategy_.optimizer),
        {[=](Strategy& strategy) {
           if (is_hf && strategy.sharding <= Sharding::ddp) shard(strategy, Sharding::zero2);
           strategy.offload.optimizer = true;
         },
         "model-state", "Gradients and optimizer state stay on the GPU, whatever the batch", false, false,
         state_kinds});
    add(!strategy_.offload.params && !is_fsdp(sharding) && strategy_.tuning != Tuning::qlora, {[=](Strategy& strategy) {
      if (strategy.sharding < Sharding::zero3) shard(strategy, sharded);
      strategy.offload.params = true;
      strategy.offload.optimizer = !updates_in_hooks(strategy.optimizer);
    }});

    const bool has_bf16 = job_.cluster.gpu.has_bf16();
    const Precision half = sharding > Sharding::ddp ? (has_bf16 ? Precision::mixed_bf16 : Precision::mixed_fp16)
                                                    : (has_bf16 ? Precision::amp_bf16 : Precision::amp_fp16);
    add(strategy_.precision == Precision::fp32 && !job_.cluster.is_cpu(),
        {set(&Strategy::precision, half), "fp32-arithmetic", "Without --bf16 or --fp16, the tensor cores stand idle",
         true, true});
    add(strategy_.optimizer == Optimizer::adamw && behaviour_.value(Setting::optimizer_impl) != 0 &&
            behaviour_.has(emulation::Trait::has_foreach_adam),
        {set(Setting::optimizer_impl, static_cast<int64_t>(OptimizerImpl::fused))});
    add(sharding == Sharding::ddp && !is_on(Setting::gradient_as_bucket_view),
        {set(Setting::gradient_as_bucket_view, 1)});
    add(strategy_.optimizer == Optimizer::adamw && !job_.cluster.is_cpu() && sharding <= Sharding::ddp,
        {.apply = set(&Strategy::optimizer, Optimizer::adamw_8bit), .changes_the_result = true});
    add(strategy_.tuning == Tuning::qlora && is_on(Setting::kbit_upcast),
        {.apply = set(Setting::kbit_upcast, 0), .changes_the_result = true});
    for (const Tuning tuning : {Tuning::lora, Tuning::qlora}) {
      const std::string targets(strategy_.lora.targets.empty() ? behaviour_.dialect.lora_targets
                                                               : strategy_.lora.targets);
      add(strategy_.tuning < tuning && !job_.cluster.is_cpu(), {.apply =
                                                                    [=](Strategy& strategy) {
                                                                      strategy.tuning = tuning;
                                                                      strategy.lora.targets = targets;
                                                                    },
                                                                .changes_the_result = true});
    }
  }

  void add_for_deepspeed() {
    if (!behaviour_.uses_deepspeed) return;
    const int64_t hidden = job_.model->hidden_width();
    const int64_t bucket = behaviour_.value(Setting::reduce_bucket_size);
    add(bucket > hidden * hidden, {set(Setting::reduce_bucket_size, kAuto)});
    const bool is_stage_3 = strategy_.sharding == Sharding::zero3;
    for (const Setting setting : {Setting::stage3_max_live_parameters, Setting::sub_group_size}) {
      // A tenth of the default.
      constexpr int64_t kLeanElements = 100'000'000;
      add(is_stage_3 && behaviour_.value(setting) > kLeanElements, {[=](Strategy& strategy) {
            strategy.settings[setting] = kLeanElements;
            if (setting != Setting::sub_group_size)
              strategy.settings[Setting::stage3_max_reuse_distance] = kLeanElements;
          }});
    }
    add(is_on(Setting::pin_memory) && current_.verdict == Verdict::host_oom, {set(Setting::pin_memory, 0)});
    // Below a vector's size, even norms and biases are reduced one by one.
    add(job_.cluster.gpus > 1 &&
            (bucket < hidden || (is_stage_3 && behaviour_.value(Setting::stage3_prefetch_bucket_size) < hidden)),
        {[is_stage_3](Strategy& strategy) {
           strategy.settings[Setting::reduce_bucket_size] = kAuto;
           if (!is_stage_3) return;
           for (const Setting setting : {Setting::stage3_prefetch_bucket_size, Setting::stage3_max_live_parameters})
             strategy.settings[setting] = kAuto;
         },
         "tiny-buckets", "DeepSpeed's buckets are smaller than any tensor, so each is sent alone while the GPU waits",
         true});
  }

  void add_for_the_rest_of_the_job() {
    const bool uses_fsdp = is_fsdp(strategy_.sharding);
    const bool loads_whole = strategy_.sharding != Sharding::zero3 && job_.cluster.gpus_per_node() > 1;
    const char* const cause = "Every rank loads its own copy of the model into host RAM";
    add(uses_fsdp && loads_whole && !is_on(Setting::cpu_ram_efficient_loading),
        {set(Setting::cpu_ram_efficient_loading, 1), "load-on-every-rank", cause});
    add(behaviour_.load_dtype == DType::fp32 && is_mixed(strategy_.precision),
        {set(Setting::load_dtype, static_cast<int64_t>(strategy_.compute_dtype())),
         job_.cluster.gpus_per_node() > 1 ? "load-on-every-rank" : "", std::string(cause) + ", in fp32"});
    add(strategy_.sharding == Sharding::zero3 && !is_on(Setting::zero_init) && job_.cluster.gpus_per_node() > 1 &&
            current_.verdict == Verdict::host_oom,
        {set(Setting::zero_init, 1), "load-on-every-rank", cause});
    const bool saves = job_.workload.saves;
    const char* const gathers = "Saving gathers the whole model on one rank";
    add(saves && uses_fsdp && is_on(Setting::fsdp_state_dict),
        {set(Setting::fsdp_state_dict, 0), "save-gather", gathers});
    add(saves && strategy_.sharding == Sharding::zero3 && is_on(Setting::stage3_gather_16bit_weights_on_model_save),
        {set(Setting::stage3_gather_16bit_weights_on_model_save, 0), "save-gather", gathers});
    add(saves && uses_fsdp && !is_on(Setting::save_only_model),
        {set(Setting::save_only_model, 1), "save-gather",
         "Each checkpoint copies the optimizer's whole state to host RAM"});
    add(is_on(Setting::eval_samples) && !is_on(Setting::eval_accumulation_steps),
        {set(Setting::eval_accumulation_steps, 1)});
    add(is_on(Setting::eval_samples), {set(Setting::eval_samples, 0), "eval-logits",
                                       "For compute_metrics, evaluation keeps every sample's logits, unless "
                                       "preprocess_logits_for_metrics shrinks them"});
    add(behaviour_.value(Setting::eval_batch) > 1,
        {set(Setting::eval_batch, 1), "eval-logits",
         "Evaluation builds the logits of a whole batch, even where training's loss is fused"});
    add(current_.can_run() && (strategy_.offload.optimizer || strategy_.offload.params),
        {set(&Strategy::offload, Offload{}), "needless-offload",
         "The job fits without offload, which makes it wait for the host", true});
    const int64_t layers = job_.model->layers;
    add(current_.can_run() && (strategy_.offload.optimizer || strategy_.offload.params) &&
            strategy_.checkpointed_layers == 0,
        {[layers](Strategy& strategy) {
           strategy.offload = {};
           strategy.checkpointed_layers = layers;
         },
         "needless-offload", "With checkpointing the job fits without offload, which makes it wait for the host",
         true});
  }

  const Job& job_;
  const Prediction& current_;
  const Strategy& strategy_;
  const Behaviour behaviour_;
};

}  // namespace

std::vector<Remedy> remedies(const Job& job, const Prediction& current) { return Catalogue(job, current).remedies; }

}  // namespace headroom::hf
