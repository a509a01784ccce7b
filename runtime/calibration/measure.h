#pragma once

#include "planner/calibration/probes.h"
#include "runtime/lanes/lanes.h"
#include "support/files.h"

namespace headroom {

// One rank of `headroom calibrate`: times the probes of the request, and returns each round's timings.
std::vector<Timings> measure_machine(const CalibrationRequest& request, const fs::path& store, int rank,
                                     const FailureHandler& on_failure);

}  // namespace headroom
