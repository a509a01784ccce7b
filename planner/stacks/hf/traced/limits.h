// Says what a trace cannot show of a job.
#pragma once

#include "planner/job/finding.h"
#include "planner/stacks/hf/behaviour.h"

namespace headroom::hf {

std::vector<Unmodelled> beyond_the_trace(const Job& job, const Strategy& strategy, const Behaviour& behaviour);

}  // namespace headroom::hf
