// Simulates the remedies that a stack lists for a job, to learn what each mistake costs and what would fit.
#pragma once

#include "planner/advice/answer.h"

namespace headroom {

struct Advice {
  std::vector<Finding> findings;
  std::vector<Change> changes;  // There are some only where the job runs out of memory.
};

// Names what wastes memory or time. With `seeks_room`, where the job does not fit, it tries each change alone, and if
// none is enough, the fewest together.
Advice advise(const Job& job, const Prediction& current, bool seeks_room);

}  // namespace headroom
