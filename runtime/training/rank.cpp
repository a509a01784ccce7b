#include "runtime/training/rank.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "app/cli/commands.h"
#include "run/launch/ranks.h"
#include "run/launch/resumption.h"
#include "planner/stacks/native/native_stack.h"
#include "planner/schedule/verifier.h"
#include "runtime/calibration/measure.h"
#include "runtime/training/stopping.h"
#include "runtime/training/trainer.h"
#include "support/errors.h"

namespace headroom {
namespace {

std::unique_ptr<Device> make_device(const RunSpec& spec, [[maybe_unused]] int local_rank, bool poisons) {
  if (spec.job.cluster.device == DeviceKind::cpu) return make_cpu_device(spec.allocator_limit_bytes, poisons);
  if (spec.job.cluster.device == DeviceKind::dry) return make_dry_device(spec.allocator_limit_bytes);
#ifdef HEADROOM_HAS_CUDA
  return make_cuda_device(spec.allocator_limit_bytes, local_rank, spec.job.workload.is_deterministic);
#else
  throw RunError("this runtime was built against a LibTorch without CUDA; see docs/installing.md");
#endif
}

std::string cause_of(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  std::string cause = torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
  if (dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr)
    cause += "; if another program took that memory, stop it or plan again with --margin";
  return cause;
}

std::string message_of(const std::exception& error, int64_t rank) {
  if (dynamic_cast<const OtherRankFailed*>(&error) != nullptr) return error.what();
  return "rank " + std::to_string(rank) + " failed: " + cause_of(error);
}

// Reports the first failure, and ends the process at once, from any thread: unwinding would wait for lanes that may be
// stuck in a collective.
FailureHandler ending_with(int64_t rank, std::function<void(const std::string&)> report) {
  return [rank, report = std::move(report)](const std::exception& error) {
    static std::mutex first_failure;
    first_failure.lock();
    try {
      report(message_of(error, rank));
    } catch (const std::exception&) {
      report_failure(RunError(message_of(error, rank)));
    }
    std::_Exit(kExitRunFailed);
  };
}

// Only along the axes that the rank's stage uses. A group is named by its first rank.
EnumMap<MeshAxis, std::unique_ptr<Collectives>> connect(Device& device, const Meeting& meeting,
                                                        const Schedule& schedule, int64_t rank) {
  const Mesh& mesh = schedule.mesh;
  const std::vector<Step>& steps =
      schedule.stages.at(static_cast<size_t>(mesh.index_of(rank, MeshAxis::pipeline))).step.steps;
  EnumMap<MeshAxis, std::unique_ptr<Collectives>> groups;
  for (const MeshAxis axis : all_of<MeshAxis>()) {
    const int64_t index = mesh.index_of(rank, axis);
    const bool is_used =
        std::ranges::any_of(steps, [axis](const Step& step) { return step.communicates() && step.axis == axis; });
    const std::string name = name_of(axis) + " " + std::to_string(rank - (index * mesh.stride_of(axis)));
    groups[axis] = is_used
                       ? device.connect({meeting, name, static_cast<int>(index), static_cast<int>(mesh.size_of(axis))})
                       : make_lone_rank();
  }
  return groups;
}

RankReport run(const RunSpec& spec, Meeting& meeting, Watchdog& watchdog, int local_rank, StepObserver observer,
               const FailureHandler& on_failure) {
  const Schedule schedule = lower_native_for_run(spec.job, spec.strategy);
  verify(schedule);
  const auto shuffle_seed = spec.job.cluster.is_cpu() ? environment_variable("HEADROOM_SHUFFLE_LANES") : std::nullopt;
  const std::unique_ptr<Device> device = make_device(spec, local_rank, shuffle_seed.has_value());
  if (spec.only_opens_device) return {};

  // A dry rank meets nobody, and stands for its stage.
  const int64_t rank = spec.job.cluster.device == DeviceKind::dry ? local_rank : meeting.rank();
  const auto groups = connect(*device, meeting, schedule, rank);
  const std::unique_ptr<Lanes> lanes =
      shuffle_seed ? make_shuffled_lanes(*device, std::stoull(*shuffle_seed) + static_cast<uint64_t>(meeting.rank()))
                   : make_threaded_lanes(*device, on_failure);
  Executor executor(spec, schedule,
                    {rank, *device, *lanes, groups, watchdog, shuffle_seed.has_value(), std::move(observer)});
  const int64_t host_bytes_before = device->host_peak_bytes();
  RankReport report;
  try {
    report = train(spec, executor, meeting);
  } catch (const std::exception& error) {
    on_failure(error);
  }
  report.gpu_peak_bytes = executor.measured_peak_bytes();
  report.gpu_reserved_bytes = device->peak_reserved_bytes();
  report.gpu_overhead_bytes = device->overhead_bytes();
  report.host_peak_bytes = device->host_peak_bytes();
  report.host_growth_bytes = report.host_peak_bytes - host_bytes_before;
  // No rank closes its connections while another may still be reading from them.
  meeting.exchange("");
  return report;
}

// This process is one rank of a job that torchrun or srun started. Only the first speaks, unless another fails.
class JoinedTeam final : public Team {
 public:
  JoinedTeam(const Seat& seat, StepObserver observer) : seat_(seat), meeting_(seat), observer_(std::move(observer)) {
    watchdog_ = std::make_unique<Watchdog>(meeting_, RunSpec().hang_seconds, on_failure_);
    if (seat.rank == 0) return;
    const int nowhere = open("/dev/null", O_WRONLY);
    dup2(nowhere, STDOUT_FILENO);
    dup2(nowhere, STDERR_FILENO);
  }

  int run_train_command(const std::vector<std::string>& words) {
    try {
      find_shape();
      const int status = run_command(words, this);
      meeting_.exchange("");
      watchdog_.reset();
      meeting_.leave();
      return status;
    } catch (const std::exception& error) {
      dup2(real_stderr_, STDERR_FILENO);
      const int status = report_failure(error);
      meeting_.give_up(message_of(error, seat_.rank));
      std::_Exit(status);  // the watchdog may be waiting for a store that is gone
    }
  }

  std::optional<Shape> shape() const override { return shape_; }
  bool leads() const override { return seat_.rank == 0; }
  std::vector<std::string> exchange(const std::string& mine) override { return meeting_.exchange(mine); }
  void set_patience(double hang_seconds) override { watchdog_->set_patience(hang_seconds); }
  void check_can_run() const override {}

  std::vector<RankReport> run(const fs::path& run_folder, const RunSpec& spec) override {
    dup2(real_stderr_, STDERR_FILENO);
    if (!spec.paths.checkpoints.empty()) take_stop_signals();
    {
      const std::scoped_lock lock(paths_mutex_);
      run_folder_ = run_folder;
      checkpoints_ = spec.paths.checkpoints;
    }
    const RankReport own =
        headroom::run(spec, meeting_, *watchdog_, static_cast<int>(seat_.local_rank), observer_, on_failure_);
    std::vector<RankReport> reports;
    std::ranges::transform(meeting_.exchange(encode_report(own)), std::back_inserter(reports), decode_report);
    return reports;
  }

 private:
  void report_and_clean_up(const std::string& message) {
    const std::scoped_lock lock(paths_mutex_);
    dup2(real_stderr_, STDERR_FILENO);
    report_failure(RunError(with_way_on(message, checkpoints_)));
    meeting_.give_up(message);
    std::error_code ignored;
    fs::remove_all(run_folder_, ignored);
  }

  void find_shape() {
    const std::vector<std::string> local_ranks = meeting_.exchange(std::to_string(seat_.local_rank));
    shape_ = {seat_.ranks, std::max<int64_t>(1, std::ranges::count(local_ranks, "0"))};
    for (size_t rank = 0; rank < local_ranks.size(); ++rank) {
      if (seat_.ranks % shape_.nodes != 0 ||
          std::stoll(local_ranks[rank]) != static_cast<int64_t>(rank) % (seat_.ranks / shape_.nodes))
        throw InputError(
            "each node must have the same number of ranks, numbered together; give srun --ntasks-per-node");
    }
    for (const std::string& threads : meeting_.exchange(std::to_string(seat_.threads)))
      shape_.threads_per_rank = std::max<int64_t>(shape_.threads_per_rank, std::stoll(threads));
  }

  Seat seat_;
  Meeting meeting_;
  StepObserver observer_;
  Shape shape_;
  int real_stderr_ = dup(STDERR_FILENO);
  std::mutex paths_mutex_;
  fs::path run_folder_;
  fs::path checkpoints_;
  FailureHandler on_failure_ =
      ending_with(seat_.rank, [this](const std::string& message) { report_and_clean_up(message); });
  std::unique_ptr<Watchdog> watchdog_;
};

int run_local_rank(const fs::path& run_folder, int rank, StepObserver observer) {
  take_stop_signals();
  const FailureHandler on_failure = ending_with(
      rank,
      [file = rank_failure_file(run_folder, rank)](const std::string& cause) { write_file_atomically(file, cause); });
  try {
    if (holds_calibration_request(run_folder)) {
      measure_machine(run_folder, rank, on_failure);
      return kExitDone;
    }
    const RunSpec spec = read_run_spec(run_folder);
    const bool is_alone = spec.job.cluster.device == DeviceKind::dry || spec.only_opens_device;
    Meeting meeting(run_folder / (is_alone ? "alone-" + std::to_string(rank) : "meeting"), is_alone ? 0 : rank,
                    is_alone ? 1 : static_cast<int>(spec.job.cluster.gpus));
    Watchdog watchdog(meeting, spec.hang_seconds, on_failure);
    write_rank_report(run_folder, rank, run(spec, meeting, watchdog, rank, std::move(observer), on_failure));
  } catch (const std::exception& error) {
    on_failure(error);
  }
  return kExitDone;
}

}  // namespace

int run_rank(int argc, const char* const* argv, StepObserver observer) {
  const std::vector<std::string> arguments(std::next(argv), std::next(argv, argc));
  try {
    if (!arguments.empty() && arguments.front() == kJoinOption) {
      if (const std::optional<Seat> seat = seat_from_environment())
        return JoinedTeam(*seat, std::move(observer))
            .run_train_command({std::next(arguments.begin()), arguments.end()});
    } else if (arguments.size() == 2) {
      return run_local_rank(arguments[0], static_cast<int>(std::strtol(arguments[1].c_str(), nullptr, 10)),
                            std::move(observer));
    }
  } catch (const std::exception& error) {
    return report_failure(RunError(cause_of(error)));
  }
  return report_failure(InputError("headroom-runtime is started by `headroom train`"));
}

}  // namespace headroom
