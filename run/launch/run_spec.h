// Declares the messages between the launcher and the ranks. Their format is not stable.
#pragma once

#include <optional>
#include <string>

#include "planner/simulator/memory.h"
#include "run/checkpoints/manifest.h"
#include "support/files.h"

namespace headroom {

enum class LrSchedule : uint8_t { constant, linear, cosine };
constexpr auto names_of(LrSchedule /*tag*/) { return spellings("constant", "linear", "cosine"); }

// The defaults are those of transformers' Trainer.
struct Hyperparameters {
  int64_t steps = 0;
  int64_t warmup_steps = 0;
  int64_t eval_every_steps = 0;  // 0: only at the end
  LrSchedule lr_schedule = LrSchedule::linear;
  double lr = 0;  // planner/job/training_defaults.h has its default.
  double weight_decay = 0;
  double adam_beta1 = 0.9;
  double adam_beta2 = 0.999;
  double adam_eps = 1e-8;
  double max_grad_norm = 1;  // 0: no clipping
  uint64_t seed = 42;
  bool shuffles = true;
  double dpo_beta = 0.1;               // This is TRL's default.
  double initial_loss_scale = 65'536;  // Only fp16 uses it.
  int64_t save_every_steps = 500;
  int64_t kept_checkpoints = 2;  // Trainer keeps them all
};

// An empty path is one that this run does without.
struct RunPaths {
  fs::path weights;  // Where it is empty, the weights start at random.
  fs::path train_tokens;
  fs::path eval_tokens;
  fs::path metrics;
  fs::path saved_weights;
  fs::path checkpoints;
  fs::path record;      // It is written once the saved weights are whole.
  fs::path companions;  // all of the model's folder but its weights, for each checkpoint to carry
  fs::path shortfall;   // A rank that runs out of memory before the first update writes the bytes in use here.
  fs::path first_adapter;
  fs::path drive;  // This is the folder for offloaded state.
};

struct RunSpec {
  Job job;  // A rank learns only as much of the cluster as shapes its schedule.
  Strategy strategy;
  std::string model_config;
  int64_t allocator_limit_bytes = 0;
  Hyperparameters hyperparameters;
  RunPaths paths;
  RunIdentity identity;
  std::string weights_stamps;  // They are file_stamps of the files that the identity was taken from.
  std::string eval_fingerprint;
  double deadline_unix_seconds = 0;  // 0: none
  double hang_seconds = 600;         // A rank may be silent, or in one step, for this long.
  bool merges = false;               // LoRA's adapters into the weights, at the end
  bool only_opens_device = false;    // It shows that LibTorch can use the device, before weights are fetched.
};

std::string encode_run_spec(const RunSpec& spec);
RunSpec decode_run_spec(const std::string& bytes);

// Holds one rank's measurements. A figure that the device cannot give is 0.
struct RankReport {
  BytesByPhase gpu_peak_bytes;
  int64_t gpu_reserved_bytes = 0;
  int64_t gpu_overhead_bytes = 0;
  int64_t host_peak_bytes = 0;
  int64_t host_growth_bytes = 0;  // It counts from when the process was ready to load.
  double step_seconds = 0;        // This is the median.
  double load_seconds = 0;
  Progress progress;    // It has fewer steps than were asked for if the run was stopped.
  std::string failure;  // Why the ranks together gave up, and what to do about it. It is empty if they did not.
};

std::string encode_report(const RankReport& report);
RankReport decode_report(const std::string& bytes);

double unix_seconds();

}  // namespace headroom
