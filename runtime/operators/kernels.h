// What the operator files share among themselves.
#pragma once

#include <ATen/ops/empty.h>

#include "runtime/operators/cpu_values.h"
#include "runtime/operators/operators.h"

namespace headroom {

inline at::Tensor new_like(const at::Tensor& tensor) { return at::empty(tensor.sizes(), tensor.options()); }
inline at::Tensor new_fp32(const at::Tensor& beside, at::IntArrayRef sizes) {
  return at::empty(sizes, beside.options().dtype(at::kFloat));
}
inline at::Tensor fp32_copy(const at::Tensor& tensor) { return new_fp32(tensor, tensor.sizes()).copy_(tensor); }

inline Tensors unless_added(const OperatorCall& call, const at::Tensor& input_gradient) {
  return call.input_gradient.defined() ? Tensors() : Tensors{input_gradient};
}

// Returns this tensor rank's rows of a value that has all tokens.
inline at::Tensor own_tokens(const OperatorCall& call, const at::Tensor& value) {
  const int64_t tokens = value.size(0) / call.context.tensor_ranks;
  return value.narrow(0, call.tensor_rank * tokens, tokens);
}

// Token ids as rows of this rank's part of the vocabulary. One that is another rank's gets a row too, and is marked.
struct OwnRows {
  at::Tensor rows;
  at::Tensor is_foreign;
};
OwnRows own_rows(const OperatorCall& call, const at::Tensor& ids, int64_t part_rows);

// result = left x right, or result += that. The result may be fp32 where the factors are 16-bit.
enum class Product : uint8_t { overwrites, adds };
void multiply(at::Tensor result, const at::Tensor& left, const at::Tensor& right, Product product);

// Fills `mask` with 0 or 1, from the sample's seed and the operator's site alone.
void draw_dropout_mask(const OperatorCall& call, size_t sample, const at::Tensor& mask);

// 0 for what is dropped, and for the rest what keeps the mean.
at::Tensor dropout_factors(const OperatorCall& call, const at::Tensor& like);

// Fills a square with 0 where a query may see a key, and with minus infinity elsewhere.
void fill_attention_mask(const at::Tensor& mask, const AttentionShape& shape);

Tensors embedding_forward(const OperatorCall& call);
Tensors embedding_backward(const OperatorCall& call);
Tensors norm_forward(const OperatorCall& call);
Tensors norm_backward(const OperatorCall& call);
Tensors linear_forward(const OperatorCall& call);
Tensors linear_backward(const OperatorCall& call);
Tensors rope_forward(const OperatorCall& call);
Tensors rope_backward(const OperatorCall& call);
Tensors activation_forward(const OperatorCall& call);
Tensors activation_backward(const OperatorCall& call);
Tensors apply_dropout(const OperatorCall& call, const at::Tensor& value);
Tensors eager_attention_forward(const OperatorCall& call);
Tensors eager_attention_backward(const OperatorCall& call);
Tensors fused_attention_forward(const OperatorCall& call);
Tensors fused_attention_backward(const OperatorCall& call);
Tensors run_loss(const OperatorCall& call, bool with_gradients);

}  // namespace headroom
