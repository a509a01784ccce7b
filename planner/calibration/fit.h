// Finds the rates at which the simulator's own formulas best give the times that were measured.
#pragma once

#include "planner/calibration/probes.h"

namespace headroom {

struct FittedProfile {
  GpuProfile profile;
  double layer_error = 0;  // This is the median relative error of the fitted times of the layers.
};

// `card` gives the peak rates, the capacity and the links. On the cpu device, the peaks are the rates that were fitted.
// Throws RunError where the times do not grow with the work, as on a machine that is busy with something else.
FittedProfile fit_profile(const GpuProfile& card, const CalibrationRequest& request, const Timings& timings);

// The cost of each entry of Timings::operators that belongs to this layer.
std::vector<Cost> operator_costs(const LayerProbe& layer);

// Returns the bytes that the simulator counts for such a transfer. A collective's bytes are one rank's share.
double counted_bytes(const TransferProbe& probe, int64_t ranks);

}  // namespace headroom
