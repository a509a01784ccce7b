#include "models/adapters.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "models/lowering.h"
#include "models/tracing/traced_model.h"
#include "support/errors.h"

namespace headroom {

namespace {

bool is_saved(const Lora& lora, std::string_view module) {
  return std::ranges::count(split(lora.saved_modules, ','), module) > 0;
}

// peft still takes the names of the modules that experts and routers were before transformers 5. The multimodal
// families and Qwen3.5 never had such modules.
bool were_modules(const Model& model, const ops::Experts& experts) {
  return !experts.former_modules[0].empty() && model.towers.empty() && !model.family.starts_with("qwen3_5");
}

Parameter trained_copy_of(Parameter parameter) {
  if (parameter.source_name.empty()) parameter.source_name = parameter.name;
  parameter.name = kPeftPrefix + parameter.name;
  parameter.trainable = true;
  parameter.stored_names.clear();
  return parameter;
}

// A layer's norms join its adapters. Any other block that can be saved has only one module, so its own group is
// trained.
void add_trained_copies(Model& model, Block& block, const Lora& lora, std::vector<Parameter>& adapters) {
  for (Operator& op : block.operators) {
    for (ParameterUse& use : op.parameters) {
      if (use.is_in_adapter_group()) continue;
      Parameter& frozen = model.groups[block.group].parameters[use.index];
      if (!is_saved(lora, module_name(frozen.name))) continue;
      if (block.role != BlockRole::layer) {
        frozen = trained_copy_of(frozen);
        continue;
      }
      use.index = adapters.size();
      use.is_trained_copy = true;
      adapters.push_back(trained_copy_of(frozen));
    }
  }
}

// Adds one block's adapters to its operators.
class BlockAdapter {
 public:
  BlockAdapter(const Model& model, Block& block, const Lora& lora)
      : model_(model), block_(block), lora_(lora), targets_(split(lora.targets, ',')) {}

  std::vector<Parameter> run() && {
    for (Operator& op : block_.operators) {
      if (auto* const linear = std::get_if<ops::Linear>(&op.attributes)) adapt(op, *linear);
      if (auto* const experts = std::get_if<ops::Experts>(&op.attributes)) adapt(op, *experts);
    }
    return std::move(adapters_);
  }

 private:
  bool is_named(std::string_view name) const { return std::ranges::count(targets_, name) > 0; }
  bool is_target(std::string_view module) const { return is_named(kAllLinear) || is_named(module); }
  double scale() const { return lora_.alpha / static_cast<double>(lora_.rank); }

  std::string module_of(const Operator& op, ParameterRole role) const {
    const std::string& name = model_.groups[block_.group].parameters[op.parameter(role)].name;
    return kPeftPrefix + name.substr(0, name.rfind('.'));
  }

  void add(Operator& op, size_t part, const std::string& module, int64_t rank, int64_t in_width, int64_t out_width) {
    op.parameters.push_back({ParameterRole::adapter_down, adapters_.size(), part});
    op.parameters.push_back({ParameterRole::adapter_up, adapters_.size() + 1, part});
    adapters_.push_back({module + ".lora_A.weight",
                         {rank, in_width},
                         InitialValue::uniform,
                         1 / std::sqrt(static_cast<double>(in_width))});
    adapters_.push_back({module + ".lora_B.weight", {out_width, rank}, InitialValue::zeros});
  }

  void refuse_dropout() const {
    if (lora_.dropout > 0)
      throw InputError(
          "--lora-dropout: peft has none for adapters on experts or routers; give 0, or --lora-targets without them");
  }

  void adapt(Operator& op, ops::Linear& linear) {
    const std::string module = module_of(op, ParameterRole::weight);
    if (!is_target(module.substr(module.rfind('.') + 1))) return;
    if (linear.is_router && !were_modules(model_, block_.find<ops::Experts>()->as<ops::Experts>())) return;
    if (linear.is_router) refuse_dropout();
    linear.adapter_scale = scale();
    linear.adapter_dropout = lora_.dropout;
    add(op, 0, module, lora_.rank, block_.value_widths[op.inputs.front()], block_.value_widths[op.outputs.front()]);
  }

  // Where the gate and the up matrices are named as the modules that they were, peft gives them twice the rank. It
  // wraps the experts once for each parameter, so the first of two adapters is that of the second's base layer.
  void adapt(Operator& op, ops::Experts& experts) {
    const auto is_former_target = [&](size_t index) {
      return were_modules(model_, experts) && is_target(experts.former_modules.at(index));
    };
    if (is_former_target(0) != is_former_target(1)) {
      throw InputError(fmt::format("--lora-targets: the experts' {} and {} are one matrix, so name both or neither",
                                   experts.former_modules[0], experts.former_modules[1]));
    }
    const int64_t rank = lora_.rank * experts.shape.count;
    const int64_t unnamed_rank = is_named(kExpertsTarget) ? rank : 0;
    const int64_t gate_up_rank = is_former_target(0) ? 2 * rank : unnamed_rank;
    const int64_t down_rank = is_former_target(2) ? rank : unnamed_rank;
    if (gate_up_rank + down_rank == 0) return;
    refuse_dropout();
    experts.adapter_scale = scale();
    const std::string module = module_of(op, ParameterRole::expert_down);
    const int64_t hidden = block_.value_widths[op.inputs.front()];
    const int64_t inner = experts.shape.inner_width;
    if (gate_up_rank > 0) add(op, 0, down_rank > 0 ? module + ".base_layer" : module, gate_up_rank, hidden, 2 * inner);
    if (down_rank > 0) add(op, 1, module, down_rank, inner, hidden);
  }

  const Model& model_;
  Block& block_;
  const Lora& lora_;
  std::vector<std::string_view> targets_;
  std::vector<Parameter> adapters_;
};

}  // namespace

std::string_view module_name(std::string_view parameter) {
  parameter = parameter.substr(0, parameter.rfind('.'));
  return parameter.substr(parameter.rfind('.') + 1);
}

std::vector<std::string> linear_modules(const Model& model) {
  std::set<std::string_view> names = {kAllLinear};
  for (const Block& block : model.blocks) {
    for (const Operator& op : block.operators) {
      if (op.kind != OperatorKind::linear && op.kind != OperatorKind::loss) continue;
      const Parameter& parameter = model.groups[block.group].parameters[op.weight()];
      if (parameter.tied_names.empty()) names.insert(module_name(parameter.name));
    }
  }
  return {names.begin(), names.end()};
}

std::vector<std::string> adaptable_names(const Model& model) {
  std::vector<std::string> names = linear_modules(model);
  for (const ops::Experts& experts : model.all<ops::Experts>()) {
    names.emplace_back(kExpertsTarget);
    if (!were_modules(model, experts)) continue;
    names.emplace_back("gate");
    names.insert(names.end(), experts.former_modules.begin(), experts.former_modules.end());
  }
  std::ranges::sort(names);
  names.erase(std::ranges::unique(names).begin(), names.end());
  return names;
}

void check_lora_targets(const Model& model, const std::string& targets, const std::vector<std::string>& known) {
  const std::vector<std::string_view> names = split(targets, ',');
  const auto is_known = [&known](std::string_view name) { return std::ranges::count(known, name) > 0; };
  // peft passes over a name that matches nothing, so lists are shared between families. A near miss is a typo.
  for (const std::string_view name : names) {
    if (is_known(name)) continue;
    const bool is_of_another_family = name.ends_with("_proj") || is_among(name, "lm_head w1 w2 w3");
    if (is_of_another_family && std::ranges::any_of(names, is_known)) continue;
    throw InputError(
        fmt::format("--lora-targets: {} has no linear layer '{}'; it has {}", model.name, name, join(known, ", ")));
  }
}

std::string_view embedding_module(const Model& model) {
  return module_name(model.groups[model.blocks.front().group].parameters.front().name);
}

std::string_view head_module(const Model& model) {
  const Parameter& weight = model.groups[model.blocks.back().group].parameters.front();
  return module_name(weight.tied_names.empty() ? weight.name : weight.tied_names.front());
}

void check_saved_modules(const Model& model, const std::string& names) {
  if (names.empty()) return;
  const auto traced = model.trace ? tracing::savable_modules(*model.trace) : std::vector<std::string>();
  std::set<std::string_view> known(traced.begin(), traced.end());
  known.insert(head_module(model));
  for (const Block& block : model.blocks) {
    // Gemma 4's embeddings share a group, which is trained whole or not at all.
    if (block.role == BlockRole::embedding && model.groups[block.group].parameters.size() > 1) continue;
    for (const Operator& op : block.operators) {
      if (!op.parameters.empty() && (op.try_as<ops::Norm>() != nullptr || op.try_as<ops::Embedding>() != nullptr))
        known.insert(module_name(model.parameter_of(block, op.parameters.front()).name));
    }
  }
  for (const std::string_view name : split(names, ',')) {
    if (known.contains(name)) continue;
    throw InputError(fmt::format("--modules-to-save: {} has no embedding, head or norm '{}'; it has {}", model.name,
                                 name, fmt::join(known, ", ")));
  }
}

Model untied_for(Model model, const Lora& lora) {
  Block& head = model.blocks.back();
  if (head.group != model.blocks.front().group ||
      (!is_saved(lora, embedding_module(model)) && !is_saved(lora, head_module(model))))
    return model;
  ParameterGroup own{{model.groups[head.group].parameters.front()}};
  model.groups[head.group].parameters.front().tied_names.clear();
  Parameter& weight = own.parameters.front();
  weight.source_name = std::exchange(weight.name, weight.tied_names.front());
  weight.tied_names.clear();
  head.group = model.groups.size();
  model.groups.push_back(std::move(own));
  return model;
}

Model with_adapters(Model model, const Lora& lora) {
  model = lowered(untied_for(std::move(model), lora));
  for (ParameterGroup& group : model.groups) {
    for (Parameter& parameter : group.parameters) parameter.trainable = false;
  }
  for (Block& block : model.blocks) {
    std::vector<Parameter> adapters = BlockAdapter(model, block, lora).run();
    if (!lora.saved_modules.empty()) add_trained_copies(model, block, lora, adapters);
    if (adapters.empty()) continue;
    block.adapter_group = model.groups.size();
    model.groups.push_back({std::move(adapters)});
  }
  return model;
}

Model with_nf4_weights(Model model, Nf4Record format) {
  for (Block& block : model.blocks) {
    for (Operator& op : block.operators) {
      std::vector<Parameter>& parameters = model.groups[block.group].parameters;
      for (const ParameterRole role : {ParameterRole::expert_gate_up, ParameterRole::expert_down}) {
        if (op.has(role)) parameters[op.parameter(role)].nf4 = format;
      }
      auto* const linear = std::get_if<ops::Linear>(&op.attributes);
      if (linear == nullptr || linear->is_router) continue;
      Parameter& weight = parameters[op.weight()];
      if (model.quantization && model.quantization->is_nf4 && model.quantization->keeps(weight.name)) continue;
      weight.nf4 = format;
      // transformers transposes GPT-2's matrices before bitsandbytes cuts them into blocks.
      weight.is_transposed = std::exchange(linear->weight_is_in_by_out, false);
      if (weight.is_transposed) std::ranges::reverse(weight.shape);
    }
  }
  return model;
}

Model trainable_part(Model model) {
  std::erase_if(model.groups, [](const ParameterGroup& group) { return !group.is_trainable(); });
  model.blocks.clear();
  model.towers.clear();
  return model;
}

}  // namespace headroom
