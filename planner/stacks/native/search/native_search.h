#pragma once

#include <cmath>
#include <map>
#include <memory>
#include <optional>

#include "planner/search/prediction.h"
#include "planner/stacks/native/search/bounds.h"

namespace headroom {

// Sums taken in another order differ by rounding. Times this close are a tie, which the simpler plan wins.
inline constexpr double kTie = 1e-9;

// Holds the limits within which one run of a search accepts a plan.
struct SearchLimits {
  Cluster cluster;  // It differs from the job's only in its memory and margin.
  bool takes_tight = false;
  bool takes_offload = true;
  double most_seconds = INFINITY;
};

// Hands out a search's candidates in order of a lower bound on their time, which is tightened each time one reaches
// the front, until it is a full replay.
class Frontier {
 public:
  virtual ~Frontier() = default;

  // No plan that is still to come is faster. Infinite once there are none.
  virtual double bound_seconds() const = 0;
  // Takes one step with the first candidate, and returns its replay if it fits.
  virtual std::optional<Prediction> advance() = 0;
};

// Branch and bound over a Space.
class NativeSearch {
 public:
  // `model` is native_model's for these choices.
  NativeSearch(const Job& job, const Choices& choices, Grain grain, std::shared_ptr<const Model> model);

  std::unique_ptr<Frontier> open(const SearchLimits& limits);
  // Returns whether the bounds on memory leave any plan.
  bool may_fit(const Cluster& cluster);
  // The one that comes nearest to fitting.
  Prediction leanest();
  size_t size() const;

 private:
  class Run;
  using Point = Space::Point;

  const Schedule& empty_schedule(size_t sharding_choice);
  // These three are for the point's sharding at this level. Its ComputeChoice matters only where an update of one
  // micro-batch needs no total of the gradients.
  size_t layout_index(const Point& point, size_t state_level) const;
  // Returns one for each stage.
  const std::vector<StateBytes>& state_bytes(const Point& point, size_t state_level);
  const Outline& outline(const Point& point, size_t state_level);
  // Returns the least memory of a rank of the first stage, which includes what every plan takes.
  PlacedBytes least_bytes(const Point& point);

  const Job& job_;
  Grain grain_;
  Space space_;
  std::shared_ptr<const Model> model_;
  std::vector<BlockRange> stages_;
  std::vector<PassBounds> passes_;
  // For each ComputeChoice, this has the fastest one of the same micro-batch that beats it in every pass, or else
  // itself.
  std::vector<size_t> faster_siblings_;
  std::map<Point, double> outlined_seconds_;
  std::map<int64_t, Schedule> empty_by_shards_;
  std::vector<const Schedule*> empty_by_sharding_;
  std::vector<std::vector<StateBytes>> state_bytes_;
  std::vector<std::optional<Outline>> outlines_;
};

}  // namespace headroom
