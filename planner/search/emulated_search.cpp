#include "planner/search/emulated_search.h"

#include <algorithm>

#include "planner/stacks/hf/behaviour.h"
#include "planner/job/finding.h"
#include "planner/job/model_parallelism.h"
#include "planner/search/search.h"
#include "planner/stacks/native/search/space.h"
#include "planner/stacks/stacks.h"

namespace headroom {
namespace {

// A setting is changed only for this much of the time, so that a plan stays near the libraries' defaults.
constexpr double kLeastGain = 0.01;

using Edit = std::vector<std::pair<Setting, int64_t>>;

auto rank_of(const Prediction& prediction) {
  return std::pair(std::min(prediction.verdict, Verdict::gpu_oom), prediction.step_seconds);
}

// The sizes that transformers' documentation suggests, which take far less memory than DeepSpeed's own.
Edit lean_settings(const Strategy& strategy) {
  using enum Setting;
  if (is_fsdp(strategy.sharding)) return strategy.grad_accum > 1 ? Edit{{fsdp_no_sync, 0}} : Edit();
  if (strategy.sharding != Sharding::zero3)
    return is_zero(strategy.sharding) ? Edit{{reduce_bucket_size, kAuto}} : Edit();
  return {{reduce_bucket_size, kAuto},
          {stage3_prefetch_bucket_size, kAuto},
          {sub_group_size, 100'000'000},
          {stage3_max_live_parameters, 100'000'000},
          {stage3_max_reuse_distance, 0}};
}

std::vector<Edit> faster_settings(const Job& job, const Strategy& strategy) {
  using enum Setting;
  if (is_fsdp(strategy.sharding)) {
    return {{{fsdp_prefetch, static_cast<int64_t>(FsdpPrefetch::both)}}, {{fsdp_no_sync, 0}}};
  }
  if (!is_zero(strategy.sharding)) return {};
  std::vector<Edit> edits = {
      {{overlap_comm, 1}}, {{reduce_bucket_size, 200'000'000}}, {{reduce_bucket_size, 50'000'000}}};
  if (strategy.offload != Offload{}) edits.push_back({{pin_memory, 1}});
  if (strategy.sharding != Sharding::zero3) return edits;
  const int64_t parameters = job.model->parameter_count();
  edits.insert(edits.end(), {{{stage3_prefetch_bucket_size, 500'000'000}},
                             {{stage3_param_persistence_threshold, 1'000'000}},
                             {{stage3_max_live_parameters, parameters}, {stage3_max_reuse_distance, 2 * parameters}}});
  return edits;
}

class EmulatedSearch {
 public:
  EmulatedSearch(const Job& job, const Choices& choices) : job_(job), choices_(choices) {}

  void try_grid(LibrarySettings settings) {
    constexpr int64_t kMostSpareDegree = 4;
    int64_t least_fitting_degree = kMostGpus;
    for (const Strategy& strategy : open_strategies(job_, choices_)) {
      if (!obstacles(job_, strategy).empty()) continue;
      const bool fits_without_offload =
          !tried_.empty() && best().verdict == Verdict::fits && best().strategy.offload == Offload{};
      if (fits_without_offload && strategy.offload != Offload{}) break;
      // More model parallelism than it takes to fit can still pay, where it spares recomputation.
      if (strategy.degrees.ranks() > kMostSpareDegree * least_fitting_degree) break;
      const bool fits = try_batches(strategy);
      if (fits) least_fitting_degree = std::min(least_fitting_degree, strategy.degrees.ranks());
      if (fits || settings == LibrarySettings::kept || strategy.stack == Stack::megatron) continue;
      if (const Strategy lean = edited(strategy, lean_settings(strategy)); lean != strategy) try_batches(lean);
    }
  }

  // The fastest of each sharding gets its turn, since defaults suit some worse than others.
  void try_settings() {
    for (const Sharding sharding : all_of<Sharding>()) {
      std::optional<Prediction> leader;
      for (const Prediction& tried : tried_) {
        if (tried.strategy.sharding == sharding && (!leader || rank_of(tried) < rank_of(*leader))) leader = tried;
      }
      if (!leader || leader->verdict != Verdict::fits) continue;
      Prediction current = *leader;
      for (const Edit& edit : faster_settings(job_, current.strategy)) {
        const Strategy strategy = edited(current.strategy, edit);
        if (strategy == current.strategy) continue;
        const Prediction trial = predict(job_, strategy);
        if (trial.verdict == Verdict::fits && trial.step_seconds < (1 - kLeastGain) * current.step_seconds)
          tried_.push_back(current = trial);
      }
    }
  }

  std::vector<Prediction> ranked() && {
    std::ranges::stable_sort(tried_, {}, rank_of);
    return std::move(tried_);
  }

 private:
  const Prediction& best() const { return *std::ranges::min_element(tried_, {}, rank_of); }

  Strategy edited(Strategy strategy, const Edit& edit) const {
    for (const auto& [setting, value] : edit) {
      if (!choices_.settings[setting] && hf::Behaviour(job_, strategy).value(setting) != value)
        strategy.settings[setting] = value;
    }
    return strategy;
  }

  // With checkpointing and without, each up to its largest micro-batch. Returns whether any fits.
  bool try_batches(Strategy strategy) {
    const bool is_batch_open = !choices_.micro_batch && !choices_.grad_accum;
    const std::vector<int64_t> micro_batches = micro_batch_options(job_, strategy.degrees);
    bool has_fit = false;
    for (const int64_t layers : fixed_or(choices_.checkpointed_layers, {job_.model->layers, 0})) {
      strategy.checkpointed_layers = layers;
      const int64_t largest = largest_where(1, is_batch_open ? std::ssize(micro_batches) : 1, [&](int64_t option) {
        if (is_batch_open) strategy = with_micro_batch(job_, strategy, micro_batches[static_cast<size_t>(option - 1)]);
        return tried_.emplace_back(predict(job_, strategy)).verdict == Verdict::fits;
      });
      if (largest == 0) break;
      has_fit = true;
    }
    return has_fit;
  }

  const Job& job_;
  const Choices& choices_;
  std::vector<Prediction> tried_;
};

// The distributed optimizer saves memory and costs no time.
std::vector<Strategy> megatron_strategies(const Job& job, const Choices& choices) {
  std::vector<Strategy> strategies;
  for (const Degrees& degrees : open_degrees(job, choices)) {
    Choices chosen = with_degrees(choices, degrees);
    if (!choices.sharding && data_ranks(job, degrees) > 1) chosen.sharding = Sharding::zero1;
    std::optional<int64_t>& splits_tokens = chosen.settings[Setting::sequence_parallel];
    if (!splits_tokens && degrees.tensor > 1) splits_tokens = 1;
    strategies.push_back(with_defaults(job, chosen));
  }
  return strategies;
}

}  // namespace

std::vector<Strategy> open_strategies(const Job& job, const Choices& choices) {
  if (choices.stack == Stack::megatron) return megatron_strategies(job, choices);
  const bool is_hf = choices.stack == Stack::hf;
  std::vector<Sharding> shardings = {job.cluster.gpus == 1 ? Sharding::none : Sharding::ddp, Sharding::fsdp_full};
  if (is_hf) shardings.insert(shardings.begin() + 1, {Sharding::zero2, Sharding::zero3});
  if (job.cluster.gpus > 1) shardings.push_back(Sharding::fsdp_grad_op);
  // With --bf16 or --fp16, the sharding decides whether the weights are fp32 or have a master.
  const Strategy usual = with_defaults(job, choices);
  const Precision precision = usual.precision;
  const bool is_bf16 = dtype_of(precision) == DType::bf16;
  // Trainer offers hybrid sharding with FSDP1 only.
  if (job.cluster.nodes > 1 && (!is_hf || hf::Behaviour(job, usual).value(Setting::fsdp_version) == 1))
    shardings.push_back(Sharding::fsdp_hybrid);

  std::vector<Strategy> strategies;
  for (const Offload offload :
       fixed_or(choices.offload, {Offload{}, kOptimizerOffload, {.optimizer = true, .params = true}})) {
    for (const Sharding sharding : fixed_or(choices.sharding, shardings)) {
      if (!choices.sharding && job.cluster.gpus == 1 && sharding != Sharding::none && offload == Offload{}) continue;
      if (!choices.offload && is_fsdp(sharding) && offload == kOptimizerOffload) continue;
      if (!choices.sharding && sharding > Sharding::fsdp_full && offload != Offload{}) continue;
      Choices chosen = choices;
      chosen.offload = offload;
      chosen.sharding = sharding;
      chosen.precision = precision;
      if (!choices.sharding && precision != Precision::fp32 &&
          (is_zero(sharding) || (is_fsdp(sharding) && is_amp(precision))))
        chosen.precision = is_bf16 ? Precision::mixed_bf16 : Precision::mixed_fp16;
      if (!choices.sharding && is_hf && is_mixed(precision) && sharding <= Sharding::ddp &&
          usual.tuning == Tuning::full)
        chosen.precision = is_bf16 ? Precision::amp_bf16 : Precision::amp_fp16;
      if (!choices.micro_batch && !choices.grad_accum) chosen.micro_batch = 1;
      strategies.push_back(with_defaults(job, chosen));
    }
  }
  return strategies;
}

std::vector<Prediction> try_emulated(const Job& job, const Choices& choices, LibrarySettings settings) {
  EmulatedSearch search(job, choices);
  search.try_grid(settings);
  if (settings == LibrarySettings::searched && choices.stack != Stack::megatron) search.try_settings();
  return std::move(search).ranked();
}

}  // namespace headroom
