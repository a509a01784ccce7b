#include "planner/stacks/native/send_recv.h"

#include "planner/stacks/native/slots.h"

namespace headroom {

SendRecv::SendRecv(int64_t stage, int64_t stages, int64_t value_bytes, std::vector<Buffer>& buffers)
    : stage_(stage),
      stages_(stages),
      value_bytes_(value_bytes),
      slot_(stages > 1 ? declare_persistent(buffers, {value_bytes, MemoryKind::communication}) : kNoBuffer) {}

Step& SendRecv::add_send_recv(ProgramBuilder& program, Side side, bool sends) const {
  Step& step = program.add(Action::send_recv, Lane::compute, {});
  if (sends) step.uses.push_back({Role::source, slot_});
  step.axis = MeshAxis::pipeline;
  step.boundary = static_cast<uint16_t>(side == Side::earlier ? stage_ - 1 : stage_);
  step.cost = {.link_bytes = static_cast<double>(value_bytes_), .launches = 1};
  return step;
}

void SendRecv::add_post(ProgramBuilder& program, Side side, BufferId value, bool sends_now) const {
  if (!has_neighbour(side)) return;
  program.add(Action::post, Lane::compute, {{Role::input, value}, {Role::target, slot_, Access::write}}).cost = {
      .memory_bytes = 2 * static_cast<double>(value_bytes_), .launches = 1};
  if (sends_now) add_send_recv(program, side, /*sends=*/true);
}

BufferId SendRecv::add_receive(ProgramBuilder& program, Side side, bool sends_too) const {
  if (!has_neighbour(side)) return kNoBuffer;
  return program.make(add_send_recv(program, side, sends_too), value_bytes_,
                      side == Side::earlier ? MemoryKind::activations : MemoryKind::temporaries);
}

}  // namespace headroom
