#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "planner/job/choices.h"
#include "planner/search/prediction.h"

namespace headroom {

// The fastest that fits, or failing that the fastest that is tight. Nothing that changes the result is varied.
std::optional<Prediction> find_fastest(const Job& job, const Choices& choices);

// The fastest plan, and the alternatives shown beside it.
struct Ranking {
  std::optional<Prediction> fastest;
  std::optional<Prediction> too_large;  // faster still, but it does not fit
  std::vector<Prediction> roomier;      // each the fastest to leave a good deal more of the GPU free than the last
  bool had_choice = false;
};
Ranking rank_plans(const Job& job, const Choices& choices);

inline constexpr size_t kRoomierPlans = 2;
// The most that a plan may use to count as roomier than this one.
int64_t roomier_bytes(const Prediction& prediction);

// A stack's own implementation of find_fastest, rank_plans and find_leanest.
struct StackSearch {
  std::optional<Prediction> (*fastest)(const Job&, const Choices&);
  Ranking (*rank)(const Job&, const Choices&);
  Prediction (*leanest)(const Job&, const Choices&);
  bool is_quick;  // It prunes by bounds, so that advice can afford dozens of searches.
};

template <typename Value>
std::vector<Value> fixed_or(const std::optional<Value>& fixed, const std::vector<Value>& options) {
  if (fixed) return std::vector<Value>(1, *fixed);
  return options;
}

// Returns, in rising order, the smallest micro-batch for each number of accumulation steps.
std::vector<int64_t> micro_batch_options(const Job& job, const Degrees& degrees);

// Doubles and then bisects. The result holds and the next value does not, or it is `least - 1`. Allocator replay is not
// monotone, so some larger value may hold too.
int64_t largest_where(int64_t least, int64_t most, const std::function<bool(int64_t)>& holds);

// Below the job's own, in steps of 64 tokens where the search is quick, and else by halves. 0 where none does.
int64_t longest_sequence_that_fits(Job job, const Choices& choices);

// The one that comes nearest to fitting.
Prediction find_leanest(const Job& job, const Choices& choices);

}  // namespace headroom
