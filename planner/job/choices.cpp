#include "planner/job/choices.h"

#include <algorithm>

#include "planner/hf/rules.h"
#include "planner/job/model_parallelism.h"
#include "planner/job/validity.h"
#include "planner/megatron/rules.h"
#include "support/units.h"

namespace headroom {

bool forbids_accumulation(const Choices& choices) {
  return choices.stack == Stack::native && choices.optimizer == Optimizer::lomo;
}

Precision native_precision(const Cluster& cluster, Optimizer optimizer) {
  if (cluster.is_cpu()) return Precision::fp32;
  // LOMO exists to do without the fp32 master.
  if (optimizer == Optimizer::lomo) return cluster.gpu.has_bf16() ? Precision::pure_bf16 : Precision::pure_fp16;
  return cluster.gpu.has_bf16() ? Precision::mixed_bf16 : Precision::mixed_fp16;
}

int64_t implied_global_batch(const Choices& choices, int64_t gpus, int64_t samples_in_data) {
  const int64_t usual = std::min(kDefaultGlobalBatch, samples_in_data);
  const int64_t fixed_part =
      choices.micro_batch.value_or(1) * choices.grad_accum.value_or(1) * (gpus / choices.degrees().ranks());
  if (choices.micro_batch && (choices.grad_accum || forbids_accumulation(choices))) return fixed_part;
  return choices.micro_batch || choices.grad_accum ? std::max(usual, fixed_part) : usual;
}

int64_t samples_per_rank(const Job& job, const Degrees& degrees) {
  return ceil_div(job.workload.global_batch, data_ranks(job, degrees));
}

Strategy with_defaults(const Job& job, const Choices& choices) {
  const bool is_native = choices.stack == Stack::native;
  const Degrees degrees = choices.degrees();
  const int64_t samples = samples_per_rank(job, degrees);
  Strategy strategy{
      .stack = choices.stack,
      .sharding = choices.sharding.value_or(data_ranks(job, degrees) > 1 ? Sharding::ddp : Sharding::none),
      .offload = choices.offload.value_or(Offload{}),
      .checkpointed_layers = choices.checkpointed_layers.value_or(0),
      .loss = choices.loss.value_or(is_native ? Loss::chunked : Loss::plain),
      .loss_chunk_tokens = choices.loss_chunk_tokens.value_or(kDefaultLossChunkTokens),
      .prefetch_depth = choices.prefetch_depth.value_or(1),
      .checkpointing_is_selective = choices.checkpointing_is_selective,
      .tuning = choices.tuning,
      .lora = choices.lora,
      .optimizer = choices.optimizer,
      .settings = choices.settings,
      .shard_ranks = choices.shard_ranks.value_or(0),
      .degrees = degrees};
  if (degrees.pipeline > 1) {
    strategy.stage_layers =
        choices.stage_layers.empty() ? balanced_stages(job, degrees.pipeline, Balance::time) : choices.stage_layers;
  }
  if (is_native) {
    strategy.partial_offload = choices.partial_offload;
    strategy = with_offloaded_layers(*job.model, strategy, offloaded_layers(*job.model, strategy));
    if (strategy.tuning != Tuning::full) strategy.lora.targets = hf::lora_targets(job, strategy);
    strategy.precision = choices.precision.value_or(native_precision(job.cluster, choices.optimizer));
    strategy.attention = choices.attention.value_or(best_attention(job, strategy));
  } else if (choices.stack == Stack::megatron) {
    megatron::take_defaults(job, choices, strategy);
  } else {
    hf::take_defaults(job, choices, strategy);
  }
  int64_t usual_micro_batch = choices.stack == Stack::hf ? std::min(kTrainerMicroBatch, samples) : 1;
  if (forbids_accumulation(choices)) usual_micro_batch = samples;
  const int64_t implied_micro_batch = choices.grad_accum ? ceil_div(samples, *choices.grad_accum) : usual_micro_batch;
  strategy = with_micro_batch(job, strategy, choices.micro_batch.value_or(implied_micro_batch));
  strategy.grad_accum = choices.grad_accum.value_or(strategy.grad_accum);
  return strategy;
}

Choices choices_of(const Strategy& strategy) {
  return {strategy.stack,
          strategy.precision,
          strategy.sharding,
          strategy.offload,
          strategy.checkpointed_layers,
          strategy.attention,
          strategy.loss,
          strategy.loss_chunk_tokens,
          strategy.micro_batch,
          strategy.grad_accum,
          strategy.prefetch_depth,
          strategy.checkpointing_is_selective,
          strategy.tuning,
          strategy.lora,
          strategy.optimizer,
          strategy.settings,
          strategy.partial_offload,
          strategy.shard_ranks,
          strategy.degrees.tensor,
          strategy.degrees.pipeline,
          strategy.stage_layers};
}

Choices with_degrees(Choices choices, const Degrees& degrees) {
  choices.tensor_ranks = degrees.tensor;
  choices.pipeline_stages = degrees.pipeline;
  return choices;
}

Strategy with_micro_batch(const Job& job, Strategy strategy, int64_t micro_batch) {
  strategy.micro_batch = micro_batch;
  strategy.grad_accum = ceil_div(samples_per_rank(job, strategy.degrees), micro_batch);
  return strategy;
}

}  // namespace headroom
