#pragma once

#include <optional>

#include "planner/job/job.h"

namespace headroom {

// Holds the user's choices for the adapters. Each stack has its own defaults for the rest.
struct LoraChoices {
  std::optional<int64_t> rank;
  std::optional<double> alpha;
  double dropout = 0;
  std::string targets;
  std::string saved_modules;
};

// The parts of a strategy that the user fixed. `fit` takes defaults for the rest, and `plan` searches them.
struct Choices : GivenOptions {
  std::optional<Precision> precision;
  std::optional<Sharding> sharding;
  std::optional<Offload> offload;
  std::optional<int64_t> checkpointed_layers;
  std::optional<Attention> attention;
  std::optional<Loss> loss;
  std::optional<int64_t> loss_chunk_tokens;
  std::optional<int64_t> micro_batch;
  std::optional<int64_t> grad_accum;
  std::optional<int64_t> prefetch_depth;
  std::optional<int64_t> tile_tokens;
  std::optional<int64_t> drive_layers;
  LoraChoices lora;
  OffloadedLayers partial_offload;
  std::optional<int64_t> shard_ranks;  // It is searched along with the sharding.
  std::optional<int64_t> tensor_ranks;
  std::optional<int64_t> pipeline_stages;
  std::vector<int64_t> stage_layers;     // empty leaves them to be balanced
  KernelSet kernels = KernelSet::all();  // Those that the device lacks are left out.
  std::optional<DType> host_gradient_dtype;
  // Otherwise a search takes the precision that --bf16 or --fp16 comes to under each sharding.
  bool keeps_precision = false;
  bool offloads_activations = true;  // A search may turn to it. Not every framework has the option.
  std::vector<Sharding> shardings;   // If there are any, a search tries only these.

  Degrees degrees() const { return {tensor_ranks.value_or(1), pipeline_stages.value_or(1)}; }
};

// A choice that a stack does not have.
struct UnsupportedOption {
  const char* flag;
  std::string value;
};

// Stanford Alpaca's. It does not follow the hardware, so neither does the result of training.
inline constexpr int64_t kDefaultGlobalBatch = 128;

// Trainer's per_device_train_batch_size.
inline constexpr int64_t kTrainerMicroBatch = 8;

// LOMO keeps no gradients to add to.
bool forbids_accumulation(const Choices& choices);

// Returns the native stack's precision where --precision is not given.
Precision native_precision(const Cluster& cluster, Optimizer optimizer);

// The global batch where --global-batch is not given. `usual` is the stack's, where neither factor is given either.
int64_t implied_global_batch(const Choices& choices, int64_t gpus, int64_t usual);

// The most samples that any rank gets in one update. They need not divide evenly.
int64_t samples_per_rank(const Job& job, const Degrees& degrees);

// Choices that leave nothing open.
Choices choices_of(const Strategy& strategy);
Choices with_degrees(Choices choices, const Degrees& degrees);
Strategy with_micro_batch(const Job& job, Strategy strategy, int64_t micro_batch);

}  // namespace headroom
