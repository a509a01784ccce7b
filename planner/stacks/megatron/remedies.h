#pragma once

#include "planner/job/finding.h"
#include "planner/search/remedy.h"

namespace headroom::megatron {

// They refer to the job, which must outlive them.
std::vector<Remedy> remedies(const Job& job, const Prediction& current);
void add_findings(const Job& job, const Prediction& prediction, std::vector<Finding>& findings);

}  // namespace headroom::megatron
