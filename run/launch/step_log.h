#pragma once

#include <fstream>
#include <optional>

#include "support/files.h"
#include "support/progress.h"

namespace headroom {

// These are means over an update's pairs. A reward is beta times the log of the model's probability over the
// reference's.
struct Rewards {
  double chosen = 0;
  double rejected = 0;
  double accuracy = 0;
};

struct StepRecord {
  int64_t step = 0;  // It counts from 1.
  double loss = 0;
  double grad_norm = 0;  // It is taken before clipping.
  double lr = 0;
  int64_t tokens = 0;
  double seconds = 0;
  std::optional<double> eval_loss;
  std::optional<double> eval_loss_before;  // Only the first update has this.
  std::optional<double> loss_scale;
  bool is_skipped = false;  // The gradients overflowed.
  std::optional<Rewards> rewards;
};

// A resumed run takes the updates after its checkpoint again.
void drop_metrics_after(const fs::path& metrics_file, int64_t finished_steps);

// Rank 0's record of a run: metrics.jsonl, if it has a path, and the progress bar.
class StepLog {
 public:
  // Lines after `finished_steps` are from updates that were lost, and are dropped.
  StepLog(fs::path metrics_file, int64_t finished_steps, int64_t total_steps);

  void add(const StepRecord& record, int64_t device_peak_bytes);
  // So that no checkpoint is ahead of its lines.
  void sync() const;

 private:
  fs::path metrics_file_;
  std::ofstream metrics_;
  int64_t finished_before_;
  int64_t total_steps_;
  double elapsed_seconds_ = 0;
  ProgressLine progress_;
};

}  // namespace headroom
