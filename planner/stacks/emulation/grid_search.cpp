#include "planner/stacks/emulation/grid_search.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>

#include "support/units.h"

namespace headroom::emulation {
namespace {

// A setting is changed only for this much of the time, so that a plan stays near the libraries' defaults.
constexpr double kLeastGain = 0.01;
// An estimate of time may be this much too high, so a candidate within it of the leader is still simulated.
constexpr double kEstimateDoubt = 0.03;
// Once a plan fits, full simulations stop after so many events. That is about a quarter of a second.
constexpr int64_t kMostEvents = 2'000'000;
// More model parallelism than it takes to fit can still pay, where it spares recomputation.
constexpr int64_t kMostSpareDegree = 4;

auto rank_of(const Prediction& prediction) {
  return std::pair(std::min(prediction.verdict, Verdict::gpu_oom), prediction.step_seconds);
}

int64_t need_bytes_of(const Prediction& prediction) {
  return prediction.gpu.peak_allocated_bytes + prediction.gpu.overhead_bytes;
}

bool is_batch_open(const Choices& choices) { return !choices.micro_batch && !choices.grad_accum; }

int64_t most_checkpointed_layers(const Job& job) { return job.model->can_checkpoint ? job.model->layers : 0; }

// Gives a layout the smallest micro-batch and the most checkpointing that the choices allow.
Strategy at_its_smallest(const Job& job, const Choices& choices, Strategy layout) {
  layout.checkpointed_layers = choices.checkpointed_layers.value_or(most_checkpointed_layers(job));
  return is_batch_open(choices) ? with_micro_batch(job, layout, 1) : layout;
}

// One layout at each of its micro-batches. A larger one never takes less memory, nor more time.
class Ladder {
 public:
  Ladder(const Job& job, const Choices& choices, const Strategy& layout) : job_(job) {
    // These trainers give every micro-batch the same size, so any other would change the global batch.
    for (const int64_t samples : micro_batch_options(job, layout.degrees)) {
      if (is_batch_open(choices) && samples_per_rank(job, layout.degrees) % samples == 0)
        rungs_.push_back(with_micro_batch(job, layout, samples));
    }
    if (rungs_.empty()) rungs_.push_back(layout);
    lower_top(rungs_.size());
  }

  const Strategy& layout() const { return rungs_.front(); }
  bool has_candidate() const { return top_ > 0; }
  const std::map<size_t, Prediction>& estimates() const { return estimates_; }

  const Prediction& leader() { return at(top_ - 1); }

  // Learns from the leader's full simulation how far the bounds fall short.
  void settle(const Prediction& exact) {
    const bool is_over =
        exact.verdict == Verdict::fits || (exact.verdict == Verdict::host_oom && !exact.strategy.offload.activations);
    shortfall_bytes_ = std::max<int64_t>(0, need_bytes_of(exact) - need_bytes_of(leader()));
    lower_top(is_over ? 0 : top_ - 1);
  }

 private:
  const Prediction& at(size_t rung) {
    const auto [entry, is_new] = estimates_.try_emplace(rung);
    if (is_new) entry->second = estimate(job_, rungs_[rung]);
    return entry->second;
  }

  // The lowest rung stays unless its own bound rules it out, so that no fit is missed.
  void lower_top(size_t most) {
    top_ = static_cast<size_t>(largest_where(1, static_cast<int64_t>(most), [this](int64_t count) {
      const Prediction& bound = at(static_cast<size_t>(count - 1));
      if (count == 1) return bound.can_run();
      return bound.verdict == Verdict::fits &&
             need_bytes_of(bound) + shortfall_bytes_ <= comfortable_gpu_bytes(job_.cluster);
    }));
  }

  const Job& job_;
  std::vector<Strategy> rungs_;
  std::map<size_t, Prediction> estimates_;
  size_t top_ = 0;  // So many rungs may still fit.
  int64_t shortfall_bytes_ = 0;
};

class GridSearch {
 public:
  GridSearch(const Grid& grid, const Job& job, const Choices& choices) : grid_(grid), job_(job), choices_(choices) {
    for (const Tier tier : all_of<Tier>()) {
      if (has_fit()) break;
      open_tier(tier);
      simulate_leaders();
    }
    if (has_fit() && grid.faster != nullptr) tune();
  }

  std::optional<Prediction> fastest() const {
    return !simulated_.empty() && best().can_run() ? std::optional(best()) : std::nullopt;
  }

  // Returns all that was simulated or estimated, from the fastest down.
  std::vector<Prediction> all_seen() const {
    std::vector<Prediction> seen = simulated_;
    for (const Ladder& ladder : ladders_) {
      for (const auto& [rung, bound] : ladder.estimates()) {
        if (std::ranges::count(simulated_, bound.strategy, &Prediction::strategy) == 0) seen.push_back(bound);
      }
    }
    std::ranges::stable_sort(seen, {}, &Prediction::step_seconds);
    return seen;
  }

 private:
  const Prediction& best() const { return tuned_ ? *tuned_ : *std::ranges::min_element(simulated_, {}, rank_of); }
  bool has_fit() const { return !simulated_.empty() && best().verdict == Verdict::fits; }

  Prediction simulate(const Strategy& strategy) { return note(predict(job_, strategy)); }
  Prediction note(const Prediction& exact) {
    events_ += exact.simulated_events;
    return simulated_.emplace_back(exact);
  }

  // Returns whether the layout may fit.
  bool open_layout(Strategy layout) {
    bool may_fit = false;
    for (const int64_t layers : fixed_or(choices_.checkpointed_layers, {most_checkpointed_layers(job_), 0})) {
      layout.checkpointed_layers = layers;
      if (!ladders_.emplace_back(job_, choices_, layout).has_candidate()) break;
      may_fit = true;
    }
    return may_fit;
  }

  void open_leaner(const Strategy& layout) {
    if (grid_.leaner == nullptr) return;
    if (const Strategy lean = grid_.leaner(job_, choices_, layout); lean != layout) open_layout(lean);
  }

  void open_tier(Tier tier) {
    int64_t least_degree = kMostGpus;
    for (const Strategy& layout : grid_.layouts(job_, choices_, tier)) {
      if (!obstacles(job_, layout).empty()) continue;
      if (layout.degrees.ranks() > kMostSpareDegree * least_degree) break;
      if (open_layout(layout)) {
        least_degree = std::min(least_degree, layout.degrees.ranks());
      } else {
        open_leaner(layout);
      }
    }
  }

  void simulate_leaders() {
    while (!has_fit() || events_ < kMostEvents) {
      Ladder* next = nullptr;
      for (Ladder& ladder : ladders_) {
        if (ladder.has_candidate() && (next == nullptr || rank_of(ladder.leader()) < rank_of(next->leader())))
          next = &ladder;
      }
      if (next == nullptr) return;
      const Prediction& bound = next->leader();
      if (has_fit() &&
          (bound.verdict != Verdict::fits || bound.step_seconds > best().step_seconds * (1 + kEstimateDoubt)))
        return;
      const Prediction exact = note(made_exact(job_, bound));
      next->settle(exact);
      if (exact.verdict != Verdict::fits && exact.strategy == at_its_smallest(job_, choices_, next->layout()))
        open_leaner(exact.strategy);
    }
  }

  Prediction sped_up(Prediction current) {
    for (const Edit& edit : grid_.faster(job_, choices_, current.strategy)) {
      Strategy strategy = current.strategy;
      edit(strategy);
      if (strategy == current.strategy || events_ >= kMostEvents) continue;
      const Prediction trial = simulate(strategy);
      if (trial.verdict == Verdict::fits && trial.step_seconds < (1 - kLeastGain) * current.step_seconds)
        current = trial;
    }
    return current;
  }

  // Takes back the options that the plan does not need, even past the limit on work if the estimates allow it.
  Prediction made_plain(Prediction current) {
    const double most_seconds = current.step_seconds * (1 + kLeastGain);
    const double most_estimated_seconds = estimate(job_, current.strategy).step_seconds * (1 + kLeastGain);
    for (const Edit& edit : grid_.plainer(job_, choices_, current.strategy)) {
      Strategy strategy = current.strategy;
      edit(strategy);
      if (strategy == current.strategy || events_ >= kMostEvents * 3 / 2) continue;
      const Prediction bound = estimate(job_, strategy);
      if (bound.verdict != Verdict::fits || bound.step_seconds > most_estimated_seconds) continue;
      const Prediction trial = note(made_exact(job_, bound));
      if (trial.verdict == Verdict::fits && trial.step_seconds <= most_seconds) current = trial;
    }
    return current;
  }

  // The fastest of each sharding gets its turn, since defaults suit some worse than others. Of plans that are as good
  // as equal, the simplest sharding wins.
  void tune() {
    std::vector<Prediction> leaders = simulated_;
    std::erase_if(leaders, [](const Prediction& each) { return each.verdict != Verdict::fits; });
    std::ranges::stable_sort(leaders, {}, &Prediction::step_seconds);
    std::map<Sharding, Prediction> by_sharding;
    for (const Prediction& leader : leaders) {
      if (!by_sharding.contains(leader.strategy.sharding)) by_sharding[leader.strategy.sharding] = sped_up(leader);
    }
    Prediction winner = by_sharding.begin()->second;
    for (const auto& [sharding, plan] : by_sharding) {
      if (plan.step_seconds < (1 - kLeastGain) * winner.step_seconds) winner = plan;
    }
    tuned_ = made_plain(winner);
  }

  const Grid& grid_;
  const Job& job_;
  const Choices& choices_;
  std::deque<Ladder> ladders_;
  std::vector<Prediction> simulated_;
  std::optional<Prediction> tuned_;
  int64_t events_ = 0;
};

Prediction nearest_to_fitting(const Job& job, const std::vector<Prediction>& predictions) {
  return made_exact(job, std::ranges::min(predictions, {}, [&job](const Prediction& prediction) {
                      return std::pair(prediction.verdict == Verdict::invalid, fullness(job, prediction));
                    }));
}

// Lists each layout of a tier as lean as it can be, the most sharded first.
std::vector<Strategy> smallest_layouts(const Grid& grid, const Job& job, const Choices& choices, Tier tier) {
  std::vector<Strategy> layouts = grid.layouts(job, choices, tier);
  std::erase_if(layouts, [&job](const Strategy& layout) { return !obstacles(job, layout).empty(); });
  for (Strategy& layout : layouts) layout = at_its_smallest(job, choices, layout);
  std::ranges::reverse(layouts);
  return layouts;
}

}  // namespace

std::optional<Prediction> fastest_in_grid(const Grid& grid, const Job& job, const Choices& choices) {
  return GridSearch(grid, job, choices).fastest();
}

Ranking rank_grid(const Grid& grid, const Job& job, const Choices& choices) {
  const GridSearch search(grid, job, choices);
  Ranking ranking{.fastest = search.fastest(),
                  .had_choice = !choices.sharding || !choices.offload || !choices.checkpointed_layers};
  const std::vector<Prediction> seen = search.all_seen();
  if (!ranking.fastest) {
    if (!seen.empty()) ranking.nearest = nearest_to_fitting(job, seen);
    return ranking;
  }
  const Prediction& fastest = *ranking.fastest;
  const auto too_large = std::ranges::find_if(seen, [&job](const Prediction& each) {
    return !each.can_run() && each.verdict != Verdict::invalid &&
           need_bytes_of(each) <= largest_card_bytes(job.cluster);
  });
  if (too_large != seen.end() && too_large->step_seconds < fastest.step_seconds) {
    const Prediction exact = made_exact(job, *too_large);
    if (exact.step_seconds < fastest.step_seconds && exact.gpu.peak_used_bytes() <= largest_card_bytes(job.cluster))
      ranking.too_large = exact;
  }
  size_t tries_left = kRoomierPlans + 1;
  for (const Prediction& each : seen) {
    const Prediction& last = ranking.roomier.empty() ? fastest : ranking.roomier.back();
    if (each.verdict != Verdict::fits || need_bytes_of(each) > roomier_bytes(last)) continue;
    const Prediction exact = made_exact(job, each);
    if (exact.verdict == Verdict::fits && need_bytes_of(exact) <= roomier_bytes(last)) ranking.roomier.push_back(exact);
    if (--tries_left == 0 || ranking.roomier.size() == kRoomierPlans) break;
  }
  return ranking;
}

Prediction leanest_in_grid(const Grid& grid, const Job& job, const Choices& choices) {
  std::vector<Prediction> bounds;
  for (const Tier tier : all_of<Tier>()) {
    for (const Strategy& layout : grid.layouts(job, choices, tier))
      bounds.push_back(estimate(job, at_its_smallest(job, choices, layout)));
  }
  return nearest_to_fitting(job, bounds);
}

std::optional<Prediction> any_fit_in_grid(const Grid& grid, const Job& job, const Choices& choices) {
  constexpr int kMostTries = 3;
  int tries = 0;
  for (const Tier tier : {Tier::on_gpu, Tier::offloaded}) {
    std::vector<Prediction> bounds;
    for (const Strategy& layout : smallest_layouts(grid, job, choices, tier))
      bounds.push_back(estimate(job, grid.leaner == nullptr ? layout : grid.leaner(job, choices, layout)));
    // The first try is the fastest, and any other the one with the most room.
    std::ranges::stable_sort(bounds, {}, rank_of);
    if (!bounds.empty())
      std::ranges::stable_sort(bounds.begin() + 1, bounds.end(), {},
                               [&job](const Prediction& bound) { return fullness(job, bound); });
    for (const Prediction& bound : bounds) {
      if (bound.verdict != Verdict::fits || ++tries > kMostTries) continue;
      if (Prediction exact = made_exact(job, bound); exact.verdict == Verdict::fits) return exact;
    }
  }
  return std::nullopt;
}

bool may_fit_in_grid(const Grid& grid, const Job& job, const Choices& choices) {
  return std::ranges::any_of(std::array{Tier::offloaded, Tier::on_gpu}, [&](Tier tier) {
    return std::ranges::any_of(smallest_layouts(grid, job, choices, tier), [&](const Strategy& layout) {
      return estimate(job, grid.leaner == nullptr ? layout : grid.leaner(job, choices, layout)).verdict ==
             Verdict::fits;
    });
  });
}

}  // namespace headroom::emulation
