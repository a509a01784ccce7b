// The native stack searches every degree of model parallelism, and prunes by lower bounds on time and memory.
#pragma once

#include "planner/search/search.h"

namespace headroom::native {

extern const StackSearch search;

}  // namespace headroom::native
