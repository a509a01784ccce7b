// Predicted beside measured, after a run.
#pragma once

#include <string>
#include <vector>

#include "planner/advice/answer.h"
#include "run/launch/run_spec.h"
#include "support/json.h"

namespace headroom {

struct RunSummary {
  int64_t steps = 0;
  std::vector<RankReport> ranks;
  RankReport measured;  // the fullest GPU, and the host's total
  bool is_finished = true;
  std::string data_counts;           // as JSON text; empty without data
  std::vector<std::string> changes;  // These settings differ from those of the run that this one resumes.
  fs::path checkpoints;
  std::string outcome;  // It says what was saved, and where.
};

RankReport combine_reports(const std::vector<RankReport>& reports, const Cluster& cluster);

std::string format_summary(const Answer& answer, const RunSummary& summary);
OrderedJson summary_to_json(const Answer& answer, const RunSummary& summary);

}  // namespace headroom
