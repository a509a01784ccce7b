#pragma once

#include "planner/job/finding.h"
#include "planner/search/prediction.h"

namespace headroom::native {

// Names what fills a device that runs out of memory.
void add_findings(const Job& job, const Prediction& prediction, std::vector<Finding>& findings);

}  // namespace headroom::native
