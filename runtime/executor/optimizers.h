// Each acts on this rank's share of the step's group.
#pragma once

#include "run/launch/run_spec.h"
#include "runtime/executor/buffer_table.h"

namespace headroom {

struct UpdateSettings {
  Hyperparameters hyperparameters;
  int64_t step = 1;  // It counts from 1, and leaves out the updates that were skipped.
  double lr = 0;
  double loss_scale = 1;
};

void add_squared_gradients(const Step& step, const BufferTable& buffers, const KernelSet& kernels);

// Runs the steps `average_rows`, `scale_gradients` and `update`. The norm is without the loss scale, and 0 does not
// clip.
void run_optimizer(Optimizer optimizer, const Step& step, const BufferTable& buffers, const UpdateSettings& settings,
                   double gradient_norm);

}  // namespace headroom
