// Megatron-LM and nanotron are searched over the degrees of model parallelism.
#pragma once

#include "planner/stacks/emulation/grid_search.h"

namespace headroom::megatron {

extern const StackSearch search;

}  // namespace headroom::megatron
