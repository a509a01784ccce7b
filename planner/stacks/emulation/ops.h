// PyTorch's operators, by what they allocate and what they save for backward (tools/autograd/derivatives.yaml).
// Write one call to a statement: C++ keeps a temporary until the statement ends, and Python only until it is used.
#pragma once

#include "planner/stacks/emulation/engine.h"

namespace headroom::emulation {

DType promoted(DType left, DType right);

// These cast an input as autocast does: for an operator that runs in 16 bits, and for one that runs in fp32 on CUDA.
Tensor lowered(const Tensor& x);
Tensor raised(const Tensor& x);

Tensor to(const Tensor& x, DType dtype);
Tensor clone(const Tensor& x);
// A view whose gradient has to be copied to be put back in order.
Tensor transposed(const Tensor& x);
Tensor slice(const Tensor& x, int64_t elements);
// A view that repeats its elements, and whose gradient is summed.
Tensor expanded(const Tensor& x, int64_t elements);
Tensor gather(const Tensor& x, int64_t elements, const Tensor& indices = {});
// Views of consecutive parts, at most kMostOutputs.
SmallList<Tensor, kMostOutputs> split(const Tensor& x, std::span<const int64_t> part_elements);
Tensor cat(const Tensor& left, const Tensor& right);
Tensor repeat(const Tensor& x, int64_t times);

Tensor add(const Tensor& left, const Tensor& right);
Tensor mul(const Tensor& left, const Tensor& right);
Tensor maximum(const Tensor& x);  // The other operand is a constant.
Tensor add_constant(const Tensor& x);
Tensor mul_constant(const Tensor& x);
Tensor pow(const Tensor& x);
Tensor mean(const Tensor& x, int64_t rows);
Tensor sum(const Tensor& x, int64_t rows);
Tensor saving_input(const Tensor& x);   // SiLU, GELU
Tensor saving_output(const Tensor& x);  // ReLU, tanh, rsqrt
Tensor dropout(const Tensor& x, double probability);
Tensor softmax(const Tensor& x, DType dtype);
Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, int64_t rows);
Tensor cross_entropy(const Tensor& logits, int64_t classes);

// The product of [tokens, in] and [in, out]. Each of the backward pass's two products costs the same.
Product linear_product(const Engine& engine, int64_t tokens, int64_t in_width, int64_t out_width, DType dtype);
// `inner` is the length of the sums.
Tensor matmul(const Tensor& left, const Tensor& right, int64_t elements, int64_t inner);
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias, int64_t in_width, int64_t out_width);

// An output that selective checkpointing keeps: allocated in the first pass, and handed back in the second.
Tensor kept_result(Engine& engine, int64_t elements, DType dtype, const std::function<void()>& launch);

}  // namespace headroom::emulation
