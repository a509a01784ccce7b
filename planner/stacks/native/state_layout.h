// Where a strategy keeps each parameter group's weights, gradients and optimizer state.
#pragma once

#include <vector>

#include "planner/job/model_parallelism.h"
#include "planner/stacks/native/slots.h"

namespace headroom {

// A buffer, and the pinned slot through which it reaches files if it is on the device.
struct Stored {
  BufferId buffer = kNoBuffer;
  BufferId staging = kNoBuffer;
};

// A buffer on the drive, and the slot in RAM that holds it while it is used.
struct Paged {
  BufferId slot = kNoBuffer;
  BufferId drive = kNoBuffer;
};

// A group has only the buffers that it needs; the others are kNoBuffer.
struct GroupState {
  Place optimizer_place = Place::device;
  Stored master;                        // It is loaded, updated and saved. Where no copy is needed, it is the weights.
  BufferId weights = kNoBuffer;         // They are on the device, in the type of the arithmetic.
  BufferId weight_slot = kNoBuffer;     // It holds all rows, where the device does not keep them.
  BufferId weight_staging = kNoBuffer;  // It is pinned, and needed where a master on the host has another type.

  BufferId whole_gradients = kNoBuffer;  // Operators add to these, which are in fp32.
  bool has_gradient_slot = false;        // The whole gradients are then a slot, reduced after every micro-batch.
  bool is_on_both_ends = false;          // The first and last stages both hold it, as they do tied weights.
  BufferId gradient_staging = kNoBuffer;
  BufferId gradients = kNoBuffer;  // This is an update's total. A group that is updated from its slot has none.

  Stored first_moment;   // Adafactor: the rows' averages
  Stored second_moment;  // Adafactor: the columns'
  Mirrored exchange;
  BufferId widened = kNoBuffer;
  bool has_fused_update = false;        // One kernel on the device clips, updates and rounds.
  bool is_updated_in_backward = false;  // The host updates it as soon as its last gradient is in.
  std::vector<Paged> paged;             // The buffers above that are among these are only slots.

  bool is_trainable() const { return whole_gradients != kNoBuffer; }
  bool is_on_host() const { return optimizer_place == Place::host; }
  // Returns kNoBuffer unless the buffer is a slot for the drive.
  BufferId on_drive(BufferId slot) const;
  BufferId whole_weights() const { return weight_slot == kNoBuffer ? weights : weight_slot; }
};

// Declares the buffers of a stage's blocks, and returns them by group. The schedule gives the model, the mesh and the
// placements.
std::vector<GroupState> lay_out_state(const Schedule& schedule, const Strategy& strategy, const BlockRange& blocks,
                                      std::vector<Buffer>& buffers);

// 16-bit state is updated in fp32, this many elements at a time.
inline constexpr int64_t kWidenedElements = int64_t{1} << 22U;

}  // namespace headroom
