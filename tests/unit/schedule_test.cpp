#include <algorithm>

#include "helpers.h"
#include "planner/schedule/program_builder.h"
#include "planner/schedule/verifier.h"
#include "planner/search/prediction.h"
#include "planner/stacks/native/native_stack.h"

namespace headroom {
namespace {

using testing::ElementsAre;

auto is_rejected_for(const std::string& fault) {
  return testing::ThrowsMessage<ScheduleError>(testing::HasSubstr(fault));
}

TEST(Placement, SharesAreWholeRowsThatCoverAParameterOnce) {
  const Parameter parameter{.shape = {5, 3}};
  const ParameterPlacement placement = place_group({{parameter}}, {.shards = 4}, DType::fp32).parameters.front();
  EXPECT_EQ(placement.share_elements, 6);
  std::vector<std::pair<int64_t, int64_t>> ranges;
  for (const int64_t shard : {0, 1, 2, 3}) {
    const RowRange rows = owned_rows(parameter, placement, shard);
    ranges.emplace_back(rows.first, rows.count);
  }
  EXPECT_THAT(ranges, ElementsAre(std::pair(0, 2), std::pair(2, 2), std::pair(4, 1), std::pair(5, 0)));
}

TEST(Placement, TheTensorAxisIsInnermost) {
  const Mesh mesh{.replicas = 2, .shards = 3, .tensor = 2, .pipeline = 2};
  std::vector<int64_t> indices;
  for (const MeshAxis axis : {MeshAxis::tensor, MeshAxis::shard, MeshAxis::replica, MeshAxis::data, MeshAxis::pipeline})
    indices.push_back(mesh.index_of(23, axis));
  EXPECT_THAT(indices, ElementsAre(1, 2, 1, 5, 1));
}

// Steps 0 to 3, three times over: fill a pinned slot, upload it, compute from it, use the result.
Schedule small_schedule() {
  RankSchedule rank{
      .buffers = {{.bytes = 8, .place = Place::pinned, .is_persistent = true}, {.bytes = 8, .is_persistent = true}}};
  ProgramBuilder load(rank.buffers, Phase::load);
  load.add(Action::allocate, Lane::compute, {}).makes = {0, 1};
  rank.load = std::move(load).finish();

  ProgramBuilder step(rank.buffers, Phase::forward);
  step.add(Action::read_batch, Lane::host, {{Role::target, 0, Access::write}});
  step.add(Action::copy, Lane::to_device, {{Role::source, 0}, {Role::target, 1, Access::write}});
  const BufferId value =
      step.make(step.add(Action::forward, Lane::compute, {{Role::batch, 1}}), 8, MemoryKind::activations);
  step.add(Action::forward, Lane::compute, {{Role::input, value}});
  step.end_section(3);
  rank.step = std::move(step).finish();
  return {.stages = {rank}};
}

TEST(Builder, WaitsForRacesWithinAndAcrossRounds) {
  const Schedule schedule = small_schedule();
  const std::vector<Step>& steps = schedule.stages.front().step.steps;
  EXPECT_THAT(steps[0].after, ElementsAre(1));
  EXPECT_THAT(steps[1].after, ElementsAre(0, 2));
  EXPECT_THAT(steps[2].after, ElementsAre(1));
  EXPECT_THAT(steps[3].after, ElementsAre());
  EXPECT_THAT(steps[3].frees, ElementsAre(2));
  EXPECT_NO_THROW(verify(schedule));
}

TEST(Verifier, NamesEachKindOfFault) {
  using Steps = std::vector<Step>;
  const std::vector<std::pair<void (*)(Steps&), std::string>> faults = {
      {[](Steps& steps) { steps[2].after.clear(); }, "may still be being written"},
      {[](Steps& steps) { steps[1].after = {0}; }, "may still be being read"},
      {[](Steps& steps) { std::swap(steps[2].frees, steps[3].frees); }, "after it is freed"},
      {[](Steps& steps) { steps[3].frees.clear(); }, "made twice"},
      {[](Steps& steps) { steps[0].uses[0].access = Access::release; }, "after it is released"},
      {[](Steps& steps) { steps[2].uses[0].buffer = 0; }, "cannot reach"},
      {[](Steps& steps) { steps[3].lane = Lane::network; }, "only the compute lane"},
      {[](Steps& steps) { steps[3].action = Action::all_reduce; }, "network lane"},
      {[](Steps& steps) { steps[3].guard = Guard::gradients_are_finite; }, "uses no readings"},
  };
  for (const auto& [damage, fault] : faults) {
    Schedule schedule = small_schedule();
    damage(schedule.stages.front().step.steps);
    const auto check = [&schedule] { verify(schedule); };
    EXPECT_THAT(check, is_rejected_for(fault));
  }
}

TEST(Verifier, RejectsAWaitThatCouldNeverEnd) {
  Schedule schedule = small_schedule();
  schedule.stages.front().step.sections.front().repeats = 1;
  EXPECT_THAT([&] { verify(schedule); }, is_rejected_for("issued after it"));
}

TEST(NativeStack, EveryStrategyPassesTheVerifier) {
  RandomJobs random(1);
  for (int trial = 0; trial < 300; ++trial) {
    const Job job = random.job();
    EXPECT_NO_THROW(verify(lower_native_for_run(job, random.strategy(job)))) << "trial " << trial;
  }
}

// With one slot, no later wait happens to cover a gather going forward, so each has to have its own.
TEST(NativeStack, NoGatherIsSafeWithoutItsWait) {
  const Job job = job_of("gpt2", "t4", 2, 64);
  const Schedule sound = lower(job, with_defaults(job, {.sharding = Sharding::zero3, .prefetch_depth = 0}));
  const std::vector<Step>& steps = sound.stages.front().evaluate.steps;
  int gathers = 0;
  for (StepId id = 0; id < steps.size(); ++id) {
    if (steps[id].action != Action::all_gather) continue;
    ++gathers;
    Schedule damaged = sound;
    for (Step& step : damaged.stages.front().evaluate.steps)
      step.after.erase(std::ranges::remove(step.after, id).begin(), step.after.end());
    EXPECT_THROW(verify(damaged), ScheduleError) << "step " << id;
  }
  EXPECT_EQ(gathers, std::ssize(job.model->blocks));
}

TEST(NativeStack, LomoTakesASecondPassOnlyToClipOrScale) {
  Job job = job_of("gpt2", "a100-80gb", 1, 64);
  const auto losses = [&job](Precision precision) {
    const Schedule schedule =
        lower(job, with_defaults(job, with_given({.optimizer = Optimizer::lomo}, Choices{.precision = precision})));
    return std::ranges::count_if(schedule.stages.front().step.steps, [](const Step& step) {
      return step.action == Action::backward && step.phase == Phase::loss;
    });
  };
  EXPECT_EQ(losses(Precision::pure_bf16), 2);
  job.workload.clips = false;
  EXPECT_EQ(losses(Precision::pure_bf16), 1);
  EXPECT_EQ(losses(Precision::pure_fp16), 2);
}

TEST(NativeStack, HybridShardingCrossesNodesOnceAnUpdate) {
  Job job = job_of("llama-7b", "a100-80gb", 16, 64);
  job.cluster.nodes = 2;
  const Schedule schedule = lower(job, with_defaults(job, {.sharding = Sharding::fsdp_hybrid}));
  double crossing_bytes = 0;
  schedule.stages.front().step.for_each_step(INT64_MAX, [&](StepId /*id*/, const Step& step) {
    if (is_collective(step.action) && step.axis == MeshAxis::replica) crossing_bytes += step.cost.link_bytes;
  });
  EXPECT_NEAR(crossing_bytes / static_cast<double>(job.model->parameter_count()), 4.0 / 8, 1e-3);
}

TEST(NativeStack, WeightsStillInTheirSlotAreNotGatheredAgain) {
  const Job job = job_of("llama-7b", "t4", 2, 64);
  const Schedule schedule = lower(job, with_defaults(job, {.sharding = Sharding::zero3}));
  // Going forward: the embedding, 32 layers, the norm and the head. Going back: all layers but the last.
  EXPECT_EQ(std::ranges::count(schedule.stages.front().step.steps, Action::all_gather, &Step::action), 35 + 31);
}

}  // namespace
}  // namespace headroom
