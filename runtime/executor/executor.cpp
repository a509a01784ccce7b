// Plays a program: it hands each step to its lane, with the waits that the schedule names. actions.cpp runs the steps.
#include "runtime/executor/executor.h"

#include <algorithm>
#include <cmath>

#include "models/weights/checkpoint.h"

namespace headroom {

Executor::Executor(const RunSpec& spec, const Schedule& schedule, ExecutorSetup setup)
    : schedule_(schedule),
      model_(*schedule.model),
      programs_(schedule.stages.at(static_cast<size_t>(schedule.mesh.index_of(setup.rank, MeshAxis::pipeline)))),
      setup_(std::move(setup)),
      context_(rule_context(spec.job, spec.strategy)),
      optimizer_(spec.strategy.optimizer),
      buffers_(schedule, programs_, setup_.rank, setup_.device),
      // The drive names itself as the cause before the watchdog would.
      drive_(programs_.buffers, setup_.device.has_values() ? spec.paths.drive : fs::path(), spec.hang_seconds / 2),
      stored_factors_(read_stored_factors(model_, spec.paths.weights)),
      stashes_(model_.blocks.size() * static_cast<size_t>(programs_.frames)) {}

Executor::Playback::Playback(const Program& played, int64_t frame_count)
    : program(&played),
      is_awaited(played.steps.size()),
      latest_run(played.steps.size()),
      batches(static_cast<size_t>(frame_count)),
      frames(frame_count),
      phase(played.steps.front().phase) {
  for (const Step& step : played.steps) {
    for (const StepId other : step.after) is_awaited[other] = true;
  }
}

Readings Executor::run(const Program& program, const ProgramInputs& inputs) {
  if (!inputs.continues) discard_queued();
  const Watchdog::Waiting waiting(setup_.watchdog, "training");
  Playback playback = std::exchange(ahead_, std::nullopt).value_or(Playback(program, programs_.frames));
  playback.inputs = std::make_shared<ProgramInputs>(inputs);
  const bool queues_ahead = inputs.first_batch_of_next && programs_.can_queue_ahead;
  int64_t skipped_steps = playback.issued_steps;
  std::vector<StepId> readings;
  program.for_each_step(inputs.most_repeats, [&](StepId id, const Step& step) {
    if (skipped_steps-- > 0) return;
    // This would hold the host's lane back from writing the next batch.
    if (queues_ahead && step.action == Action::read_values) return readings.push_back(id);
    issue(playback, id);
  });
  measure(playback.phase);
  if (!queues_ahead) {
    setup_.lanes.synchronize();
    return readings_;
  }
  queue_ahead(program, inputs);
  for (const StepId id : readings) issue(playback, id);
  setup_.lanes.finish_host_lane();
  return readings_;
}

// An update's first section clears its sums, and one round of its second is a micro-batch. In those the host writes
// only the pinned batch, which the last copy to the device must have left.
void Executor::queue_ahead(const Program& program, const ProgramInputs& inputs) {
  Lanes& lanes = setup_.lanes;
  lanes.wait(Lane::host, lanes.record(Lane::to_device));
  lanes.join_device_lanes();
  Playback& next = ahead_.emplace(program, programs_.frames);
  next.inputs = std::make_shared<ProgramInputs>(ProgramInputs{.next_batch = inputs.first_batch_of_next});
  for (StepId id = 0; id < program.sections.at(1).end; ++id) issue(next, id);
}

void Executor::discard_queued() {
  if (!ahead_) return;
  const Watchdog::Waiting waiting(setup_.watchdog, "training");
  measure(ahead_->phase);
  setup_.lanes.synchronize();
  ahead_.reset();
}

void Executor::issue(Playback& playback, StepId id) {
  Lanes& lanes = setup_.lanes;
  const Step& step = playback.program->steps[id];
  if (step.phase != playback.phase) measure(std::exchange(playback.phase, step.phase));
  const size_t frame = playback.frames.enter(step);
  std::shared_ptr<MicroBatch>& batch = playback.batches[frame];
  if (step.action == Action::read_batch) {
    batch = std::make_shared<MicroBatch>(playback.inputs->next_batch());
    batch->pad_to_multiple_of(context_.tensor_ranks, context_.seq_len);
  }
  // NCCL can deadlock where ranks start the work of two communicators in different orders.
  if (step.communicates()) {
    const Lane last = std::exchange(playback.communicating_lane, step.lane).value_or(step.lane);
    if (last != step.lane) lanes.follow(step.lane, last);
  }
  const auto tile_from = [&](int64_t first) {
    return Tile{first, std::min(context_.tile_tokens, batch->tokens() - first)};
  };
  // The first tile's steps have been issued as they came.
  if (step.action == Action::end_tiles) {
    for (int64_t first = context_.tile_tokens; first < batch->tokens(); first += context_.tile_tokens) {
      playback.tile = tile_from(first);
      for (StepId again = playback.first_tiled_step; again < id; ++again) enqueue(playback, again, frame);
    }
    playback.tile.reset();
  }
  enqueue(playback, id, frame);
  if (step.action == Action::begin_tiles) {
    playback.tile = tile_from(0);
    playback.first_tiled_step = id + 1;
  }
  ++playback.issued_steps;
}

void Executor::enqueue(Playback& playback, StepId id, size_t frame) {
  Lanes& lanes = setup_.lanes;
  const Step& step = playback.program->steps[id];
  for (const StepId other : step.after) {
    if (playback.latest_run[other]) lanes.wait(step.lane, playback.latest_run[other]);
  }
  const Turn turn{frame, playback.batches[frame], playback.tile, playback.issued_steps};
  lanes.enqueue(step.lane, [this, &step, turn, inputs = playback.inputs] { execute(step, turn, *inputs); });
  if (playback.is_awaited[id]) playback.latest_run[id] = lanes.record(step.lane);
}

// Only the compute lane allocates, so its place in that lane divides one phase's peak from the next.
void Executor::measure(Phase phase) {
  setup_.lanes.enqueue(Lane::compute, [this, phase] {
    const int64_t peak_bytes = setup_.device.take_peak_bytes();
    const std::scoped_lock lock(peaks_mutex_);
    measured_peak_bytes_[phase] = std::max(measured_peak_bytes_[phase], peak_bytes);
  });
}

BytesByPhase Executor::measured_peak_bytes() const {
  const std::scoped_lock lock(peaks_mutex_);
  return measured_peak_bytes_;
}

void Executor::execute(const Step& step, const Turn& turn, const ProgramInputs& inputs) {
  if (step.guard == Guard::gradients_are_finite && !std::isfinite(readings_.gradient_norm)) return;
  std::optional<Watchdog::Task> task;
  if (step.lane == Lane::compute) buffers_.enter_frame(turn.frame);
  if (turn.tile) buffers_.enter_tile(*turn.tile);
  if (step.lane != Lane::network && !step.communicates()) {
    task.emplace(setup_.watchdog, step.lane, names_of(Action{}).at(static_cast<size_t>(step.action)).begin(),
                 step.lane == Lane::drive ? step.cost.link_bytes / kSlowestDriveBytesPerSecond : 0);
  }
  buffers_.check_places(step);
  if (setup_.observer) setup_.observer(step, buffers_);

  run_action(step, turn, inputs);
  for (const BufferId id : step.frees) buffers_.free(id);
  setup_.watchdog.count_finished_step();
}

}  // namespace headroom
