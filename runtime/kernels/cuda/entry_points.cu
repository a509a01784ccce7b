// NVRTC compiles this file, which makes a __global__ function of each kernel in each type.
#include "runtime/kernels/cuda/activation.h"
#include "runtime/kernels/cuda/adamw.h"
#include "runtime/kernels/cuda/cross_entropy.h"
#include "runtime/kernels/cuda/norm.h"
#include "runtime/kernels/cuda/rope.h"
#include "runtime/kernels/cuda/square_sums.h"

namespace headroom::cuda {

template <typename Kernel>
__global__ void __launch_bounds__(kMostBlockThreads) entry_point(const Kernel kernel) {
  kernel.run();
}

#define IN_EACH_TYPE(Kernel)                           \
  template __global__ void entry_point(Kernel<float>); \
  template __global__ void entry_point(Kernel<Bf16>);  \
  template __global__ void entry_point(Kernel<Fp16>)

IN_EACH_TYPE(ActivationForward);
IN_EACH_TYPE(ActivationBackward);
IN_EACH_TYPE(AdamW);
IN_EACH_TYPE(CrossEntropy);
IN_EACH_TYPE(NormForward);
IN_EACH_TYPE(NormBackward);
IN_EACH_TYPE(Rope);
template __global__ void entry_point(ColumnSums);
template __global__ void entry_point(SquareSums);

}  // namespace headroom::cuda
