#include <ATen/ops/cat.h>

#include <algorithm>

#include "runtime/operators/families.h"

namespace headroom {
namespace {

Tensors gather_tokens(const OperatorCall& call, const at::Tensor& share) {
  const at::Tensor whole = at::empty({share.size(0) * call.context.tensor_ranks, share.size(1)}, share.options());
  call.tensor_group->all_gather({share.view(-1)}, {whole.view(-1)});
  return {whole};
}

// Overwrites the term, which nothing else reads.
Tensors scatter_sum(const OperatorCall& call, const at::Tensor& term) {
  call.tensor_group->reduce_scatter({term.view(-1)});
  const at::Tensor share = own_tokens(call, term);
  return {new_like(share).copy_(share)};
}

}  // namespace

at::Tensor OperatorCall::find(const Tensors& tensors, ParameterRole role, size_t part) const {
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (op.parameters[index].role == role && op.parameters[index].part == part) return tensors[index];
  }
  return {};
}

at::Tensor joined(const at::Tensor& first, const at::Tensor& second) {
  if (!first.is_alias_of(second) || !first.is_contiguous() || !second.is_contiguous() ||
      first.storage_offset() + first.numel() != second.storage_offset() ||
      first.sizes().slice(1) != second.sizes().slice(1))
    return {};
  std::vector<int64_t> sizes = first.sizes().vec();
  sizes.front() += second.size(0);
  return first.as_strided({first.numel() + second.numel()}, {1}).view(sizes);
}

Tensors join_neighbours(const Tensors& tensors) {
  Tensors runs;
  for (const at::Tensor& tensor : tensors) {
    const at::Tensor both = runs.empty() ? at::Tensor() : joined(runs.back(), tensor);
    if (both.defined()) runs.pop_back();
    runs.push_back(both.defined() ? both : tensor);
  }
  return runs;
}

Tensors in_memory_order(Tensors views) {
  std::ranges::sort(views, {}, [](const at::Tensor& view) { return view.storage_offset(); });
  return views;
}

Tensors run_forward(const OperatorCall& call) {
  switch (call.op.kind) {
    case OperatorKind::embedding:
    case OperatorKind::position_embedding:
      return embedding_forward(call);
    case OperatorKind::rms_norm:
    case OperatorKind::layer_norm:
    case OperatorKind::add_and_norm:
      return norm_forward(call);
    case OperatorKind::linear:
      return linear_forward(call);
    case OperatorKind::split:
      return split_forward(call);
    case OperatorKind::rope:
      return rope_forward(call);
    case OperatorKind::qkv_rope:
      return qkv_rope_forward(call);
    case OperatorKind::attention:
      return attention_forward(call);
    case OperatorKind::activation:
    case OperatorKind::gated_activation:
      return activation_forward(call);
    case OperatorKind::add:
      return {call.inputs[0].add(call.inputs[1])};
    case OperatorKind::dropout:
      return {dropped(call, call.op.id, call.inputs.front())};
    case OperatorKind::gather:
      return gather_tokens(call, call.inputs.front());
    case OperatorKind::scatter:
      return scatter_sum(call, call.inputs.front());
    case OperatorKind::scale:
      return scaled(call, call.inputs.front());
    case OperatorKind::multiply:
      return {call.inputs[0].mul(call.inputs[1])};
    case OperatorKind::slice:
      return slice_forward(call);
    case OperatorKind::experts:
      return experts_forward(call);
    case OperatorKind::convolution:
      return convolution_forward(call);
    case OperatorKind::delta_rule:
      return delta_rule_forward(call);
    case OperatorKind::join_heads:
    case OperatorKind::traced:
    case OperatorKind::route:
      throw std::logic_error("the runtime has no kernel for " + name_of(call.op.kind));
    case OperatorKind::loss:
      break;
  }
  return run_loss(call, /*with_gradients=*/false);
}

Tensors run_backward(const OperatorCall& call) {
  switch (call.op.kind) {
    case OperatorKind::embedding:
    case OperatorKind::position_embedding:
      return embedding_backward(call);
    case OperatorKind::rms_norm:
    case OperatorKind::layer_norm:
    case OperatorKind::add_and_norm:
      return norm_backward(call);
    case OperatorKind::linear:
      return linear_backward(call);
    case OperatorKind::split:
      return split_backward(call);
    case OperatorKind::rope:
      return rope_backward(call);
    case OperatorKind::qkv_rope:
      return qkv_rope_backward(call);
    case OperatorKind::attention:
      return attention_backward(call);
    case OperatorKind::activation:
    case OperatorKind::gated_activation:
      return activation_backward(call);
    case OperatorKind::add:
      return {};
    case OperatorKind::dropout:
      return {dropped(call, call.op.id, call.output_gradients.front())};
    case OperatorKind::gather:
      return scatter_sum(call, call.output_gradients.front());
    case OperatorKind::scatter:
      return gather_tokens(call, call.output_gradients.front());
    case OperatorKind::scale:
      return scaled(call, call.output_gradients.front());
    case OperatorKind::multiply:
      return multiply_backward(call);
    case OperatorKind::slice:
      return slice_backward(call);
    case OperatorKind::experts:
      return experts_backward(call);
    case OperatorKind::convolution:
      return convolution_backward(call);
    case OperatorKind::delta_rule:
      return delta_rule_backward(call);
    case OperatorKind::join_heads:
    case OperatorKind::traced:
    case OperatorKind::route:
      throw std::logic_error("the runtime has no kernel for " + name_of(call.op.kind));
    case OperatorKind::loss:
      break;
  }
  return run_loss(call, /*with_gradients=*/true);
}

}  // namespace headroom
