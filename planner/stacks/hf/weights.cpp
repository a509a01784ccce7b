#include "planner/stacks/hf/weights.h"

#include <algorithm>
#include <set>

#include "models/tracing/traced_model.h"
#include "support/units.h"

namespace headroom::hf {
namespace {

// An expert's gate, up and down matrices, before they were fused.
std::array<std::string_view, 3> expert_modules(const Model& model) {
  return dialect_of(model).has_mixtral_experts ? spellings("w1", "w3", "w2")
                                               : spellings("gate_proj", "up_proj", "down_proj");
}

}  // namespace

Weights::Weights(const Model& model, const Strategy& strategy, const Behaviour& behaviour)
    : model_(model), strategy_(strategy), behaviour_(behaviour) {
  if (strategy.tuning != Tuning::full) targets_ = split(strategy.lora.targets, ',');
  if (model.trace) add_traced(*model.trace);
  for (size_t block = modules_.size(); block < model.blocks.size(); ++block) {
    modules_.emplace_back();
    for (const Operator& op : model.blocks[block].operators) modules_.back().push_back(add_operator(op, block));
  }
  add_towers();
  if (model.undescribed_parameters > 0) add(model.undescribed_parameters, 0, 0);
  for (const Weight& weight : all_) trainable_elements_ += weight.is_trainable ? weight.elements : 0;
}

Weight* Weights::add(int64_t elements, int64_t rows, size_t block) {
  // peft's prepare_model_for_kbit_training turns all that is not quantised into fp32. Older TRL turns the matrices
  // back.
  const auto upcast = behaviour_.choice<KbitUpcast>(Setting::kbit_upcast);
  const bool is_upcast = strategy_.tuning == Tuning::qlora && !behaviour_.uses_deepspeed &&
                         (upcast == KbitUpcast::all || (upcast == KbitUpcast::norms && rows == 0));
  Weight& weight = all_.emplace_back();
  weight.elements = elements;
  weight.rows = rows;
  weight.dtype = is_upcast ? DType::fp32 : behaviour_.weight_dtype;
  weight.is_trainable = strategy_.tuning == Tuning::full;
  weight.index = all_.size() - 1;
  weight.block = block;
  weight.leaf.is_parameter = true;
  return &weight;
}

bool Weights::is_target(std::string_view module) const {
  return std::ranges::count(targets_, module) > 0 ||
         (module != "lm_head" && std::ranges::count(targets_, kAllLinear) > 0);
}

void Weights::add_adapter(LinearModule& linear, int64_t rank, size_t block) {
  linear.adapter_in = {add(linear.copies * rank * linear.in_width, linear.copies * rank, block)};
  linear.adapter_out = {add(linear.copies * linear.out_width * rank, linear.copies * linear.out_width, block)};
  if (behaviour_.is_on(Setting::dora)) linear.magnitude = {add(linear.copies * linear.out_width, 0, block)};
  for (Weight* adapter : {linear.adapter_in.weight, linear.adapter_out.weight, linear.magnitude.weight}) {
    if (adapter == nullptr) continue;
    adapter->is_trainable = adapter->is_adapter = true;
    // peft makes adapters in fp32. DeepSpeed and FSDP's mixed precision cast them with the rest.
    const bool is_cast = behaviour_.uses_deepspeed || is_fsdp(strategy_.sharding) || !behaviour_.is_hf;
    adapter->dtype = is_cast ? behaviour_.weight_dtype : behaviour_.choice<DType>(Setting::adapter_dtype);
  }
}

// peft's modules_to_save trains a copy, and keeps the frozen original beside it. LLaMA-Factory upcasts the copy.
Weight* Weights::add_trained_copy(const Weight& original, size_t block) {
  Weight* const copy = add(original.elements, original.rows, block);
  copy->is_trainable = true;
  copy->is_embedding = original.is_embedding;
  if (behaviour_.is_under(Setting::llamafactory) && !behaviour_.uses_deepspeed && !is_fsdp(strategy_.sharding))
    copy->dtype = DType::fp32;
  return copy;
}

void Weights::quantize(Weight& weight, std::string_view path) const {
  const Quantization* const stored = behaviour_.stored_quantization;
  if (strategy_.tuning != Tuning::qlora || (stored != nullptr && stored->keeps(path))) return;
  const int64_t bits = stored != nullptr ? stored->bits : behaviour_.is_on(Setting::quantization_bits) ? 8 : 4;
  weight.quantized_values = weight.elements;
  weight.dtype = behaviour_.weight_dtype;
  weight.elements = ceil_div(weight.quantized_values * bits, 8 * bytes_of(weight.dtype));
}

LinearModule Weights::add_linear(std::string_view path, int64_t in_width, int64_t out_width, size_t block,
                                 int64_t copies, bool is_quantizable) {
  LinearModule linear{.base = {add(copies * in_width * out_width, copies * out_width, block)},
                      .in_width = in_width,
                      .out_width = out_width,
                      .copies = copies};
  const std::string_view module = module_name(path);
  const bool is_head = model_.blocks[block].role == BlockRole::head;
  if (!is_head && is_quantizable) quantize(*linear.base.weight, path);
  if (is_head ? std::ranges::count(targets_, module) > 0 : is_target(module))
    add_adapter(linear, strategy_.lora.rank, block);
  return linear;
}

void Weights::add_towers() {
  const size_t first = all_.size();
  // bitsandbytes quantises a tower as it loads, and published checkpoints mostly leave theirs in 16 bits.
  const bool is_quantized = behaviour_.stored_quantization == nullptr;
  for (const TowerModule& module : model_.towers) {
    if (module.in_width == 0) add(module.elements(), 0, 0);
    for (int64_t copy = 0; copy < module.copies && module.in_width > 0; ++copy) {
      LinearModule linear{.base = {add(module.in_width * module.out_width, module.out_width, 0)},
                          .in_width = module.in_width,
                          .out_width = module.out_width};
      if (is_quantized) quantize(*linear.base.weight, module.name);
      if (module.has_bias) add(module.out_width, 0, 0);
      if (is_target(module.name)) add_adapter(linear, strategy_.lora.rank, 0);
    }
  }
  for (size_t index = first; index < all_.size(); ++index) all_[index].is_idle = true;
}

// Where the experts are fused, the router's matrix is a bare parameter too.
LinearModule Weights::add_router(const Operator& op, int64_t hidden, size_t block) {
  const int64_t count = op.as<ops::Route>().shape.count;
  if (op.weight() == kNone) return {.base = {add(count, 0, block)}};
  if (!behaviour_.has_fused_experts()) return add_linear("mlp.gate.weight", hidden, count, block);
  LinearModule router{.base = {add(count * hidden, count, block)}, .in_width = hidden, .out_width = count};
  if (op.bias() != kNone) router.base.bias = add(count, 0, block);
  if (!behaviour_.dialect.always_fuses_experts && is_target("gate")) add_adapter(router, strategy_.lora.rank, block);
  return router;
}

// These are bare parameters, which of all the quantisers only FP8's converts. peft adapts them where their old modules
// are named, and then gives the joined gate and up matrices twice the rank.
OperatorModules Weights::add_fused_experts(const Operator& op, int64_t hidden, size_t block) {
  const ExpertShape& shape = op.as<ops::Experts>().shape;
  const Quantization* const stored = behaviour_.stored_quantization;
  const auto add_matrices = [&](int64_t in_width, int64_t out_width, int64_t rank) {
    LinearModule linear{.base = {add(shape.count * in_width * out_width, shape.count * out_width, block)},
                        .in_width = in_width,
                        .out_width = out_width,
                        .copies = shape.count};
    if (stored != nullptr && stored->method == QuantizationMethod::fp8)
      quantize(*linear.base.weight, "mlp.experts.weight");
    if (op.has(ParameterRole::expert_down_bias)) linear.base.bias = add(shape.count * out_width, 0, block);
    if (rank > 0) add_adapter(linear, rank, block);
    return linear;
  };
  const auto [gate, up, down] = expert_modules(model_);
  const auto is_named = [this](std::string_view module) {
    return !behaviour_.dialect.always_fuses_experts && is_target(module);
  };
  const int64_t rank = strategy_.lora.rank;
  const int64_t unnamed_rank = std::ranges::count(targets_, kExpertsTarget) > 0 ? rank : 0;
  return {add_matrices(hidden, 2 * shape.inner_width, is_named(gate) || is_named(up) ? 2 * rank : unnamed_rank),
          add_matrices(shape.inner_width, hidden, is_named(down) ? rank : unnamed_rank)};
}

OperatorModules Weights::add_experts(const Operator& op, int64_t hidden, size_t block) {
  const ExpertShape& shape = op.as<ops::Experts>().shape;
  if (behaviour_.has_fused_experts()) return add_fused_experts(op, hidden, block);
  const int64_t groups = expert_groups(shape);
  const auto [gate, up, down] = expert_modules(model_);
  OperatorModules modules;
  const auto path = [](std::string_view module) { return "mlp.experts." + std::string(module) + ".weight"; };
  for (int64_t group = 0; group < groups; ++group) {
    modules.push_back(add_linear(path(gate), hidden, shape.inner_width, block, shape.count / groups));
    modules.push_back(add_linear(path(up), hidden, shape.inner_width, block, shape.count / groups));
    modules.push_back(add_linear(path(down), shape.inner_width, hidden, block, shape.count / groups));
  }
  return modules;
}

// A reward model has one score in place of the head, and trains it under LoRA too.
LinearModule Weights::add_score(int64_t in_width, size_t block) {
  const LinearModule score{.base = {add(in_width, 1, block)}, .in_width = in_width, .out_width = 1};
  score.base.weight->is_trainable = true;
  return score;
}

OperatorModules Weights::add_operator(const Operator& op, size_t block) {
  if (op.parameters.empty()) return {};
  const Block& owner = model_.blocks[block];
  const int64_t in_width = op.inputs.empty() ? 0 : owner.value_widths[op.inputs[0]];
  if (op.kind == OperatorKind::experts) return add_experts(op, in_width, block);
  if (op.kind == OperatorKind::route) return {add_router(op, in_width, block)};
  const std::vector<Parameter>& parameters = model_.groups[owner.group].parameters;
  const Parameter& parameter = parameters[op.weight()];
  if (op.kind == OperatorKind::loss && strategy_.objective == Objective::reward) return {add_score(in_width, block)};
  LinearModule module;
  if (op.kind == OperatorKind::loss && !parameter.tied_names.empty()) {
    module = {.base = {&all_.front()}, .in_width = in_width, .out_width = model_.vocabulary};
  } else if (op.kind == OperatorKind::linear || op.kind == OperatorKind::loss) {
    module = add_linear(parameter.name, in_width, parameter.elements() / in_width, block);
  } else {
    module.base = {add(parameter.elements(), parameter.is_matrix() ? parameter.rows() : 0, block)};
    module.base.weight->is_embedding = op.try_as<ops::Embedding>() != nullptr;
  }
  if (op.bias() != kNone) module.base.bias = add(parameters[op.bias()].elements(), 0, block);

  const auto saved = behaviour_.choice<SavedModules>(Setting::modules_to_save);
  const bool is_saved = op.kind == OperatorKind::embedding && op.id == 0
                            ? saved == SavedModules::embedding || saved == SavedModules::both
                            : op.kind == OperatorKind::loss && saved >= SavedModules::head;
  if (is_saved && strategy_.tuning != Tuning::full) module.base.weight = add_trained_copy(*module.base.weight, block);
  return {module};
}

std::vector<std::vector<Weight*>> Weights::optimizer_groups() {
  std::vector<std::vector<Weight*>> groups(2);
  for (Weight& weight : all_) {
    if (weight.is_trainable) groups[weight.rows > 0 ? 0 : 1].push_back(&weight);
  }
  std::erase_if(groups, [](const std::vector<Weight*>& group) { return group.empty(); });
  return groups;
}

int64_t expert_groups(const ExpertShape& shape) {
  int64_t groups = std::min<int64_t>(shape.count, 8);
  while (shape.count % groups != 0) --groups;
  return groups;
}

std::vector<std::string> adaptable_modules(const Model& model) {
  if (model.trace) return tracing::adaptable_modules(*model.trace);
  const std::vector<std::string> linear = linear_modules(model);
  std::set<std::string_view> names(linear.begin(), linear.end());
  if (!model.all<ops::Experts>().empty()) {
    const auto experts = expert_modules(model);
    names.insert(kExpertsTarget);
    if (!dialect_of(model).always_fuses_experts) names.insert({"gate", experts[0], experts[1], experts[2]});
  }
  for (const TowerModule& module : model.towers) {
    if (module.in_width > 0) names.insert(module.name);
  }
  return {names.begin(), names.end()};
}

}  // namespace headroom::hf
