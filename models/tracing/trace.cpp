#include "models/tracing/trace.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/units.h"

namespace headroom::tracing {
namespace {

// No card comes near this, and a few such sizes in bytes still add up within 64 bits.
constexpr double kMostElements = 0x1p57;

template <typename Item>
void take(const Json& json, const char* key, Item& item) {
  if (const auto found = json.find(key); found != json.end()) found->get_to(item);
}

template <typename Enum>
void take_name(const Json& json, const char* key, Enum& item) {
  if (const auto found = json.find(key); found != json.end())
    item = parse_name<Enum>(found->get_ref<const std::string&>(), key);
}

template <typename Item>
void take_each(const Json& json, const char* key, std::vector<Item>& items, Item (*read)(const Json&)) {
  const auto found = json.find(key);
  if (found == json.end()) return;
  items.reserve(found->size());
  for (const Json& each : *found) items.push_back(read(each));
}

Factor read_factor(const Json& json) {
  return {json.at("scale"),      json.at("samples_power"),        json.at("length_power"),
          json.at("offset"),     json.at("offset_is_per_sample"), json.at("length_multiple"),
          json.at("most_length")};
}

Size read_size(const Json& json) {
  Size size{json.at("constant")};
  take_each(json, "factors", size.factors, read_factor);
  return size;
}

Output read_output(const Json& json) {
  Output output{json.at("value"), json.at("size")};
  take(json, "shares", output.shares);
  take(json, "is_view", output.is_view);
  take(json, "element_bytes", output.element_bytes);
  take_name(json, "type", output.type);
  take(json, "type_of", output.type_of);
  return output;
}

Allocation read_allocation(const Json& json) { return {json.at("size"), json.at("element_bytes")}; }

Gradient read_gradient(const Json& json) {
  Gradient gradient{json.at("input")};
  take(json, "saved", gradient.saved);
  take_each(json, "saved_copies", gradient.saved_copies, read_allocation);
  take_each(json, "temporaries", gradient.temporaries, read_allocation);
  if (json.contains("result")) gradient.result = read_allocation(json.at("result"));
  take(json, "is_view", gradient.is_view);
  return gradient;
}

Step read_step(const Json& json) {
  Step step;
  take_name(json, "kind", step.kind);
  take(json, "inputs", step.inputs);
  take_each(json, "outputs", step.outputs, read_output);
  take(json, "frees", step.frees);
  take(json, "parameters", step.parameters);
  take_each(json, "gradients", step.gradients, read_gradient);
  take(json, "promoted", step.promoted);
  take_name(json, "autocast", step.autocast);
  take(json, "has_graph", step.has_graph);
  take(json, "leads_to_side_result", step.leads_to_side_result);
  take(json, "only_copies_batches", step.only_copies_batches);
  take(json, "terms", step.terms);
  if (json.contains("turns"))
    step.loop = {json.at("turns"), json.at("traced_turns"), json.at("is_middle_turn"), json.at("outlasts_loop")};
  if (json.contains("heads")) {
    step.attention = {json.at("heads"),
                      json.at("kv_heads"),
                      json.at("head_width"),
                      json.at("value_width"),
                      json.at("samples"),
                      json.at("queries"),
                      json.at("keys"),
                      json.at("query_is_head_major"),
                      json.at("keys_are_head_major")};
  }
  take(json, "dropout", step.dropout);
  take(json, "is_head", step.is_head);
  take(json, "window", step.window_tokens);
  take(json, "is_always_built", step.is_always_built);
  take(json, step.kind == StepKind::layer ? "layer" : "index", step.index);
  take(json, "program", step.program);
  take(json, "has_side_values", step.has_side_values);
  return step;
}

Program read_program(const Json& json) {
  Program program{json.at("values")};
  take_each(json, "steps", program.steps, read_step);
  take(json, "results", program.results);
  take(json, "side_results", program.side_results);
  take(json, "parameters", program.parameters);
  return program;
}

TracedParameter read_parameter(const Json& json) {
  TracedParameter parameter{json.at("name"), json.at("shape")};
  take(json, "in_width", parameter.in_width);
  take(json, "other_owners", parameter.other_owners);
  take(json, "is_quantizable", parameter.is_quantizable);
  take(json, "is_embedding", parameter.is_embedding);
  take(json, "is_frozen", parameter.is_frozen);
  take(json, "is_idle", parameter.is_idle);
  take(json, "is_fp32", parameter.is_fp32);
  take(json, "former_modules", parameter.former_modules);
  return parameter;
}

// A parameter belongs where it is first used. One that is never used belongs to its layer, if that runs.
void place_parameters(const Json& parameters_of_layers, Trace& trace) {
  const Program& outer = trace.outer();
  auto layers_to_come = std::ranges::count(outer.steps, StepKind::layer, &Step::kind);
  std::vector<bool> is_placed(trace.parameters.size());
  const auto place = [&](size_t index, Stage stage, size_t layer = 0) {
    if (is_placed.at(index)) return;
    is_placed[index] = true;
    trace.parameters[index].stage = stage;
    trace.parameters[index].layer = layer;
  };
  place(trace.embedding, Stage::before_layers);
  bool has_met_head = false;
  for (const Step& step : outer.steps) {
    if (step.kind == StepKind::layer) {
      for (const size_t index : parameters_of_layers.at(step.index)) place(index, Stage::layer, step.index);
      for (const size_t index : step.parameters) place(index, Stage::layer, step.index);
      --layers_to_come;
    } else if (step.is_head && !std::exchange(has_met_head, true)) {
      trace.head = outer.parameters.at(step.parameters.at(0));
      if (step.parameters.size() > 1) trace.head_bias = outer.parameters.at(step.parameters[1]);
      for (const size_t index : step.parameters) place(outer.parameters.at(index), Stage::head);
    } else if (step.kind == StepKind::parameter || step.kind == StepKind::linear) {
      for (const size_t index : step.parameters)
        place(outer.parameters.at(index), layers_to_come > 0 ? Stage::before_layers : Stage::after_layers);
    }
  }
}

// What rounds down is taken unrounded, which is never less.
double factor_at(const Factor& factor, int64_t samples, int64_t length) {
  if (factor.most_length > 0) length = std::min(length, factor.most_length);
  if (factor.length_multiple > 1) length = round_up(length, factor.length_multiple);
  const double term = std::pow(real(samples), factor.samples_power) * std::pow(real(length), factor.length_power);
  return std::max(0.0, (factor.scale * term) + (factor.offset * (factor.offset_is_per_sample ? real(samples) : 1)));
}

double products_in(const Program& program, const std::vector<int64_t>& sizes) {
  const auto size = [&sizes](SizeId id) { return real(sizes.at(static_cast<size_t>(id))); };
  double products = 0;
  bool is_in_attention = false;
  for (const Step& step : program.steps) {
    if (step.kind == StepKind::attention || step.kind == StepKind::end_of_attention)
      is_in_attention = step.kind == StepKind::attention;
    const bool is_product = step.kind == StepKind::linear || step.kind == StepKind::any_operator;
    if (!is_product || is_in_attention || step.terms == kAbsent) continue;
    const double times = step.loop ? size(step.loop->turns) / real(step.loop->traced_turns) : 1;
    products += times * size(step.terms) * size(step.outputs.at(0).size);
  }
  return products;
}

}  // namespace

int64_t TracedParameter::elements() const {
  return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

std::vector<int64_t> Trace::sizes_at(int64_t samples, int64_t length) const {
  std::vector<int64_t> counts;
  counts.reserve(sizes.size());
  for (const Size& size : sizes) {
    double count = size.constant;
    for (const Factor& factor : size.factors) count *= factor_at(factor, samples, length);
    counts.push_back(count > 0 ? std::llround(std::clamp(count, 1.0, kMostElements)) : 0);
  }
  return counts;
}

double Trace::products_of_a_sample(int64_t length) const {
  const std::vector<int64_t> counts = sizes_at(1, length);
  double products = products_in(outer(), counts);
  for (const Step& step : outer().steps) {
    if (step.kind == StepKind::layer) products += products_in(programs[step.program], counts);
  }
  return products;
}

bool Trace::has_experts() const {
  return std::ranges::any_of(parameters, [](const TracedParameter& each) { return contains(each.name, "experts."); });
}

Trace read_trace(const Json& json) {
  Trace trace{json.at("transformers"), json.at("kernel_packages")};
  take_each(json, "parameters", trace.parameters, read_parameter);
  take(json, "embedding", trace.embedding);
  trace.layers = json.at("layers").size();
  take_each(json, "sizes", trace.sizes, read_size);
  take_each(json, "programs", trace.programs, read_program);
  const Json& variants = json.at("variants");
  const std::array<size_t, 2> eager = {variants.at("unpadded"), variants.at("padded")};
  trace.outer_programs = {eager, {variants.value("unpadded_sdpa", eager[0]), variants.value("padded_sdpa", eager[1])}};
  take(json, "buffer_bytes", trace.buffer_bytes);
  take(json, "most_positions", trace.most_positions);
  take(json, "positions_are_a_table", trace.positions_are_a_table);
  take(json, "firm_length", trace.firm_length);
  take(json, "firm_multiple", trace.firm_multiple);
  take(json, "has_sdpa", trace.has_sdpa);
  take(json, "has_flash", trace.has_flash);
  take(json, "has_checkpointing", trace.has_checkpointing);
  take(json, "has_softcapped_logits", trace.has_softcapped_logits);
  take(json, "unadaptable_modules", trace.unadaptable_modules);
  trace.lora_targets = join(json.at("lora_targets").get<std::vector<std::string>>(), ",");
  place_parameters(json.at("layers"), trace);
  return trace;
}

}  // namespace headroom::tracing
