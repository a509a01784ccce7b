#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "planner/stacks/native/search/native_search.h"

namespace headroom {

// The native search over every degree of model parallelism that is open. The simplest is searched finely. Each other is
// searched coarsely, and only if its arithmetic, collectives and bubble alone leave it a chance.
class DegreeSearch {
 public:
  DegreeSearch(const Job& job, const Choices& choices);

  std::optional<Prediction> fastest(const SearchLimits& limits, bool stops_at_first = false);
  // The one that comes nearest to fitting.
  Prediction leanest();
  bool has_choice();

 private:
  struct Layout {
    Choices choices;
    double floor_seconds = 0;
    std::unique_ptr<NativeSearch> search;
  };
  struct TensorGroup {
    std::shared_ptr<const Model> model;
    std::vector<double> sample_seconds_by_block;  // They hold for the largest micro-batch.
  };

  const TensorGroup& tensor_group(int64_t ranks);
  void add_layout(const Choices& choices);
  NativeSearch& search_of(Layout& layout);

  const Job& job_;
  Choices choices_;
  std::map<int64_t, TensorGroup> tensor_groups_;
  std::vector<Layout> layouts_;  // The simplest comes first.
};

}  // namespace headroom
