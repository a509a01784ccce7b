// `train` checks everything that is cheap to check before it fetches weights or starts a rank.
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "app/cli/commands.h"
#include "app/cli/printing.h"
#include "app/question/training_flags.h"
#include "app/report/job/job_files.h"
#include "models/hub/repository.h"
#include "models/weights/checkpoint.h"
#include "planner/advice/answer_json.h"
#include "planner/advice/text.h"
#include "planner/job/plan_file.h"
#include "run/launch/output_folder.h"
#include "run/launch/resumption.h"
#include "run/launch/run_summary.h"
#include "support/checksum.h"
#include "support/errors.h"
#include "support/units.h"

namespace headroom {
namespace {

Flags with_launched_shape(Flags flags, const Launcher& launcher) {
  const std::optional<Launcher::Shape> shape = launcher.shape();
  if (!shape) return flags;
  HardwareFlags& hardware = flags.hardware;
  if (hardware.gpus.value_or(shape->ranks) != shape->ranks)
    throw InputError(fmt::format("--gpus: the launcher started {} ranks; start one for each GPU", shape->ranks));
  if (hardware.nodes.value_or(shape->nodes) != shape->nodes)
    throw InputError(fmt::format("--nodes: the launcher started ranks on {}", format_plural(shape->nodes, "node")));
  hardware.gpus = shape->ranks;
  hardware.nodes = shape->nodes;
  hardware.launched_threads = shape->threads_per_rank;
  return flags;
}

// Every rank plans for the least that any has, and so comes to the same plan.
void take_least_hardware(Cluster& cluster, Launcher& launcher) {
  const auto least = [&launcher](int64_t own) {
    for (const std::string& theirs : launcher.exchange(std::to_string(own)))
      own = std::min<int64_t>(own, std::stoll(theirs));
    return own;
  };
  cluster.gpu.capacity_bytes = least(cluster.gpu.capacity_bytes);
  cluster.gpu.compute_capability = static_cast<int>(least(cluster.gpu.compute_capability));
  if (cluster.host_ram_bytes) cluster.host_ram_bytes = least(*cluster.host_ram_bytes);
  if (cluster.margin_bytes) cluster.margin_bytes = least(*cluster.margin_bytes);
}

// Empty unless the cache has all of them.
fs::path cached_weights_folder(const ModelSource& source) {
  HubRepository repository(source.hub_repository);
  const auto is_cached = [&repository](const std::string& file) { return repository.is_cached(file); };
  if (is_cached(kSingleWeightsFile)) return repository.fetch(kSingleWeightsFile).parent_path();
  if (!is_cached(kWeightsIndexFile)) return {};
  const fs::path index = repository.fetch(kWeightsIndexFile);
  return std::ranges::all_of(shard_names(index), is_cached) ? index.parent_path() : fs::path();
}

// Says what it found. Weights that are here must be sound.
std::string check_weights_at_hand(const ModelSource& source, const Model& model) {
  const fs::path folder = source.hub_repository.empty() ? source.folder : cached_weights_folder(source);
  if (folder.empty())
    return fmt::format("The weights are not here yet: `headroom download {}` fetches them.",
                       shell_quote(source.hub_repository));
  const auto is_weights = [](const fs::path& file) {
    return contains(file.filename().string(), ".safetensors") || file.extension() == ".bin";
  };
  if (std::none_of(fs::directory_iterator(folder), {}, is_weights))
    return fmt::format("{} has no weights yet, and the run will need them.", folder.string());
  locate_parameters(model, folder);
  return "The weights are whole, and match config.json.";
}

class Training {
 public:
  Training(const Flags& flags, Launcher& launcher)
      : flags_(with_launched_shape(flags, launcher)),
        train_(flags_.train),
        launcher_(launcher),
        question_(resolve_question(flags_)),
        is_dry_(question_.job.cluster.device == DeviceKind::dry) {}

  int run() {
    check_flags();
    spec_.hang_seconds = parse_duration_seconds(train_.hang_timeout, "--hang-timeout");
    launcher_.set_hang_timeout(spec_.hang_seconds);
    if (is_finished()) return report_nothing_to_do();
    take_least_hardware(question_.job.cluster, launcher_);
    // Data smaller than the default batch lowers it, which matters to an optimizer that cannot accumulate.
    if (question_.job.workload.seq_len > 0 && !train_.data.empty() && !forbids_accumulation(question_.choices)) {
      if (const Answer early = ask(question_, true); is_refused(early)) return refuse(early);
    }
    launcher_.check_can_run();
    take_repository_config();
    if (!train_.data.empty()) read_data();

    Answer answer = ask(question_, true);
    if (is_refused(answer)) return refuse(answer);
    write_spec(answer);
    fmt::print(stderr, "{}\n", format_answer(answer, /*uses_colour=*/false));
    return is_dry_ || !data_ ? rehearse(answer) : train(answer, *data_);
  }

 private:
  void check_flags() const {
    check_training_flags(train_);
    if (train_.merges && (question_.choices.tuning == Tuning::full || train_.from_scratch) &&
        !question_.allowed[AllowedChange::tuning])
      throw InputError("--merge needs --tuning lora, and weights to merge into");
    if ((train_.resumes || train_.time_limit) && (train_.output.empty() || flags_.no_save) && !is_dry_)
      throw InputError(
          fmt::format("{} needs --output, for its checkpoints", train_.resumes ? "--resume" : "--time-limit"));
    if (is_dry_) return;
    if (train_.data.empty()) throw InputError("--data is required: Alpaca records, conversations, text or input_ids");
    if (train_.output.empty() && !flags_.no_save) throw InputError("--output is required, unless --no-save is given");
  }

  bool is_finished() {
    const bool is_so = launcher_.is_rank_zero() && !train_.output.empty() &&
                       OutputFolder::inspect(train_.output, train_.resumes) == OutputFolder::State::finished;
    return !launcher_.exchange(is_so ? "finished" : "").front().empty();
  }

  int report_nothing_to_do() const {
    fmt::print("{}", flags_.json
                         ? format_json({{"schema", kJsonSchema}, {"stack", "native"}, {"steps", 0}, {"finished", true}})
                         : fmt::format("The run in {} has finished, so there is nothing to do.\n", train_.output));
    return kExitDone;
  }

  bool is_refused(const Answer& answer) const {
    return answer.prediction.verdict == Verdict::invalid || (!answer.prediction.can_run() && !train_.force);
  }

  int refuse(const Answer& answer) const {
    if (launcher_.is_rank_zero()) report::write_job_files(flags_.report.job_files, answer);
    return print_answer(answer, flags_.json);
  }

  // A preset holds only shapes.
  void take_repository_config() {
    if (is_dry_ || train_.from_scratch || question_.source.hub_repository.empty()) return;
    rank_zero_first([this] { question_.source = hub_source(question_.source.name, question_.source.hub_repository); });
    question_.job.model = std::make_shared<Model>(describe_model(question_.source));
    if (!question_.job.model->why_not_native.empty()) throw InputError(question_.job.model->why_not_native);
  }

  // The others then find what it fetched in the cache.
  void rank_zero_first(const std::function<void()>& fetch) {
    if (launcher_.is_rank_zero()) fetch();
    launcher_.exchange("");
    if (!launcher_.is_rank_zero()) fetch();
  }

  void read_data() {
    const int64_t started = train_.resumes && !train_.output.empty()
                                ? first_start_of(fs::path(train_.output) / "checkpoints")
                                : static_cast<int64_t>(unix_seconds());
    const int64_t agreed = std::stoll(launcher_.exchange(std::to_string(started)).front());
    data_.emplace(prepare_data(train_, question_, run_folder_.path(), agreed));
  }

  void write_spec(Answer& answer) {
    const Job& job = spec_.job = answer.job;
    spec_.strategy = answer.prediction.strategy;
    spec_.model_config = question_.source.config_text;
    spec_.allocator_limit_bytes =
        std::max<int64_t>(0, job.cluster.gpu.capacity_bytes - answer.prediction.gpu.overhead_bytes);
    spec_.merges = train_.merges && spec_.strategy.tuning != Tuning::full;
    spec_.deadline_unix_seconds = job.workload.saves ? deadline_unix_seconds_ : 0;
    if (!data_) return;
    const PreparedFile& file = data_->train();
    spec_.paths = {.train_tokens = file.path, .eval_tokens = data_->eval().path};
    spec_.hyperparameters = resolve_hyperparameters(train_, file.sequences, answer);
    if (!train_.lr) answer.assumptions.push_back(fmt::format("--lr {}", spec_.hyperparameters.lr));
    answer.whole_job = whole_job_of(answer, spec_.hyperparameters.steps, ceil_div(file.tokens, file.sequences));
  }

  // The check before queueing. It writes nothing, and fetches no weights.
  int rehearse(const Answer& answer) {
    if (data_) fmt::print(stderr, "{}\n", data_->show_sample());
    RunSummary summary;
    if (!train_.from_scratch) summary.outcome = check_weights_at_hand(question_.source, *answer.job.model);
    if (!train_.output.empty() && answer.job.workload.saves) {
      summary.outcome +=
          fmt::format("{}The disk has room for the {} that the run will write.", summary.outcome.empty() ? "" : "\n",
                      format_bytes(check_disk_space(train_.output, spec_)));
    }
    spec_.hyperparameters.steps = 0;
    summary.ranks = launcher_.run(run_folder_.path(), spec_);
    summary.measured = combine_reports(summary.ranks, answer.job.cluster);
    return print_summary(answer, summary);
  }

  void find_weights() {
    if (train_.from_scratch) return;
    rank_zero_first([this] {
      spec_.paths.weights =
          fetch_model_files(question_.source, {.companions = spec_.job.workload.saves, .weights = true});
    });
    locate_parameters(*spec_.job.model, spec_.paths.weights);
  }

  void check_ranks_agree(const Answer& answer) {
    const auto differs = [this](const std::string& own) {
      const std::vector<std::string> all = launcher_.exchange(checksum_of(own));
      return std::ranges::count(all, all.front()) != std::ssize(all);
    };
    if (differs(Json(spec_.identity).dump()))
      throw InputError("the ranks do not all see the same model, data and flags");
    if (differs(strategy_to_json(answer.job, answer.prediction.strategy).dump()))
      throw InputError("the ranks have different hardware, and came to different plans; give them one with --plan");
  }

  int train(const Answer& answer, const PreparedData& data) {
    const Job& job = answer.job;
    if (job.cluster.device == DeviceKind::cuda) launcher_.try_devices(run_folder_.path(), spec_);
    find_weights();
    spec_.identity = identity_of(spec_, fmt::format("{:016x}", data.train().fingerprint), data.unix_time());
    check_ranks_agree(answer);

    std::optional<OutputFolder> output;
    if (!train_.output.empty()) spec_.paths = OutputFolder::paths_in(train_.output, spec_);
    if (!train_.output.empty() && launcher_.is_rank_zero()) {
      output.emplace(train_.output, train_.resumes);
      check_can_resume(spec_);
      output->prepare(spec_, format_plan_with(answer, train_));
      if (job.workload.saves) stage_model(data);
    }
    launcher_.exchange("");
    if (!spec_.paths.saved_weights.empty() && !fs::exists(spec_.paths.saved_weights))
      throw InputError(fmt::format("--output: '{}' must be on a file system that all nodes share", train_.output));

    RunSummary summary{.ranks = run_ranks()};
    summary.measured = combine_reports(summary.ranks, job.cluster);
    summary.steps = summary.measured.finished_steps;
    summary.is_finished = summary.steps == spec_.hyperparameters.steps;
    if (!summary.is_finished) {
      summary.outcome =
          fmt::format("Stopped after update {} of {}, with a checkpoint. Run it again with --resume to go on.",
                      summary.steps, spec_.hyperparameters.steps);
    } else if (output && job.workload.saves) {
      summary.outcome = model_folder_of(train_.output, spec_).publish(spec_.paths.weights);
    }
    return print_summary(answer, summary);
  }

  std::vector<RankReport> run_ranks() {
    try {
      return launcher_.run(run_folder_.path(), spec_);
    } catch (const RunError& error) {
      throw RunError(with_resume_hint(error.what(), spec_.paths.checkpoints));
    }
  }

  void stage_model(const PreparedData& data) const {
    const ModelSource& source = question_.source;
    const fs::path companions = spec_.paths.weights.empty() ? data.tokenizer_folder() : spec_.paths.weights;
    model_folder_of(train_.output, spec_)
        .stage(spec_.model_config,
               source.hub_repository.empty() ? fs::absolute(source.folder).string() : source.hub_repository,
               companions.empty() ? source.folder : companions);
    data.write_chat_files(spec_.paths.companions);
  }

  int print_summary(const Answer& answer, const RunSummary& summary) const {
    fmt::print("{}", flags_.json ? format_json(summary_to_json(answer, summary)) : format_summary(answer, summary));
    if (launcher_.is_rank_zero())
      report::write_job_files(flags_.report.job_files, answer, spec_.paths.metrics, summary_to_json(answer, summary));
    return summary.is_finished ? kExitDone : kExitResumable;
  }

  const Flags flags_;
  const TrainFlags& train_;
  Launcher& launcher_;
  const double deadline_unix_seconds_ = deadline_of(train_.time_limit);
  Question question_;
  bool is_dry_;
  ScratchFolder run_folder_;
  std::optional<PreparedData> data_;
  RunSpec spec_;
};

}  // namespace

int run_train(const Flags& flags, Launcher& launcher) { return Training(flags, launcher).run(); }

}  // namespace headroom
