#pragma once

#include <span>
#include <vector>

#include "run/launch/launcher.h"
#include "run/launch/rank_environment.h"
#include "run/launch/runtime_program.h"

namespace headroom {

// So many of the cluster's ranks, evenly spaced from 0.
std::vector<int64_t> spaced_ranks(const Cluster& cluster, int64_t count);

// Starts the ranks on a folder that says what they are to do, and waits for them all. When one fails, it ends the rest
// and throws RunError with the cause. A signal asks them to save and stop if they can, and a second Ctrl-C ends them.
void run_processes(const fs::path& runtime, const fs::path& run_folder, const Cluster& cluster,
                   std::span<const int64_t> ranks, bool can_save = false);

// One process for each rank, or on the dry device one for each stage.
class LocalLauncher final : public Launcher {
 public:
  void check_can_run() const override { find_runtime(); }
  void try_devices(const fs::path& run_folder, const RunSpec& spec) override;
  std::vector<RankReport> run(const fs::path& run_folder, const RunSpec& spec) override;
};

inline constexpr const char* kJoinOption = "--join";
// Replaces this process with the runtime, which takes the same command after kJoinOption.
[[noreturn]] void become_rank(const RankEnvironment& environment, const std::vector<std::string>& words);

}  // namespace headroom
