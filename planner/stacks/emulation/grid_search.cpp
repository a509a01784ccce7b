#include "planner/stacks/emulation/grid_search.h"

#include <algorithm>

namespace headroom::emulation {
namespace {

// A setting is changed only for this much of the time, so that a plan stays near the libraries' defaults.
constexpr double kLeastGain = 0.01;

auto rank_of(const Prediction& prediction) {
  return std::pair(std::min(prediction.verdict, Verdict::gpu_oom), prediction.step_seconds);
}

class GridSearch {
 public:
  GridSearch(const Grid& grid, const Job& job, const Choices& choices) : grid_(grid), job_(job), choices_(choices) {}

  void try_grid() {
    constexpr int64_t kMostSpareDegree = 4;
    int64_t least_fitting_degree = kMostGpus;
    for (const Strategy& strategy : grid_.strategies(job_, choices_)) {
      if (!obstacles(job_, strategy).empty()) continue;
      const bool fits_without_offload =
          !tried_.empty() && best().verdict == Verdict::fits && best().strategy.offload == Offload{};
      if (fits_without_offload && strategy.offload != Offload{}) break;
      // More model parallelism than it takes to fit can still pay, where it spares recomputation.
      if (strategy.degrees.ranks() > kMostSpareDegree * least_fitting_degree) break;
      const bool fits = try_batches(strategy);
      if (fits) least_fitting_degree = std::min(least_fitting_degree, strategy.degrees.ranks());
      if (fits || grid_.lean_settings == nullptr) continue;
      if (const Strategy lean = edited(strategy, grid_.lean_settings(strategy)); lean != strategy) try_batches(lean);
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
      for (const SettingsEdit& edit : grid_.faster_settings(job_, current.strategy)) {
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

  Strategy edited(Strategy strategy, const SettingsEdit& edit) const {
    for (const auto& [setting, value] : edit) {
      if (!choices_.settings[setting] && grid_.value_of(job_, strategy, setting) != value)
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

  const Grid& grid_;
  const Job& job_;
  const Choices& choices_;
  std::vector<Prediction> tried_;
};

}  // namespace

std::vector<Prediction> search_grid(const Grid& grid, const Job& job, const Choices& choices) {
  GridSearch search(grid, job, choices);
  search.try_grid();
  if (grid.faster_settings != nullptr) search.try_settings();
  return std::move(search).ranked();
}

Ranking rank_grid(const Grid& grid, const Job& job, const Choices& choices) {
  const std::vector<Prediction> tried = search_grid(grid, job, choices);
  Ranking ranking{.had_choice = grid.strategies(job, choices).size() > 1 || !choices.checkpointed_layers};
  if (tried.empty() || !tried.front().can_run()) return ranking;
  const Prediction* last = &ranking.fastest.emplace(tried.front());
  double least_seconds = last->step_seconds;
  for (const Prediction& prediction : tried) {
    if (prediction.step_seconds < least_seconds) least_seconds = ranking.too_large.emplace(prediction).step_seconds;
    const int64_t need_bytes = prediction.gpu.peak_allocated_bytes + prediction.gpu.overhead_bytes;
    if (prediction.verdict != Verdict::fits || need_bytes > roomier_bytes(*last) ||
        ranking.roomier.size() == kRoomierPlans)
      continue;
    ranking.roomier.push_back(prediction);
    last = &prediction;
  }
  return ranking;
}

Prediction leanest_in_grid(const Grid& grid, const Job& job, const Choices& choices) {
  Choices lean = choices;
  lean.checkpointed_layers = choices.checkpointed_layers.value_or(job.model->layers);
  std::vector<Prediction> predictions;
  for (const Strategy& strategy : grid.strategies(job, lean)) predictions.push_back(predict(job, strategy));
  return std::ranges::min(predictions, {}, [&job](const Prediction& prediction) {
    return std::pair(prediction.verdict == Verdict::invalid, fullness(job, prediction));
  });
}

}  // namespace headroom::emulation
