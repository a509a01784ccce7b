#pragma once

#include "planner/search/prediction.h"

namespace headroom {

// The least that the training state alone needs.
struct Floor {
  int64_t parameters = 0;
  int64_t gpu_bytes = 0;
  int64_t host_bytes = 0;          // It counts one node.
  std::optional<Verdict> verdict;  // It is a failure, or empty.
};

// Simulates a Llama with so many parameters, in place of the model that `job` lacks.
Floor floor_of(int64_t parameters, Job job, const Strategy& strategy);

}  // namespace headroom
