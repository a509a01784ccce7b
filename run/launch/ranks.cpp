#include "run/launch/ranks.h"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>

#include "support/errors.h"

namespace headroom {
namespace {

void set_rank_environment(int64_t threads_per_rank, bool is_on_loopback) {
  const std::string threads = std::to_string(threads_per_rank);
  setenv("OMP_NUM_THREADS", threads.c_str(), 1);
  setenv("MKL_NUM_THREADS", threads.c_str(), 1);
  // The planner models this allocator and cuBLAS's default workspace, so the user's own settings cannot stand.
  setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True", 1);
  for (const char* name :
       {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "CUBLAS_WORKSPACE_CONFIG", "CUBLASLT_WORKSPACE_SIZE"})
    unsetenv(name);
  if (is_on_loopback) setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  setenv("NCCL_RUNTIME_CONNECT", "0", 0);  // take its buffers at the start, not at their first use
}

// The running ranks. Signals are held back while they run, to be taken one by one in `wait`.
class RankProcesses {
 public:
  RankProcesses() {
    sigemptyset(&awaited_);
    for (const int signal : {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGUSR1}) {
      struct sigaction current{};
      sigaction(signal, nullptr, &current);
      if (signal == SIGCHLD || current.sa_handler != SIG_IGN) sigaddset(&awaited_, signal);  // as under nohup
    }
    std::signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &awaited_, &original_mask_);
  }
  RankProcesses(const RankProcesses&) = delete;
  RankProcesses& operator=(const RankProcesses&) = delete;

  ~RankProcesses() {
    for (const auto& [process, rank] : rank_of_process_) kill(process, SIGKILL);
    for (const auto& [process, rank] : rank_of_process_) waitpid(process, nullptr, 0);
    sigprocmask(SIG_SETMASK, &original_mask_, nullptr);
  }

  void start(const fs::path& runtime, const fs::path& run_folder, int64_t rank) {
    const std::string rank_text = std::to_string(rank);
    const pid_t launcher = getpid();
    const pid_t process = fork();
    if (process < 0) throw RunError(fmt::format("cannot start rank {}: {}", rank, std::strerror(errno)));
    if (process > 0) {
      rank_of_process_[process] = rank;
      return;
    }
    // A rank dies with the launcher, and keeps standard output free for the result. Its signals stay held back until
    // it can take them.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(STDERR_FILENO, STDOUT_FILENO);
    if (getppid() == launcher) execl(runtime.c_str(), runtime.c_str(), run_folder.c_str(), rank_text.c_str(), nullptr);
    _exit(127);
  }

  void wait(const fs::path& run_folder, bool can_save) {
    bool is_stopping = false;
    while (!rank_of_process_.empty()) {
      const int signal = sigwaitinfo(&awaited_, nullptr);
      if (signal > 0 && signal != SIGCHLD) {
        if (!can_save || (is_stopping && signal == SIGINT))
          throw RunError(fmt::format("stopped ({}), without saving", strsignal(signal)));
        if (!std::exchange(is_stopping, true))
          std::fputs("\nSaving a checkpoint after this update, and stopping. Ctrl-C now stops without one.\n", stderr);
        for (const auto& [process, rank] : rank_of_process_) kill(process, SIGUSR1);
      }
      reap(run_folder);
    }
  }

 private:
  // When one rank fails, the others soon fail for want of it. A killed rank, or else the first report, is the cause.
  void reap(const fs::path& run_folder) {
    std::map<fs::file_time_type, std::string> failures;
    int status = 0;
    for (pid_t process = 0; (process = waitpid(-1, &status, WNOHANG)) > 0;) {
      const auto entry = rank_of_process_.extract(process);
      if (entry.empty() || status == 0) continue;
      const int64_t rank = entry.mapped();
      const fs::path file = rank_failure_file(run_folder, rank);
      if (fs::exists(file)) {
        failures[fs::last_write_time(file)] = read_text_file(file);
      } else if (WIFSIGNALED(status)) {
        failures[fs::file_time_type::min()] =
            fmt::format("rank {} was ended by signal {} ({}){}", rank, WTERMSIG(status), strsignal(WTERMSIG(status)),
                        WTERMSIG(status) == SIGKILL ? "; the host may have run out of RAM" : "");
      } else {
        failures[fs::file_time_type::min()] = fmt::format("rank {} exited with status {}", rank, WEXITSTATUS(status));
      }
    }
    if (!failures.empty()) throw RunError(failures.begin()->second);
  }

  sigset_t awaited_{};
  sigset_t original_mask_{};
  std::map<pid_t, int64_t> rank_of_process_;
};

}  // namespace

void become_rank(const RankEnvironment& environment, const std::vector<std::string>& words) {
  std::vector<std::string> arguments = {find_runtime(), kJoinOption};
  arguments.insert(arguments.end(), words.begin(), words.end());
  std::vector<char*> pointers(arguments.size() + 1);
  std::ranges::transform(arguments, pointers.begin(), [](std::string& word) { return word.data(); });
  set_rank_environment(environment.threads, environment.is_on_loopback);
  execv(pointers.front(), pointers.data());
  throw RunError(fmt::format("cannot start {}: {}", arguments.front(), std::strerror(errno)));
}

void LocalLauncher::try_devices(const fs::path& run_folder, const RunSpec& spec) {
  RunSpec trial = spec;
  trial.only_opens_device = true;
  run(run_folder, trial);
}

std::vector<int64_t> spaced_ranks(const Cluster& cluster, int64_t count) {
  std::vector<int64_t> ranks;
  for (int64_t rank = 0; rank < cluster.gpus; rank += cluster.gpus / count) ranks.push_back(rank);
  return ranks;
}

void run_processes(const fs::path& runtime, const fs::path& run_folder, const Cluster& cluster,
                   std::span<const int64_t> ranks, bool can_save) {
  set_rank_environment(cluster.threads_per_rank, /*is_on_loopback=*/true);
  RankProcesses processes;
  for (const int64_t rank : ranks) processes.start(runtime, run_folder, rank);
  processes.wait(run_folder, can_save);
}

std::vector<RankReport> LocalLauncher::run(const fs::path& run_folder, const RunSpec& spec) {
  const Cluster& cluster = spec.job.cluster;
  const bool is_dry = cluster.device == DeviceKind::dry;
  const std::vector<int64_t> ranks = spaced_ranks(cluster, is_dry ? spec.strategy.degrees.pipeline : cluster.gpus);
  write_run_spec(run_folder, spec);
  const fs::path runtime = find_runtime();
  // Dry ranks do not meet, and each loads LibTorch.
  constexpr size_t kDryRanksAtOnce = 4;
  for (std::span left(ranks); !left.empty();) {
    const std::span now = left.first(is_dry ? std::min(kDryRanksAtOnce, left.size()) : left.size());
    run_processes(runtime, run_folder, cluster, now, /*can_save=*/!spec.paths.checkpoints.empty());
    left = left.subspan(now.size());
  }

  std::vector<RankReport> reports;
  reports.reserve(ranks.size());
  for (const int64_t rank : ranks) reports.push_back(read_rank_report(run_folder, rank));
  return reports;
}

}  // namespace headroom
