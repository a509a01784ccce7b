#include "models/tracing/traced_model.h"

#include <map>
#include <set>

#include "models/adapters.h"
#include "models/families/families.h"

namespace headroom::tracing {
namespace {

// Advice and generation ask a model for the shapes of its attention.
std::vector<Operator> operators_of(const Trace& trace, const Step& call) {
  std::vector<Operator> operators = {
      {.kind = OperatorKind::traced, .attributes = ops::Traced{call.index, call.program}}};
  for (const Step& step : trace.programs[call.program].steps) {
    if (!step.attention) continue;
    const ops::Attention attention{shape_of(*step.attention), step.dropout};
    operators.push_back({.kind = OperatorKind::attention, .attributes = attention});
  }
  return operators;
}

Block& add_block(Model& model, BlockRole role, std::string name, int64_t width) {
  model.groups.emplace_back();
  return model.blocks.emplace_back(
      Block{.name = std::move(name), .role = role, .group = model.groups.size() - 1, .value_widths = {width}});
}

// Returns the block of each layer that runs.
std::map<size_t, size_t> add_layers(const Trace& trace, int64_t width, Model& model) {
  std::map<size_t, size_t> blocks;
  for (const Step& step : trace.outer(/*has_fused_attention=*/true).steps) {
    if (step.kind != StepKind::layer) continue;
    const bool is_new = blocks.try_emplace(step.index, model.blocks.size()).second;
    if (is_new) {
      Block& block = add_block(model, BlockRole::layer, "layer " + std::to_string(model.layers), width);
      block.layer = model.layers++;
      block.operators = operators_of(trace, step);
    }
    // A sketch may leave out only a layer that runs once, and shares nothing with the others.
    if (!is_new || step.has_side_values) model.blocks[blocks[step.index]].exports = {kBlockInput};
    for (const size_t index : step.parameters) {
      const TracedParameter& parameter = trace.parameters[index];
      if (parameter.stage == Stage::layer && parameter.layer != step.index)
        model.blocks[blocks.at(parameter.layer)].exports = {kBlockInput};
    }
  }
  return blocks;
}

}  // namespace

void describe_traced(std::shared_ptr<const Trace> trace, Model& model) {
  const TracedParameter& head = trace->parameters[trace->head];
  const int64_t width = head.shape.back();
  model.vocabulary = head.shape.front();
  model.max_positions = trace->most_positions > 0 ? std::min(trace->most_positions, kMostPositions) : kMostPositions;
  model.can_checkpoint = trace->has_checkpointing;
  model.max_positions_is_hard = trace->positions_are_a_table;

  add_block(model, BlockRole::embedding, "embedding", width);
  const std::map<size_t, size_t> layer_blocks = add_layers(*trace, width, model);
  model.has_traced_towers = layer_blocks.size() < trace->layers;
  const auto has_stage = [&](Stage stage) {
    return std::ranges::count(trace->parameters, stage, &TracedParameter::stage) > 0;
  };
  if (has_stage(Stage::after_layers)) add_block(model, BlockRole::final_norm, "final norm", width);
  const size_t after_layers = model.blocks.size() - 1;
  const ops::Loss loss{.softcap = trace->has_softcapped_logits ? 1.0 : 0.0};
  add_block(model, BlockRole::head, "head", width).operators = {{.kind = OperatorKind::loss, .attributes = loss}};
  const bool is_tied = head.stage != Stage::head;
  if (is_tied) {
    model.groups.pop_back();
    model.blocks.back().group = 0;
  }

  for (size_t index = 0; index < trace->parameters.size(); ++index) {
    const TracedParameter& traced = trace->parameters[index];
    const size_t block = traced.stage == Stage::layer          ? layer_blocks.at(traced.layer)
                         : traced.stage == Stage::after_layers ? after_layers
                         : traced.stage == Stage::head         ? model.blocks.size() - 1
                                                               : 0;
    Parameter parameter{.name = traced.name, .shape = traced.shape, .trainable = !traced.is_frozen};
    if (index == trace->embedding && is_tied) parameter.tied_names = {"lm_head.weight"};
    std::vector<Parameter>& group = model.groups[model.blocks[block].group].parameters;
    const bool leads = index == trace->embedding || index == trace->head;
    group.insert(leads ? group.begin() : group.end(), std::move(parameter));
  }
  model.trace = std::move(trace);
}

AttentionShape shape_of(const AttentionStep& step) {
  return {.heads = step.heads,
          .kv_heads = step.kv_heads,
          .head_width = step.head_width,
          .narrower_value_width = step.value_width == step.head_width ? 0 : step.value_width};
}

std::vector<size_t> blocks_of_layers(const Model& model) {
  std::vector<size_t> blocks(model.trace->layers, kNone);
  for (size_t block = 0; block < model.blocks.size(); ++block) {
    if (const Operator* op = model.blocks[block].find<ops::Traced>()) blocks[op->as<ops::Traced>().layer] = block;
  }
  return blocks;
}

std::vector<std::string> adaptable_modules(const Trace& trace) {
  std::set<std::string, std::less<>> names = {std::string(kAllLinear)};
  for (const TracedParameter& parameter : trace.parameters) {
    if (parameter.in_width > 0) names.emplace(module_name(parameter.name));
    if (parameter.shape.size() == 3 && module_name(parameter.name) == kExpertsTarget) names.emplace(kExpertsTarget);
    names.insert(parameter.former_modules.begin(), parameter.former_modules.end());
  }
  return {names.begin(), names.end()};
}

std::vector<std::string> savable_modules(const Trace& trace) {
  std::vector<std::string> names;
  for (size_t index = 0; index < trace.parameters.size(); ++index) {
    const TracedParameter& parameter = trace.parameters[index];
    if (index == trace.embedding || (parameter.shape.size() == 1 && parameter.name.ends_with(".weight")))
      names.emplace_back(module_name(parameter.name));
  }
  return names;
}

}  // namespace headroom::tracing
