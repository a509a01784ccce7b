#pragma once

#include "app/report/job/history.h"
#include "app/report/page/document.h"
#include "planner/advice/answer.h"

namespace headroom::report {

// `about_the_run` follows the verdict, and is empty for a job that has not run.
Document job_page(const Answer& answer, const JobHistory& history, const std::vector<Part>& about_the_run);

}  // namespace headroom::report
