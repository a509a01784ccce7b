// An emulated stack has no bounds to prune by, so it tries a coarse grid of strategies, and then its settings one by
// one.
#pragma once

#include <utility>
#include <vector>

#include "planner/search/search.h"

namespace headroom::emulation {

using SettingsEdit = std::vector<std::pair<Setting, int64_t>>;

// What a stack offers to the search.
struct Grid {
  // Lists each way to shard and offload that the choices leave open, simplest first.
  std::vector<Strategy> (*strategies)(const Job&, const Choices&);
  // These three are null where the stack's settings are not searched.
  SettingsEdit (*lean_settings)(const Strategy&) = nullptr;
  std::vector<SettingsEdit> (*faster_settings)(const Job&, const Strategy&) = nullptr;
  int64_t (*value_of)(const Job&, const Strategy&, Setting) = nullptr;
};

// Returns everything that was simulated: those that fit first, then the tight ones, each from the fastest down.
std::vector<Prediction> search_grid(const Grid& grid, const Job& job, const Choices& choices);
Ranking rank_grid(const Grid& grid, const Job& job, const Choices& choices);
Prediction leanest_in_grid(const Grid& grid, const Job& job, const Choices& choices);

template <const Grid& kGrid>
constexpr StackSearch search_over() {
  return {[](const Job& job, const Choices& choices) { return rank_grid(kGrid, job, choices).fastest; },
          [](const Job& job, const Choices& choices) { return rank_grid(kGrid, job, choices); },
          [](const Job& job, const Choices& choices) { return leanest_in_grid(kGrid, job, choices); },
          /*is_quick=*/false};
}

}  // namespace headroom::emulation
