// Stands in for runtime/cuda/ in a program that is linked without CUDA's libraries.
#include "runtime/devices/device.h"
#include "runtime/kernels/compiler.h"
#include "runtime/kernels/launch.h"
#include "support/errors.h"

namespace headroom {

namespace {

constexpr const char* kNoCuda = "this runtime was built against a LibTorch without CUDA; see docs/quick-start.md";

}  // namespace

std::unique_ptr<Device> make_cuda_device(int64_t /*limit_bytes*/, int /*index*/, bool /*is_deterministic*/) {
  throw RunError(kNoCuda);
}

void cuda::launch_on_card(const Launch& /*launch*/) { throw RunError(kNoCuda); }

cuda::CompiledKernels cuda::compile_kernels(int /*compute_capability*/) { throw RunError(kNoCuda); }

}  // namespace headroom
