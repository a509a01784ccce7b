#include "planner/stacks/native/search/bounds.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

#include "planner/schedule/pipeline.h"
#include "planner/simulator/timeline.h"
#include "planner/stacks/native/block_passes.h"
#include "planner/stacks/native/state_layout.h"
#include "support/units.h"

namespace headroom {
namespace {

// An outline is written for this many micro-batches, so that its repeated section can be told from the others.
constexpr int64_t kOutlinedRounds = 1000;

int64_t repeats_of(const Section& section, int64_t grad_accum) {
  return section.repeats > 1 ? section.repeats - kOutlinedRounds + grad_accum : 1;
}

struct BlockBounds {
  PassSeconds seconds;
  double once_seconds = 0;  // This leaves out the recomputation.
  int64_t peak_bytes = 0;
  std::array<int64_t, 2> kept_bytes{};  // The first is without checkpointing, and the second with it.
};

int64_t peak_bytes_of(const Program& program, const std::vector<Buffer>& buffers) {
  const auto rounded = [](int64_t bytes) { return round_up(bytes, kAllocationUnitBytes); };
  int64_t live_bytes = 0;
  int64_t peak_bytes = 0;
  for (const Step& step : program.steps) {
    for (const BufferId id : step.makes) live_bytes += rounded(buffers[id].bytes);
    int64_t scratch_bytes = rounded(step.scratch.workspace_bytes);
    for (const int64_t bytes : step.scratch.temporary_bytes) scratch_bytes += rounded(bytes);
    peak_bytes = std::max(peak_bytes, live_bytes + scratch_bytes);
    for (const BufferId id : step.frees) live_bytes -= rounded(buffers[id].bytes);
  }
  return peak_bytes;
}

bool is_read_in(const Block& block, size_t value) {
  return std::ranges::any_of(block.operators,
                             [value](const Operator& op) { return std::ranges::count(op.inputs, value) > 0; });
}

// Writes the block's passes alone, with its own output standing for the gradient that comes back.
BlockBounds bound_block(const Schedule& empty, size_t block, bool is_trained, const RuleContext& context,
                        const Cluster& cluster) {
  const Model& model = *empty.model;
  const BlockPasses passes(model, block, context);
  std::vector<Buffer> buffers = {{.is_persistent = true}};
  const BlockBuffers stand_ins{0, 0, 0, 0, 0, 0, 0, 0};
  ProgramBuilder builder(buffers, Phase::forward);
  builder.reserve(4 * model.blocks[block].operators.size());
  const BufferId input =
      builder.make(builder.add(Action::allocate, Lane::compute, {}),
                   context.value_bytes(model.blocks[block].value_widths[kBlockInput]), MemoryKind::activations);
  // Side values and their gradients belong to other blocks too, so a lower bound gives them no memory.
  BlockValues given{std::vector<BufferId>(model.blocks[block].value_widths.size(), 0)};
  given.values[kBlockInput] = input;
  SideGradients side_gradients;
  for (const size_t value : model.blocks[block].exports) {
    if (value + 1 < given.values.size() && !is_read_in(model.blocks[block], value)) side_gradients[{block, value}] = 0;
  }
  const BlockValues values = passes.add_forward(builder, stand_ins, given, ForwardMode::keep);
  builder.set_phase(Phase::backward);
  // No gradient comes back to the head. One that did would be summed with the loss's, and the bound would be too high.
  const BufferId gradient = model.blocks[block].role == BlockRole::head ? kNoBuffer : values.output();
  if (is_trained) passes.add_backward(builder, stand_ins, values, gradient, side_gradients);
  const Program program = std::move(builder).finish();

  BlockBounds bounds{.peak_bytes = peak_bytes_of(program, buffers)};
  if (is_trained) bounds.kept_bytes = {passes.kept_bytes(false), passes.kept_bytes(true)};
  PassSeconds& seconds = bounds.seconds;
  bool has_met_weights = false;
  for (const Step& step : std::span(program.steps).subspan(1)) {
    const double own_seconds = seconds_of_step(step, empty.mesh, cluster);
    if (step.phase == Phase::forward) {
      seconds[OutlinePass::forward] += own_seconds;
      if (passes.is_recomputed(step.op)) seconds[OutlinePass::recompute] += own_seconds;
      continue;
    }
    // Steps ahead of the first to use weights need not wait for them, so a bound leaves them out.
    const auto has_role = [&step](Role role) { return std::ranges::count(step.uses, role, &Use::role) > 0; };
    const bool trains = has_role(Role::gradients) || has_role(Role::adapter_gradients);
    has_met_weights = has_met_weights || trains || has_role(Role::weights);
    if (has_met_weights) seconds[OutlinePass::after_gradients] += own_seconds;
    if (trains) seconds[OutlinePass::backward] += std::exchange(seconds[OutlinePass::after_gradients], 0);
  }
  bounds.once_seconds =
      seconds[OutlinePass::forward] + seconds[OutlinePass::backward] + seconds[OutlinePass::after_gradients];
  return bounds;
}

struct StageBounds {
  double seconds = 0;  // This and the next are for one micro-batch.
  int64_t stashed_bytes = 0;
  PlacedBytes bytes;
};

// `turns` is by block, and beyond any level for a block that is no layer.
StageBounds bound_stage(std::span<const BlockBounds> blocks, std::span<const int64_t> turns,
                        const ActivationLevel& level, int64_t frames) {
  StageBounds stage;
  int64_t kept_bytes = 0;
  int64_t slot_bytes = 0;
  for (size_t block = 0; block < blocks.size(); ++block) {
    const BlockBounds& bounds = blocks[block];
    const bool is_checkpointed = turns[block] < level.checkpointed_layers;
    const bool is_offloaded = turns[block] < level.offloaded_layers;
    stage.seconds += bounds.once_seconds + (is_checkpointed ? bounds.seconds[OutlinePass::recompute] : 0);
    stage.bytes.device = std::max(stage.bytes.device, kept_bytes + bounds.peak_bytes);
    const int64_t own_bytes = bounds.kept_bytes.at(is_checkpointed ? 1 : 0);
    (is_offloaded ? stage.stashed_bytes : kept_bytes) += own_bytes;
    if (is_offloaded) slot_bytes = std::max(slot_bytes, own_bytes);
  }
  // Past this, nothing fits anyway.
  const auto times = [](int64_t bytes, int64_t count) { return std::min(bytes, int64_t{1} << 52U) * count; };
  stage.bytes = {stage.bytes.device + slot_bytes + times(kept_bytes, frames - 1), times(stage.stashed_bytes, frames)};
  return stage;
}

// For each micro-batch, a stage meets each neighbour once.
std::vector<double> send_recv_seconds_by_stage(const Schedule& empty, const RuleContext& context, size_t stages,
                                               const Cluster& cluster) {
  std::vector<double> seconds(stages);
  Step send_recv{.action = Action::send_recv, .axis = MeshAxis::pipeline};
  send_recv.cost.link_bytes = static_cast<double>(context.value_bytes(empty.model->hidden_width()));
  for (; send_recv.boundary + size_t{1} < stages; ++send_recv.boundary)
    seconds[send_recv.boundary] += seconds[send_recv.boundary + size_t{1}] =
        seconds_of_step(send_recv, empty.mesh, cluster);
  return seconds;
}

}  // namespace

double pipelined_seconds(std::span<const double> seconds_by_stage, int64_t micro_batches) {
  return std::reduce(seconds_by_stage.begin(), seconds_by_stage.end()) +
         (static_cast<double>(micro_batches - 1) * std::ranges::max(seconds_by_stage));
}

PassBounds::PassBounds(const Job& job, const Strategy& strategy, const Schedule& empty,
                       const std::vector<ActivationLevel>& levels) {
  const std::vector<Block>& blocks = empty.model->blocks;
  const RuleContext context = rule_context(job, strategy);
  const size_t first_trained = first_trained_block(*empty.model);
  const std::vector<int64_t> turn_of_layer = layer_turns(*empty.model, strategy);
  std::vector<BlockBounds> by_block;
  std::vector<size_t> priced;
  std::vector<int64_t> turns;
  for (size_t block = 0; block < blocks.size(); ++block) {
    const auto alike = std::ranges::find_if(priced, [&](size_t other) {
      return (other >= first_trained) == (block >= first_trained) &&
             empty.model->are_alike(blocks[other], blocks[block]);
    });
    if (alike == priced.end()) {
      priced.push_back(block);
      by_block.push_back(bound_block(empty, block, block >= first_trained, context, job.cluster));
    } else {
      by_block.push_back(by_block[*alike]);
    }
    seconds_by_block.push_back(by_block.back().seconds);
    turns.push_back(blocks[block].role == BlockRole::layer ? turn_of_layer[static_cast<size_t>(blocks[block].layer)]
                                                           : INT64_MAX);
  }

  const std::vector<BlockRange> ranges = blocks_by_stage(*empty.model, strategy);
  const int64_t rounds = strategy.grad_accum * passes_over_a_batch(job, strategy);
  stages.resize(ranges.size());
  std::vector<double> seconds(ranges.size());
  const std::vector<double> send_recv_seconds = send_recv_seconds_by_stage(empty, context, ranges.size(), job.cluster);
  Step stash{.action = Action::copy, .lane = Lane::to_host};
  for (const ActivationLevel& level : levels) {
    for (size_t index = 0; index < ranges.size(); ++index) {
      const auto [first, end] = ranges[index];
      const StageBounds bounds =
          bound_stage(std::span(by_block).subspan(first, end - first), std::span(turns).subspan(first), level,
                      micro_batches_in_flight(static_cast<int64_t>(index), std::ssize(ranges), rounds));
      seconds[index] = bounds.seconds + send_recv_seconds[index];
      if (index == 0) stash.cost.link_bytes = static_cast<double>(bounds.stashed_bytes);
      stages[index].bytes.push_back(bounds.bytes);
      std::vector<int64_t>& least = stages[index].least_device_bytes_so_far;
      least.push_back(std::min(bounds.bytes.device, least.empty() ? INT64_MAX : least.back()));
    }
    stash_seconds.push_back(seconds_of_step(stash, empty.mesh, job.cluster) * static_cast<double>(rounds));
    compute_seconds.push_back(pipelined_seconds(seconds, rounds));
    bubble_seconds.push_back(ranges.size() == 1
                                 ? 0
                                 : compute_seconds.back() -
                                       ((seconds.front() - send_recv_seconds.front()) * static_cast<double>(rounds)));
  }
}

StateBytes::StateBytes(const Schedule& empty, const Strategy& strategy, const BlockRange& blocks) {
  std::vector<Buffer> buffers;
  buffers.reserve(8 * (blocks.end - blocks.first));
  lay_out_state(empty, strategy, blocks, buffers);
  for (const Buffer& buffer : buffers) {
    if (buffer.place == Place::drive) {
      drive_bytes += buffer.bytes;
      continue;
    }
    PlacedBytes& lasting = buffer.kind == MemoryKind::communication ? slots : own;
    PlacedBytes& sum = buffer.kind == MemoryKind::staging ? staging : lasting;
    (buffer.place == Place::device ? sum.device : sum.host) += buffer.bytes;
  }
}

Outline::Outline(const Job& job, Strategy strategy, const Schedule& empty) {
  strategy.micro_batch = 1;
  // An update of one micro-batch may need no total of its gradients, and so has other steps.
  if (!strategy.updates_in_backward || strategy.grad_accum > 1) strategy.grad_accum = kOutlinedRounds;
  const Program program = outline_native_step(job, strategy, empty);
  const std::vector<int64_t> turns = layer_turns(*empty.model, strategy);
  sections_ = program.sections;
  steps_.reserve(program.steps.size());
  program.for_each_step(1, [&](StepId /*id*/, const Step& step) {
    TimedStep& timed = steps_.emplace_back();
    timed.lane = step.lane;
    timed.first_wait = static_cast<uint32_t>(waits_.size());
    waits_.insert(waits_.end(), step.after.begin(), step.after.end());
    timed.end_wait = static_cast<uint32_t>(waits_.size());
    if (step.block != kNone) {
      timed.block = static_cast<uint32_t>(step.block);
      timed.pass = static_cast<OutlinePass>(step.op);
      timed.turn = turns[static_cast<size_t>(empty.model->blocks[step.block].layer)];
    }
  });
  bool has_read_values = false;
  for (const Section& section : sections_) {
    for (StepId id = section.first; id < section.end; ++id) {
      const Step& step = program.steps[id];
      if (step.block != kNone) continue;
      const double seconds = steps_[id].seconds = seconds_of_step(step, empty.mesh, job.cluster);
      steps_[id].taken_from_compute_seconds = seconds * share_taken_from_compute(step, job.cluster);
      seconds_once_[step.lane] += seconds * static_cast<double>(repeats_of(section, 0));
      if (section.repeats > 1) seconds_each_micro_batch_[step.lane] += seconds;
      has_read_values = has_read_values || step.action == Action::read_values;
      if (has_read_values && step.phase == Phase::optimizer && step.lane == Lane::host) host_update_seconds_ += seconds;
    }
  }
}

double Outline::floor_seconds(double compute_seconds, int64_t grad_accum) const {
  // The host cannot update before the last gradient is in.
  double floor = compute_seconds + host_update_seconds_;
  for (const Lane lane : {Lane::network, Lane::to_device, Lane::to_host, Lane::host, Lane::drive})
    floor = std::max(floor, seconds_once_[lane] + (seconds_each_micro_batch_[lane] * static_cast<double>(grad_accum)));
  return floor;
}

// The longest path as timeline.cpp finds it, over plain arrays.
double Outline::seconds(const PassBounds& passes, int64_t grad_accum, int64_t checkpointed_layers) const {
  std::vector<double> finished_at(steps_.size());
  EnumMap<Lane, double> lane_free_at;
  double taken_seconds = 0;
  const auto end = [&] {
    return std::max(std::ranges::max(lane_free_at.values), lane_free_at[Lane::compute] + taken_seconds);
  };
  double skipped_seconds = 0;
  for (const Section& section : sections_) {
    const int64_t repeats = repeats_of(section, grad_accum);
    double round_seconds = 0;
    for (int64_t round = 0; round < std::min(repeats, kRoundsPlayed); ++round) {
      const double started_at = end();
      EnumMap<Lane, double> busy_seconds;
      for (StepId id = section.first; id < section.end; ++id) {
        const TimedStep& step = steps_[id];
        const bool is_pass = step.block != UINT32_MAX;
        if (is_pass && step.pass == OutlinePass::recompute && step.turn >= checkpointed_layers) continue;
        double& clock = lane_free_at[step.lane];
        if (step.lane == Lane::compute) clock += std::exchange(taken_seconds, 0);
        for (uint32_t wait = step.first_wait; wait < step.end_wait; ++wait)
          clock = std::max(clock, finished_at[waits_[wait]]);
        const double own_seconds = is_pass ? passes.seconds_by_block[step.block][step.pass] : step.seconds;
        finished_at[id] = clock += own_seconds;
        busy_seconds[step.lane] += own_seconds;
        taken_seconds += step.taken_from_compute_seconds;
      }
      round_seconds = std::max(end() - started_at, std::ranges::max(busy_seconds.values));
    }
    skipped_seconds += round_seconds * static_cast<double>(std::max<int64_t>(0, repeats - kRoundsPlayed));
  }
  return end() + skipped_seconds;
}

}  // namespace headroom
