// GPUs, hosts and links. Each figure in gpus/ and links/ has its source beside it.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "support/embedded.h"
#include "support/json.h"

namespace headroom {

struct Link {
  std::string name;
  double bytes_per_second = 0;  // This is the rate in one direction.
  double latency_seconds = 0;   // One hop takes this long.
};

// How near kernels come to a card's peak rates. docs/predictions.md says where the defaults come from.
struct KernelRates {
  double tensor_efficiency = 0.75;
  double fp32_efficiency = 0.8;
  double attention_efficiency = 0.45;  // It is a share of the peak rate for the type.
  double memory_efficiency = 0.8;
  double launch_seconds = 3e-6;
  double collective_share = 0.2;  // A collective takes this share of the processor from the arithmetic.
};

// Work whose time follows from its bytes. A collective's curve is for each of the ranks - 1 hops, and one rank's share.
enum class Transfer : uint8_t {
  all_gather,
  reduce_scatter,
  all_reduce,
  to_device,
  to_host,
  update,
  host_update,
  host_pass,
};
constexpr auto names_of(Transfer /*tag*/) {
  return spellings("all_gather", "reduce_scatter", "all_reduce", "to_device", "to_host", "update", "host_update",
                   "host_pass");
}
constexpr bool is_collective(Transfer transfer) { return transfer <= Transfer::all_reduce; }

struct Curve {
  double latency_seconds = 0;
  double tensor_seconds = 0;    // for each tensor
  double bytes_per_second = 0;  // 0: not measured

  bool is_measured() const { return bytes_per_second > 0; }
  double seconds(double bytes, double tensors) const {
    return latency_seconds + (tensors * tensor_seconds) + (bytes / bytes_per_second);
  }
};

// Holds the rates that `headroom calibrate` measured on one rank while all ranks were working.
struct Calibration {
  int64_t ranks = 0;    // 0: never calibrated
  int64_t threads = 0;  // Each rank had so many.
  std::string link;     // The collectives crossed this link.
  EnumMap<Transfer, Curve> curves;
};

struct GpuProfile {
  std::string name;
  std::vector<std::string> driver_names;  // words in the name that the driver reports
  int compute_capability = 0;             // 80 is 8.0; 0 is the cpu device
  int64_t capacity_bytes = 0;             // This is what PyTorch sees.
  int64_t context_bytes = 0;              // CUDA holds these outside PyTorch's allocator.
  double fp32_flops_per_second = 0;
  double tensor_flops_per_second = 0;  // dense, 16-bit
  double memory_bytes_per_second = 0;
  Link link;  // It joins the GPUs of a node.
  Link host_link;
  std::string usual_network = "100gbit";  // The nodes that the card is sold in have this network.
  bool has_published_speeds = false;      // Predictions for the card were checked against published runs.
  bool shares_host_memory = false;        // The capacity is then that of the whole machine.
  std::string why_not_trainable;          // It is empty where headroom's own runtime can train.
  KernelRates kernels;
  Calibration calibration;

  bool has_bf16() const { return compute_capability >= 80; }
  bool has_flash_attention() const { return compute_capability >= 80; }
};

struct HostProfile {
  double memory_bytes_per_second = 0;  // shared by a node's ranks
  double rank_bytes_per_second = 0;    // the most that one rank reaches
  int64_t process_bytes = 0;           // One rank takes this before it holds any tensor.
};

// Returns the built-in cards that a name such as "4090", "a100-80g" or "Tesla T4" could be.
std::vector<std::string> cards_meant_by(const std::string& typed);
// A built-in name, or the path of a profile.
GpuProfile find_gpu(const std::string& name);
Link find_link(const std::string& name, const std::string& origin);

// The text of a file that `find_gpu` or `find_cpu` reads back.
std::string format_profile(const GpuProfile& profile);

std::span<const EmbeddedFile> gpu_profiles();
std::span<const EmbeddedFile> link_profiles();

// Returns the memory that NCCL and its buffers take from each GPU of a job that has several.
int64_t collective_library_bytes(const GpuProfile& gpu);
HostProfile gpu_server_host();

// The cpu device: each rank is a process with this many cores, or with part of one.
GpuProfile cpu_rank_profile(double cores);
GpuProfile find_cpu(const std::string& path, double cores);
HostProfile cpu_host(int64_t threads_per_rank);

}  // namespace headroom
