// The kinds of memory as charts show them.
#pragma once

#include "app/report/page/svg.h"
#include "planner/schedule/schedule.h"

namespace headroom::report {

inline std::string label_of(MemoryKind kind) { return replace_all(name_of(kind), "_", " "); }
inline size_t fill_of(MemoryKind kind) { return static_cast<size_t>(kind) % kColouredFills; }

// A smaller share of a chart would not be seen, so it gets no place in the legend.
inline constexpr double kLeastVisibleShare = 0.004;

}  // namespace headroom::report
