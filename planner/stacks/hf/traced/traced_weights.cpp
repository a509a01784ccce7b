// Makes the weights of a traced model, in the order in which its modules register them.
#include "models/tracing/traced_model.h"
#include "planner/stacks/hf/weights.h"

namespace headroom::hf {

// peft adapts a bare parameter where the job names the modules that it once was, at the rank of all those together.
LinearModule Weights::add_bare_parameter(const tracing::TracedParameter& parameter, size_t block) {
  const std::vector<int64_t>& shape = parameter.shape;
  const int64_t rows = shape.size() > 1 ? parameter.elements() / shape.back() : 0;
  LinearModule module{.base = {add(parameter.elements(), rows, block)}};
  module.base.weight->is_embedding = parameter.is_embedding;
  int64_t parts =
      std::ranges::count_if(parameter.former_modules, [this](const std::string& name) { return is_target(name); });
  if (parts == 0 && shape.size() == 3 && module_name(parameter.name) == kExpertsTarget)
    parts = std::ranges::count(targets_, kExpertsTarget);
  if (parts == 0 || shape.size() < 2) return module;
  module.copies = shape.size() == 3 ? shape.front() : 1;
  module.in_width = shape.back();
  module.out_width = rows / module.copies;
  add_adapter(module, parts * strategy_.lora.rank, block);
  return module;
}

LinearModule Weights::add_traced_parameter(const tracing::TracedParameter& parameter, size_t block) {
  const size_t first = all_.size();
  const LinearModule module =
      parameter.in_width > 0 ? add_linear(parameter.name, parameter.in_width, parameter.elements() / parameter.in_width,
                                          block, 1, parameter.is_quantizable)
                             : add_bare_parameter(parameter, block);
  // peft gives each owner of a shared matrix an adapter of its own.
  for (int64_t owner = 0; owner < parameter.other_owners && module.adapter_in.weight != nullptr; ++owner) {
    LinearModule other = module;
    add_adapter(other, strategy_.lora.rank, block);
  }
  Weight& weight = *module.base.weight;
  weight.is_trainable = weight.is_trainable && !parameter.is_frozen;
  // DeepSpeed and FSDP cast all weights to one type.
  const bool keeps_own_type =
      !behaviour_.uses_deepspeed && !is_fsdp(strategy_.sharding) && weight.quantized_values == 0;
  if (parameter.is_fp32 && keeps_own_type) weight.dtype = DType::fp32;
  for (size_t index = first; index < all_.size(); ++index) all_[index].is_idle = parameter.is_idle;
  return module;
}

void Weights::add_traced(const tracing::Trace& trace) {
  const size_t head_block = model_.blocks.size() - 1;
  const std::vector<size_t> layer_blocks = tracing::blocks_of_layers(model_);
  const bool has_score = strategy_.objective == Objective::reward;
  traced_.resize(trace.parameters.size());
  for (size_t index = 0; index < trace.parameters.size(); ++index) {
    const tracing::TracedParameter& parameter = trace.parameters[index];
    const size_t block = parameter.stage == tracing::Stage::layer          ? layer_blocks[parameter.layer]
                         : parameter.stage == tracing::Stage::after_layers ? head_block - 1
                         : parameter.stage == tracing::Stage::head         ? head_block
                                                                           : 0;
    if (block != kNone && (!has_score || block != head_block)) traced_[index] = add_traced_parameter(parameter, block);
  }

  LinearModule head = has_score ? add_score(model_.hidden_width(), head_block) : traced_[trace.head];
  head.in_width = model_.hidden_width();
  if (!has_score) head.out_width = model_.vocabulary;
  if (!has_score && trace.head_bias) head.base.bias = traced_[*trace.head_bias].base.weight;
  Weight*& embedding = traced_[trace.embedding].base.weight;
  traced_dtype_ = embedding->dtype;
  const auto saved = behaviour_.choice<SavedModules>(Setting::modules_to_save);
  if (strategy_.tuning != Tuning::full && (saved == SavedModules::embedding || saved == SavedModules::both))
    embedding = add_trained_copy(*embedding, 0);
  if (strategy_.tuning != Tuning::full && saved >= SavedModules::head && !has_score)
    head.base.weight = add_trained_copy(*head.base.weight, head_block);
  modules_.resize(model_.blocks.size());
  modules_.back() = {{head}};
}

}  // namespace headroom::hf
