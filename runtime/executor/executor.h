#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "data/batches.h"
#include "planner/operators/operator_rules.h"
#include "runtime/executor/buffer_table.h"
#include "runtime/executor/drive_buffers.h"
#include "runtime/executor/optimizers.h"
#include "runtime/executor/value_files.h"
#include "runtime/lanes/watchdog.h"

namespace headroom {

struct ProgramInputs {
  std::function<MicroBatch()> next_batch;
  const ValueFiles* files = nullptr;
  UpdateSettings update;
  bool asks_to_stop = false;
  int64_t most_repeats = INT64_MAX;
  // If this is set, and the schedule allows it, the next update's first micro-batch is queued before the host waits for
  // this update's readings. So the device has work while the host takes them in.
  std::function<MicroBatch()> first_batch_of_next;
  // The micro-batch that was queued so is this update's first. Otherwise it is thrown away, which changes no weight.
  bool continues = false;
};

// The same on every rank, and without the loss scale.
struct Readings {
  double loss = 0;
  double gradient_norm = 0;
  bool any_asks_to_stop = false;
  std::vector<float> preference_sums;  // Under DPO these are in the order of PreferenceSum.
};

struct ExecutorSetup {
  int64_t rank = 0;
  Device& device;
  Lanes& lanes;
  const EnumMap<MeshAxis, std::unique_ptr<Collectives>>& groups;
  Watchdog& watchdog;
  bool poisons_released_buffers = false;
  std::function<void(const Step&, const BufferTable&)> observer;  // It runs just before each step, on its lane.
};

// Runs a schedule's programs as written. It holds no policy, and knows nothing of sharding or offload.
class Executor {
 public:
  Executor(const RunSpec& spec, const Schedule& schedule, ExecutorSetup setup);

  const Schedule& schedule() const { return schedule_; }
  const RankSchedule& programs() const { return programs_; }
  Watchdog& watchdog() const { return setup_.watchdog; }
  // Returns when every lane is idle, unless it has queued ahead.
  Readings run(const Program& program, const ProgramInputs& inputs);
  bool has_queued_ahead() const { return ahead_.has_value(); }
  // Waits for what was queued ahead, and throws it away.
  void discard_queued();
  BytesByPhase measured_peak_bytes() const;

 private:
  // A tensor as it lies in a stash.
  struct Stashed {
    std::vector<int64_t> sizes;
    at::ScalarType type;
    int64_t offset_bytes;
    int64_t bytes;
  };

  // A program on its way to the lanes.
  struct Playback {
    Playback(const Program& played, int64_t frame_count);

    const Program* program;
    std::shared_ptr<const ProgramInputs> inputs;
    std::vector<bool> is_awaited;
    std::vector<Event> latest_run;
    std::vector<std::shared_ptr<MicroBatch>> batches;
    FrameCursor frames;
    std::optional<Lane> communicating_lane;
    Phase phase;
    int64_t issued_steps = 0;
    std::optional<Tile> tile;
    StepId first_tiled_step = 0;
  };

  // Which of its runs a step is on.
  struct Turn {
    size_t frame = 0;
    std::shared_ptr<MicroBatch> batch;
    std::optional<Tile> tile;
    int64_t issued_steps = 0;  // So many came before it in the program.
  };

  void issue(Playback& playback, StepId id);
  void enqueue(Playback& playback, StepId id, size_t frame);
  void queue_ahead(const Program& program, const ProgramInputs& inputs);
  void execute(const Step& step, const Turn& turn, const ProgramInputs& inputs);
  void run_action(const Step& step, const Turn& turn, const ProgramInputs& inputs);
  void run_drive_step(const Step& step);
  void run_accumulate(const Step& step, uint64_t seed);
  void run_tile_step(const Step& step, const MicroBatch& batch);
  void run_copy(const Step& step, size_t frame);
  void run_operator(const Step& step, const Turn& turn);
  void run_stash(const Step& step, size_t frame);
  void run_send_recv(const Step& step, const MicroBatch& batch);
  void run_collective(const Step& step);
  void run_host_step(const Step& step, const MicroBatch* batch, const ProgramInputs& inputs);
  void measure(Phase phase);
  std::vector<Stashed>& stash_of(size_t block, size_t frame) {
    return stashes_[(frame * model_.blocks.size()) + block];
  }

  const Schedule& schedule_;
  const Model& model_;
  const RankSchedule& programs_;
  ExecutorSetup setup_;
  RuleContext context_;
  Optimizer optimizer_;
  BufferTable buffers_;
  DriveBuffers drive_;
  std::vector<float> stored_factors_;  // Each block has one.
  // These three describe buffers of the schedule, and are ordered across lanes by them.
  Readings readings_;
  std::vector<std::vector<Stashed>> stashes_;
  int64_t posted_bytes_ = 0;
  std::optional<Playback> ahead_;
  mutable std::mutex peaks_mutex_;
  BytesByPhase measured_peak_bytes_;
};

}  // namespace headroom
