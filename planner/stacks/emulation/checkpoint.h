// torch.utils.checkpoint.
#pragma once

#include "planner/stacks/emulation/engine.h"

namespace headroom::emulation {

struct CheckpointStyle {
  bool is_reentrant = false;
  bool is_selective = false;
  // Where a hook on the recomputed input keeps it, and so its gradient, until someone empties this.
  std::vector<Tensor>* leaked = nullptr;
};

// Runs `layer` without keeping what it saves, and again in the backward pass. `input` must need a gradient,
// or nothing is checkpointed.
Tensor checkpoint(const Tensor& input, const std::function<Tensor(const Tensor&)>& layer, const CheckpointStyle& style);

}  // namespace headroom::emulation
