#pragma once

#include "planner/search/remedy.h"

namespace headroom::hf {

// They refer to the job, which must outlive them.
std::vector<Remedy> remedies(const Job& job, const Prediction& current);

}  // namespace headroom::hf
