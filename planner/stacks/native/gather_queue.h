#pragma once

#include <vector>

#include "planner/stacks/native/model_state.h"

namespace headroom {

// Fetches the weights that the device does not keep whole, as soon as their slot is free, and not at all if they are
// still in it.
class GatherQueue {
 public:
  // `groups` are the ones that blocks will read, in order.
  GatherQueue(ProgramBuilder& program, const ModelState& state, std::vector<size_t> groups);

  // Call after the last step that reads the current group.
  void advance();

 private:
  ProgramBuilder& program_;
  const ModelState& state_;
  std::vector<size_t> groups_;
  size_t current_ = 0;
};

}  // namespace headroom
