#include <algorithm>

#include "helpers.h"
#include "planner/search/prediction.h"
#include "planner/simulator/allocators.h"
#include "support/units.h"

namespace headroom {
namespace {

double state_bytes_per_parameter(const Job& job, const Choices& choices) {
  const BytesByKind bytes = predict(job, with_defaults(job, choices)).gpu.by_kind;
  return static_cast<double>(bytes[MemoryKind::weights] + bytes[MemoryKind::gradients] + bytes[MemoryKind::optimizer]) /
         static_cast<double>(job.model->parameter_count());
}

TEST(ExpandableSegments, ReusesTheSmallestHoleAndMergesNeighbours) {
  ExpandableSegmentsModel model;
  const Allocation large = model.allocate(8 * kMiB, Stream::compute);
  const Allocation between = model.allocate(2 * kMiB, Stream::compute);
  const Allocation small = model.allocate(4 * kMiB, Stream::compute);
  model.allocate(2 * kMiB, Stream::compute);
  model.free(large);
  model.free(small);
  const Allocation reused = model.allocate(3 * kMiB, Stream::compute);
  EXPECT_EQ(reused.address, small.address);
  model.free(reused);
  model.free(between);
  EXPECT_EQ(model.allocate(14 * kMiB, Stream::compute).address, 0);
  EXPECT_EQ(model.reserved_bytes(), 20 * kMiB);
  EXPECT_EQ(model.allocate(5 * kMiB, Stream::compute).address, 16 * kMiB);
  EXPECT_EQ(model.allocate(1, Stream::compute).bytes, 512);
  EXPECT_EQ(model.reserved_bytes(), 42 * kMiB);
}

// The ZeRO paper's accounting (Rajbhandari et al., 2020), with fp32 gradients: 2 + 4 + 12 bytes.
TEST(Memory, ModelStateFollowsTheZeroPaper) {
  const Job job = job_of("llama-7b", "a100-80gb", 8, 512);
  EXPECT_NEAR(state_bytes_per_parameter(job, {.sharding = Sharding::ddp}), 18, 1e-3);
  EXPECT_NEAR(state_bytes_per_parameter(job, {.sharding = Sharding::zero1}), 6 + (12.0 / 8), 1e-3);
  EXPECT_NEAR(state_bytes_per_parameter(job, {.sharding = Sharding::zero2}), 2 + (16.0 / 8), 1e-3);
  EXPECT_NEAR(state_bytes_per_parameter(job, {.sharding = Sharding::zero3}), 18.0 / 8, 1e-3);
  EXPECT_NEAR(state_bytes_per_parameter(job, {.sharding = Sharding::zero3, .offload = kOptimizerOffload}), 2.0 / 8,
              1e-3);
  EXPECT_NEAR(state_bytes_per_parameter(job, {.precision = Precision::fp32, .sharding = Sharding::ddp}), 16, 1e-3);
}

TEST(Memory, LeanerMethodsKeepOnlyWhatTheyNeed) {
  const Job job = job_of("llama-7b", "a100-80gb", 1, 512);
  EXPECT_NEAR(state_bytes_per_parameter(job, with_given({.optimizer = Optimizer::lomo}, Choices{})), 2, 1e-3);
  EXPECT_NEAR(state_bytes_per_parameter(job, with_given({.optimizer = Optimizer::adafactor}, Choices{})), 2 + 4 + 4,
              1e-2);
  EXPECT_NEAR(state_bytes_per_parameter(job, {.precision = Precision::pure_bf16}), 2 + 4 + 2 + 2, 1e-3);
  // 4,194,304 parameters in adapters, at 18 bytes each.
  EXPECT_NEAR(state_bytes_per_parameter(
                  job, with_given({.tuning = Tuning::lora}, Choices{.lora = {.rank = 8, .targets = "q_proj,v_proj"}})),
              2.0112, 1e-4);
}

TEST(Memory, LoadingTakesOnlyARanksShareOfOneBlockOnTheHost) {
  const Job job = job_of("llama-65b", "a100-80gb", 8, 512);
  const HostMemory host = predict(job, with_defaults(job, {.sharding = Sharding::zero3})).host;
  const int64_t layer_parameters = job.model->parameter_count() / job.model->layers;
  EXPECT_LT(host.peak_bytes - host.by_kind[MemoryKind::processes], 4 * layer_parameters);
}

TEST(Memory, ACheckpointedLayerKeepsOnlyItsInput) {
  const Job job = job_of("llama-7b", "a100-80gb", 1, 512);
  // 32 layers' inputs, the final norm's input and output, and its statistics.
  EXPECT_EQ(predict(job, with_defaults(job, {.checkpointed_layers = 32})).gpu.saved_for_backward_bytes,
            512 * ((34 * 4096 * 2) + 4));
}

TEST(Memory, TheEarliestFailureDecides) {
  Job job = job_of("llama-7b", "a100-40gb", 8, 4096);
  const Strategy strategy =
      with_defaults(job, {.sharding = Sharding::zero3, .offload = kOptimizerOffload, .micro_batch = 8});
  EXPECT_EQ(predict(job, strategy).verdict, Verdict::gpu_oom);
  EXPECT_EQ(predict(job, strategy).phase, Phase::forward);
  job.cluster.host_ram_bytes = 64 * kGiB;
  EXPECT_EQ(predict(job, strategy).verdict, Verdict::host_oom);
  EXPECT_EQ(predict(job, strategy).phase, Phase::load);
}

TEST(Memory, OneByteShortIsNeverAFit) {
  RandomJobs random(2);
  for (int trial = 0; trial < 50; ++trial) {
    Job job = random.job();
    const Strategy strategy = random.strategy(job);
    const GpuMemory gpu = predict(job, strategy).gpu;
    EXPECT_GE(gpu.peak_reserved_bytes, gpu.peak_allocated_bytes);
    job.cluster.gpu.capacity_bytes = gpu.peak_used_bytes();
    EXPECT_EQ(predict(job, strategy).verdict, Verdict::tight);
    --job.cluster.gpu.capacity_bytes;
    EXPECT_EQ(predict(job, strategy).verdict, Verdict::gpu_oom);
  }
}

TEST(Time, IsNearSixFlopsAParameterAToken) {
  const Job job = job_of("llama-7b", "a100-80gb", 8, 2048);
  const double seconds_at_peak = 6 * 6.7e9 * 16 * 2048 / job.cluster.gpu.tensor_flops_per_second;
  const double seconds = predict(job, with_defaults(job, {.sharding = Sharding::zero1})).step_seconds;
  EXPECT_GT(seconds, seconds_at_peak / 0.7);
  EXPECT_LT(seconds, seconds_at_peak / 0.35);
}

TEST(Time, OverlapHidesTransfersAndRecomputationCosts) {
  const Job job = job_of("llama-7b", "a100-80gb-pcie", 8, 2048);
  const auto seconds = [&job](int64_t prefetch_depth, int64_t layers) {
    return predict(job, with_defaults(job, {.sharding = Sharding::zero3,
                                            .checkpointed_layers = layers,
                                            .micro_batch = 4,
                                            .prefetch_depth = prefetch_depth}))
        .step_seconds;
  };
  EXPECT_LT(seconds(1, 0), 0.8 * seconds(0, 0));
  EXPECT_GT(seconds(1, 32), 1.1 * seconds(1, 0));
}

}  // namespace
}  // namespace headroom
