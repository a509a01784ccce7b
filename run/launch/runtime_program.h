// Where headroom-runtime is. It is tied to one PyTorch minor version, so an installed headroom builds one for each.
#pragma once

#include "run/launch/libtorch.h"

namespace headroom {

// HEADROOM_RUNTIME, the one beside this program, or the one that was built for the active PyTorch. Throws InputError,
// with the commands to run, where there is none that would start.
fs::path find_runtime();
// Its twin that leaves out CUDA's libraries and so starts sooner, unless HEADROOM_RUNTIME names a program.
fs::path find_runtime_without_cuda();

// Builds it for the active PyTorch unless that was done, and returns it.
fs::path build_runtime();

// The LibTorch that `train` would use, or why there is none.
std::string describe_libtorch();

}  // namespace headroom
