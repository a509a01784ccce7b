#pragma once

#include "planner/job/job.h"

namespace headroom {

// What a kernel's FLOPs are multiplied by, where its shape or its kind keeps it from the profile's rate.
double product_effort(int64_t in_width, int64_t out_width, DType dtype, bool is_cpu);
double attention_effort(Attention attention, bool is_cpu, int64_t tokens);

}  // namespace headroom
