#include "run/launch/trackers.h"

#include <fmt/format.h>

#include <algorithm>

#include "data/unicode.h"
#include "run/launch/resumption.h"
#include "run/launch/step_log.h"
#include "support/checksum.h"
#include "support/console.h"
#include "support/errors.h"
#include "support/json.h"
#include "support/units.h"

namespace headroom {

std::span<const EmbeddedFile> run_scripts();

std::vector<Tracker> parse_trackers(const std::string& list) {
  std::vector<Tracker> trackers;
  if (lowercase(list) == "none") return trackers;
  for (const std::string_view name : split(list, ',')) {
    const auto tracker = parse_name<Tracker>(name, "--report-to");
    if (std::ranges::count(trackers, tracker) == 0) trackers.push_back(tracker);
  }
  return trackers;
}

void check_trackers_are_installed(const std::vector<Tracker>& trackers) {
  for (const Tracker tracker : trackers) {
    PythonProcess process(run_scripts().front(), {name_of(tracker)}, "--report-to");
    process.read_to_end(/*most_seconds=*/60);
    if (const std::string advice = process.finish(); !advice.empty())
      throw InputError(fmt::format("--report-to: {} is not installed; {}", name_of(tracker), advice));
  }
}

// The settings hold no path, since a tracker's pages are often shared.
Trackers::Trackers(const std::vector<Tracker>& trackers, const RunSpec& spec, int64_t first_step) {
  if (trackers.empty()) return;
  // A tracker may start before the ranks do, and would then report the updates that they are about to take again.
  drop_metrics_after(spec.paths.metrics, first_step);
  const Strategy& strategy = spec.strategy;
  const fs::path folder = spec.paths.metrics.parent_path();
  const Json run = {{"folder", folder.string()},
                    {"metrics", spec.paths.metrics.string()},
                    {"name", folder.filename().string()},
                    {"id", checksum_of(folder.string() + spec.identity.at(kStartedKey))},
                    {"first_step", first_step},
                    {"settings",
                     {{"family", spec.job.model->family},
                      {"objective", name_of(strategy.objective)},
                      {"tuning", name_of(strategy.tuning)},
                      {"optimizer", name_of(strategy.optimizer)},
                      {"precision", name_of(strategy.precision)},
                      {"gpus", spec.job.cluster.gpus},
                      {"seq_len", spec.job.workload.seq_len},
                      {"global_batch", spec.job.workload.global_batch},
                      {"lr", spec.hyperparameters.lr},
                      {"steps", spec.hyperparameters.steps}}}};
  for (const Tracker tracker : trackers) {
    const std::vector arguments = {name_of(tracker), run.dump(-1, ' ', true, Json::error_handler_t::replace)};
    processes_.emplace_back(tracker, std::make_unique<PythonProcess>(run_scripts().front(), arguments, "--report-to"));
  }
}

void Trackers::finish() {
  const double patience_seconds =
      parse_number(environment_variable("HEADROOM_TRACKER_SECONDS").value_or(""), 0.0, 60.0).value_or(30);
  const double deadline = unix_seconds() + patience_seconds;
  for (auto& [tracker, process] : processes_) process->end_input();
  for (auto& [tracker, process] : std::exchange(processes_, {})) {
    const std::string output = process->read_to_end(std::max(0.1, deadline - unix_seconds()));
    const std::string_view said = trim(output).substr(trim(output).rfind('\n') + 1);
    if (said == "done") continue;
    note(fmt::format("{} may lack some updates, which metrics.jsonl has: {}", name_of(tracker),
                     said.empty() ? "it did not answer in time" : escape_unprintable(said.substr(0, 300))));
  }
}

}  // namespace headroom
