#include "planner/stacks/native/search/search.h"

#include "planner/stacks/native/search/degree_search.h"

namespace headroom::native {
namespace {

std::optional<Prediction> fastest_or_tight(DegreeSearch& degrees, const Cluster& cluster) {
  const std::optional<Prediction> fitting = degrees.fastest(cluster, /*takes_tight=*/false);
  return fitting ? fitting : degrees.fastest(cluster, /*takes_tight=*/true);
}

Ranking rank_by_time(const Job& job, const Choices& choices) {
  DegreeSearch degrees(job, choices);
  Ranking ranking{.fastest = fastest_or_tight(degrees, job.cluster), .had_choice = degrees.has_choice()};
  if (!ranking.fastest) return ranking;
  const Prediction& fastest = *ranking.fastest;

  Cluster other = job.cluster;
  other.gpu.capacity_bytes = INT64_MAX / 2;
  other.host_ram_bytes.reset();
  const std::optional<Prediction> unlimited = degrees.fastest(other, /*takes_tight=*/true);
  if (unlimited && unlimited->step_seconds < fastest.step_seconds)
    ranking.too_large = predict(job, unlimited->strategy);

  other = job.cluster;
  while (ranking.roomier.size() < kRoomierPlans) {
    other.margin_bytes =
        other.gpu.capacity_bytes - roomier_bytes(ranking.roomier.empty() ? fastest : ranking.roomier.back());
    const std::optional<Prediction> roomier = degrees.fastest(other, /*takes_tight=*/false);
    if (!roomier) break;
    ranking.roomier.push_back(*roomier);
  }
  return ranking;
}

std::optional<Prediction> fastest_plan(const Job& job, const Choices& choices) {
  DegreeSearch degrees(job, choices);
  return fastest_or_tight(degrees, job.cluster);
}

Prediction leanest_plan(const Job& job, const Choices& choices) { return DegreeSearch(job, choices).leanest(); }

}  // namespace

constexpr StackSearch search{fastest_plan, rank_by_time, leanest_plan, /*is_quick=*/true};

}  // namespace headroom::native
