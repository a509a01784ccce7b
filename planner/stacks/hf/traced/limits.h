// Says what a trace cannot show of a job.
#pragma once

#include "planner/job/finding.h"
#include "planner/stacks/hf/behaviour.h"

namespace headroom::hf {

std::vector<Unmodelled> beyond_the_trace(const Job& job, const Strategy& strategy, const Behaviour& behaviour);

// Adds an error where the job puts an adapter on a module that cannot take one.
void add_adapter_obstacle(const Model& model, const Strategy& strategy, std::vector<Finding>& found);

}  // namespace headroom::hf
