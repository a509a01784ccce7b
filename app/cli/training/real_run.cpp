#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "app/cli/training/planned_run.h"
#include "app/cli/training/trained_run.h"
#include "app/question/stored_run.h"
#include "app/question/training_flags.h"
#include "app/report/job/job_files.h"
#include "planner/job/plan_file.h"
#include "run/checkpoints/base_model.h"
#include "run/checkpoints/model_card.h"
#include "run/checkpoints/staged_run.h"
#include "run/launch/output_folder.h"
#include "run/launch/resumption.h"
#include "run/launch/trackers.h"
#include "support/checksum.h"
#include "support/console.h"
#include "support/errors.h"

namespace headroom {
namespace {

// Only rank 0 writes the run's identity down, so only it reads whole files for that.
void hash_inputs(const TrainFlags& train, RunSpec& spec) {
  if (fs::is_regular_file(train.data)) spec.identity[kDataFileKey] = checksum_of_file(train.data);
  if (spec.paths.weights.empty()) return;
  spec.weights_stamps = file_stamps(*spec.job.model, spec.paths.weights);
  if (spec.strategy.tuning != Tuning::full)
    spec.identity[kBaseWeightsKey] = checksum_of_weights(*spec.job.model, spec.paths.weights);
}

std::vector<std::string> name_changes(const fs::path& earlier_plan, const std::string& plan_text) {
  if (earlier_plan.empty()) return {};
  const Json before = read_json_file(earlier_plan);
  const Json after = parse_json(plan_text, kPlanFile);
  std::vector<std::string> changes;
  for (const ChangedFlag& change :
       changed_flags_between(flags_of_plan({before, earlier_plan.string()}), flags_of_plan({after, kPlanFile})))
    note("Changed from the run so far: " + changes.emplace_back(change.describe()));
  return changes;
}

void stage_model(const PlannedRun& run, const PreparedData& data, const std::string& plan_text) {
  const RunSpec& spec = run.spec;
  const fs::path companions = spec.paths.weights.empty() ? data.tokenizer_folder() : spec.paths.weights;
  model_folder_of(run.flags.train.output, spec)
      .stage(spec.model_config, public_name_of(run.source), companions.empty() ? run.source.folder : companions,
             spec.paths.weights);
  write_file_atomically(spec.paths.companions / kPlanFile, plan_text);
  data.write_chat_files(spec.paths.companions);
}

std::vector<RankReport> run_ranks(const PlannedRun& run, Trackers& trackers) {
  try {
    return run.launcher.run(run.spec);
  } catch (const RunError& error) {
    trackers.finish();
    throw RunError(with_resume_hint(error.what(), run.spec.paths.checkpoints));
  }
}

// The model is whole by now, so a failure here must not be taken for the run's.
void write_card_and_page(const PlannedRun& run, const RunSummary& summary, const PreparedData& data) {
  const TrainFlags& train = run.flags.train;
  const fs::path folder = train.output;
  try {
    if (!fs::exists(folder / kModelCardFile)) {
      const PublicName base = train.from_scratch ? PublicName() : public_name_of(run.source);
      write_file_atomically(folder / kModelCardFile,
                            model_card(run.spec, base, train.data, data.train().samples, summary.measured.progress));
    }
    report::write_job_files({.html = folder / "report.html"}, run.answer, run.spec.paths.metrics,
                            summary_to_json(run.answer, summary));
  } catch (const std::runtime_error& error) {
    note(fmt::format("The model card or the run's page was not written: {}", error.what()));
  }
}

}  // namespace

RunSummary carry_out(const PlannedRun& run, const PreparedData& data, const EarlierRun& earlier) {
  const TrainFlags& train = run.flags.train;
  const Job& job = run.answer.job;
  RunSpec& spec = run.spec;

  RunSummary summary;
  std::optional<OutputFolder> output;
  if (!train.output.empty()) spec.paths = OutputFolder::paths_in(train.output, spec);
  if (!train.output.empty() && run.launcher.is_rank_zero()) {
    output.emplace(train.output, train.resumes);
    hash_inputs(train, spec);
    check_can_resume(spec);
    const std::string plan_text = format_plan_with(run.answer, run.flags);
    summary.changes = name_changes(earlier.plan_file, plan_text);
    run.launcher.note_begun(train.output);
    output->prepare(spec, plan_text, format_json(data.counts_to_json()));
    if (job.workload.saves) stage_model(run, data, plan_text);
  }
  run.launcher.exchange("");
  if (!spec.paths.saved_weights.empty() && !fs::exists(spec.paths.saved_weights))
    throw InputError(fmt::format("--output: '{}' must be on a file system that all nodes share", train.output));

  Trackers trackers(output ? parse_trackers(train.report_to) : std::vector<Tracker>(), spec, earlier.steps);
  summary.ranks = run_ranks(run, trackers);
  summary.measured = combine_reports(summary.ranks, job.cluster);
  if (!summary.measured.failure.empty()) {
    trackers.finish();
    throw RunError(summary.measured.failure);
  }
  summary.steps = summary.measured.progress.step;
  summary.is_finished = summary.steps == spec.hyperparameters.steps;
  summary.checkpoints = spec.paths.checkpoints;
  if (!summary.is_finished) {
    summary.outcome =
        fmt::format("Stopped after update {} of {}, with a checkpoint. Run it again with --resume to go on.",
                    summary.steps, spec.hyperparameters.steps);
  } else if (output && job.workload.saves) {
    ignore_time_warning();
    const StagedRun staged(train.output);
    staged.finish(spec.paths.weights);
    summary.outcome = staged.folder().describe();
    write_card_and_page(run, summary, data);
  }
  trackers.finish();
  return summary;
}

}  // namespace headroom
