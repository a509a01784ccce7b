#include <algorithm>
#include <cmath>

#include "helpers.h"
#include "models/short_models.h"
#include "planner/advice/changes.h"
#include "planner/job/model_parallelism.h"
#include "planner/search/search.h"
#include "planner/stacks/hf/rules.h"
#include "support/units.h"

namespace headroom {
namespace {

template <typename Value>
Value one_of(RandomJobs& random, std::initializer_list<Value> values) {
  return *(values.begin() + random.from(0, std::ssize(values) - 1));
}

Job draw_real_job(RandomJobs& random) {
  Job job = job_of(one_of(random, {"gpt2-medium", "llama-3.2-1b", "qwen2.5-1.5b", "llama-3-8b", "qwen3-14b",
                                   "gemma-4-e4b", "qwen3.5-4b", "gpt-oss-20b"}),
                   one_of(random, {"t4", "rtx-4090", "a100-40gb", "h100-80gb"}), one_of(random, {1, 2, 8}),
                   random.from(64, 1024));
  if (job.model->family != "gpt2") job.workload.seq_len *= one_of(random, {1, 4, 16});
  job.workload.global_batch = job.cluster.gpus * one_of(random, {1, 4, 6});
  job.cluster.host_ram_bytes = random.from(8, 400) * kGiB;
  return job;
}

// Leaves open only what a search may vary.
Choices draw_job_choices(RandomJobs& random, const Job& job) {
  const bool has_bf16 = job.cluster.gpu.has_bf16();
  Choices choices = with_given(
      {.stack = Stack::hf, .tuning = one_of(random, {Tuning::full, Tuning::full, Tuning::lora, Tuning::qlora})},
      Choices{.precision = has_bf16 ? one_of(random, {Precision::amp_bf16, Precision::mixed_bf16, Precision::pure_bf16})
                                    : one_of(random, {Precision::amp_fp16, Precision::mixed_fp16}),
              .lora = {.targets = one_of(random, {"", "all-linear"})},
              .keeps_precision = true});
  // transformers does not quantise a checkpoint a second time.
  if (job.model->quantization && choices.tuning == Tuning::qlora) choices.tuning = Tuning::lora;
  if (random.from(0, 2) == 0) choices.settings[Setting::transformers] = version(4, 51);
  return choices;
}

Strategy draw_trainer_strategy(RandomJobs& random, const Job& job, Choices choices) {
  while (true) {
    choices.sharding = static_cast<Sharding>(random.from(0, 7));
    choices.offload = {random.from(0, 2) == 0, random.from(0, 3) == 0, random.from(0, 3) == 0};
    choices.checkpointed_layers = one_of<int64_t>(random, {0, job.model->layers, job.model->layers});
    choices.attention = static_cast<Attention>(random.from(0, 2));
    choices.loss = static_cast<Loss>(random.from(0, 2));
    choices.micro_batch = one_of(random, {1, 1, 2});
    Strategy strategy = with_defaults(job, choices);
    // `fit` takes a kernel that transformers lacks to be patched in, which no search may assume.
    if (obstacles(job, strategy).empty() && hf::library_has(strategy.attention, job, strategy)) return strategy;
  }
}

std::string describe(const Job& job, const Strategy& strategy) {
  return job.model->name + " on " + std::to_string(job.cluster.gpus) + " " + job.cluster.gpu.name + " at " +
         std::to_string(job.workload.seq_len) + " " + join(flags_of(strategy, *job.model), " ");
}

TEST(ShortModels, DifferByOnePeriodOfTheLayers) {
  const Model model = model_from(R"({"model_type": "gemma3_text", "num_hidden_layers": 62, "vocab_size": 1000,
      "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2})");
  const ShortModels models = shorten(model).value_or(ShortModels{});
  ASSERT_TRUE(models.longer);
  EXPECT_EQ(models.longer->layers - models.shorter->layers, 6);
  const int64_t period = models.longer->parameter_count() - models.shorter->parameter_count();
  EXPECT_EQ(models.longer->parameter_count() + (models.periods_left_out * period), model.parameter_count());
}

TEST(Estimate, IsABoundOnMemoryAndNearlyTheTruth) {
  RandomJobs random(1);
  std::vector<double> shares;
  std::vector<double> time_errors;
  for (int trial = 0; trial < 200; ++trial) {
    const Job job = draw_real_job(random);
    const Strategy strategy = draw_trainer_strategy(random, job, draw_job_choices(random, job));
    const Prediction bound = estimate(job, strategy);
    const Prediction exact = predict(job, strategy);
    ASSERT_TRUE(bound.is_estimate);
    shares.push_back(real(bound.gpu.peak_allocated_bytes) / real(exact.gpu.peak_allocated_bytes));
    EXPECT_LE(shares.back(), 1.002) << describe(job, strategy);
    EXPECT_LE(real(bound.host.peak_bytes) / real(exact.host.peak_bytes), 1.002) << describe(job, strategy);
    time_errors.push_back(std::abs(std::log(bound.step_seconds / exact.step_seconds)));
  }
  std::ranges::sort(shares);
  EXPECT_GT(shares[shares.size() / 2], 0.97);
  // The time only orders the candidates, which are then priced exactly.
  std::ranges::sort(time_errors);
  EXPECT_LT(time_errors[time_errors.size() / 2], 0.02);
  EXPECT_LT(time_errors[time_errors.size() * 95 / 100], 0.25);
}

TEST(Estimate, BoundsAPipelineByItsFirstStage) {
  RandomJobs random(2);
  for (int trial = 0; trial < 20; ++trial) {
    const Job job = job_of("llama-2-13b", "a100-80gb", 16, 512 * random.from(1, 8));
    const Strategy strategy = with_defaults(
        job, with_given({.stack = Stack::megatron}, Choices{.checkpointed_layers = one_of(random, {0, 40}),
                                                            .tensor_ranks = one_of(random, {1, 2}),
                                                            .pipeline_stages = one_of(random, {1, 2, 8})}));
    const Prediction bound = estimate(job, strategy);
    const Prediction exact = predict(job, strategy);
    EXPECT_LE(bound.gpu.peak_used_bytes(), exact.gpu.peak_used_bytes()) << describe(job, strategy);
    EXPECT_NEAR(std::log(bound.step_seconds / exact.step_seconds), 0, 0.25) << describe(job, strategy);
  }
}

// Gives the job just enough memory for the strategy, which is where a promise is likeliest to break.
bool make_it_just_fit(Job& job, const Strategy& strategy) {
  job.cluster.gpu.capacity_bytes = job.cluster.card_bytes = 4096 * kGiB;
  job.cluster.host_ram_bytes.reset();
  const Prediction roomy = predict(job, strategy);
  job.cluster.host_ram_bytes = roomy.host.peak_bytes / 10 * 14;
  job.cluster.gpu.capacity_bytes = roomy.gpu.peak_allocated_bytes + roomy.gpu.overhead_bytes;
  for (int step = 0; step < 12; ++step) {
    job.cluster.gpu.capacity_bytes += job.cluster.gpu.capacity_bytes / 22;
    if (predict(job, strategy).verdict == Verdict::fits) return true;
  }
  return false;
}

TEST(Promises, MoreMemoryOrAShorterSequenceNeverTurnsAFitIntoAFailure) {
  RandomJobs random(3);
  int fitted = 0;
  for (int trial = 0; trial < 40; ++trial) {
    Job job = draw_real_job(random);
    const Strategy strategy = draw_trainer_strategy(random, job, draw_job_choices(random, job));
    if (!make_it_just_fit(job, strategy)) continue;
    ++fitted;
    for (int variant = 0; variant < 4; ++variant) {
      Job easier = job;
      easier.workload.seq_len -= variant < 3 ? random.from(1, job.workload.seq_len / 4) : 0;
      if (variant >= 2) easier.cluster.gpu.capacity_bytes += random.from(1, 2048) * kMiB;
      EXPECT_TRUE(predict(easier, strategy).can_run()) << describe(easier, strategy);
    }
  }
  EXPECT_GT(fitted, 25);
}

TEST(Promises, PlanIsNeverBeatenOnFittingByARandomFit) {
  RandomJobs random(4);
  int fitted = 0;
  for (int trial = 0; trial < 40; ++trial) {
    Job job = draw_real_job(random);
    const Choices choices = draw_job_choices(random, job);
    const Strategy strategy = draw_trainer_strategy(random, job, choices);
    if (!make_it_just_fit(job, strategy)) continue;
    ++fitted;
    const Prediction found = find_fastest(job, choices).value_or(Prediction{.verdict = Verdict::invalid});
    EXPECT_EQ(found.verdict, Verdict::fits) << describe(job, strategy);
    EXPECT_EQ(found.strategy.precision, strategy.precision);
  }
  EXPECT_GT(fitted, 25);
}

}  // namespace
}  // namespace headroom
