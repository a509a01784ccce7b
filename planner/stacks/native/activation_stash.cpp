#include "planner/stacks/native/activation_stash.h"

#include <algorithm>

#include "planner/stacks/native/state_steps.h"

namespace headroom {

ActivationStash::ActivationStash(const std::vector<int64_t>& kept_bytes, int64_t frames, bool overlaps,
                                 std::vector<Buffer>& buffers)
    : kept_bytes_(kept_bytes), by_block_(kept_bytes.size()) {
  Slots slots(buffers, overlaps);
  for (size_t block = kept_bytes.size(); block-- > 0;) {
    if (kept_bytes[block] == 0) continue;
    const BufferId slot = slots.take_turn(BlockRole::layer, {kept_bytes[block], MemoryKind::staging});
    by_block_[block] = {
        slot, declare_persistent(buffers, {frames * kept_bytes[block], MemoryKind::activations, Place::pinned})};
    if (std::ranges::count(slots_, slot) == 0) slots_.push_back(slot);
  }
}

void ActivationStash::add_transfer(ProgramBuilder& program, size_t block, BufferId source, BufferId target) const {
  add_copy(program, source, target);
  program.last_step().block = block;
  program.last_step().cost.link_bytes = static_cast<double>(kept_bytes_[block]);
}

void ActivationStash::add_after_forward(ProgramBuilder& program, size_t block,
                                        const std::vector<BufferId*>& kept) const {
  const auto [slot, pinned] = by_block_[block];
  Step& step = program.add(Action::stash, Lane::compute, {{Role::target, slot, Access::write}});
  step.block = block;
  for (const BufferId* value : kept) step.uses.push_back({Role::input, *value});
  step.cost = {.memory_bytes = 2 * static_cast<double>(kept_bytes_[block]),
               .launches = static_cast<double>(kept.size())};
  add_transfer(program, block, slot, pinned);
  add_release(program, slot, Lane::to_host);
}

void ActivationStash::add_upload(ProgramBuilder& program, BufferId slot, size_t end) const {
  for (size_t block = end; block-- > 0;) {
    if (by_block_[block].device != slot) continue;
    add_transfer(program, block, by_block_[block].pinned, slot);
    return;
  }
}

void ActivationStash::add_first_uploads(ProgramBuilder& program) const {
  for (const BufferId slot : slots_) add_upload(program, slot, by_block_.size());
}

void ActivationStash::add_before_backward(ProgramBuilder& program, size_t block,
                                          const std::vector<BufferId*>& kept) const {
  const BufferId slot = by_block_[block].device;
  Step& step = program.add(Action::unstash, Lane::compute, {{Role::source, slot}});
  step.block = block;
  for (BufferId* value : kept) *value = program.make(step, program.buffer(*value).bytes, MemoryKind::activations);
  step.cost = {.memory_bytes = 2 * static_cast<double>(kept_bytes_[block]),
               .launches = static_cast<double>(kept.size())};
  add_release(program, slot, Lane::compute);
  add_upload(program, slot, block);
}

}  // namespace headroom
