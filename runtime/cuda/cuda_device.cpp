// Each lane of the device has a stream, and an event is a CUDA event once its lane's thread has recorded it.
#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>
#include <torch/headeronly/version.h>

#include <algorithm>

#include "hw_profiles/this_machine.h"
#include "run/launch/libtorch.h"
#include "runtime/cuda/nccl_collectives.h"
#include "runtime/devices/device.h"
#include "support/errors.h"
#include "support/units.h"

namespace headroom {
namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;

constexpr auto kAllPools = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);

// The allocator counts a request in full against its limit, even where the large pages at both its ends, or a small
// one, are already mapped.
constexpr int64_t kLimitSlackBytes = (20 + 20 + 2) * kMiB;

// To test several ranks on one card, which NCCL refuses.
bool shares_one_gpu() { return environment_variable("HEADROOM_SHARE_ONE_GPU").has_value(); }

struct CardMemory {
  size_t free_bytes = 0;
  size_t total_bytes = 0;
};

CardMemory card_memory() {
  CardMemory memory;
  C10_CUDA_CHECK(cudaMemGetInfo(&memory.free_bytes, &memory.total_bytes));
  return memory;
}

// A CUDA that is too new for the card or the driver sees no card, and cannot say what it was built for.
void check_can_run_on(int index) {
  constexpr const char* kThen = "`, and then `headroom build-runtime` (see docs/quick-start.md)";
  if (index >= c10::cuda::device_count()) {
    throw RunError(c10::str("LibTorch cannot use this GPU. Its CUDA ", CUDART_VERSION / 1000,
                            " may be too new for the card or the driver; if so, run `",
                            pytorch_install_command(/*compute_capability=*/70), kThen));
  }
  const std::vector<InstalledGpu> cards = installed_gpus();
  const int capability = index < std::ssize(cards) ? cards[static_cast<size_t>(index)].compute_capability : 0;
  if (capability > 0 && !has_kernels_for(capability, at::detail::getCUDAHooks().showConfig())) {
    throw RunError(c10::str("PyTorch ", TORCH_VERSION, " has no kernels for this card, of compute capability ",
                            capability / 10, ".", capability % 10, "; run `", pytorch_install_command(capability),
                            kThen));
  }
}

class CudaDevice final : public Device {
 public:
  CudaDevice(int64_t limit_bytes, c10::DeviceIndex index) : index_(index) {
    at::globalContext().lazyInitDevice(at::kCUDA);
    c10::cuda::set_device(index_);
    const double share =
        static_cast<double>(limit_bytes + kLimitSlackBytes) / static_cast<double>(card_memory().total_bytes);
    allocator::setMemoryFraction(std::min(share, 1.0), index_);
    for (const Lane lane : all_of<Lane>())
      streams_.push_back(c10::cuda::getStreamFromPool(/*isHighPriority=*/lane == Lane::network, index_));
  }

  void enter(Lane lane) override {
    c10::cuda::set_device(index_);
    c10::cuda::setCurrentCUDAStream(stream_of(lane));
  }

  Marker mark(Lane lane) override {
    if (runs_on_host(lane)) return nullptr;
    cudaEvent_t event = nullptr;
    C10_CUDA_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | cudaEventBlockingSync));
    Marker marker(event, cudaEventDestroy);
    C10_CUDA_CHECK(cudaEventRecord(event, stream_of(lane)));
    return marker;
  }

  void await(Lane lane, const Marker& marker) override {
    auto* const event = static_cast<cudaEvent_t>(marker.get());
    C10_CUDA_CHECK(runs_on_host(lane) ? cudaEventSynchronize(event) : cudaStreamWaitEvent(stream_of(lane), event));
  }

  at::Tensor allocate(int64_t bytes, Place place) override {
    const at::TensorOptions options(at::kByte);
    if (place == Place::device) return at::empty({bytes}, options.device(at::kCUDA, index_));
    if (place == Place::host) return at::empty({bytes}, options);
    // PyTorch's pinned allocator would round up to a power of two.
    void* data = nullptr;
    C10_CUDA_CHECK(cudaHostAlloc(&data, static_cast<size_t>(bytes), cudaHostAllocDefault));
    return at::from_blob(data, {bytes}, [](void* pinned) { cudaFreeHost(pinned); }, options);
  }

  bool is_in(const at::Tensor& tensor, Place place) const override {
    return tensor.is_cuda() == (place == Place::device);
  }

  int64_t take_peak_bytes() override {
    const auto statistics = allocator::getDeviceStats(index_);
    peak_reserved_bytes_ = std::max(peak_reserved_bytes_, statistics.reserved_bytes[kAllPools].peak);
    allocator::resetPeakStats(index_);
    return statistics.allocated_bytes[kAllPools].peak;
  }

  int64_t peak_reserved_bytes() const override { return peak_reserved_bytes_; }

  int64_t overhead_bytes() const override {
    const CardMemory memory = card_memory();
    return static_cast<int64_t>(memory.total_bytes - memory.free_bytes) -
           allocator::getDeviceStats(index_).reserved_bytes[kAllPools].current;
  }

  std::unique_ptr<Collectives> connect(const Rendezvous& rendezvous) override {
    return shares_one_gpu() ? connect_gloo(rendezvous) : connect_nccl(rendezvous, {at::kCUDA, index_});
  }

 private:
  c10::cuda::CUDAStream stream_of(Lane lane) const { return streams_[static_cast<size_t>(lane)]; }

  c10::DeviceIndex index_;
  std::vector<c10::cuda::CUDAStream> streams_;
  int64_t peak_reserved_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Device> make_cuda_device(int64_t limit_bytes, int index, bool is_deterministic) {
  at::globalContext().setDeterministicAlgorithms(is_deterministic, /*warn_only=*/false);
  at::globalContext().setDeterministicFillUninitializedMemory(false);
  // Slurm may show each rank only its own GPU.
  if ((c10::cuda::device_count() == 1 && environment_variable("SLURM_PROCID")) || shares_one_gpu()) index = 0;
  check_can_run_on(index);
  return std::make_unique<CudaDevice>(limit_bytes, static_cast<c10::DeviceIndex>(index));
}

}  // namespace headroom
