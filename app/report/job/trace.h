#pragma once

#include "app/report/job/history.h"
#include "planner/advice/answer.h"

namespace headroom::report {

// One predicted update in the Trace Event Format, which Perfetto reads: a thread for each lane, and memory by kind.
std::string format_trace(const Answer& answer, const JobHistory& history);

}  // namespace headroom::report
