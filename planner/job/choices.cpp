#include "planner/job/choices.h"

#include <algorithm>

#include "support/units.h"

namespace headroom {

bool forbids_accumulation(const Choices& choices) {
  return traits_of(choices.stack).has_lomo_without_accumulation && choices.optimizer == Optimizer::lomo;
}

Precision native_precision(const Cluster& cluster, Optimizer optimizer) {
  if (cluster.is_cpu()) return Precision::fp32;
  // LOMO exists to do without the fp32 master.
  if (optimizer == Optimizer::lomo) return cluster.gpu.has_bf16() ? Precision::pure_bf16 : Precision::pure_fp16;
  return cluster.gpu.has_bf16() ? Precision::mixed_bf16 : Precision::mixed_fp16;
}

int64_t implied_global_batch(const Choices& choices, int64_t gpus, int64_t usual) {
  const int64_t fixed_part =
      choices.micro_batch.value_or(1) * choices.grad_accum.value_or(1) * (gpus / choices.degrees().ranks());
  if (choices.micro_batch && (choices.grad_accum || forbids_accumulation(choices))) return fixed_part;
  return choices.micro_batch || choices.grad_accum ? std::max(usual, fixed_part) : usual;
}

int64_t samples_per_rank(const Job& job, const Degrees& degrees) {
  return ceil_div(job.workload.global_batch, data_ranks(job, degrees));
}

Choices choices_of(const Strategy& strategy) {
  const Lora& lora = strategy.lora;
  return with_given(strategy,
                    Choices{.precision = strategy.precision,
                            .sharding = strategy.sharding,
                            .offload = strategy.offload,
                            .checkpointed_layers = strategy.checkpointed_layers,
                            .attention = strategy.attention,
                            .loss = strategy.loss,
                            .loss_chunk_tokens = strategy.loss_chunk_tokens,
                            .micro_batch = strategy.micro_batch,
                            .grad_accum = strategy.grad_accum,
                            .prefetch_depth = strategy.prefetch_depth,
                            .tile_tokens = strategy.tile_tokens,
                            .drive_layers = strategy.drive_layers,
                            .lora = strategy.tuning == Tuning::full ? LoraChoices()
                                                                    : LoraChoices{lora.rank, lora.alpha, lora.dropout,
                                                                                  lora.targets, lora.saved_modules},
                            .partial_offload = strategy.partial_offload,
                            .shard_ranks = strategy.shard_ranks,
                            .tensor_ranks = strategy.degrees.tensor,
                            .pipeline_stages = strategy.degrees.pipeline,
                            .stage_layers = strategy.stage_layers,
                            .kernels = strategy.kernels,
                            .host_gradient_dtype = strategy.host_gradient_dtype});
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
