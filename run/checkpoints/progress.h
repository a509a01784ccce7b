#pragma once

#include <optional>
#include <string>

#include "support/json.h"

namespace headroom {

// The losses on the evaluation set.
struct Evaluations {
  std::string fingerprint;           // It identifies the held-out set, since losses on another cannot be compared.
  std::optional<double> first_loss;  // It was taken before the first update.
  std::optional<double> last_loss;
  std::optional<double> best_loss;
  int64_t best_step = 0;
};

// These figures tell a run that has diverged from one that is noisy. run/divergence.h has the rule.
struct LossTrend {
  std::optional<double> first_probe_loss;
  int64_t sequences = 0;  // So many have gone into the average.
  double average_loss = 0;
  std::optional<double> lowest_average_loss;
  bool has_diverged = false;
};

// Sample order and dropout follow from the seed and the step, so this is all the state that is not a tensor.
struct Progress {
  int64_t step = 0;
  int64_t applied_updates = 0;  // the steps that no overflow skipped
  double loss_scale = 1;
  int64_t steps_since_overflow = 0;
  std::optional<double> initial_loss_scale;  // It is empty where the loss was not scaled.
  std::optional<double> first_loss;
  std::optional<double> last_loss;
  Evaluations evaluations;
  LossTrend trend;
};

// The keys are those of checkpoint.json, in docs/reference.md.
OrderedJson progress_to_json(const Progress& progress);
Progress read_progress(const JsonFields& fields);

}  // namespace headroom
