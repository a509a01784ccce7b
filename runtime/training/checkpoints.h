#pragma once

#include <optional>

#include "runtime/collectives/control_store.h"
#include "runtime/executor/executor.h"

namespace headroom {

// Allows for the file's size.
Watchdog::Task flushing(Watchdog& watchdog, const fs::path& file);

// All ranks call these together.
void save_checkpoint(const RunSpec& spec, const Progress& progress, Executor& executor, ControlStore& control);
// Restores the newest that is whole, and names any newer one. Empty where there are none; throws where all are damaged.
std::optional<Progress> restore_checkpoint(const RunSpec& spec, Executor& executor, ControlStore& control);

}  // namespace headroom
