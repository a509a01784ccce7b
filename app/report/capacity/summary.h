// Parts of the summary that the rest of the page uses too.
#pragma once

#include "app/report/capacity/grid.h"
#include "app/report/page/document.h"

namespace headroom::report {

// The model, and whatever else tells the task from the report's others.
std::string task_label(const Grid& grid, const Task& task);
bool has_costs(const Grid& grid);

// "✓ fits", in its tone.
TableCell verdict_cell(const Cell& cell);
// A few words for each thing that is short; none where the cell runs.
std::vector<std::string> shortfalls_of(const Cell& cell);
// The RAM that a plan needs for offloading, which a reader must not overlook; empty where it offloads nothing.
std::string offload_note(const Cell& cell);

}  // namespace headroom::report
