#include "planner/search/search.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "helpers.h"
#include "planner/schedule/verifier.h"
#include "planner/stacks/native/search/space.h"
#include "support/units.h"

namespace headroom {
namespace {

// A plan with offload, or with model parallelism, is taken only where it saves this share of the time.
constexpr double kLeastGain = 0.02;

// Every point of the space, with no bound and no pruning.
std::vector<Prediction> enumerate(const Job& job, const Choices& choices) {
  const Space space(job, choices);
  std::vector<Prediction> all;
  for (size_t state = 0; state < space.state_levels.size(); ++state) {
    for (size_t activations = 0; activations < space.activation_levels.size(); ++activations) {
      for (size_t index = 0; index < space.sharding_choices.size() * space.compute_choices.size(); ++index)
        all.push_back(predict(job, space.strategy_at({state, activations, index % space.sharding_choices.size(),
                                                      index / space.sharding_choices.size()})));
    }
  }
  return all;
}

TEST(Search, FindsWhatEnumerationFindsUnderEveryLimit) {
  RandomJobs random(3);
  int fitted = 0;
  int offloaded = 0;
  for (int trial = 0; trial < 16; ++trial) {
    Job job = trial % 2 == 0 ? random.job() : random.job_with_unequal_layers();
    job.workload.global_batch = random.from(1, 3 * job.cluster.gpus);
    job.cluster.nodes = job.cluster.gpus == 4 ? 2 : 1;
    job.cluster.margin_bytes = 0;
    if (trial % 8 == 1) job.workload.seq_len += 2 * kTileTokens.back();
    const Strategy drawn = random.strategy(job);
    const Choices choices =
        with_given({.tuning = drawn.tuning, .optimizer = drawn.optimizer}, Choices{.precision = drawn.precision,
                                                                                   .loss_chunk_tokens = 512,
                                                                                   .drive_layers = drawn.drive_layers,
                                                                                   .tensor_ranks = 1,
                                                                                   .pipeline_stages = 1});
    const std::vector<Prediction> all = enumerate(job, choices);
    for (int limit = 0; limit < 8; ++limit) {
      const Prediction& drawn_plan = all[static_cast<size_t>(random.from(0, std::ssize(all) - 1))];
      job.cluster.gpu.capacity_bytes =
          drawn_plan.gpu.overhead_bytes + (drawn_plan.gpu.peak_reserved_bytes * random.from(50, 110) / 100);
      double fastest = INFINITY;
      double without_offload = INFINITY;
      for (const Prediction& plan : all) {
        if (plan.gpu.peak_used_bytes() > job.cluster.gpu.capacity_bytes) continue;
        fastest = std::min(fastest, plan.step_seconds);
        if (plan.strategy.offload == Offload{}) without_offload = std::min(without_offload, plan.step_seconds);
      }
      if (without_offload < fastest * (1 + kLeastGain)) fastest = without_offload;
      const std::optional<Prediction> found = find_fastest(job, choices);
      ASSERT_EQ(found.has_value(), std::isfinite(fastest)) << "trial " << trial;
      if (!found) continue;
      EXPECT_NEAR(found->step_seconds / fastest, 1, 1e-8) << "trial " << trial << ", limit " << limit;
      EXPECT_EQ(found->verdict, Verdict::fits);
      EXPECT_NO_THROW(verify(lower(job, found->strategy)));
      ++fitted;
      offloaded += found->strategy.offload == Offload{} ? 0 : 1;
    }
  }
  EXPECT_GT(offloaded, 10);
  EXPECT_LT(offloaded, fitted);
  EXPECT_LT(fitted, 16 * 8);
}

TEST(Search, MoreMemoryNeverGivesASlowerPlan) {
  RandomJobs random(4);
  for (Job job : {job_of("llama-7b", "a100-80gb", 8, 2048), job_of("llama-7b", "v100-32gb", 4, 512),
                  job_of("qwen3-1.7b", "rtx-4090", 1, 4096)}) {
    double seconds = INFINITY;
    Strategy before;
    job.cluster.margin_bytes = 0;
    for (int64_t& bytes = job.cluster.gpu.capacity_bytes = 3 * kGiB; bytes < 90 * kGiB;
         bytes += bytes * random.from(1, 20) / 100) {
      const Prediction now = find_fastest(job, {}).value_or(Prediction{.step_seconds = INFINITY});
      const bool is_simpler = (before.offload != Offload{} && now.strategy.offload == Offload{}) ||
                              (before.degrees.ranks() > 1 && now.strategy.degrees.ranks() == 1);
      const double slack = is_simpler ? kLeastGain : 1e-8;
      EXPECT_LE(now.step_seconds, seconds * (1 + slack)) << job.model->name << " in " << format_bytes(bytes);
      seconds = now.step_seconds;
      before = now.strategy;
    }
    EXPECT_TRUE(std::isfinite(seconds));
  }
}

TEST(Search, OffloadsOnlyAsManyLayersAsItMust) {
  const Job job = job_of("llama-7b", "a100-80gb", 1, 512);
  const Strategy found =
      find_fastest(job, {.checkpointed_layers = 32, .micro_batch = 16}).value_or(Prediction{}).strategy;
  const OffloadedLayers layers = offloaded_layers(*job.model, found);
  EXPECT_GT(layers.optimizer, 0);
  EXPECT_LT(layers.optimizer, 32);
  EXPECT_NE(predict(job, with_offloaded_layers(*job.model, found, {layers.optimizer - 1})).verdict, Verdict::fits);
}

TEST(Search, HoldsWhatWasChosen) {
  const Job job = job_of("llama-7b", "a100-40gb", 8, 4096);
  const Strategy found = find_fastest(job, {.sharding = Sharding::zero3, .loss = Loss::plain, .micro_batch = 4})
                             .value_or(Prediction{})
                             .strategy;
  EXPECT_EQ(found.sharding, Sharding::zero3);
  EXPECT_EQ(found.loss, Loss::plain);
  EXPECT_EQ(found.micro_batch, 4);
  EXPECT_EQ(found.grad_accum, 4);
  EXPECT_GT(found.checkpointed_layers, 0);
  EXPECT_LT(found.checkpointed_layers, 32);
}

TEST(Search, MovesGradientsOffASingleGpuToo) {
  const Prediction found = find_fastest(job_of("llama-7b", "rtx-4090", 1, 2048), {}).value_or(Prediction{});
  EXPECT_TRUE(found.strategy.offload.optimizer);
  EXPECT_LT(found.gpu.by_kind[MemoryKind::gradients], 4 * kGiB);
}

TEST(Search, NeverAsksAV100ForWhatItLacks) {
  const Prediction found =
      find_fastest(job_of("llama-7b", "v100-32gb", 8, 512), {}).value_or(Prediction{.verdict = Verdict::invalid});
  EXPECT_EQ(found.verdict, Verdict::fits);
  EXPECT_EQ(found.strategy.precision, Precision::mixed_fp16);
  EXPECT_EQ(found.strategy.attention, Attention::sdpa);
}

}  // namespace
}  // namespace headroom
