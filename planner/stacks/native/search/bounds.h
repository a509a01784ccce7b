// Lower bounds on a native plan's memory and time. They come from the code that writes schedules, run on one layer or
// in outline, so they cannot drift from it. A pipeline's time is an estimate, and no strict bound.
#pragma once

#include <span>
#include <vector>

#include "planner/job/model_parallelism.h"
#include "planner/stacks/native/native_stack.h"
#include "planner/stacks/native/search/space.h"

namespace headroom {

struct PlacedBytes {
  int64_t device = 0;
  int64_t host = 0;
};

using PassSeconds = EnumMap<OutlinePass, double>;

// Returns the time of an update's micro-batches. The first passes through every stage, and the others follow at the
// slowest's pace.
double pipelined_seconds(std::span<const double> seconds_by_stage, int64_t micro_batches);

// Bounds the needs of one ComputeChoice, however model state is sharded. `empty` is from empty_native_schedule.
struct PassBounds {
  // Each list has an entry for each activation level.
  struct Stage {
    std::vector<PlacedBytes> bytes;  // These are live at the peak.
    std::vector<int64_t> least_device_bytes_so_far;
  };

  PassBounds(const Job& job, const Strategy& strategy, const Schedule& empty,
             const std::vector<ActivationLevel>& levels);

  int64_t least_device_bytes() const { return stages.front().least_device_bytes_so_far.back(); }

  std::vector<PassSeconds> seconds_by_block;
  std::vector<Stage> stages;
  // Each list has an entry for each activation level.
  std::vector<double> compute_seconds;  // One update takes this long.
  std::vector<double> bubble_seconds;   // The first stage is idle for this part of it.
  std::vector<double> stash_seconds;    // that stage's activations take this long to reach the host
};

// Holds a stage's bytes for one ShardingChoice at one level of offload. A higher level never has more in `own`, nor
// less in `slots`.
struct StateBytes {
  StateBytes(const Schedule& empty, const Strategy& strategy, const BlockRange& blocks);

  PlacedBytes own;
  PlacedBytes slots;
  PlacedBytes staging;  // Staging may shrink or grow with the level.
  int64_t drive_bytes = 0;
};

// An update's outline for one ShardingChoice at one level of offload, ready to be timed for any ComputeChoice.
class Outline {
 public:
  Outline(const Job& job, Strategy strategy, const Schedule& empty);

  double seconds(const PassBounds& passes, int64_t grad_accum, int64_t checkpointed_layers) const;
  // Weaker, but it holds for all higher levels of offload too.
  double floor_seconds(double compute_seconds, int64_t grad_accum) const;

 private:
  struct TimedStep {
    double seconds = 0;
    double taken_from_compute_seconds = 0;
    Lane lane{};
    OutlinePass pass{};
    uint32_t block = UINT32_MAX;  // A step of a pass belongs to this block.
    int64_t turn = 0;             // Its layer has this place in the order of checkpointing.
    uint32_t first_wait = 0;
    uint32_t end_wait = 0;
  };

  std::vector<TimedStep> steps_;
  std::vector<StepId> waits_;
  std::vector<Section> sections_;
  EnumMap<Lane, double> seconds_once_;
  EnumMap<Lane, double> seconds_each_micro_batch_;
  double host_update_seconds_ = 0;
};

}  // namespace headroom
