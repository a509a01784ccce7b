#pragma once

#include <optional>
#include <string>
#include <vector>

#include "run/launch/run_spec.h"

namespace headroom {

// The processes that were given one `train` command. Under torchrun or srun each is a rank, and each makes the same
// preparations. Otherwise there is one, which starts the ranks.
class Team {
 public:
  struct Shape {
    int64_t ranks = 1;
    int64_t nodes = 1;
    int64_t threads_per_rank = 1;
  };

  Team() = default;
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  virtual ~Team() = default;

  // Empty where the flags decide it.
  virtual std::optional<Shape> shape() const { return std::nullopt; }
  // The leader owns the output folder.
  virtual bool leads() const { return true; }
  // Waits for all the others, and returns what each gave, the leader's first.
  virtual std::vector<std::string> exchange(const std::string& mine) { return {mine}; }
  // From now on a member that is silent for so long ends the job.
  virtual void set_patience(double /*hang_seconds*/) {}
  // Throws where there is no runtime.
  virtual void check_can_run() const = 0;
  // Learns that LibTorch can use the GPUs, before weights are fetched.
  virtual void try_devices(const fs::path& /*run_folder*/, const RunSpec& /*spec*/) {}
  // Returns every rank's report.
  virtual std::vector<RankReport> run(const fs::path& run_folder, const RunSpec& spec) = 0;
};

}  // namespace headroom
