#include "planner/stacks/hf/objectives/generation.h"

#include "planner/stacks/hf/model/modules.h"
#include "planner/stacks/hf/objectives/frozen_model.h"
#include "support/units.h"

namespace headroom::hf {

int64_t cached_elements_per_token(const Model& model) {
  int64_t elements = 0;
  for (const Block& block : model.blocks) {
    if (const Operator* op = block.find<ops::Attention>())
      elements += 2 * op->as<ops::Attention>().shape.kv_heads * op->as<ops::Attention>().shape.head_width;
  }
  return elements;
}

int64_t vllm_bytes(const Job& job, const Behaviour& behaviour) {
  return job.cluster.gpu.capacity_bytes / kWholeShare * behaviour.value(Setting::vllm_gpu_memory_utilization);
}

Generator::Generator(const Process& process)
    : process_(process), behaviour_(process.behaviour), engine_(process.engine) {
  if (behaviour_.choice<Generation>(Setting::generation) == Generation::colocate &&
      !behaviour_.is_on(Setting::vllm_sleep))
    vllm_ = take_vllm_share();
}

// Unsloth's vLLM holds the only copy of the weights, and takes its share of what is free beside them.
Tensor Generator::take_vllm_share() const {
  int64_t bytes = vllm_bytes(process_.job, behaviour_);
  if (behaviour_.is_under(Setting::unsloth)) {
    for (const Weight& weight : process_.weights) bytes -= weight.is_trainable ? 0 : weight.bytes();
  }
  return engine_.empty(std::max<int64_t>(0, bytes), DType::byte, MemoryKind::vllm);
}

// Each new token reads every weight, and the cache so far.
void Generator::price_decoding(double launches_per_token) const {
  const Model& model = *process_.job.model;
  const double tokens = real(behaviour_.value(Setting::completion_tokens));
  const double cached_elements = real(behaviour_.value(Setting::generation_batch)) *
                                 (real(process_.job.workload.seq_len) - (tokens / 2)) *
                                 real(cached_elements_per_token(model));
  engine_.recorder.add_traffic(tokens * 2 * (real(model.parameter_count()) + cached_elements),
                               tokens * launches_per_token);
}

// The prompts take one pass. The last token's step is then the largest: the cache is whole, and one layer copies its
// own.
void Generator::generate_with_transformers() const {
  const bool is_sharded = process_.strategy.sharding >= Sharding::zero3;
  const bool gathers_all =
      process_.strategy.sharding == Sharding::zero3 && behaviour_.is_on(Setting::gather_for_generation);
  const Model& model = *process_.job.model;
  const Tensor whole =
      engine_.empty(gathers_all ? model.parameter_count() : 0, behaviour_.weight_dtype, MemoryKind::communication);
  ForwardOnly wrapper(process_, is_sharded && !gathers_all);
  const int64_t samples = behaviour_.value(Setting::generation_batch);
  const int64_t length = process_.job.workload.seq_len;
  const int64_t prompt_tokens = std::max<int64_t>(1, length - behaviour_.value(Setting::completion_tokens));

  const int64_t launches_before = engine_.recorder.mark().launches;
  ModelOutput output = call_model(
      process_, wrapper,
      {.samples = samples, .length = prompt_tokens, .head = Head::logits, .kept_tokens = 1, .fills_cache = true});
  price_decoding(real(engine_.recorder.mark().launches - launches_before));

  if (output.key_value_cache.empty()) return;
  const DType dtype = output.key_value_cache.front().dtype;
  for (Tensor& cached : output.key_value_cache)
    cached = engine_.empty(cached.elements / prompt_tokens * length, dtype, MemoryKind::activations);
  // Under autocast, each step casts the trainable weights again.
  int64_t cast_elements = 0;
  for (const Weight& weight : process_.weights)
    cast_elements += behaviour_.autocast && weight.is_trainable && weight.dtype == DType::fp32 && !weight.is_embedding
                         ? weight.elements
                         : 0;
  const Tensor casts = engine_.empty(cast_elements, DType::bf16, MemoryKind::weight_copies);
  // With a mask, attention repeats the keys and values for every head.
  const AttentionShape shape = model.all<ops::Attention>().front().shape;
  const int64_t repeated_elements = 2 * samples * length * shape.heads * shape.head_width;
  const Tensor repeated =
      engine_.empty(shape.kv_heads < shape.heads ? repeated_elements : repeated_elements / 2, dtype);
  const Tensor lowered =
      engine_.empty(behaviour_.autocast && dtype == DType::fp32 ? repeated_elements : 0, DType::bf16);
}

void Generator::generate() {
  const Scoped generating(engine_.modes, {.records_graph = false, .is_training = false});
  const auto generation = behaviour_.choice<Generation>(Setting::generation);
  if (generation == Generation::transformers) return generate_with_transformers();
  price_decoding(0);
  if (generation == Generation::server) return;

  // vLLM gets the new weights a tensor at a time, but adapters are merged only into a whole model.
  const bool gathers_all = process_.strategy.sharding == Sharding::zero3 && process_.strategy.tuning != Tuning::full &&
                           behaviour_.is_on(Setting::gather_for_generation);
  const auto sleep = behaviour_.choice<VllmSleep>(Setting::vllm_sleep);
  if (sleep == VllmSleep::in_turns) {
    // The trainer's state waits on the host, so vLLM has the card to itself.
    int64_t bytes = 0;
    for (const Weight& weight : process_.weights)
      bytes += weight.bytes() + (weight.is_trainable ? 12 * weight.elements : 0);
    engine_.empty(bytes / shard_group(process_.job, process_.strategy), DType::byte, MemoryKind::staging, Place::host);
    return;
  }
  if (sleep == VllmSleep::while_training) engine_.recorder.note(EventType::empty_cache);
  const Tensor awake = vllm_ ? Tensor() : take_vllm_share();
  engine_.empty(gathers_all ? process_.job.model->parameter_count() : 0, behaviour_.weight_dtype,
                MemoryKind::communication);
}

}  // namespace headroom::hf
