#pragma once

#include "app/report/capacity/decisions.h"
#include "app/report/page/document.h"

namespace headroom::report {

// "8 × a100-80gb", or a server's name. Both have a dagger where no measurement is behind the card.
std::string machine_label(const Machine& machine);
std::string series_label(const Machine& machine);

// Memory against capacity, speed against GPUs, and cost against time; only those that have something to show.
Figures charts_of(const Grid& grid, size_t task, const Decisions& decisions);

}  // namespace headroom::report
