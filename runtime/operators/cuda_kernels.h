// Our CUDA kernels, on tensors. Only the cpu device runs them, on the host, and only under HEADROOM_CPU_KERNELS=cuda.
#pragma once

#include "runtime/operators/cpu_values.h"
#include "runtime/operators/operators.h"

namespace headroom::cuda {

inline bool takes(const at::Tensor& tensor) { return tensor.is_cpu() && cpu::runs_cuda_source(); }

Tensors run_norm_forward(const OperatorCall& call);
Tensors run_norm_backward(const OperatorCall& call);
Tensors run_activation_forward(const OperatorCall& call);
Tensors run_activation_backward(const OperatorCall& call);
at::Tensor run_rope(const OperatorCall& call, const at::Tensor& value, int direction);
void run_cross_entropy(const at::Tensor& logits, const at::Tensor& labels, const at::Tensor& weights,
                       const at::Tensor& losses);
at::Tensor run_square_sums(const at::Tensor& values);
// `state` is the master, the two moments and the gradients. `weights` may be undefined.
void run_adamw(const AdamWFactors& factors, const Tensors& state, const at::Tensor& weights);

}  // namespace headroom::cuda
