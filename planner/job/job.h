// The question (a Job) and one way to run it (a Strategy).
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "hw_profiles/profiles.h"
#include "models/adapters.h"
#include "planner/job/kernels.h"
#include "planner/job/stack_traits.h"
#include "support/dtype.h"

namespace headroom {

// With the limits on a model's sizes, these keep every count of bytes within 64 bits.
inline constexpr int64_t kLongestSequence = 1'048'576;
inline constexpr int64_t kMostMicroBatchTokens = 16'777'216;
inline constexpr int64_t kLargestBatch = 1'048'576;
inline constexpr int64_t kMostGpus = 65'536;
inline constexpr int64_t kMostGpusPerNode = 128;
inline constexpr int64_t kMostStages = 128;

inline constexpr int64_t kUsualGpusPerNode = 8;

// `dry` is planned exactly as `cuda` is.
enum class DeviceKind : uint8_t { cuda, cpu, dry };
constexpr auto names_of(DeviceKind /*tag*/) { return spellings("cuda", "cpu", "dry"); }

// Where a node can keep offloaded state that its RAM cannot hold. Its ranks share it.
struct Drive {
  int64_t capacity_bytes = 0;
  double bytes_per_second = 0;
};

// A PCIe 4 NVMe drive reads about 7 GB/s, and writes less than half of that once its cache is full.
inline constexpr double kUsualDriveBytesPerSecond = 3e9;

struct Cluster {
  DeviceKind device = DeviceKind::cuda;
  GpuProfile gpu;  // its capacity is the job's limit, after --gpu-memory
  HostProfile host;
  Link network;  // It joins the nodes.
  int64_t gpus = 1;
  int64_t nodes = 1;
  int64_t threads_per_rank = 1;
  int64_t card_bytes = INT64_MAX;         // the capacity before --gpu-memory
  std::optional<int64_t> host_ram_bytes;  // It counts one node. Where it is unknown, the host is not judged.
  // So much of a GPU is to stay free. The default is the prediction's own error.
  std::optional<int64_t> margin_bytes;
  bool runs_cuda_source = false;  // The cpu device is to run the source of our CUDA kernels.
  KernelSet rejected_kernels;     // These failed their check on this card, or were slower than another.
  std::optional<Drive> drive;

  bool is_cpu() const { return device == DeviceKind::cpu; }
  KernelSet usable_kernels() const;
  int64_t gpus_per_node() const { return gpus / nodes; }
};

struct Workload {
  int64_t seq_len = 0;
  int64_t global_batch = 0;
  bool saves = true;
  bool clips = true;                 // Clipping needs the gradients' norm, for which LOMO takes a pass of its own.
  int64_t samples_per_sequence = 1;  // Packing puts up to so many samples in one sequence.
  bool is_deterministic = false;     // cuda then takes kernels that add in a fixed order, and need more room
};

struct Job {
  std::shared_ptr<const Model> model;
  Workload workload;
  Cluster cluster;
};

enum class Precision : uint8_t { fp32, mixed_bf16, mixed_fp16, amp_bf16, amp_fp16, pure_bf16, pure_fp16 };
constexpr auto names_of(Precision /*tag*/) {
  return spellings("fp32", "mixed-bf16", "mixed-fp16", "amp-bf16", "amp-fp16", "pure-bf16", "pure-fp16");
}
constexpr bool is_mixed(Precision precision) {
  return precision == Precision::mixed_bf16 || precision == Precision::mixed_fp16;
}
constexpr bool is_amp(Precision precision) {
  return precision == Precision::amp_bf16 || precision == Precision::amp_fp16;
}
constexpr bool is_pure(Precision precision) { return precision >= Precision::pure_bf16; }
constexpr DType dtype_of(Precision precision) {
  constexpr std::array kTypes = {DType::fp32, DType::bf16, DType::fp16, DType::bf16,
                                 DType::fp16, DType::bf16, DType::fp16};
  return kTypes.at(static_cast<size_t>(precision));
}

enum class Sharding : uint8_t { none, ddp, zero1, zero2, zero3, fsdp_full, fsdp_grad_op, fsdp_hybrid };
constexpr auto names_of(Sharding /*tag*/) {
  return spellings("none", "ddp", "zero1", "zero2", "zero3", "fsdp-full", "fsdp-grad-op", "fsdp-hybrid");
}
constexpr bool is_zero(Sharding sharding) { return sharding >= Sharding::zero1 && sharding <= Sharding::zero3; }
constexpr bool is_fsdp(Sharding sharding) { return sharding >= Sharding::fsdp_full; }
// 1 shards the optimizer's state, 2 the gradients too, and 3 the weights too.
constexpr int zero_stage(Sharding sharding) {
  constexpr std::array kStages = {0, 0, 1, 2, 3, 3, 2, 3};
  return kStages.at(static_cast<size_t>(sharding));
}

struct Offload {
  bool optimizer = false;
  bool params = false;
  bool activations = false;

  bool operator==(const Offload&) const = default;
};
inline constexpr Offload kOptimizerOffload{.optimizer = true};
std::vector<std::string> names_in(const Offload& offload);
std::string name_of(const Offload& offload);
Offload parse_offload(std::string_view list, std::string_view origin);

// How many layers have each kind of state offloaded. Where all layers do, the embedding and the head do too.
struct OffloadedLayers {
  int64_t optimizer = 0;
  int64_t params = 0;
  int64_t activations = 0;

  bool operator==(const OffloadedLayers&) const = default;
};

enum class Tuning : uint8_t { full, lora, qlora };
constexpr auto names_of(Tuning /*tag*/) { return spellings("full", "lora", "qlora"); }

enum class Optimizer : uint8_t { adamw, adamw_8bit, adamw_4bit, paged_adamw, adafactor, sgd, lomo, adalomo };
constexpr auto names_of(Optimizer /*tag*/) {
  return spellings("adamw", "adamw-8bit", "adamw-4bit", "paged-adamw", "adafactor", "sgd", "lomo", "adalomo");
}

enum class Objective : uint8_t { sft, dpo, kto, orpo, reward, grpo };
constexpr auto names_of(Objective /*tag*/) { return spellings("sft", "dpo", "kto", "orpo", "reward", "grpo"); }

enum class Attention : uint8_t { eager, sdpa, flash };
constexpr auto names_of(Attention /*tag*/) { return spellings("eager", "sdpa", "flash"); }

enum class Loss : uint8_t { plain, chunked, fused };
constexpr auto names_of(Loss /*tag*/) { return spellings("plain", "chunked", "fused"); }

// A chunk adds the head's gradient to memory (8 bytes a weight) for 6 FLOPs a weight a token. On an H100, at 295 FLOPs
// a byte, the arithmetic outweighs that traffic from 400 tokens on.
inline constexpr int64_t kDefaultLossChunkTokens = 512;
// With our cross-entropy a 16-bit logit takes two bytes and not six, so a chunk can be long enough for that traffic to
// be a fifth of the arithmetic's time.
inline constexpr int64_t kFusedLossChunkTokens = 2048;

// The sizes of tile that a search tries. In the longer, adding a weight's gradient to memory takes a twentieth of the
// time of its arithmetic on an H100. The shorter is for the tightest fits.
inline constexpr std::array<int64_t, 2> kTileTokens = {8192, 2048};

// Model parallelism: so many GPUs share each layer, and the layers are dealt to so many stages.
struct Degrees {
  int64_t tensor = 1;
  int64_t pipeline = 1;

  int64_t ranks() const { return tensor * pipeline; }
  bool operator==(const Degrees&) const = default;
};

// The options that a search takes as given. They go whole from the user's choices into a strategy, and back.
struct GivenOptions {
  Stack stack = Stack::native;
  Tuning tuning = Tuning::full;
  Optimizer optimizer = Optimizer::adamw;
  Objective objective = Objective::sft;
  bool checkpointing_is_selective = false;  // A checkpoint keeps attention's output and every other product.
  Settings settings;

  bool operator==(const GivenOptions&) const = default;
};

// Takes a Strategy or Choices, since C++ has no designated initializer for a base.
template <typename Options>
Options with_given(const GivenOptions& given, Options options) {
  static_cast<GivenOptions&>(options) = given;
  return options;
}

struct Strategy : GivenOptions {
  Precision precision = Precision::fp32;
  Sharding sharding = Sharding::none;
  Offload offload;
  int64_t checkpointed_layers = 0;  // So many layers are checkpointed, in the order of layer_turns.
  Attention attention = Attention::sdpa;
  Loss loss = Loss::chunked;
  int64_t loss_chunk_tokens = kDefaultLossChunkTokens;
  int64_t micro_batch = 1;
  int64_t grad_accum = 1;
  int64_t prefetch_depth = 1;  // 1 overlaps a layer's transfers with its neighbour's arithmetic, for a second slot
  Lora lora;
  OffloadedLayers partial_offload;  // of the kinds in `offload`; 0 is all layers
  int64_t shard_ranks = 0;          // 0 leaves it to `sharding`
  Degrees degrees;
  std::vector<int64_t> stage_layers;  // empty without a pipeline
  KernelSet kernels;                  // It is empty on the stacks that we do not run.

  // The native stack runs both samples of a pair in one pass, and its batch sizes count pairs.
  int64_t samples_in_a_record() const;
  int64_t tile_tokens =
      0;  // A layer runs all but attention on this many tokens at a time. With 0 it takes all at once.
  int64_t drive_layers = 0;                 // So many of the offloaded layers keep their state on the drive.
  DType host_gradient_dtype = DType::fp32;  // The host sums an update's gradients in this type.
  bool updates_in_backward = false;         // No update needs the gradients' norm, so the host need not wait for it.

  int64_t usual_loss_chunk_tokens() const {
    return kernels.has(Kernel::cross_entropy) ? kFusedLossChunkTokens : kDefaultLossChunkTokens;
  }
  // Gradients that were computed in 16 bits lose little by being kept so, and AdamW's kernels read either type.
  bool can_narrow_host_gradients() const { return optimizer == Optimizer::adamw || optimizer == Optimizer::adamw_8bit; }
  DType usual_host_gradient_dtype() const {
    return is_mixed(precision) && can_narrow_host_gradients() ? DType::bf16 : DType::fp32;
  }
  DType compute_dtype() const { return dtype_of(precision); }
  bool operator==(const Strategy&) const = default;
};

// How many GPUs see different samples.
inline int64_t data_ranks(const Job& job, const Degrees& degrees) { return job.cluster.gpus / degrees.ranks(); }
// The ranks that share one copy of what is sharded.
int64_t shard_group(const Job& job, const Strategy& strategy);
OffloadedLayers offloaded_layers(const Model& model, const Strategy& strategy);
Strategy with_offloaded_layers(const Model& model, Strategy strategy, const OffloadedLayers& layers);
// Without a launcher, Trainer wraps the model in DataParallel, unless it is quantised. 1 in every other case.
int64_t nn_data_parallel_gpus(const Job& job, const Strategy& strategy);
std::string checkpointing_name(const Strategy& strategy, const Model& model);

}  // namespace headroom
