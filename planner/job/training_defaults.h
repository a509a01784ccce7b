// The batch and the learning rate where the user gives none. Neither follows the hardware, so the result does not.
#pragma once

#include "planner/job/job.h"

namespace headroom {

struct TrainingDefaults {
  // `sequences` is the size of the data, or INT64_MAX where that is not known.
  int64_t (*global_batch)(int64_t sequences);
  double (*learning_rate)(const Strategy& strategy, bool from_scratch);
};

// Those of `headroom train`, with which a run learns from a few dozen samples or from millions.
extern const TrainingDefaults native_defaults;
// Those of a job that transformers' Trainer or another framework will run.
extern const TrainingDefaults trainer_defaults;

}  // namespace headroom
