#pragma once

#include "planner/schedule/program_builder.h"

namespace headroom {

enum class Side : uint8_t { earlier, later };

// Hands activations to the next stage of a pipeline, and their gradients back. A result waits in one slot, so that it
// can go out together with whatever comes in next. Towards a side with no stage, nothing is added.
class SendRecv {
 public:
  SendRecv(int64_t stage, int64_t stages, int64_t value_bytes, std::vector<Buffer>& buffers);

  void add_post(ProgramBuilder& program, Side side, BufferId value, bool sends_now) const;
  BufferId add_receive(ProgramBuilder& program, Side side, bool sends_too) const;

 private:
  bool has_neighbour(Side side) const { return side == Side::earlier ? stage_ > 0 : stage_ + 1 < stages_; }
  Step& add_send_recv(ProgramBuilder& program, Side side, bool sends) const;

  int64_t stage_;
  int64_t stages_;
  int64_t value_bytes_;
  BufferId slot_;
};

}  // namespace headroom
