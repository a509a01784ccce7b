#include "planner/stacks/native/gather_queue.h"

#include <algorithm>
#include <span>

namespace headroom {

GatherQueue::GatherQueue(ProgramBuilder& program, const ModelState& state, std::vector<size_t> groups)
    : program_(program), state_(state), groups_(std::move(groups)) {
  std::vector<BufferId> filled = {kNoBuffer};
  for (const size_t group : groups_) {
    if (std::ranges::find(filled, state_[group].weight_slot) != filled.end()) continue;
    filled.push_back(state_[group].weight_slot);
    state_.add_fetch(program_, group);
  }
}

void GatherQueue::advance() {
  const size_t finished = groups_.at(current_++);
  const BufferId slot = state_[finished].weight_slot;
  if (slot == kNoBuffer) return;
  const std::span<const size_t> rest = std::span(groups_).subspan(current_);
  const auto next = std::ranges::find_if(rest, [&](size_t group) { return state_[group].weight_slot == slot; });
  if (next != rest.end() && *next == finished) return;
  add_release(program_, slot, Lane::compute);
  if (next != rest.end()) state_.add_fetch(program_, *next);
}

}  // namespace headroom
