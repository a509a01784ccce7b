// Tensors as the kernels in runtime/kernels take them. An undefined one becomes null.
#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/kernels/cpu/cpu_kernels.h"

namespace headroom {

inline bool takes_own_kernels(const at::Tensor& tensor) {
  return tensor.is_cpu() && cpu::level() != cpu::Level::libtorch;
}

inline float* floats_of(const at::Tensor& tensor) { return tensor.defined() ? tensor.data_ptr<float>() : nullptr; }

inline cpu::Values values_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const DType narrow = tensor.scalar_type() == at::kHalf ? DType::fp16 : DType::bf16;
  return {tensor.data_ptr(), tensor.scalar_type() == at::kFloat ? DType::fp32 : narrow};
}

}  // namespace headroom
