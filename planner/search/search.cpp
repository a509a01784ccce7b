#include "planner/search/search.h"

#include <algorithm>
#include <numeric>

#include "planner/stacks/native/search/degree_search.h"

namespace headroom {
namespace {

constexpr size_t kRoomierPlans = 2;

// The most that a plan may use to count as roomier than this one.
int64_t roomier_bytes(const Prediction& prediction) {
  const int64_t bytes = prediction.gpu.peak_allocated_bytes;
  return prediction.gpu.overhead_bytes + bytes - (bytes / 5);
}

std::optional<Prediction> fastest_or_tight(DegreeSearch& search, const Cluster& cluster) {
  const std::optional<Prediction> fitting = search.fastest(cluster, /*takes_tight=*/false);
  return fitting ? fitting : search.fastest(cluster, /*takes_tight=*/true);
}

Ranking rank_native(const Job& job, const Choices& choices) {
  DegreeSearch search(job, choices);
  Ranking ranking{.fastest = fastest_or_tight(search, job.cluster), .had_choice = search.has_choice()};
  if (!ranking.fastest) return ranking;
  const Prediction& fastest = *ranking.fastest;

  Cluster other = job.cluster;
  other.gpu.capacity_bytes = INT64_MAX / 2;
  other.host_ram_bytes.reset();
  const std::optional<Prediction> unlimited = search.fastest(other, /*takes_tight=*/true);
  if (unlimited && unlimited->step_seconds < fastest.step_seconds)
    ranking.too_large = predict(job, unlimited->strategy);

  other = job.cluster;
  while (ranking.roomier.size() < kRoomierPlans) {
    other.margin_bytes =
        other.gpu.capacity_bytes - roomier_bytes(ranking.roomier.empty() ? fastest : ranking.roomier.back());
    const std::optional<Prediction> roomier = search.fastest(other, /*takes_tight=*/false);
    if (!roomier) break;
    ranking.roomier.push_back(*roomier);
  }
  return ranking;
}

Ranking rank_emulated(const Job& job, const Choices& choices) {
  const std::vector<Prediction> tried = try_emulated(job, choices, LibrarySettings::searched);
  Ranking ranking{.had_choice = open_strategies(job, choices).size() > 1 || !choices.checkpointed_layers};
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

}  // namespace

int64_t largest_where(int64_t least, int64_t most, const std::function<bool(int64_t)>& holds) {
  int64_t good = least - 1;
  int64_t bad = most + 1;
  while (bad - good > 1) {
    const int64_t value = bad > most ? std::clamp(2 * good, least, most) : std::midpoint(good, bad);
    (holds(value) ? good : bad) = value;
  }
  return good;
}

std::optional<Prediction> find_fastest(const Job& job, const Choices& choices) {
  if (choices.stack != Stack::native) return rank_emulated(job, choices).fastest;
  DegreeSearch search(job, choices);
  return fastest_or_tight(search, job.cluster);
}

Ranking rank_plans(const Job& job, const Choices& choices) {
  return choices.stack == Stack::native ? rank_native(job, choices) : rank_emulated(job, choices);
}

int64_t longest_sequence_that_fits(Job job, const Choices& choices) {
  constexpr int64_t kUnitTokens = 64;
  const int64_t given_tokens = job.workload.seq_len;
  const auto fits = [&](int64_t tokens) {
    job.workload.seq_len = tokens;
    const std::optional<Prediction> fastest = find_fastest(job, choices);
    return fastest && fastest->verdict == Verdict::fits;
  };
  if (choices.stack == Stack::native)
    return kUnitTokens *
           largest_where(1, (given_tokens - 1) / kUnitTokens, [&](int64_t units) { return fits(units * kUnitTokens); });
  for (int64_t tokens = given_tokens / 2; tokens >= kUnitTokens; tokens /= 2) {
    if (fits(tokens)) return tokens;
  }
  return 0;
}

Prediction find_leanest(const Job& job, const Choices& choices) {
  if (choices.stack == Stack::native) return DegreeSearch(job, choices).leanest();
  Choices lean = choices;
  lean.checkpointed_layers = choices.checkpointed_layers.value_or(job.model->layers);
  if (!choices.micro_batch && !choices.grad_accum && choices.stack != Stack::megatron) lean.micro_batch = 1;
  std::vector<Prediction> predictions;
  for (const Strategy& strategy : open_strategies(job, lean)) predictions.push_back(predict(job, strategy));
  return std::ranges::min(predictions, {}, [&job](const Prediction& prediction) {
    return std::pair(prediction.verdict == Verdict::invalid, fullness(job, prediction));
  });
}

}  // namespace headroom
