// Runs a model's operators as transformers' modules, keeping each value for as long as the Python code does.
#include <algorithm>

#include "planner/stacks/hf/model/modules.h"
#include "planner/stacks/hf/traced/replay.h"

namespace headroom::hf {
namespace {

class BlockRun {
 public:
  BlockRun(const Pass& pass, size_t block)
      : pass_(pass),
        index_(block),
        block_(pass.process.job.model->blocks[block]),
        values_(block_.value_widths.size()),
        last_user_(block_.value_widths.size(), nullptr) {
    for (const Operator& op : block_.operators) {
      for (const size_t input : op.inputs) last_user_[input] = &op;
    }
  }

  Tensor run(const Tensor& input) {
    values_[kBlockInput] = input;
    for (const SideValue& side : block_.imports)
      values_[side.value] = pass_.side_values->values.at({side.source_block, side.source_value});
    for (size_t index = 0; index < block_.operators.size(); ++index) {
      const Operator& op = block_.operators[index];
      if (op.kind == OperatorKind::add) module_input_ = {};
      const emulation::Frame* const frame = pass_.process.engine.frame.get();
      const size_t first_node = frame != nullptr ? frame->refilled : 0;
      Tensor output = run(op, pass_.process.weights.of(index_, index));
      if (frame != nullptr && frame->is_refilling && leads_to_export(op))
        pass_.side_values->keep_graph(*frame, first_node);
      for (const size_t value : op.inputs) {
        if (last_user_[value] == &op) values_[value] = {};
      }
      if (output) store(op, std::move(output));
    }
    return values_.back();
  }

 private:
  bool leads_to_export(const Operator& op) const {
    if (block_.exports.empty()) return false;
    const size_t value = op.outputs[0];
    return std::ranges::count(block_.exports, value) > 0 ||
           std::ranges::any_of(block_.operators, [&](const Operator& user) {
             return user.outputs[0] <= std::ranges::max(block_.exports) && std::ranges::count(user.inputs, value) > 0 &&
                    leads_to_export(user);
           });
  }

  void store(const Operator& op, Tensor output) {
    const size_t value = op.outputs[0];
    const Operator* const user = last_user_[value];
    // act(gate(x)) * up(x) applies the activation before it projects up.
    if (op.kind == OperatorKind::linear && user != nullptr && user->kind == OperatorKind::gated_activation &&
        user->inputs[0] == value && !pass_.process.behaviour.fuses(Setting::fused_gate)) {
      output = run_activation(pass_, user->as<ops::Pointwise>().function, output);
      gate_is_activated_ = true;
    }
    if (const auto* norm = op.try_as<ops::Norm>();
        norm != nullptr && norm->slice_width == block_.value_widths[kBlockInput]) {
      // The attention or MLP module that comes next is a call of its own, which holds its input.
      pass_.wrapper.enter_module({}, false);
      module_input_ = output;
    }
    if (std::ranges::count(block_.exports, value) > 0) pass_.side_values->values[{index_, value}] = output;
    values_[value] = std::move(output);
  }

  int64_t output_elements(const Operator& op) const { return pass_.tokens() * block_.value_widths[op.outputs[0]]; }

  Tensor look_up(const Module& module, int64_t elements) const {
    return pass_.call(module, {}, [&] { return emulation::gather(pass_.use(module.weight), elements); });
  }

  void split(const Operator& op) {
    SmallList<int64_t, emulation::kMostOutputs> elements;
    for (const size_t output : op.outputs) elements.push_back(pass_.tokens() * block_.value_widths[output]);
    const auto parts = emulation::split(values_[op.inputs[0]], {elements.data(), elements.size()});
    for (size_t part = 0; part < parts.size(); ++part) values_[op.outputs[part]] = parts[part];
  }

  // Most families turn queries and keys only once all three projections are made.
  Tensor turn(const Operator& op, const Tensor& x) {
    const Operator* const user = last_user_[op.outputs[0]];
    if (user->kind != OperatorKind::attention || pass_.process.behaviour.dialect.rotates_each_at_once)
      return run_rope(pass_, op.as<ops::Rotation>(), x);
    pending_ropes_.at(user->inputs[0] == op.outputs[0] ? 0 : 1) = &op.as<ops::Rotation>();
    return x;
  }

  Tensor attend(const Operator& op, Weight* sinks) {
    const auto take = [&](size_t input) { return std::exchange(values_[op.inputs[input]], {}); };
    Attended attended = run_attention(pass_, op.as<ops::Attention>(), std::exchange(pending_ropes_, {}), sinks, take(0),
                                      take(1), take(2));
    probabilities_ = std::move(attended.probabilities);
    return std::move(attended.output);
  }

  Tensor run(const Operator& op, const OperatorModules& modules) {
    const Tensor& x = values_[op.inputs.empty() ? kBlockInput : op.inputs[0]];
    switch (op.kind) {
      case OperatorKind::embedding: {
        const Tensor rows = look_up(modules[0].base, output_elements(op));
        // Where the rows are scaled, that may be part of the module, and run_model follows the hook.
        const bool is_scaled = std::ranges::count(block_.operators, OperatorKind::scale, &Operator::kind) > 0;
        const bool is_hooked = index_ == 0 && !is_scaled && pass_.is_checkpointed();
        return is_hooked && !rows.requires_grad() ? requiring_gradient(rows) : rows;
      }
      case OperatorKind::position_embedding:
        return emulation::add(x, look_up(modules[0].base, x.elements / pass_.samples));
      case OperatorKind::rms_norm:
      case OperatorKind::layer_norm:
        return run_norm(pass_, op.as<ops::Norm>(), modules.empty() ? Module() : modules[0].base, x,
                        op.inputs.size() > 1 ? values_[op.inputs[1]] : Tensor());
      case OperatorKind::linear:
        return run_linear(pass_, modules[0], x, op.inputs[0] == gated_value_);
      case OperatorKind::split:
        split(op);
        break;
      case OperatorKind::rope:
        return turn(op, x);
      case OperatorKind::attention:
        return attend(op, modules.empty() ? nullptr : modules[0].base.weight);
      case OperatorKind::activation:
        return run_activation(pass_, op.as<ops::Pointwise>().function, x);
      case OperatorKind::gated_activation: {
        const bool is_ready = gate_is_activated_ || pass_.process.behaviour.fuses(Setting::fused_gate);
        gated_value_ = op.outputs[0];
        return run_gate(pass_, is_ready ? x : run_activation(pass_, op.as<ops::Pointwise>().function, x),
                        values_[op.inputs[1]]);
      }
      case OperatorKind::add:
        return emulation::add(x, values_[op.inputs[1]]);
      case OperatorKind::dropout:
        return emulation::dropout(x, op.as<ops::Dropout>().probability);
      case OperatorKind::scale:
        return emulation::mul_constant(x);
      case OperatorKind::multiply:
        return emulation::mul(x, values_[op.inputs[1]]);
      case OperatorKind::slice:
        return output_elements(op) == x.elements ? x : emulation::slice(x, output_elements(op));
      case OperatorKind::join_heads: {
        Tensor added = values_[op.inputs[1]];
        if (x.elements + added.elements < output_elements(op))
          added = emulation::expanded(added, output_elements(op) - x.elements);
        return emulation::cat(x, added);
      }
      case OperatorKind::route:
        return run_router(pass_, op.as<ops::Route>(), modules[0], x);
      case OperatorKind::experts:
        return run_experts(pass_, op.as<ops::Experts>(), modules, x, values_[op.inputs[1]]);
      case OperatorKind::convolution:
        return run_convolution(pass_, op.as<ops::Convolution>(), modules[0].base, x);
      case OperatorKind::delta_rule:
        return run_delta_rule(pass_, op.as<ops::DeltaRule>(), modules[0].base, x, values_[op.inputs[1]],
                              values_[op.inputs[2]]);
      case OperatorKind::gather:
      case OperatorKind::scatter:
      case OperatorKind::loss:
      case OperatorKind::traced:
      case OperatorKind::add_and_norm:
      case OperatorKind::qkv_rope:
        break;
    }
    return {};
  }

  const Pass& pass_;
  size_t index_;
  const Block& block_;
  SmallList<Tensor, 32> values_;
  SmallList<const Operator*, 32> last_user_;
  std::array<const ops::Rotation*, 2> pending_ropes_{};  // The queries and the keys are yet to be turned by these.
  bool gate_is_activated_ = false;
  size_t gated_value_ = kNone;
  Tensor module_input_;
  Tensor probabilities_;
};

// RoPE's table and the masks, which follow the type of the hidden states.
void prepare_shared_inputs(Pass& pass, DType hidden_dtype) {
  const Process& process = pass.process;
  const Behaviour& behaviour = process.behaviour;
  const int64_t length = pass.length;
  // Models with a causal buffer in each layer take only the padding from outside.
  const bool eager_needs_mask = behaviour.is_hf && behaviour.reaches(behaviour.dialect.causal_buffer_until);
  const int64_t table_rows = behaviour.dialect.has_positions_by_sample ? pass.tokens() : length;
  const DType table_dtype = behaviour.dialect.has_fp32_rope ? DType::fp32
                            : behaviour.is_hf               ? hidden_dtype
                                                            : behaviour.autocast.value_or(hidden_dtype);

  for (const Block& block : process.job.model->blocks) {
    for (const Operator& op : block.operators) {
      if (const auto* rope = op.try_as<ops::Rotation>();
          rope != nullptr && std::ranges::count(pass.rope_tables, rope->rotary_width, &RopeTable::rotary_width) == 0) {
        RopeTable& tables = pass.rope_tables.emplace_back(RopeTable{rope->rotary_width});
        for (Tensor* table : {&tables.cosines, &tables.sines}) {
          *table =
              process.engine.computed(behaviour.dialect.rope_tables * table_rows * rope->rotary_width, table_dtype);
          table->elements = length * rope->rotary_width;
        }
      }
      const auto* attends = op.try_as<ops::Attention>();
      if (attends == nullptr) continue;
      Tensor& mask = attends->shape.window_tokens > 0 ? pass.window_mask : pass.mask;
      if (mask) continue;
      const Attention attention = behaviour.attention_for(*attends);
      const bool is_boolean = attention == Attention::sdpa && behaviour.has(Trait::builds_boolean_masks);
      if (attention == Attention::eager ? eager_needs_mask
                                        : behaviour.attention_call(*attends, pass.samples, length).has_mask) {
        // Samples that are neither padded nor packed share one boolean mask.
        const bool is_shared = is_boolean && !behaviour.is_on(Setting::padded) && !behaviour.is_on(Setting::packed);
        mask = process.engine.computed((is_shared ? length : pass.tokens()) * length,
                                       is_boolean ? DType::byte : hidden_dtype);
        mask.elements = pass.tokens() * length;
      }
    }
  }
}

Tensor run_layer(Pass pass, size_t block, const Tensor& input) {
  const Process& process = pass.process;
  const Operator* const attention = process.job.model->blocks[block].find<ops::Attention>();
  // A checkpoint keeps only its own layer's mask alive.
  const bool is_windowed = attention != nullptr && attention->as<ops::Attention>().shape.window_tokens > 0;
  (is_windowed ? pass.mask : pass.window_mask) = {};
  const auto layer = [pass, block](const Tensor& x) {
    return pass.call({}, x, [&] { return BlockRun(pass, block).run(x); });
  };
  return run_checkpointed(pass, block, input, layer);
}

}  // namespace

Tensor requiring_gradient(const Tensor& x) {
  emulation::Leaf source;
  Tensor output = x.engine->record(x, {{.engine = x.engine, .producer = &source}}, {x}, [](emulation::Backward&) {});
  if (output.producer != nullptr) output.producer->inputs[0].node = nullptr;
  return output;
}

Tensor run_checkpointed(const Pass& pass, size_t block, const Tensor& input,
                        const std::function<Tensor(const Tensor&)>& layer) {
  const Process& process = pass.process;
  if (process.job.model->blocks[block].layer >= process.strategy.checkpointed_layers) return layer(input);
  const bool is_selective = process.strategy.checkpointing_is_selective;
  const bool is_reentrant = process.behaviour.is_on(Setting::use_reentrant) && !is_selective;
  return emulation::checkpoint(input, layer,
                               {is_reentrant, is_selective, is_reentrant ? pass.wrapper.leaked_inputs() : nullptr});
}

ModelOutput run_last_block(Pass pass, Tensor hidden) {
  Engine& engine = pass.process.engine;
  const std::vector<Block>& blocks = pass.process.job.model->blocks;
  const size_t head = blocks.size() - 1;
  if (engine.modes.is_training && engine.modes.records_graph) engine.recorder.set_phase(Phase::loss);
  if (pass.kept_tokens > 0 && pass.kept_tokens < pass.length) {
    hidden = emulation::slice(hidden, hidden.elements / pass.length * pass.kept_tokens);
    // The product needs its rows side by side.
    if (pass.samples > 1) hidden = emulation::clone(hidden);
    pass.length = pass.kept_tokens;
  }
  pass.wrapper.enter_block(head);
  ModelOutput output =
      run_head(pass, blocks[head].operators[0].as<ops::Loss>(), pass.process.weights.of(head, 0)[0], hidden);
  pass.wrapper.leave_block(head);
  return output;
}

ModelOutput run_model(const Process& process, Wrapper& wrapper, const ModelCall& call) {
  Engine& engine = process.engine;
  const std::vector<Block>& blocks = process.job.model->blocks;
  std::vector<Tensor> cache;
  Pass pass{call, process, wrapper};
  if (std::ranges::any_of(blocks, [](const Block& block) { return !block.exports.empty(); }))
    pass.side_values = std::make_shared<SideValues>();
  if (call.fills_cache || (process.behaviour.is_on(Setting::use_cache) && !pass.is_checkpointed()))
    pass.key_value_cache = &cache;

  if (process.job.model->trace) {
    ModelOutput output = run_traced_model(std::move(pass));
    output.key_value_cache = std::move(cache);
    return output;
  }
  Tensor hidden;
  Tensor embeddings;
  for (size_t block = 0; block + 1 < blocks.size(); ++block) {
    const bool is_layer = blocks[block].role == BlockRole::layer;
    if (is_layer && blocks[block].layer == 0) {
      if (pass.is_checkpointed() && !hidden.requires_grad()) {
        hidden = requiring_gradient(hidden);
        if (process.behaviour.dialect.scales_after_embedding) embeddings = hidden = emulation::mul_constant(hidden);
      }
      prepare_shared_inputs(pass, hidden.dtype);
    }
    const Scoped offloading(engine.modes.offloads_saved, is_layer && process.strategy.offload.activations);
    wrapper.enter_block(block);
    hidden = is_layer ? run_layer(pass, block, hidden) : BlockRun(pass, block).run(hidden);
    wrapper.leave_block(block);
    if (block == 0) embeddings = hidden;
  }
  embeddings = pass.mask = pass.window_mask = {};
  pass.rope_tables.clear();
  pass.side_values.reset();

  ModelOutput output = run_last_block(std::move(pass), std::move(hidden));
  output.key_value_cache = std::move(cache);
  return output;
}

ModelOutput call_model(const Process& process, Wrapper& wrapper, const ModelCall& call) {
  Engine& engine = process.engine;
  ModelOutput output;
  {
    const Scoped autocasting(engine.modes.autocast, process.behaviour.autocast);
    output = run_model(process, wrapper, call);
    engine.autocast_cache.clear();
  }
  output.logits = wrapper.collect(output.logits);
  // accelerate converts what an autocast model returns to fp32.
  if (output.logits && process.behaviour.autocast && output.logits.dtype != DType::fp32) {
    const Scoped as_logits(engine.modes.kind, MemoryKind::logits);
    output.logits = call.head == Head::loss ? engine.empty(output.logits.elements, DType::fp32)
                                            : emulation::to(output.logits, DType::fp32);
  }
  return output;
}

std::vector<Tensor> make_model_buffers(const Process& process) {
  const Behaviour& behaviour = process.behaviour;
  const Model& model = *process.job.model;
  const int64_t positions = std::min(model.max_positions, kLongestSequence);
  if (model.trace) return {process.engine.empty(model.trace->buffer_bytes, DType::byte, MemoryKind::staging)};
  std::vector<Tensor> buffers;
  for (const Block& block : model.blocks) {
    if (block.role != BlockRole::layer) continue;
    if (!behaviour.reaches(behaviour.dialect.causal_buffer_until))
      buffers.push_back(process.engine.empty(positions * positions, DType::byte, MemoryKind::staging));
    const Operator* const rope = block.find<ops::Rotation>();
    if (rope == nullptr || behaviour.reaches(behaviour.dialect.rope_buffer_until)) continue;
    for (int table = 0; table < 2; ++table) {
      buffers.push_back(process.engine.empty(
          std::max(positions, process.job.workload.seq_len) * rope->as<ops::Rotation>().rotary_width,
          behaviour.weight_dtype, MemoryKind::staging));
    }
  }
  return buffers;
}

}  // namespace headroom::hf
