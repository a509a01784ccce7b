#include "planner/simulator/timeline.h"

#include <numeric>

#include "helpers.h"
#include "planner/calibration/fit.h"
#include "planner/search/prediction.h"
#include "support/units.h"

namespace headroom {
namespace {

Cluster cluster_of(int64_t gpus, int64_t nodes) {
  Cluster cluster = job_of("gpt2", "a100-80gb", gpus, 2).cluster;
  cluster.nodes = nodes;
  return cluster;
}

// A machine on which a step's FLOPs or bytes are its seconds.
Cluster unit_cluster(DeviceKind device) {
  Cluster cluster{.device = device, .gpus = 2};
  GpuProfile& gpu = cluster.gpu;
  gpu.fp32_flops_per_second = gpu.tensor_flops_per_second = gpu.memory_bytes_per_second = 1;
  gpu.kernels = {1, 1, 1, 1, 0, 0.25};
  gpu.calibration.ranks = 2;
  gpu.calibration.curves.values.fill({0, 0, 1});
  gpu.calibration.curves[Transfer::all_reduce].bytes_per_second = 0.5;
  return cluster;
}

Step compute(double seconds, SmallList<StepId, 2> after = {}) {
  return {.action = Action::forward, .after = std::move(after), .cost = {.flops = seconds}};
}

Step collective(Action action, MeshAxis axis, double bytes) {
  return {.action = action, .lane = Lane::network, .axis = axis, .cost = {.link_bytes = bytes}};
}

Schedule schedule_of(const std::vector<Step>& steps, int64_t repeats = 1) {
  Schedule schedule{.mesh = {.replicas = 2}};
  schedule.stages.emplace_back().step = {steps, {{0, static_cast<StepId>(steps.size()), repeats}}};
  return schedule;
}

TEST(Timeline, ACollectiveBesideArithmeticCostsOnlyTheShareThatItTakes) {
  const Cluster cluster = unit_cluster(DeviceKind::cuda);
  const Step reduce = collective(Action::all_reduce, MeshAxis::replica, 4);
  const CriticalPath hidden = critical_path(schedule_of({reduce, compute(10)}, 100), cluster);
  EXPECT_DOUBLE_EQ(hidden.lane_seconds[Lane::compute], 1000);
  EXPECT_DOUBLE_EQ(hidden.lane_seconds[Lane::network], 100);
  const CriticalPath exposed = critical_path(schedule_of({reduce, compute(10, {0})}), cluster);
  EXPECT_DOUBLE_EQ(exposed.lane_seconds[Lane::compute], 10);
  EXPECT_DOUBLE_EQ(exposed.lane_seconds[Lane::network], 4);
}

TEST(Timeline, HostWorkOverlapsAGpuButNotTheCpuDevice) {
  const Step update{.action = Action::update, .lane = Lane::host, .cost = {.memory_bytes = 3}};
  const Schedule schedule = schedule_of({compute(10), update});
  EXPECT_DOUBLE_EQ(simulate_step_seconds(schedule, unit_cluster(DeviceKind::cuda)), 10);
  EXPECT_DOUBLE_EQ(simulate_step_seconds(schedule, unit_cluster(DeviceKind::cpu)), 13);
}

TEST(Timeline, ALaneThatStartsAheadStillSetsThePaceOfManyRounds) {
  const Step copy{.action = Action::copy, .lane = Lane::to_host, .cost = {.link_bytes = 2}};
  Schedule schedule = schedule_of({compute(50), compute(1), copy});
  schedule.stages.front().step.sections = {{0, 1, 1}, {1, 3, 1000}};
  const double seconds = simulate_step_seconds(schedule, unit_cluster(DeviceKind::cuda));
  EXPECT_GE(seconds, 2000);
  EXPECT_LE(seconds, 2050);
}

TEST(Timeline, PythonRunsAheadUntilItReadsAResult) {
  const Cluster cluster = unit_cluster(DeviceKind::cuda);
  std::vector<Step> steps = {compute(10), compute(1)};
  steps[0].cost.interpreter_seconds = 2;
  steps[1].cost.interpreter_seconds = 6;
  EXPECT_DOUBLE_EQ(simulate_step_seconds(schedule_of(steps), cluster), 11);
  steps[0].cost.blocks_interpreter = true;
  const CriticalPath path = critical_path(schedule_of(steps), cluster);
  EXPECT_DOUBLE_EQ(path.lane_seconds[Lane::compute], 10);
  EXPECT_DOUBLE_EQ(path.interpreter_seconds, 6);
}

TEST(Timeline, NoLaneOutlastsTheUpdateAndThePathAddsUp) {
  RandomJobs random(11);
  for (int trial = 0; trial < 60; ++trial) {
    Job job = random.job();
    Strategy strategy = random.strategy(job);
    if (trial % 3 == 1) strategy.stack = Stack::hf;
    if (trial % 3 == 2) job.cluster = {DeviceKind::cpu, cpu_rank_profile(1), cpu_host(1), {}, job.cluster.gpus};
    const Schedule schedule = lower(job, strategy);
    const Program& program = schedule.stages.front().step;
    const double seconds = simulate_step_seconds(schedule, job.cluster);

    EnumMap<Lane, double> busy_seconds;
    double played_seconds = 0;
    for (const Span& span : simulate_timeline(schedule, 0, &RankSchedule::step, job.cluster, INT64_MAX)) {
      const Step& step = program.steps[span.step];
      const double alone_seconds = seconds_of_step(step, schedule.mesh, job.cluster);
      ASSERT_GE(alone_seconds, step.lane == Lane::compute ? compute_seconds(step.cost, job.cluster) : 0);
      ASSERT_GE(span.end_seconds - span.start_seconds, alone_seconds - 1e-12);
      busy_seconds[step.lane] += alone_seconds;
      played_seconds = std::max(played_seconds, span.end_seconds);
    }
    EXPECT_GE(seconds * (1 + 1e-9), std::ranges::max(busy_seconds.values)) << "trial " << trial;
    EXPECT_NEAR(seconds / played_seconds, 1, 0.02) << "trial " << trial;
    const CriticalPath path = critical_path(schedule, job.cluster);
    const auto& lanes = path.lane_seconds.values;
    EXPECT_NEAR(std::reduce(lanes.begin(), lanes.end(), path.interpreter_seconds) / seconds, 1, 1e-9);
  }
}

// nccl-tests' bus bandwidth: an all-reduce moves 2 (n - 1) / n of the buffer over each link.
TEST(StepTime, RingsShareTheNetworkOfTheirNode) {
  constexpr double kBytes = 1e12;
  const auto bus_gb_per_second = [](MeshAxis axis, const Mesh& mesh, int64_t nodes) {
    const auto ranks = static_cast<double>(mesh.size_of(axis));
    const double seconds =
        seconds_of_step(collective(Action::all_reduce, axis, kBytes), mesh, cluster_of(mesh.ranks(), nodes));
    return 2 * (ranks - 1) / ranks * kBytes / seconds / 1e9;
  };
  const Mesh hybrid{.replicas = 4, .shards = 8};
  EXPECT_NEAR(bus_gb_per_second(MeshAxis::shard, hybrid, 4), 0.75 * 300, 0.01);
  EXPECT_NEAR(bus_gb_per_second(MeshAxis::data, hybrid, 4), 0.75 * 12.5, 0.01);
  EXPECT_NEAR(bus_gb_per_second(MeshAxis::replica, hybrid, 4), 0.75 * 12.5 / 8, 0.01);
  EXPECT_NEAR(bus_gb_per_second(MeshAxis::replica, {.replicas = 16, .shards = 2}, 4), 0.75 * 12.5 / 2, 0.01);
  EXPECT_NEAR(bus_gb_per_second(MeshAxis::replica, {.replicas = 4, .shards = 2}, 1), 0.75 * 300, 0.01);
}

TEST(StepTime, ASmallCollectivePaysEachHopsLatency) {
  const Step gather = collective(Action::all_gather, MeshAxis::shard, 0);
  EXPECT_NEAR(seconds_of_step(gather, {.shards = 8}, cluster_of(8, 1)), 7 * 3.4e-6, 1e-12);
  EXPECT_NEAR(seconds_of_step(gather, {.shards = 16}, cluster_of(16, 2)), 14e-6 + (14 * 3.4e-6), 1e-12);
  EXPECT_EQ(seconds_of_step(gather, {}, cluster_of(1, 1)), 0);
}

TEST(StepTime, ANodesRanksShareItsHost) {
  const auto slowdown = [](const Step& step, int64_t from_gpus, int64_t to_gpus) {
    return seconds_of_step(step, {}, cluster_of(to_gpus, 1)) / seconds_of_step(step, {}, cluster_of(from_gpus, 1));
  };
  const Step update{.action = Action::update, .lane = Lane::host, .cost = {.memory_bytes = 1e12}};
  Step copy{.action = Action::copy, .lane = Lane::to_host, .cost = {.link_bytes = 1e12}};
  for (const Step& step : {update, copy}) {
    EXPECT_NEAR(slowdown(step, 1, 2), 1, 1e-6);
    EXPECT_NEAR(slowdown(step, 8, 16), 2, 1e-6);
  }
  copy.cost.is_in_turns = true;
  EXPECT_NEAR(slowdown(copy, 1, 16), 1, 1e-6);
}

TEST(StepTime, NarrowModelsAndFewTokensUseLessOfTheCard) {
  const auto utilization = [](const char* preset, int64_t seq_len) {
    const Job job = job_of(preset, "a100-80gb", 1, seq_len);
    const Strategy strategy = with_defaults(job, {});
    return model_flops_utilization(job, strategy, predict(job, strategy).step_seconds);
  };
  EXPECT_LT(utilization("llama-7b", 128), 0.5 * utilization("llama-7b", 2048));
  EXPECT_LT(utilization("smollm2-135m", 2048), 0.7 * utilization("llama-7b", 2048));
}

// Kaplan et al. (2020), table 1: forward, 2 FLOPs a weight, and 2 x layers x context x width for causal attention.
TEST(Utilization, CountsTheModelsFlopsAndNoRecomputation) {
  const Job job = job_of("llama-7b", "a100-80gb", 8, 2048);
  const double weights = (32.0 * ((4 * 4096 * 4096) + (3 * 4096 * 11008))) + (32000.0 * 4096);
  const double flops = 3 * ((2 * weights) + (2.0 * 32 * 2048 * 4096)) * 128 * 2048;
  for (const int64_t layers : {0, 32}) {
    const Strategy strategy = with_defaults(job, {.checkpointed_layers = layers});
    EXPECT_NEAR(model_flops_utilization(job, strategy, 10), flops / (10 * 8 * 312e12), 1e-4);
  }
}

TEST(TimeRange, SaysWhereNothingWasMeasured) {
  const Cluster checked = cluster_of(8, 1);
  const TimeRange measured = time_range(checked, with_given({.stack = Stack::torch}, Strategy{}));
  EXPECT_TRUE(measured.is_measured);
  EXPECT_FALSE(time_range(checked, with_given({.stack = Stack::native}, Strategy{})).is_measured);
  const TimeRange guessed =
      time_range(job_of("gpt2", "t4", 1, 2).cluster, with_given({.stack = Stack::torch}, Strategy{}));
  EXPECT_FALSE(guessed.is_measured);
  EXPECT_GT(guessed.most_factor / guessed.least_factor, measured.most_factor / measured.least_factor);
}

// Returns the timings of a machine that follows the simulator's formulas, each off by up to `noise`.
Timings timings_of(const Cluster& truth, const CalibrationRequest& request, double noise) {
  std::mt19937_64 random(5);  // NOLINT(bugprone-random-generator-seed): a test repeats
  const auto noisy = [&](double seconds) {
    return seconds * std::uniform_real_distribution(1 - noise, 1 + noise)(random);
  };
  const Probes probes = choose_probes(request);
  Timings timings{.overlap = {10, 4, 11.2}};
  for (const LayerProbe& layer : probes.layers) {
    for (const Cost& cost : operator_costs(layer)) timings.operators.push_back(noisy(compute_seconds(cost, truth)));
  }
  for (const TransferProbe& probe : probes.transfers) {
    const double hops = is_collective(probe.transfer) ? static_cast<double>(request.ranks - 1) : 1;
    const double bytes = counted_bytes(probe, request.ranks);
    timings.transfers.push_back(noisy(hops * (2e-5 + (3e-6 * static_cast<double>(probe.tensors)) + (bytes / 7e10))));
  }
  return timings;
}

TEST(Calibration, FindsTheRatesBehindNoisyTimesAndAProfileKeepsThem) {
  Cluster truth = cluster_of(4, 1);
  truth.gpu.kernels = {0.6, 0.9, 0.3, 0.7, 6e-6};
  const CalibrationRequest request{DeviceKind::cuda, 80, 4};
  const ScratchFolder folder;
  const fs::path file = folder.path() / "profile.json";
  write_file_atomically(
      file, format_profile(fit_profile(find_gpu("a100-80gb"), request, timings_of(truth, request, 0.03)).profile));

  Cluster fitted = truth;
  fitted.gpu = find_gpu(file);
  for (const auto rate :
       {&KernelRates::tensor_efficiency, &KernelRates::fp32_efficiency, &KernelRates::attention_efficiency,
        &KernelRates::memory_efficiency, &KernelRates::launch_seconds})
    EXPECT_NEAR(fitted.gpu.kernels.*rate / truth.gpu.kernels.*rate, 1, 0.03);
  EXPECT_NEAR(fitted.gpu.kernels.collective_share, 0.3, 1e-9);
  EXPECT_EQ(fitted.gpu.capacity_bytes, truth.gpu.capacity_bytes);

  const Step gather = collective(Action::all_gather, MeshAxis::shard, 28e9);
  EXPECT_NEAR(seconds_of_step(gather, {.shards = 4}, fitted), 0.3, 0.01);
  // A link that was not measured is priced as before.
  fitted.gpu.link = truth.gpu.link = find_link("pcie4", "");
  EXPECT_EQ(seconds_of_step(gather, {.shards = 4}, fitted), seconds_of_step(gather, {.shards = 4}, truth));
}

TEST(Calibration, TakesTheSlowerRankInATypicalRound) {
  const CalibrationRequest request{DeviceKind::cuda, 80, 2};
  const Timings usual = timings_of(cluster_of(2, 1), request, 0);
  const auto slowed = [&usual](double factor) {
    Timings timings = usual;
    for (std::vector<double>* list : {&timings.operators, &timings.transfers}) {
      for (double& seconds : *list) seconds *= factor;
    }
    return timings;
  };
  const Timings typical =
      typical_timings(choose_probes(request), {{usual, slowed(50), usual}, {slowed(2), usual, slowed(2)}});
  EXPECT_THAT(typical.operators, testing::Pointwise(testing::DoubleNear(1e-12), slowed(2).operators));
  EXPECT_EQ(typical.transfers, slowed(2).transfers);
}

TEST(Calibration, RefusesTimesThatDoNotGrowWithTheWork) {
  const CalibrationRequest request{DeviceKind::cuda, 80, 2};
  Timings timings = timings_of(cluster_of(2, 1), request, 0);
  std::ranges::reverse(timings.transfers);
  EXPECT_THAT([&] { fit_profile(find_gpu("a100-80gb"), request, timings); },
              testing::ThrowsMessage<RunError>(testing::HasSubstr("did not grow")));
}

}  // namespace
}  // namespace headroom
