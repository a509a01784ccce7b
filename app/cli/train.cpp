// `train` checks everything that is cheap to check before it fetches weights or starts a rank.
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "app/cli/commands.h"
#include "app/cli/printing.h"
#include "app/cli/training/agreement.h"
#include "app/cli/training/planned_run.h"
#include "app/cli/training/trained_run.h"
#include "app/question/stored_run.h"
#include "app/question/training_flags.h"
#include "app/report/job/job_files.h"
#include "models/weights/checkpoint.h"
#include "planner/advice/text.h"
#include "planner/job/plan_file.h"
#include "run/checkpoints/base_model.h"
#include "run/checkpoints/first_adapter.h"
#include "run/launch/output_folder.h"
#include "run/launch/resumption.h"
#include "run/launch/run_summary.h"
#include "run/launch/shortfall.h"
#include "run/launch/trackers.h"
#include "support/console.h"
#include "support/errors.h"
#include "support/units.h"

namespace headroom {
namespace {

// A resumed run keeps its sharding, offload and devices, and so its very bits, unless the flags say how to place it or
// the machine cannot hold that plan.
Question question_of(const Flags& flags, const fs::path& resumed_plan, Launcher& launcher) {
  const auto places = [](const std::string& flag) {
    return is_among(
        flag,
        "--plan --sharding --offload --checkpointing --attention --loss --kernels --micro-batch --grad-accum --tp "
        "--pp --stage-layers --set --allow");
  };
  if (resumed_plan.empty() || std::ranges::any_of(flags.given, places)) return resolve_question(flags);
  std::optional<Question> as_before;
  try {
    const Json plan = read_json_file(resumed_plan);
    const StoredPlan stored = read_plan({plan, resumed_plan.string()});
    Flags planned = flags;
    planned.plan_file = resumed_plan;
    as_before = resolve_question(planned);
    const Cluster& cluster = as_before->job.cluster;
    if (cluster.gpus != stored.gpus || cluster.device != stored.device ||
        !ask(*as_before, /*searches=*/false).prediction.can_run())
      as_before.reset();
  } catch (const InputError&) {
    as_before.reset();
  }
  return all_agree(launcher, as_before.has_value()) && as_before ? *as_before : resolve_question(flags);
}

class Training {
 public:
  Training(Flags flags, fs::path resumed_plan, std::optional<Checkpoint> newest, Launcher& launcher)
      : flags_(std::move(flags)),
        train_(flags_.train),
        resumed_plan_(std::move(resumed_plan)),
        newest_(std::move(newest)),
        launcher_(launcher),
        question_(question_of(flags_, resumed_plan_, launcher)),
        is_dry_(question_.job.cluster.device == DeviceKind::dry) {}

  int run() {
    check_flags();
    take_least_hardware(question_.job.cluster, launcher_);
    // Little data lowers the default batch, which matters to an optimizer that cannot accumulate.
    if (question_.job.workload.seq_len > 0 && !train_.data.empty() && !forbids_accumulation(question_.choices)) {
      if (const Answer early = ask(question_, true); is_refused(early)) return refuse(early);
    }
    launcher_.check_can_run();
    take_repository_config();
    if (!train_.data.empty()) read_data();
    if (!is_dry_) reject_faulty_kernels(question_.job.cluster, launcher_);

    Answer answer = plan();
    if (is_refused(answer)) return refuse(answer);
    if (data_ && answer.job.workload.seq_len < data_->seq_len()) {
      question_.job.workload.seq_len = answer.job.workload.seq_len;  // --allow seq-len has shortened it.
      read_data();
    }
    write_spec(answer);
    note(format_answer(answer, /*uses_colour=*/false));
    if (is_dry_ || !data_) {
      if (data_) note(data_->show_samples());
      return print_summary(answer, rehearse(planned_run(answer)));
    }

    const PreparedData& data = *data_;
    if (answer.job.cluster.device == DeviceKind::cuda) launcher_.try_devices(spec_);
    const fs::path weights = find_weights();
    if (!question_.source.hub_repository.empty() && !weights.empty() &&
        take_stored_head(question_, /*compares_all=*/true)) {
      answer = plan();
      if (is_refused(answer)) return refuse(answer);
      write_spec(answer);
      note(format_answer(answer, /*uses_colour=*/false));
    }
    spec_.paths.weights = weights;
    return train_or_plan_again(std::move(answer), data);
  }

 private:
  void check_flags() const {
    if (train_.merges && (question_.choices.tuning == Tuning::full || train_.from_scratch) &&
        !question_.allowed[AllowedChange::tuning])
      throw InputError("--merge needs --tuning lora or qlora, and weights to merge into");
    if ((train_.resumes || train_.time_limit) && (train_.output.empty() || flags_.no_save) && !is_dry_)
      throw InputError(
          fmt::format("{} needs --output, for its checkpoints", train_.resumes ? "--resume" : "--time-limit"));
    if (train_.dpo_beta && question_.choices.objective != Objective::dpo)
      throw InputError("--dpo-beta needs --objective dpo");
    if (launcher_.is_rank_zero()) check_trackers_are_installed(trackers_);
    if (is_dry_) return;
    if (!trackers_.empty() && train_.output.empty()) throw InputError("--report-to needs --output, for the run's log");
    if (train_.data.empty()) throw InputError("--data is required: Alpaca records, conversations, text or input_ids");
    if (train_.output.empty() && !flags_.no_save) throw InputError("--output is required, unless --no-save is given");
  }

  bool is_refused(const Answer& answer) const {
    return answer.prediction.verdict == Verdict::invalid || (!answer.prediction.can_run() && !train_.force);
  }

  int refuse(const Answer& answer) const {
    if (launcher_.is_rank_zero()) report::write_job_files(flags_.report.job_files, answer);
    return print_answer(answer, flags_.json);
  }

  // Plans, and plans again for as long as a rehearsal has recorded that the plan ran out of memory.
  Answer plan() {
    Answer answer = ask(question_, true);
    while (std::optional<Answer> other = plan_around_shortfall(answer)) answer = std::move(*other);
    return answer;
  }

  // Returns nothing where there was no shortfall, or where the flags leave no other plan.
  std::optional<Answer> plan_around_shortfall(const Answer& answer) {
    if (is_dry_ || is_refused(answer) || train_.force) return std::nullopt;
    int64_t used_bytes = 0;
    for (const std::string& theirs : launcher_.exchange(std::to_string(take_shortfall(answer))))
      used_bytes = std::max<int64_t>(used_bytes, std::stoll(theirs));
    if (used_bytes == 0) return std::nullopt;
    Question question = question_;
    // The plan of a resumed run gives way too.
    if (!resumed_plan_.empty()) question.choices = resolve_question(flags_).choices;
    const int64_t predicted_bytes = answer.prediction.gpu.peak_used_bytes();
    for (const int64_t margin_bytes : margins_after_shortfall(answer, used_bytes, shortfalls_++)) {
      question.job.cluster.margin_bytes = margin_bytes;
      Answer other = ask(question, true);
      if (is_refused(other) || other.prediction.gpu.peak_used_bytes() >= predicted_bytes) continue;
      note(
          fmt::format("The rehearsal ran out of memory with {} in use, for a plan that was predicted to need {}. "
                      "Planning again, with a margin of {}.",
                      format_bytes(used_bytes), format_bytes(predicted_bytes), format_bytes(margin_bytes)));
      question_ = std::move(question);
      return other;
    }
    return std::nullopt;
  }

  // A rank that torchrun or srun started ends with its failure, so there the next start plans again.
  int train_or_plan_again(Answer answer, const PreparedData& data) {
    while (true) {
      spec_.paths.shortfall = shortfall_file(answer);
      try {
        return train(answer, data);
      } catch (const RunError&) {
        std::optional<Answer> other = launcher_.shape() ? std::nullopt : plan_around_shortfall(answer);
        if (!other) throw;
        answer = std::move(*other);
      }
      const fs::path weights = spec_.paths.weights;
      write_spec(answer);
      spec_.paths.weights = weights;
      note(format_answer(answer, /*uses_colour=*/false));
    }
  }

  // A preset holds only shapes, so training takes the config of the preset's repository.
  void take_repository_config() {
    if (is_dry_ || train_.from_scratch || question_.source.hub_repository.empty()) return;
    rank_zero_first(launcher_, [this] {
      question_.source = hub_source(question_.source.name, question_.source.hub_repository, flags_.hub_commit);
    });
    question_.job.model = std::make_shared<Model>(describe_model(question_.source));
    if (!question_.job.model->why_not_native.empty()) throw InputError(question_.job.model->why_not_native);
  }

  void read_data() {
    request_ = data_request(train_, question_);
    request_.unix_time = std::stoll(launcher_.exchange(std::to_string(std::llround(unix_seconds()))).front());
    if (newest_) ask_as_before(newest_->manifest.identity, request_);
    data_.emplace(prepare_data(request_, question_));
  }

  void write_spec(Answer& answer) {
    const Job& job = spec_.job = answer.job;
    spec_.strategy = answer.prediction.strategy;
    spec_.hang_seconds = parse_duration_seconds(train_.hang_timeout, "--hang-timeout");
    spec_.model_config = question_.source.config_text;
    spec_.allocator_limit_bytes =
        std::max<int64_t>(0, job.cluster.gpu.capacity_bytes - answer.prediction.gpu.overhead_bytes);
    spec_.merges = train_.merges && spec_.strategy.tuning != Tuning::full;
    spec_.deadline_unix_seconds = job.workload.saves ? deadline_unix_seconds_ : 0;
    spec_.paths = {.first_adapter = train_.adapter, .drive = flags_.hardware.offload_dir.value_or("")};
    if (!train_.adapter.empty()) locate_first_adapter(*job.model, spec_.strategy.lora, train_.adapter);
    if (!is_dry_ && spec_.paths.drive.empty() && answer.drive_bytes > 0)
      throw InputError(
          fmt::format("--offload-dir is required: the plan keeps {} on a drive", format_bytes(answer.drive_bytes)));
    if (!data_) return;
    const PreparedFile& file = data_->train();
    spec_.paths.train_tokens = file.path;
    spec_.paths.eval_tokens = data_->eval().path;
    if (!data_->eval().path.empty()) spec_.eval_fingerprint = fmt::format("{:016x}", data_->eval().fingerprint);
    spec_.hyperparameters = resolve_hyperparameters(train_, file.sequences, answer);
    if (!train_.lr) answer.assumptions.push_back(fmt::format("--lr {}", spec_.hyperparameters.lr));
    answer.whole_job = whole_job_of(answer, spec_.hyperparameters.steps, ceil_div(file.tokens, file.sequences));
  }

  fs::path find_weights() {
    fs::path folder;
    if (train_.from_scratch) return folder;
    rank_zero_first(launcher_, [&] {
      folder = fetch_model_files(question_.source, {.companions = spec_.job.workload.saves, .weights = true});
    });
    locate_parameters(*spec_.job.model, folder);
    read_stored_factors(*spec_.job.model, folder);
    return folder;
  }

  PlannedRun planned_run(const Answer& answer) { return {flags_, question_.source, answer, launcher_, spec_}; }

  int train(const Answer& answer, const PreparedData& data) {
    spec_.identity = identity_of(spec_, data, request_, question_.source);
    check_ranks_agree(spec_, answer, launcher_);
    const EarlierRun earlier{resumed_plan_, newest_ ? newest_->manifest.progress.step : 0};
    return print_summary(answer, carry_out(planned_run(answer), data, earlier));
  }

  int print_summary(const Answer& answer, RunSummary summary) const {
    if (data_) summary.data_counts = data_->counts_to_json().dump();
    fmt::print("{}", flags_.json ? format_json(summary_to_json(answer, summary)) : format_summary(answer, summary));
    if (launcher_.is_rank_zero())
      report::write_job_files(flags_.report.job_files, answer, spec_.paths.metrics, summary_to_json(answer, summary));
    return summary.is_finished ? kExitDone : kExitResumable;
  }

  const Flags flags_;
  const TrainFlags& train_;
  const fs::path resumed_plan_;
  const std::optional<Checkpoint> newest_;  // It is set where a run is resumed.
  Launcher& launcher_;
  const double deadline_unix_seconds_ = deadline_of(train_.time_limit);
  const std::vector<Tracker> trackers_ = parse_trackers(train_.report_to);
  Question question_;
  bool is_dry_;
  DataRequest request_;
  std::optional<PreparedData> data_;
  RunSpec spec_;
  int shortfalls_ = 0;
};

}  // namespace

int run_train(const Flags& flags, const fs::path& resumed_plan, Launcher& launcher) {
  const TrainFlags& train = flags.train;
  check_training_flags(train);
  launcher.set_hang_timeout(parse_duration_seconds(train.hang_timeout, "--hang-timeout"));
  const bool has_concluded =
      launcher.is_rank_zero() && !train.output.empty() && conclude_trained_run(flags, resumed_plan);
  if (!launcher.exchange(has_concluded ? "concluded" : "").front().empty()) return kExitDone;

  Flags launched = with_launched_shape(flags, launcher);
  std::optional<Checkpoint> newest;
  if (train.resumes && !train.output.empty()) newest = newest_readable(fs::path(train.output) / "checkpoints");
  if (newest && newest->manifest.identity.contains(kBaseCommitKey))
    launched.hub_commit = newest->manifest.identity.at(kBaseCommitKey);
  return Training(std::move(launched), resumed_plan, std::move(newest), launcher).run();
}

}  // namespace headroom
