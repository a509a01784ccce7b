// The answers at the top of a report. Only a cell that fits is ever chosen, never a tight one.
#pragma once

#include "app/report/capacity/grid.h"

namespace headroom::report {

// The pointers here are to the grid's cells, and null where there is none.
struct Fewest {
  const Cell* fitting = nullptr;
  const Cell* tight = nullptr;  // This one has still fewer GPUs, and is tight.
  const Cell* largest = nullptr;
};

// The best by one measure, within a limit on the other.
struct Pick {
  const Cell* best = nullptr;     // This one is predicted to stay within the limit.
  const Cell* safe = nullptr;     // This one stays within it even at the slow end of the range.
  const Cell* nearest = nullptr;  // This one comes nearest, where none stays within the limit.
};

// A server, against the cheapest rental that meets the deadline.
struct Payback {
  const Cell* on_server = nullptr;
  const Cell* rented = nullptr;
  std::optional<double> runs;  // It pays for itself after so many runs, if it is known ever to.
  double runs_in_lifetime = 0;
};

struct Decisions {
  std::vector<Fewest> fewest;     // There is one for each type of GPU.
  Pick cheapest;                  // It is the cheapest that meets the deadline.
  Pick fastest;                   // It is the fastest within the budget.
  std::vector<Payback> paybacks;  // There is one for each server.
};

// A server that is only on offer is never picked: its cost for one run is not what it takes to have it.
Decisions decide(const Grid& grid, size_t task);

// Lists the report's assumptions and the planner's warnings, each once.
std::vector<std::string> assumptions_of(const Grid& grid);

}  // namespace headroom::report
