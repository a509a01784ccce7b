// Optimizers' state, and what their steps allocate on the way.
#pragma once

#include <span>

#include "planner/stacks/hf/process.h"

namespace headroom::hf {

// One tensor that an optimizer updates: a parameter, a shard of one, or a flat partition.
struct Updated {
  int64_t elements = 0;
  int64_t rows = 0;  // 0 for a vector
  DType dtype{};
  bool is_embedding = false;
  bool has_state = false;
  std::vector<Tensor> state;
};

Updated updated_whole(const Weight& weight);

// One step on one parameter group, which lives on the device or on the host. State appears in the first.
void update_group(const Process& process, std::span<Updated> group, Place place);
// torch.save copies one tensor at a time to the host.
void save_tensor_by_tensor(const Process& process, std::span<const Updated> group);

constexpr bool updates_in_hooks(Optimizer optimizer) {
  return optimizer == Optimizer::lomo || optimizer == Optimizer::adalomo;
}

}  // namespace headroom::hf
