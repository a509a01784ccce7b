#include "planner/stacks/hf/traced/replay.h"

#include "models/tracing/traced_model.h"
#include "planner/stacks/hf/traced/values.h"

namespace headroom::hf {
namespace {

using tracing::StepKind;

// Plays the steps that a layer's program and the outer one have in common.
class Replay {
 public:
  Replay(const Pass& pass, const tracing::Program& program, const std::vector<size_t>& parameters, TracedSizes sizes)
      : values(pass, std::move(sizes), program.values),
        pass_(pass),
        behaviour_(pass.process.behaviour),
        engine_(pass.process.engine),
        parameters_(parameters) {}

  void play(const tracing::Step& step) {
    const Scoped recording(engine_.modes.records_graph, engine_.modes.records_graph && step.has_graph);
    if (step.kind == StepKind::end_of_attention && fused_output_) {
      values[step.inputs[0]] = {fused_output_, fused_output_.dtype};
      fused_output_ = {};
    }
    const bool is_bookkeeping = step.kind <= StepKind::constant || step.kind >= StepKind::enter;
    if (!fused_output_ || is_bookkeeping) run(step);
    values.free_after(step);
  }

  TracedValues values;
  std::vector<TracedValue> arguments;

 private:
  const LinearModule& module_of(const tracing::Step& step, size_t place = 0) const {
    return pass_.process.weights.of_traced(parameters_[step.parameters[place]]);
  }

  void run(const tracing::Step& step) {
    const Tensor x = values.input(step, 0);
    switch (step.kind) {
      case StepKind::input:
        values[step.outputs[0].value] = arguments[step.index];
        return;
      case StepKind::parameter:
        return take_parameter(step);
      case StepKind::constant:
        return values.set(step.outputs[0], values.described(step.outputs[0]));
      case StepKind::any_operator:
        return values.run_operator(step);
      case StepKind::cast:
        return values.set_result(step, x ? emulation::to(x, values.dtype_of(step.outputs[0], x.dtype)) : x, false);
      case StepKind::softmax: {
        const Scoped casting(engine_.modes.autocast,
                             step.autocast == tracing::Autocast::none ? std::nullopt : engine_.modes.autocast);
        return values.set_result(step, emulation::softmax(x, x.dtype), true);
      }
      case StepKind::dropout:
        return values.set_result(step, emulation::dropout(x, step.dropout), false);
      case StepKind::cross_entropy:
        return values.set_result(step, emulation::cross_entropy(x, values.size(step.terms)), true);
      case StepKind::weighted_sum:
        return values.set_result(step, weighted_sum(x, values.input(step, 1), values.size(step.terms)), true);
      case StepKind::linear:
        return project(step, x);
      case StepKind::adapter: {
        const LinearModule& module = module_of(step);
        const bool is_adapted = module.adapter_in.weight != nullptr && !pass_.disables_adapters;
        return values.set_result(step, is_adapted ? with_adapter(pass_, module, values.input(step, 1), x) : x, false);
      }
      case StepKind::mask:
        return make_mask(step);
      case StepKind::attention:
      case StepKind::sdpa:
        return attend_to(step);
      case StepKind::embedded:
        return values.set(step.outputs[0], pass_.is_checkpointed() && !x.requires_grad() ? requiring_gradient(x) : x);
      case StepKind::enter:
      case StepKind::leave:
        return run_hooks(step, x.requires_grad());
      case StepKind::end_of_attention:
      case StepKind::layer:
        return;
    }
  }

  void take_parameter(const tracing::Step& step) {
    const LinearModule& module = module_of(step);
    const bool is_linear = pass_.process.job.model->trace->parameters[parameters_[step.parameters[0]]].in_width > 0;
    Tensor tensor = is_linear ? pass_.use(module.base.weight) : adapted(pass_, module);
    tensor.elements = values.size(step.outputs[0].size);
    values.set(step.outputs[0], tensor);
    values[step.outputs[0].value].parameter = module.base.weight;
  }

  // A wrapper's hooks take two parameters at a time.
  void run_hooks(const tracing::Step& step, bool needs_gradient) const {
    SmallList<Weight*, 4> weights;
    for (size_t place = 0; place < step.parameters.size(); ++place) {
      const LinearModule& module = module_of(step, place);
      for (Weight* weight : {module.base.weight, module.adapter_in.weight, module.adapter_out.weight}) {
        if (weight != nullptr) weights.push_back(weight);
      }
    }
    weights.resize(std::max<size_t>(2, weights.size() + (weights.size() % 2)));
    for (size_t first = 0; first < weights.size(); first += 2) {
      const Module module{weights[first], weights[first + 1]};
      if (step.kind == StepKind::enter) pass_.wrapper.enter_module(module, needs_gradient);
      if (step.kind == StepKind::leave) pass_.wrapper.leave_module(module, needs_gradient);
    }
  }

  void project(const tracing::Step& step, const Tensor& x) {
    LinearModule module = step.is_head ? pass_.process.weights.head() : module_of(step);
    if (step.parameters.size() > 1) module.base.bias = module_of(step, 1).base.weight;
    // An embedding that is tied to a linear layer has no widths of its own.
    module.in_width = values.size(step.terms);
    if (module.out_width == 0) module.out_width = module.base.weight->elements / module.in_width;
    values.set_result(step, run_linear(pass_, module, x), true);
  }

  void make_mask(const tracing::Step& step) {
    const ops::Attention op{{.window_tokens = step.window_tokens}};
    const Attention attention = behaviour_.attention_for(op);
    const bool is_for_sdpa = attention == Attention::sdpa;
    const bool is_needed = step.is_always_built || behaviour_.attention_call(op, pass_.samples, pass_.length).has_mask;
    Tensor mask;
    if (attention == Attention::eager || (is_for_sdpa && is_needed)) {
      mask = values.described(step.outputs[0]);
      if (is_for_sdpa) mask.dtype = DType::byte;
      // Samples that are neither padded nor packed share one boolean mask.
      const bool is_shared = is_for_sdpa && !behaviour_.is_on(Setting::padded) && !behaviour_.is_on(Setting::packed);
      mask.storage = engine_.computed(mask.elements / (is_shared ? pass_.samples : 1), mask.dtype).storage;
    }
    values.set(step.outputs[0], mask);
  }

  void attend_to(const tracing::Step& step) {
    const tracing::AttentionStep shape = step.attention.value_or(tracing::AttentionStep());
    const ops::Attention op{tracing::shape_of(shape), engine_.modes.is_training ? step.dropout : 0};
    Heads heads{values.input(step, 0), values.input(step, 1), values.input(step, 2), shape.query_is_head_major,
                shape.keys_are_head_major};
    const bool is_own_call = step.kind == StepKind::sdpa;
    if (is_own_call || behaviour_.attention_for(op) == Attention::eager) {
      if (pass_.key_value_cache != nullptr)
        pass_.key_value_cache->insert(pass_.key_value_cache->end(), {heads.key, heads.value});
      if (!is_own_call) return;
    }
    Tensor mask = values.input(step, 3);
    if (const Tensor bias = values.input(step, 4)) {
      const int64_t elements = std::max(bias.elements, mask.elements * shape.heads);
      mask = emulation::gather(bias, mask ? elements : bias.elements);
    }
    emulation::AttentionCall call =
        behaviour_.attention_call(op, values.size(shape.samples), values.size(shape.queries), static_cast<bool>(mask));
    call.mask_needs_gradient = mask.requires_grad();
    call.other_key_tokens = values.size(shape.keys);
    if (is_own_call) {
      call.kv_heads = shape.kv_heads;
      values.set(step.outputs[0], emulation::fused_attention(behaviour_.attention_kernel(call), call, heads.query,
                                                             heads.key, heads.value, mask));
    } else {
      fused_output_ = attend(pass_, op, call, std::move(heads), mask, nullptr).output;
    }
  }

  const Pass& pass_;
  const Behaviour& behaviour_;
  Engine& engine_;
  const std::vector<size_t>& parameters_;
  Tensor fused_output_;  // While this is set, the steps of eager attention are passed over.
};

// A layer's first argument is its hidden states, and they come back as its last result of their size.
size_t place_of_hidden_states(const tracing::Step& call, const TracedValues& values, int64_t elements) {
  for (size_t place = call.outputs.size(); place-- > 0;) {
    const tracing::Output& output = call.outputs[place];
    if (output.element_bytes == 0 && values.size(output.size) == elements) return place;
  }
  return call.outputs.size() - 1;
}

void call_layer(const Pass& pass, size_t block, const tracing::Step& call, TracedValues& values) {
  const Process& process = pass.process;
  const tracing::Program& program = process.job.model->trace->programs[call.program];
  std::vector<TracedValue> arguments;
  arguments.reserve(call.inputs.size());
  for (const tracing::ValueId id : call.inputs) arguments.push_back(values[id]);
  const Tensor hidden = std::exchange(arguments.front().tensor, {});
  const size_t main = place_of_hidden_states(call, values, hidden.elements);
  // A recomputation has no use for the other results.
  const auto results = std::make_shared<std::vector<TracedValue>>();
  const auto layer = [pass, block, &program, &call, sizes = values.sizes(), arguments = std::move(arguments), main,
                      wanted = std::weak_ptr(results)](const Tensor& x) {
    Replay replay(pass, program, call.parameters, sizes);
    replay.arguments = arguments;
    replay.arguments.front().tensor = x;
    const emulation::Frame* const frame = pass.process.engine.frame.get();
    for (const tracing::Step& step : program.steps) {
      const size_t first_node = frame != nullptr ? frame->refilled : 0;
      replay.play(step);
      if (step.leads_to_side_result && frame != nullptr && frame->is_refilling)
        pass.side_values->keep_graph(*frame, first_node);
    }
    for (const tracing::ValueId id : program.side_results)
      pass.side_values->values[{block, id}] = replay.values[id].tensor;
    if (const auto kept = wanted.lock()) {
      for (const tracing::ValueId id : program.results) kept->push_back(replay.values[id]);
    }
    return replay.values[program.results[main]].tensor;
  };
  const Scoped offloading(process.engine.modes.offloads_saved, process.strategy.offload.activations);
  pass.wrapper.enter_block(block);
  const Tensor output = run_checkpointed(pass, block, hidden, layer);
  const bool ran_without_graph = output.requires_grad() && !(*results)[main].tensor.requires_grad();
  (*results)[main].tensor = output;
  for (size_t place = 0; place < results->size(); ++place) {
    Tensor& result = (*results)[place].tensor;
    // A reentrant checkpoint is one node for all that the layer returns.
    if (ran_without_graph && place != main && result && result.dtype != DType::byte)
      result = process.engine.record(result, {output}, {}, [](emulation::Backward& backward) { backward.make_all(); });
    values[call.outputs[place].value] = std::move((*results)[place]);
  }
  pass.wrapper.leave_block(block);
}

// A sketch, or one GPU's share of a model, lacks some layers. Each of those returns what it was given.
void pass_over_layer(const tracing::Step& call, TracedValues& values) {
  const TracedValue hidden = values[call.inputs.front()];
  const size_t main = place_of_hidden_states(call, values, hidden.tensor.elements);
  for (size_t place = 0; place < call.outputs.size(); ++place) {
    const tracing::Output& output = call.outputs[place];
    Tensor tensor = values.described(output, hidden.dtype);
    tensor.storage = place == main ? hidden.tensor.storage : nullptr;
    tensor.producer = place == main ? hidden.tensor.producer : nullptr;
    tensor.slot = hidden.tensor.slot;
    values.set(output, tensor);
  }
}

// Plays the outer program, and tells the wrapper where each block begins and ends.
class OuterReplay {
 public:
  explicit OuterReplay(Pass& pass)
      : pass_(pass),
        model_(*pass.process.job.model),
        program_(model_.trace->outer(
            pass.process.behaviour.attention_for({}) != Attention::eager,
            pass.process.behaviour.is_on(Setting::padded) || pass.process.behaviour.is_on(Setting::packed))),
        replay_(pass, program_, program_.parameters,
                std::make_shared<const std::vector<int64_t>>(model_.trace->sizes_at(pass.samples, pass.length))),
        layer_blocks_(tracing::blocks_of_layers(model_)),
        layers_to_come_(std::ranges::count(program_.steps, StepKind::layer, &tracing::Step::kind)) {}

  ModelOutput run() && {
    const auto head = std::ranges::find_if(program_.steps, &tracing::Step::is_head);
    move_to(0);
    for (const tracing::Step& step : std::span(program_.steps.begin(), head)) play(step);
    move_to(kNone);
    const std::span tail(head, program_.steps.end());
    const Process& process = pass_.process;
    const bool is_own_loss = pass_.head == Head::loss && loss_of(pass_) == Loss::plain &&
                             !process.behaviour.is_on(Setting::compiled) &&
                             !process.strategy.settings[Setting::upcast_logits];
    return is_own_loss ? play_tail(tail) : replace_tail(tail);
  }

 private:
  void move_to(size_t block) {
    if (block_ != kNone) pass_.wrapper.leave_block(block_);
    block_ = block;
    if (block_ != kNone) pass_.wrapper.enter_block(block_);
  }

  void play(const tracing::Step& step) {
    if (step.kind != StepKind::layer) return replay_.play(step);
    move_to(kNone);
    if (layer_blocks_[step.index] == kNone) {
      pass_over_layer(step, replay_.values);
    } else {
      const Scoped recording(pass_.process.engine.modes.records_graph,
                             pass_.process.engine.modes.records_graph && step.has_graph);
      call_layer(pass_, layer_blocks_[step.index], step, replay_.values);
    }
    replay_.values.free_after(step);
    const size_t before_head = model_.blocks.size() - 2;
    if (--layers_to_come_ > 0) return;
    pass_.side_values.reset();
    if (model_.blocks[before_head].role != BlockRole::layer) move_to(before_head);
  }

  ModelOutput play_tail(std::span<const tracing::Step> tail) {
    Engine& engine = pass_.process.engine;
    if (engine.modes.is_training && engine.modes.records_graph) engine.recorder.set_phase(Phase::loss);
    move_to(model_.blocks.size() - 1);
    play(tail.front());
    for (const tracing::Output& logits : tail.front().outputs)
      replay_.values[logits.value].tensor.count_as(MemoryKind::logits);
    {
      const Scoped as_logits(engine.modes.kind, MemoryKind::logits);
      for (const tracing::Step& step : tail.subspan(1)) play(step);
    }
    move_to(kNone);
    return {replay_.values[program_.results[0]].tensor, replay_.values[program_.results[1]].tensor};
  }

  // A trainer that takes another loss, or only the logits, runs the head in the same way for every family.
  ModelOutput replace_tail(std::span<const tracing::Step> tail) {
    const ModelOutput output = run_last_block(pass_, replay_.values.input(tail.front(), 0));
    int64_t depth = 0;
    for (const tracing::Step& step : tail) {
      if (step.kind == StepKind::enter) ++depth;
      if (step.kind == StepKind::leave && --depth < 0) {
        replay_.play(step);
        depth = 0;
      }
    }
    return output;
  }

  Pass& pass_;
  const Model& model_;
  const tracing::Program& program_;
  Replay replay_;
  std::vector<size_t> layer_blocks_;
  int64_t layers_to_come_;
  size_t block_ = kNone;
};

}  // namespace

ModelOutput run_traced_model(Pass pass) {
  pass.side_values = std::make_shared<SideValues>();
  return OuterReplay(pass).run();
}

}  // namespace headroom::hf
