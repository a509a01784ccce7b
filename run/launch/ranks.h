#pragma once

#include <span>
#include <vector>

#include "run/launch/launcher.h"
#include "run/launch/rank_environment.h"
#include "run/launch/runtime_program.h"
#include "support/errors.h"

namespace headroom {

// So many of the cluster's ranks, evenly spaced from 0.
std::vector<int64_t> spaced_ranks(const Cluster& cluster, int64_t count);

enum class RankTask : uint8_t { train, calibrate, check_kernels };
constexpr auto names_of(RankTask /*tag*/) { return spellings("train", "calibrate", "check-kernels"); }

// How a rank that `headroom` started on this machine is reached. These are its arguments, in this order. The files are
// in memory, so a run does not depend on TMPDIR once it has its tokens.
struct LocalRank {
  RankTask task{};
  fs::path request;
  fs::path store;  // All ranks share this file.
  fs::path reply;  // It holds the result, or else the cause of a failure.
  int rank = 0;
};

// A rank failed by itself, and was not stopped by the user.
class RankFailed : public RunError {
 public:
  using RunError::RunError;
};

fs::path runtime_for(RankTask task, const Cluster& cluster);

// Starts the ranks, waits for them all, and returns their replies. When one fails, it ends the rest and throws
// RankFailed with the cause. A signal asks them to save and stop if they can, and a second Ctrl-C ends them.
std::vector<std::string> run_processes(RankTask task, const std::string& request, const Cluster& cluster,
                                       std::span<const int64_t> ranks, bool can_save = false);

// One process for each rank, or on the dry device one for each stage.
class LocalLauncher final : public Launcher {
 public:
  void check_can_run() const override { find_runtime(); }
  void try_devices(const RunSpec& spec) override;
  std::vector<RankReport> run(const RunSpec& spec) override;
};

inline constexpr const char* kJoinOption = "--join";
// Replaces this process with the runtime, which takes the same command after kJoinOption.
[[noreturn]] void become_rank(const RankEnvironment& environment, const std::vector<std::string>& words);

}  // namespace headroom
