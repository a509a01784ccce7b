#pragma once

#include <string>
#include <vector>

#include "app/question/flags.h"

namespace headroom {

// The hardware that the flags describe, with this machine's for what they leave out. Notes what it took.
// `runs_here` is for `train`, which cannot use more than this machine has.
Cluster resolve_cluster(const HardwareFlags& flags, bool runs_here, std::vector<std::string>& assumptions);

}  // namespace headroom
