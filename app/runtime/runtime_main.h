#pragma once

#include "runtime/training/rank.h"

namespace headroom {

// The whole of headroom-runtime. The tests' probes call it with an observer.
int runtime_main(int argc, const char* const* argv, StepObserver observer = {});

}  // namespace headroom
