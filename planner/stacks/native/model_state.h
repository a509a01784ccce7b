#pragma once

#include <vector>

#include "planner/stacks/native/state_layout.h"
#include "planner/stacks/native/state_steps.h"

namespace headroom {

// The steps that move weights and gradients: between files, the host, the device and the other ranks.
class ModelState {
 public:
  ModelState(const Schedule& schedule, const Strategy& strategy, const BlockRange& blocks, std::vector<Buffer>& buffers)
      : schedule_(schedule), groups_(lay_out_state(schedule, strategy, blocks, buffers)) {}

  const GroupState& operator[](size_t group) const { return groups_[group]; }
  Extent extent(size_t group) const { return {group, &schedule_.placements[group]}; }
  const Mesh& mesh() const { return schedule_.mesh; }
  std::vector<size_t> trainable_groups() const;

  void add_load(ProgramBuilder& program, size_t group) const;
  void add_save(ProgramBuilder& program, size_t group) const;
  void add_checkpoint(ProgramBuilder& program, size_t group) const;
  void add_restore(ProgramBuilder& program, size_t group) const;

  // These two move one of the group's buffers from the drive to its slot, and back. They do nothing for any other.
  void add_page_in(ProgramBuilder& program, size_t group, BufferId slot) const;
  void add_page_out(ProgramBuilder& program, size_t group, BufferId slot) const;

  // Brings this rank's rows of the weights up to date with the master, which must be in its slot if it has one.
  void add_publish(ProgramBuilder& program, size_t group) const;
  // This follows it. Where each device keeps all rows, it gets the others'.
  void add_share_weights(ProgramBuilder& program, size_t group) const;
  // Fills the group's slot with all its rows.
  void add_fetch(ProgramBuilder& program, size_t group) const;

  void add_clear_gradients(ProgramBuilder& program, size_t group) const;  // Call it once an update.
  void add_before_backward(ProgramBuilder& program, size_t group) const;
  // `is_complete` says that no more will be added to the gradients before the update.
  void add_after_backward(ProgramBuilder& program, size_t group, bool is_complete) const;
  // Whether it matters to any group which micro-batch is the last.
  bool has_work_after_last_micro_batch() const;

 private:
  void add_read(ProgramBuilder& program, size_t group, Action action, Role role, const Stored& stored) const;
  void add_write(ProgramBuilder& program, size_t group, Action action, Role role, const Stored& stored) const;
  void add_upload(ProgramBuilder& program, size_t group, BufferId target) const;
  void add_clear(ProgramBuilder& program, size_t group, BufferId target) const;
  void add_tensor_sum(ProgramBuilder& program, size_t group) const;
  bool sums_replicas_last(const GroupState& state) const;

  const Schedule& schedule_;
  std::vector<GroupState> groups_;
};

}  // namespace headroom
