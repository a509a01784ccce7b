#pragma once

#include "planner/job/finding.h"
#include "planner/search/prediction.h"

namespace headroom::hf {

// Names what these versions of the libraries lack, or do in a way that the user may not expect.
void add_findings(const Job& job, const Prediction& prediction, std::vector<Finding>& findings);

}  // namespace headroom::hf
