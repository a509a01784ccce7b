#pragma once

#include <vector>

#include "planner/advice/answer.h"

namespace headroom {

// The fastest plan with the user's choices set free. Failing that, the nearest jobs that have one: with the RAM that it
// needs, on the fewest GPUs, at the longest sequence, with LoRA, and with LOMO.
std::vector<Change> wider_changes(const Job& job, const Prediction& current, const Choices& choices);

}  // namespace headroom
