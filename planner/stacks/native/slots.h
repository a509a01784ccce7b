#pragma once

#include <vector>

#include "planner/schedule/schedule.h"

namespace headroom {

BufferId declare_persistent(std::vector<Buffer>& buffers, Buffer buffer);

// The size of a group in a buffer of this type and these rows.
int64_t group_bytes(const GroupPlacement& placement, DType dtype, Rows rows);

// A buffer on the device, and the pinned one that it is copied from or to.
struct Mirrored {
  BufferId device = kNoBuffer;
  BufferId pinned = kNoBuffer;
};
Mirrored declare_mirrored(std::vector<Buffer>& buffers, int64_t bytes, DType dtype, Rows rows = Rows::none);

// A few persistent buffers that blocks take turns in, each as large as its largest user.
// With overlap, layers alternate between two; the embedding and the head, which may be far larger than a layer, share
// the first; and the small blocks have a third, so that the last layer can stay where it is across the loss.
class Slots {
 public:
  Slots(std::vector<Buffer>& buffers, bool overlaps) : buffers_(buffers), overlaps_(overlaps) {}

  // Call from the last block to the first. Buffers that differ in more than their size never share a slot.
  BufferId take_turn(BlockRole role, const Buffer& wanted);
  // A use that overlaps no other can always take the first slot.
  BufferId take_first(const Buffer& wanted) { return take(0, wanted); }

 private:
  BufferId take(int index, const Buffer& wanted);

  std::vector<Buffer>& buffers_;
  bool overlaps_;
  int layers_served_ = 0;
  std::vector<std::pair<int, BufferId>> slots_;
};

}  // namespace headroom
