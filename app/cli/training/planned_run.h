// What `train` does once it has a plan: it either rehearses the run, or carries it out.
#pragma once

#include "app/question/question.h"
#include "run/launch/launcher.h"
#include "run/launch/prepared_data.h"
#include "run/launch/run_summary.h"

namespace headroom {

struct PlannedRun {
  const Flags& flags;
  const ModelSource& source;
  const Answer& answer;
  Launcher& launcher;
  RunSpec& spec;
};

// This is what a run that resumes has done so far.
struct EarlierRun {
  fs::path plan_file;  // It is empty for a new run.
  int64_t steps = 0;
};

// This is the check before queueing. It writes nothing, and fetches no weights.
RunSummary rehearse(const PlannedRun& run);

// Takes the output folder, runs the ranks, and finishes the model. It throws RunError where a rank fails.
RunSummary carry_out(const PlannedRun& run, const PreparedData& data, const EarlierRun& earlier);

}  // namespace headroom
