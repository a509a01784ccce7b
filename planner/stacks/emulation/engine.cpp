#include "planner/stacks/emulation/engine.h"

#include <algorithm>

namespace headroom::emulation {

Tensor& Backward::grad(size_t slot) const { return node.gradients.at(slot); }
const Tensor& Backward::saved(size_t index) const { return node.saved[index]; }
bool Backward::needs(size_t input) const { return node.inputs[input].node != nullptr; }
int64_t Backward::elements_of(size_t input) const { return node.inputs[input].elements; }

void Backward::make_all() {
  // The first kernel also reads what was saved.
  int64_t saved_bytes = node.saved.empty() || !saved(0) ? 0 : saved(0).bytes();
  for (size_t input = 0; input < node.inputs.size(); ++input) {
    if (!needs(input)) continue;
    const DType dtype = node.inputs[input].dtype;
    results.at(input) = engine.computed_from((elements_of(input) * bytes_of(dtype)) + std::exchange(saved_bytes, 0),
                                             elements_of(input), dtype);
  }
}

Tensor Engine::allocate(int64_t elements, const Buffer& buffer) {
  Tensor tensor{.engine = this, .elements = elements, .dtype = buffer.dtype};
  if (elements > 0) tensor.storage = new Storage(recorder, buffer);
  const bool is_for_transfers = buffer.kind == MemoryKind::communication || buffer.kind == MemoryKind::staging;
  if ((is_for_transfers && buffer.place == Place::device) || (modes.is_capped && buffer.kind != MemoryKind::optimizer))
    tensor.cap();
  return tensor;
}

Tensor Engine::empty(int64_t elements, DType dtype, MemoryKind kind, Place place) {
  if (!is_cuda && place == Place::pinned_cache) place = Place::host;
  return allocate(
      elements,
      {.bytes = elements * bytes_of(dtype), .kind = kind, .place = place, .dtype = dtype, .stream = modes.stream});
}

Tensor Engine::empty_on(Stream stream, int64_t elements, DType dtype, MemoryKind kind) {
  const Scoped on_stream(modes.stream, stream);
  return empty(elements, dtype, kind);
}

Tensor Engine::empty_on_first_rank(int64_t elements, DType dtype, MemoryKind kind) {
  return allocate(elements, {.bytes = elements * bytes_of(dtype),
                             .kind = kind,
                             .place = Place::host,
                             .dtype = dtype,
                             .is_on_one_rank = true});
}

Tensor Engine::computed(int64_t elements, DType dtype) {
  return computed_from(elements * bytes_of(dtype), elements, dtype);
}

Tensor Engine::computed_from(int64_t read_bytes, int64_t elements, DType dtype) {
  Tensor tensor = empty(elements, dtype);
  recorder.launch_pointwise(static_cast<double>(read_bytes) + static_cast<double>(tensor.bytes()));
  return tensor;
}

void Engine::keep_for_backward(Node& node, Tensor tensor) {
  const bool is_activation = tensor.storage && (tensor.storage->buffer().kind == MemoryKind::temporaries ||
                                                tensor.storage->buffer().kind == MemoryKind::activations);
  if (is_activation && modes.offloads_saved) {
    recorder.start(Action::copy, Lane::to_host, tensor.bytes());
    tensor = empty(tensor.elements, tensor.dtype, MemoryKind::activations, Place::pinned_cache);
    node.is_offloaded = true;
  } else if (is_activation) {
    tensor.count_as(MemoryKind::activations);
  }
  node.saved.push_back(std::move(tensor));
}

Tensor Engine::record_all(Tensor output, std::span<const Tensor> inputs, std::span<const Tensor> saved,
                          std::function<void(Backward&)> backward) {
  output.producer = nullptr;
  output.slot = 0;
  if (!modes.records_graph || std::ranges::none_of(inputs, &Tensor::requires_grad)) return output;
  const bool saves = std::ranges::any_of(saved, [](const Tensor& tensor) { return static_cast<bool>(tensor); });
  const auto save_in = [&](Node& node) {
    // An operator saves its inputs before it runs.
    if (saves && output.storage) first_buffer_after_saving = std::max(first_buffer_after_saving, output.storage->id());
    for (const Tensor& tensor : saved) {
      keep_for_backward(node, tensor);
      if (tensor.storage) first_buffer_after_saving = std::max(first_buffer_after_saving, tensor.storage->id() + 1);
    }
  };
  if (frame && frame->is_refilling) {
    if (saves) save_in(*frame->nodes.at(frame->refilled++));
    output.producer = &discarded_;
    return output;
  }

  Node& node = tape_.emplace_back();
  for (const Tensor& input : inputs) node.inputs.push_back({input.producer, input.elements, input.dtype, input.slot});
  if (frame && saves) {
    node.frame = frame;
    frame->nodes.push_back(&node);
  } else {
    save_in(node);
  }
  node.backward = std::move(backward);
  node.kind = modes.kind;
  output.producer = &node;
  return output;
}

void Engine::on_backward(std::function<void()> hook) {
  if (!modes.records_graph || (frame && frame->is_refilling)) return;
  tape_.emplace_back().backward = [call = std::move(hook)](Backward& /*pass*/) { call(); };
}

void Engine::restore(Node& node) {
  if (!std::exchange(node.is_offloaded, false)) return;
  for (Tensor& tensor : node.saved) {
    if (!tensor.storage || tensor.storage->buffer().place == Place::device) continue;
    recorder.start(Action::copy, Lane::to_device, tensor.bytes());
    tensor = empty(tensor.elements, tensor.dtype, MemoryKind::activations);
  }
}

// Sums over what was broadcast, and casts to the input's type.
void Engine::conform(const Node::Input& input, Tensor& gradient) {
  if (gradient.elements > input.elements) {
    recorder.launch_pointwise(static_cast<double>(gradient.bytes()));
    gradient = empty(input.elements, gradient.dtype);
  }
  if (gradient.dtype != input.dtype) gradient = computed_from(gradient.bytes(), input.elements, input.dtype);
}

// InputBuffer::add works in place only on a tensor that shares its storage with nothing, not even a view's base.
void Engine::add_to(Tensor& sum, Tensor gradient) {
  if (!sum) {
    sum = std::move(gradient);
  } else if (sum.is_sole_owner() && !sum.is_view) {
    recorder.launch_pointwise(3 * static_cast<double>(sum.bytes()));
  } else {
    sum = computed_from(2 * sum.bytes(), sum.elements, sum.dtype);
  }
}

void Engine::accumulate(Leaf& leaf) {
  Tensor gradient = std::exchange(leaf.gradients[0], {});
  if (!gradient) return;
  if (leaf.grad) {
    recorder.launch_pointwise(3 * static_cast<double>(gradient.bytes()));
  } else {
    leaf.grad = gradient.is_sole_owner() ? gradient : computed(gradient.elements, gradient.dtype);
    if (leaf.is_parameter) leaf.grad.count_as(MemoryKind::gradients);
  }
  gradient = {};
  if (leaf.after_accumulating) leaf.after_accumulating();
}

void Engine::run(Node& node) {
  if (node.frame && !node.frame->is_refilling) node.frame->recompute();
  Backward pass{*this, node, {}};
  modes.kind = node.kind;
  if (node.inputs.empty() ||
      std::ranges::any_of(node.gradients, [](const Tensor& grad) { return static_cast<bool>(grad); })) {
    restore(node);
    node.backward(pass);
  }
  node.gradients = {};
  for (size_t index = 0; index < node.inputs.size(); ++index) {
    Tensor& result = pass.results.at(index);
    if (!pass.needs(index)) result = {};
    if (result) conform(node.inputs[index], result);
  }
  node.saved.clear();
  node.backward = [](Backward& /*pass*/) {};

  for (size_t index = 0; index < node.inputs.size(); ++index) {
    const Node::Input& input = node.inputs[index];
    Tensor& result = pass.results.at(index);
    if (result) add_to(input.node->gradients.at(input.slot), std::exchange(result, {}));
  }
  modes.kind = MemoryKind::temporaries;
  for (const Node::Input& input : node.inputs) {
    if (input.node == nullptr || input.node->backward) continue;
    Leaf& leaf = static_cast<Leaf&>(*input.node);
    if (--leaf.pending_uses == 0) accumulate(leaf);
  }
}

void Engine::backward(Node* root, uint8_t slot, Tensor gradient, size_t first_node) {
  const Scoped restored(modes, {.records_graph = false});
  for (size_t index = first_node; index < tape_.size(); ++index) {
    for (const Node::Input& input : tape_[index].inputs) {
      if (input.node != nullptr && !input.node->backward) ++static_cast<Leaf&>(*input.node).pending_uses;
    }
  }
  if (root != nullptr) root->gradients.at(slot) = std::move(gradient);
  while (tape_.size() > first_node) {
    run(tape_.back());
    tape_.pop_back();
  }
}

}  // namespace headroom::emulation
