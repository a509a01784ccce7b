#pragma once

#include <optional>

#include "runtime/collectives/control_store.h"
#include "runtime/executor/executor.h"

namespace headroom {

// All ranks call each of these together.

// It keeps the newest `kept` checkpoints, and the best one.
void save_checkpoint(const RunSpec& spec, const Progress& progress, int64_t kept, Executor& executor,
                     ControlStore& control);

// Writes the trained weights, and then the record that says that they are whole.
void save_trained_weights(const RunSpec& spec, const Progress& progress, const WeightFiles& files, Executor& executor,
                          ControlStore& control);

// Returns the newest that is whole, and names any newer one. Where all are damaged, it puts the last cause in `damage`.
std::optional<Checkpoint> choose_checkpoint(const RunSpec& spec, ControlStore& control, std::string& damage);
void restore_checkpoint(const Checkpoint& checkpoint, Executor& executor);

}  // namespace headroom
