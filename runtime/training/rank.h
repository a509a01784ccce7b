// One rank's process, from opening its device to its report.
#pragma once

#include <functional>
#include <string>

#include "run/launch/ranks.h"
#include "runtime/collectives/control_store.h"
#include "runtime/lanes/watchdog.h"

namespace headroom {

class BufferTable;

// Is called on a step's own lane, just before the step runs. Tests use it to look at buffers.
using StepObserver = std::function<void(const Step&, const BufferTable&)>;

// Leaves out LibTorch's backtrace.
std::string cause_of(const std::exception& error);
// Names the rank that failed, and the cause.
std::string message_of(const std::exception& error, int64_t rank);

// The handler reports the first failure and ends the process at once, from any thread. Unwinding would wait for lanes
// that may be stuck in a collective.
FailureHandler ending_with(int64_t rank, std::function<void(const std::string&)> report);

RankReport run_rank(const RunSpec& spec, ControlStore& control, Watchdog& watchdog, int local_rank,
                    StepObserver observer, const FailureHandler& on_failure);

// Runs a rank that `headroom` started on this machine, and returns its exit status.
int run_local_rank(const LocalRank& local, StepObserver observer);

}  // namespace headroom
