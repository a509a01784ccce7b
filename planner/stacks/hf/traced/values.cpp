#include "planner/stacks/hf/traced/values.h"

#include <cmath>

#include "support/units.h"

namespace headroom::hf {
namespace {

using emulation::Backward;

// No card comes near this, and it keeps a size times its turns within 64 bits.
constexpr double kMostScaledBytes = 0x1p60;

int64_t scaled(int64_t count, double factor) { return std::llround(std::min(kMostScaledBytes, real(count) * factor)); }

Tensor saved_for_other_turns(const TracedValue& value) {
  if (!value.other_turns || !value.tensor) return {};
  OtherTurns& turns = *value.other_turns;
  if (!turns.saved) turns.saved = value.tensor.engine->empty(turns.bytes, DType::byte);
  return turns.saved;
}

Tensor allocate(Engine& engine, const tracing::Allocation& allocation, const std::vector<int64_t>& sizes, DType dtype) {
  const int64_t elements = sizes[static_cast<size_t>(allocation.size)];
  if (allocation.element_bytes == 0) return engine.empty(elements, dtype);
  return allocation.element_bytes == 4 ? engine.empty(elements, DType::fp32)
                                       : engine.empty(elements * allocation.element_bytes, DType::byte);
}

// Prices one kernel of a step, in each of the turns that it stands for.
void launch(Engine& engine, const tracing::Step& step, const std::vector<int64_t>& sizes, double turns, double bytes,
            DType dtype) {
  if (step.terms == tracing::kAbsent) {
    engine.recorder.launch_pointwise(turns * bytes);
  } else {
    const double products =
        real(sizes[static_cast<size_t>(step.terms)]) * real(sizes[static_cast<size_t>(step.outputs[0].size)]);
    engine.recorder.launch_product({2 * turns * products, turns * bytes / real(bytes_of(dtype)), dtype});
  }
  if (turns > 1) engine.recorder.add_traffic(0, turns - 1);
}

// The backward function of some of an operator's inputs. Where there are more than a node takes, nodes are chained.
struct OperatorBackward {
  const tracing::Step* step;
  TracedSizes sizes;
  double turns;
  SmallList<const tracing::Gradient*, emulation::kMostInputs> gradients;  // A null one is the node before.
  std::shared_ptr<std::vector<Tensor>> many_outputs;  // It holds the gradients that a node has no slots for.

  void operator()(Backward& pass) const {
    const Tensor& grad =
        *std::ranges::find_if(pass.node.gradients, [](const Tensor& each) { return static_cast<bool>(each); });
    for (size_t input = gradients.size(); input-- > 0;) {
      const tracing::Gradient* const gradient = gradients[input];
      Tensor& result = pass.results.at(input);
      const std::optional<tracing::Allocation> made = gradient == nullptr ? std::nullopt : gradient->result;
      if (!made) {
        result = grad;
        result.is_view = grad.is_view || (gradient != nullptr && gradient->is_view);
        if (gradient != nullptr && gradient->is_view) result.elements = pass.elements_of(input);
        continue;
      }
      SmallList<Tensor, 4> temporaries;
      for (const tracing::Allocation& allocation : gradient->temporaries) {
        temporaries.push_back(allocate(pass.engine, allocation, *sizes, grad.dtype));
        pass.engine.recorder.add_traffic(2 * turns * real(temporaries.back().bytes()), turns);
      }
      const double elements = real(grad.elements) + real((*sizes)[static_cast<size_t>(made->size)]);
      launch(pass.engine, *step, *sizes, turns, elements * real(bytes_of(grad.dtype)), grad.dtype);
      result = allocate(pass.engine, *made, *sizes, grad.dtype);
      result.is_view = gradient->is_view;
    }
    if (many_outputs) many_outputs->clear();
  }
};

}  // namespace

TracedValues::TracedValues(const Pass& pass, TracedSizes sizes, size_t count)
    : pass_(pass), engine_(pass.process.engine), sizes_(std::move(sizes)), values_(count) {}

Tensor TracedValues::input(const tracing::Step& step, size_t place) {
  return place < step.inputs.size() && step.inputs[place] != tracing::kAbsent ? (*this)[step.inputs[place]].tensor
                                                                              : Tensor();
}

DType TracedValues::dtype_of(const tracing::Output& output, DType promoted) {
  if (output.element_bytes > 0) return DType::byte;
  if (output.type_of != tracing::kAbsent) return (*this)[output.type_of].dtype;
  if (output.type == tracing::TypeRule::weights) return pass_.process.weights.traced_dtype();
  return output.type == tracing::TypeRule::fp32 ? DType::fp32 : promoted;
}

Tensor TracedValues::described(const tracing::Output& output, DType promoted) {
  return {.engine = &engine_,
          .elements = size(output.size) * std::max<int64_t>(1, output.element_bytes),
          .dtype = dtype_of(output, promoted)};
}

double TracedValues::turns_of(const tracing::Step& step) const {
  if (!step.loop) return 1;
  const double turns = real(size(step.loop->turns));
  const double traced_turns = real(step.loop->traced_turns);
  if (turns < traced_turns) return turns / traced_turns;
  return step.loop->is_middle ? turns - traced_turns + 1 : 1;
}

void TracedValues::set(const tracing::Output& output, Tensor tensor) {
  const DType dtype = tensor ? tensor.dtype : dtype_of(output, pass_.process.weights.traced_dtype());
  (*this)[output.value] = {std::move(tensor), dtype};
}

void TracedValues::set_result(const tracing::Step& step, Tensor tensor, bool saves_operands) {
  const TracedValue source = (*this)[step.inputs[0]];
  TracedValue& result = (*this)[step.outputs[0].value];
  const bool is_source = tensor.storage == source.tensor.storage;
  set(step.outputs[0], std::move(tensor));
  const double turns = turns_of(step);
  if (is_source) {
    result.other_turns = source.other_turns;
    result.parameter = source.parameter;
  } else if (turns > 1) {
    result.other_turns = std::make_shared<OtherTurns>(scaled(result.tensor.bytes(), turns - 1));
    engine_.recorder.add_traffic(2 * real(result.other_turns->bytes), turns - 1);
  }
  if (turns > 1 && saves_operands && result.tensor.requires_grad()) {
    result.tensor =
        engine_.record(result.tensor, {result.tensor}, {saved_for_other_turns(source), saved_for_other_turns(result)},
                       [](Backward& pass) { pass.results[0] = pass.grad(); });
  }
}

void TracedValues::free_after(const tracing::Step& step) {
  for (const tracing::ValueId id : step.frees) (*this)[id] = {.dtype = (*this)[id].dtype};
}

TracedValue TracedValues::make_output(const tracing::Step& step, const tracing::Output& output,
                                      std::span<const TracedValue> operands, DType promoted) {
  Tensor tensor = described(output, promoted);
  if (output.shares != tracing::kAbsent) {
    TracedValue shared = operands[static_cast<size_t>(output.shares)];
    // A view of a mask that is not built is not built either.
    if (!shared.tensor && output.is_view) return shared;
    if (shared.tensor) {
      if (shared.parameter != nullptr && !shared.tensor.storage)
        shared.tensor.storage = pass_.wrapper.held_by_view(*shared.parameter).storage;
      shared.tensor.elements = tensor.elements;
      shared.tensor.producer = nullptr;
      shared.tensor.is_view = shared.tensor.is_view || output.is_view;
      return shared;
    }
  }
  const double turns = turns_of(step);
  const bool holds_all_turns = turns < 1 || (step.loop && step.loop->outlasts);
  tensor.storage =
      engine_.empty(holds_all_turns ? scaled(tensor.elements, turns) : tensor.elements, tensor.dtype).storage;
  TracedValue value{tensor, tensor.dtype};
  if (!holds_all_turns && turns > 1)
    value.other_turns = std::make_shared<OtherTurns>(scaled(tensor.bytes(), turns - 1));
  return value;
}

void TracedValues::run_operator(const tracing::Step& step) {
  if (step.only_copies_batches && pass_.samples == 1) {
    (*this)[step.outputs[0].value] = (*this)[step.inputs[0]];
    return;
  }
  // These are the inputs, and then the outputs.
  SmallList<TracedValue, 6> operands;
  operands.reserve(step.inputs.size() + step.outputs.size());
  const double turns = turns_of(step);
  double bytes = 0;
  for (const tracing::ValueId id : step.inputs) {
    TracedValue& operand = operands.emplace_back((*this)[id]);
    if (step.autocast != tracing::Autocast::none && operand.tensor && operand.dtype != DType::byte) {
      operand.tensor = step.autocast == tracing::Autocast::lower ? emulation::lowered(operand.tensor)
                                                                 : emulation::raised(operand.tensor);
      if (operand.tensor.dtype != operand.dtype) {
        operand = {operand.tensor, operand.tensor.dtype};
        if (turns > 1) operand.other_turns = std::make_shared<OtherTurns>(scaled(operand.tensor.bytes(), turns - 1));
      }
    }
    // A lookup reads only what it returns, and an expanded view only what it holds.
    const bool is_read_whole = step.terms != tracing::kAbsent || step.outputs.empty();
    const int64_t elements =
        is_read_whole ? operand.tensor.elements : std::min(operand.tensor.elements, 2 * size(step.outputs[0].size));
    bytes += real(elements) * real(bytes_of(operand.dtype));
  }
  DType promoted = step.promoted.empty() ? DType::fp32 : operands[step.promoted[0]].dtype;
  for (const size_t place : step.promoted) promoted = emulation::promoted(promoted, operands[place].dtype);

  if (!std::ranges::all_of(step.outputs, &tracing::Output::is_view)) {
    for (const tracing::Output& output : step.outputs) bytes += real(described(output, promoted).bytes());
    launch(engine_, step, *sizes_, turns, bytes, promoted);
  }
  for (const tracing::Output& output : step.outputs)
    operands.push_back(make_output(step, output, {operands.data(), operands.size()}, promoted));
  if (step.has_graph && engine_.modes.records_graph) record(step, {operands.data(), operands.size()});
  for (size_t place = 0; place < step.outputs.size(); ++place)
    (*this)[step.outputs[place].value] = std::move(operands[step.inputs.size() + place]);
}

void TracedValues::record(const tracing::Step& step, std::span<TracedValue> operands) {
  const std::span<TracedValue> outputs = operands.subspan(step.inputs.size());
  if (outputs.empty() || !outputs[0].tensor) return;
  OperatorBackward backward{&step, sizes_, turns_of(step)};
  Tensor whole = outputs[0].tensor;
  if (outputs.size() > emulation::kMostOutputs) {
    backward.many_outputs = std::make_shared<std::vector<Tensor>>();
    whole = {.engine = &engine_, .dtype = whole.dtype};
  }
  SmallList<Tensor, emulation::kMostInputs> inputs;
  SmallList<Tensor, 4> saved;
  const auto add_node = [&] {
    whole = engine_.record_all(whole, {inputs.data(), inputs.size()}, {saved.data(), saved.size()}, backward);
    inputs = {whole};
    backward.gradients = {nullptr};
    saved.clear();
  };
  for (const tracing::Gradient& gradient : step.gradients) {
    if (!operands[gradient.input].tensor.requires_grad()) continue;
    if (inputs.size() == emulation::kMostInputs) add_node();
    inputs.push_back(operands[gradient.input].tensor);
    backward.gradients.push_back(&gradient);
    for (const size_t place : gradient.saved) {
      saved.push_back(operands[place].tensor);
      if (Tensor others = saved_for_other_turns(operands[place])) saved.push_back(std::move(others));
    }
    for (const tracing::Allocation& copy : gradient.saved_copies)
      saved.push_back(allocate(engine_, copy, *sizes_, whole.dtype));
  }
  if (inputs.empty()) return;
  add_node();

  for (size_t place = 0; place < outputs.size(); ++place) {
    Tensor& output = outputs[place].tensor;
    if (output.dtype == DType::byte) continue;
    if (!backward.many_outputs) {
      output.producer = whole.producer;
      output.slot = static_cast<uint8_t>(place);
      continue;
    }
    output = engine_.record(output, {whole}, {}, [held = backward.many_outputs](Backward& pass) {
      held->push_back(pass.grad());
      pass.results[0] = {.engine = &pass.engine, .dtype = pass.grad().dtype};
    });
  }
}

}  // namespace headroom::hf
