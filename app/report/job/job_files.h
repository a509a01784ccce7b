// --html and --trace, of `fit`, `check`, `plan` and `train`. Each function does nothing where neither was given.
#pragma once

#include "app/question/report_flags.h"
#include "planner/advice/answer.h"
#include "support/json.h"

namespace headroom {
struct Examination;
}

namespace headroom::report {

void write_job_files(const JobFiles& files, const Answer& answer);
// In the words of the user's own files. Where the job is not known well enough, says so and writes nothing.
void write_job_files(const JobFiles& files, const Examination& examination);
// After training. `summary` is summary_to_json's, and `metrics_file` may be empty or missing.
void write_job_files(const JobFiles& files, const Answer& answer, const fs::path& metrics_file,
                     const OrderedJson& summary);

}  // namespace headroom::report
