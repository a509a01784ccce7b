// A capacity report, for people and for programs.
#pragma once

#include "app/report/capacity/grid.h"
#include "app/report/page/document.h"

namespace headroom::report {

// The question and its answers, which the whole page begins with.
Document summary_page(const Grid& grid);
Document whole_page(const Grid& grid);

std::string to_json(const Grid& grid);
// One row for each cell.
std::string to_csv(const Grid& grid);

}  // namespace headroom::report
