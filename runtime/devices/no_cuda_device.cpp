// Stands in for runtime/cuda/ in a program that is linked without CUDA's libraries.
#include "runtime/devices/device.h"

namespace headroom {

std::unique_ptr<Device> make_cuda_device(int64_t /*limit_bytes*/, int /*index*/, bool /*is_deterministic*/) {
  throw RunError("this runtime was built against a LibTorch without CUDA; see docs/installing.md");
}

}  // namespace headroom
