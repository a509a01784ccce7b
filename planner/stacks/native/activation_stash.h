#pragma once

#include <vector>

#include "planner/stacks/native/block_passes.h"
#include "planner/stacks/native/slots.h"

namespace headroom {

// Activation offload. What a layer keeps for backward is packed into a slot, copied to a pinned buffer of its own, and
// brought back as soon as a slot is free.
class ActivationStash {
 public:
  // `kept_bytes` is 0 for a block that is not offloaded. A pinned buffer has room for each frame.
  ActivationStash(const std::vector<int64_t>& kept_bytes, int64_t frames, bool overlaps, std::vector<Buffer>& buffers);

  void add_after_forward(ProgramBuilder& program, size_t block, const std::vector<BufferId*>& kept) const;
  void add_first_uploads(ProgramBuilder& program) const;
  // Points `kept` to the buffers that it makes.
  void add_before_backward(ProgramBuilder& program, size_t block, const std::vector<BufferId*>& kept) const;

  bool holds(size_t block) const { return by_block_[block].pinned != kNoBuffer; }

 private:
  void add_transfer(ProgramBuilder& program, size_t block, BufferId source, BufferId target) const;
  // Uploads the activations of the last block before `end` that uses the slot.
  void add_upload(ProgramBuilder& program, BufferId slot, size_t end) const;

  std::vector<int64_t> kept_bytes_;
  std::vector<Mirrored> by_block_;
  std::vector<BufferId> slots_;
};

}  // namespace headroom
