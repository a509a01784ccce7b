// The strategies and settings that are tried for Trainer and for the lean loop.
#pragma once

#include "planner/stacks/emulation/grid_search.h"

namespace headroom::hf {

extern const StackSearch search;

// Lists each way to shard and offload that the choices leave open, simplest first.
std::vector<Strategy> open_strategies(const Job& job, const Choices& choices);

}  // namespace headroom::hf
