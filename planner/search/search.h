#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "planner/job/choices.h"
#include "planner/search/prediction.h"

namespace headroom {

// The fastest that fits, or failing that the fastest that is tight. Nothing that changes the result is varied.
std::optional<Prediction> find_fastest(const Job& job, const Choices& choices);

// Returns a plan that fits from a much shorter search, which may miss one that only just does.
std::optional<Prediction> find_any_fit(const Job& job, const Choices& choices);
// Answers from bounds alone, so that advice can afford to ask it for dozens of sizes.
bool may_fit(const Job& job, const Choices& choices);

// Returns the memory of the largest card that is known, or of this one. Advice never asks for more.
int64_t largest_card_bytes(const Cluster& cluster);

// The fastest plan, and the alternatives shown beside it.
struct Ranking {
  std::optional<Prediction> fastest;
  std::optional<Prediction> too_large;  // This plan is faster still, and does not fit.
  std::vector<Prediction> roomier;      // Each is the fastest to leave much more of the GPU free than the one before.
  bool had_choice = false;
  std::optional<Prediction> nearest;  // Where none fits, a search may already know what find_leanest would return.
};
Ranking rank_plans(const Job& job, const Choices& choices);

inline constexpr size_t kRoomierPlans = 2;
// The most that a plan may use to count as roomier than this one.
int64_t roomier_bytes(const Prediction& prediction);

// A stack's own implementation of the functions in this file.
struct StackSearch {
  std::optional<Prediction> (*fastest)(const Job&, const Choices&);
  Ranking (*rank)(const Job&, const Choices&);
  Prediction (*leanest)(const Job&, const Choices&);
  std::optional<Prediction> (*any_fit)(const Job&, const Choices&);
  bool (*may_fit)(const Job&, const Choices&);
  bool bounds_are_tight;  // They come so near the truth that they can find the very smallest size that fits.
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
// The same search for the first value that holds. It returns `most + 1` where none does.
int64_t first_where(int64_t least, int64_t most, const std::function<bool(int64_t)>& holds);

// Returns a plan at the longest sequence below the job's own that fits, and sets the job's to that. It goes in steps of
// 64 tokens where the bounds are tight, and else by halves.
std::optional<Prediction> shorten_until_it_fits(Job& job, const Choices& choices);

// The one that comes nearest to fitting.
Prediction find_leanest(const Job& job, const Choices& choices);

}  // namespace headroom
