#include "run/launch/output_folder.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "support/errors.h"
#include "support/units.h"

namespace headroom {
namespace {

constexpr const char* kLockFile = ".lock";

}  // namespace

OutputFolder::State OutputFolder::inspect(const fs::path& path, bool resumes) {
  if (!fs::exists(path)) return State::free;
  const auto is_leftover = [](const fs::path& entry) {
    return (entry.filename().string().starts_with("plan.json.") && entry.extension() == ".partial") ||
           entry.filename() == kLockFile ||
           (entry.filename() == kStagingFolder && fs::exists(entry.parent_path() / kLockFile));
  };
  if (fs::is_directory(path) && std::all_of(fs::directory_iterator(path), {}, is_leftover)) return State::free;
  const bool is_a_run = fs::is_regular_file(path / "plan.json") &&
                        std::ranges::any_of(std::array{kLockFile, "metrics.jsonl"},
                                            [&](const char* name) { return fs::exists(path / name); });
  const bool is_finished = fs::exists(path / kConfigFile) || fs::exists(path / kAdapterConfigFile);
  if (is_a_run && resumes) return is_finished ? State::finished : State::unfinished;
  throw InputError(fmt::format("--output: '{}' already holds something, and is never overwritten; name a new folder{}",
                               path.string(),
                               is_a_run && !is_finished ? ", or go on with that run by adding --resume" : ""));
}

RunPaths OutputFolder::paths_in(const fs::path& path, const RunSpec& spec) {
  RunPaths paths = spec.paths;
  paths.metrics = fs::absolute(path / "metrics.jsonl");
  if (!spec.job.workload.saves) return paths;
  const ModelFolder model = model_folder_of(fs::absolute(path), spec);
  paths.saved_weights = model.trained_folder();
  paths.companions = model.companions_folder();
  paths.checkpoints = fs::absolute(path / "checkpoints");
  return paths;
}

OutputFolder::OutputFolder(const fs::path& path, bool resumes) : path_(fs::absolute(path)) {
  std::error_code error;
  fs::create_directories(path_, error);
  lock_ = open((path_ / kLockFile).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (lock_ < 0) throw InputError(fmt::format("--output: cannot use '{}': {}", path.string(), std::strerror(errno)));
  // Some cluster file systems have no locks, and a run there goes without.
  struct stat status{};
  if ((flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) ||
      (fstat(lock_, &status) == 0 && status.st_nlink == 0))
    throw InputError(fmt::format("--output: another run is using '{}'", path.string()));
  if (inspect(path, resumes) == State::finished)
    throw InputError(fmt::format("--output: another run has just finished in '{}'", path.string()));
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  fs::remove_all(path_ / kStagingFolder, ignored);
  fs::remove_all(unfinished_checkpoint(path_ / "checkpoints"), ignored);
  fs::remove(path_ / "checkpoints", ignored);
  // A run that made no update leaves the folder free for the next try.
  if (!fs::exists(path_ / "metrics.jsonl", ignored)) fs::remove(path_ / "plan.json", ignored);
  fs::remove(path_ / kLockFile, ignored);
  close(lock_);
}

void OutputFolder::prepare(const RunSpec& spec, const std::string& plan_text) const {
  write_file_atomically(path_ / "plan.json", plan_text);
  fs::remove_all(path_ / kStagingFolder);
  if (!spec.job.workload.saves) return;
  fs::remove_all(unfinished_checkpoint(spec.paths.checkpoints));
  check_disk_space(path_, spec);
}

ModelFolder model_folder_of(const fs::path& path, const RunSpec& spec) {
  const Strategy& strategy = spec.strategy;
  return {path, *spec.job.model, strategy.tuning == Tuning::full ? std::nullopt : std::optional(strategy.lora),
          spec.merges, strategy.compute_dtype()};
}

int64_t check_disk_space(const fs::path& output, const RunSpec& spec) {
  const int64_t model_bytes = model_folder_of(output, spec).weight_bytes();
  // The oldest is deleted only once the newest is whole.
  const Hyperparameters& values = spec.hyperparameters;
  const int64_t written = (values.steps / values.save_every_steps) + (spec.deadline_unix_seconds > 0 ? 1 : 0);
  const int64_t checkpoints = std::max<int64_t>(
      0, std::min(written, values.kept_checkpoints + 1) - std::ssize(list_checkpoints(output / "checkpoints")));
  const int64_t each_bytes = checkpoint_bytes(spec.job, spec.strategy);
  const int64_t need_bytes = model_bytes + (checkpoints * each_bytes);

  fs::path nearest = fs::absolute(output);
  while (!fs::exists(nearest)) nearest = nearest.parent_path();
  if (access(nearest.c_str(), W_OK | X_OK) != 0 || !fs::is_directory(nearest))
    throw InputError(fmt::format("--output: cannot write in '{}'", nearest.string()));
  const auto free_bytes = static_cast<int64_t>(std::min<uintmax_t>(fs::space(nearest).available, INT64_MAX));
  if (need_bytes <= free_bytes) return need_bytes;
  throw InputError(fmt::format("--output: the disk has {} free, and the run needs {}: {} for the model{}",
                               format_bytes(free_bytes), format_bytes(need_bytes), format_bytes(model_bytes),
                               checkpoints == 0
                                   ? ""
                                   : fmt::format(", and {} of {}; lower --keep-checkpoints, or use another disk",
                                                 format_plural(checkpoints, "checkpoint"), format_bytes(each_bytes))));
}

}  // namespace headroom
