// What the executor does for each kind of step, once the step's lane has reached it.
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cmath>

#include "runtime/executor/executor.h"
#include "runtime/executor/host_inputs.h"
#include "runtime/operators/cpu_values.h"
#include "runtime/operators/dequantize.h"
#include "support/random.h"
#include "support/units.h"

namespace headroom {
namespace {

template <typename Value>
std::span<Value> span_of(const at::Tensor& tensor) {
  return {static_cast<Value*>(tensor.data_ptr()), tensor.nbytes() / sizeof(Value)};
}

// This goes through a small fp32 buffer, since the table may be 16-bit.
void fill_rope(const Rope& rope, const at::Tensor& table) {
  constexpr int64_t kChunkPositions = 256;
  const int64_t seq_len = table.numel() / rope.rotary_width();
  int64_t position = 0;
  for (const at::Tensor& chunk : table.split(kChunkPositions * rope.rotary_width())) {
    const at::Tensor wide = at::empty(chunk.sizes(), at::TensorOptions(at::kFloat));
    write_rope_rows(rope, seq_len, position, span_of<float>(wide));
    chunk.copy_(wide);
    position += kChunkPositions;
  }
}

}  // namespace

void Executor::run_action(const Step& step, const Turn& turn, const ProgramInputs& inputs) {
  const size_t frame = turn.frame;
  const MicroBatch* const batch = turn.batch.get();
  switch (step.action) {
    case Action::allocate:
      for (const BufferId id : step.makes) buffers_.allocate(id);
      break;
    case Action::zero:
      if (step.lane == Lane::drive) {
        run_drive_step(step);
        break;
      }
      for (const at::Tensor& run : join_neighbours(in_memory_order(buffers_.parts(step, Role::target)))) run.zero_();
      break;
    case Action::release:
      if (setup_.poisons_released_buffers)
        std::ranges::fill(span_of<uint8_t>(buffers_.tensor(step, Role::target)), 0xFF);
      break;
    case Action::copy:
      step.lane == Lane::drive ? run_drive_step(step) : run_copy(step, frame);
      break;
    case Action::accumulate:
      run_accumulate(
          step, derive_seed({inputs.update.hyperparameters.seed, kRoundingStream,
                             static_cast<uint64_t>(inputs.update.step), static_cast<uint64_t>(turn.issued_steps)}));
      break;
    case Action::begin_tiles:
    case Action::write_tile:
    case Action::end_tiles:
      run_tile_step(step, *batch);
      break;
    case Action::stash:
    case Action::unstash:
      run_stash(step, frame);
      break;
    case Action::forward:
    case Action::backward:
      run_operator(step, turn);
      break;
    case Action::add_gradients: {
      const Tensors parts = buffers_.tensors(step, Role::input);
      buffers_.bind(step.makes.front(), parts[0].add(parts[1]));
      break;
    }
    case Action::all_gather:
    case Action::reduce_scatter:
    case Action::all_reduce:
      run_collective(step);
      break;
    case Action::post:
    case Action::send_recv:
      run_send_recv(step, *batch);
      break;
    case Action::sum_squares:
      add_squared_gradients(step, buffers_, context_.kernels);
      break;
    case Action::average_rows:
    case Action::scale_gradients:
    case Action::update:
      run_optimizer(optimizer_, step, buffers_, inputs.update,
                    step.guard == Guard::always ? 0 : readings_.gradient_norm);
      break;
    case Action::read_weights:
    case Action::write_weights:
    case Action::read_state:
    case Action::write_state:
    case Action::read_batch:
    case Action::reread_batch:
    case Action::fill_rope:
    case Action::write_stop_flag:
    case Action::read_values:
      if (setup_.device.has_values()) run_host_step(step, batch, inputs);
      break;
  }
}

void Executor::run_drive_step(const Step& step) {
  const BufferId first = step.uses.front().buffer;
  if (step.action == Action::zero) {
    drive_.zero(first);
  } else if (programs_.buffers[first].place == Place::drive) {
    drive_.read(first, buffers_.tensor(step, Role::target));
  } else {
    drive_.write(step.uses[1].buffer, buffers_.tensor(step, Role::source));
  }
}

void Executor::run_accumulate(const Step& step, uint64_t seed) {
  const Tensors terms = buffers_.parts(step, Role::source);
  const Tensors totals = buffers_.parts(step, Role::target);
  for (size_t index = 0; index < totals.size(); ++index) {
    if (totals[index].scalar_type() == at::kFloat) {
      totals[index].add_(terms[index]);
    } else if (setup_.device.has_values()) {
      cpu::add_stochastically(terms[index].numel(), floats_of(terms[index]),
                              static_cast<uint32_t>(derive_seed({seed, index})), values_of(totals[index]));
    }
  }
}

void Executor::run_tile_step(const Step& step, const MicroBatch& batch) {
  if (step.action == Action::write_tile)
    buffers_.tensor(step, Role::target).copy_(buffers_.values(step, Role::input, {step.uses.front().value}).front());
  for (const BufferId id : step.makes) {
    const int64_t token_bytes = programs_.buffers[id].bytes / context_.tokens();
    const at::Tensor bytes = setup_.device.allocate(batch.tokens() * token_bytes, Place::device);
    buffers_.bind(id, bytes.view({batch.tokens(), token_bytes}).view(scalar_type_of(context_.dtype)));
  }
}

void Executor::run_copy(const Step& step, size_t frame) {
  const Tensors sources = buffers_.parts(step, Role::source);
  const Tensors targets = buffers_.parts(step, Role::target);
  for (size_t index = 0; index < targets.size(); ++index) {
    if (step.block == kNone) {
      targets[index].copy_(sources[index], /*non_blocking=*/true);
    } else {
      // A short batch fills only the start of a stash.
      const Stashed& last = stash_of(step.block, frame).back();
      const auto used = [&](const at::Tensor& buffer, bool is_pinned) {
        const int64_t first = is_pinned ? buffer.numel() / programs_.frames * static_cast<int64_t>(frame) : 0;
        return buffer.narrow(0, first, last.offset_bytes + last.bytes);
      };
      const bool leaves_device = step.lane == Lane::to_host;
      used(targets[index], leaves_device).copy_(used(sources[index], !leaves_device), /*non_blocking=*/true);
    }
  }
}

void Executor::run_stash(const Step& step, size_t frame) {
  std::vector<Stashed>& stash = stash_of(step.block, frame);
  const at::Tensor slot = buffers_.tensor(step, step.action == Action::stash ? Role::target : Role::source);
  const auto view_of = [&slot](const Stashed& item) {
    return slot.narrow(0, item.offset_bytes, item.bytes).view(item.type).view(item.sizes);
  };
  if (step.action == Action::unstash) {
    for (size_t index = 0; index < stash.size(); ++index) {
      const at::Tensor stored = view_of(stash[index]);
      buffers_.bind(step.makes[index], at::empty(stored.sizes(), stored.options()).copy_(stored));
    }
    return;
  }
  stash.clear();
  int64_t offset_bytes = 0;
  for (const at::Tensor& value : buffers_.tensors(step, Role::input)) {
    stash.push_back({value.sizes().vec(), value.scalar_type(), offset_bytes, static_cast<int64_t>(value.nbytes())});
    view_of(stash.back()).copy_(value);
    offset_bytes += round_up(stash.back().bytes, kAllocationUnitBytes);
  }
}

void Executor::run_operator(const Step& step, const Turn& turn) {
  const Block& block = model_.blocks[step.block];
  const Operator& op = block.operators[step.op];
  OperatorCall call{.op = op,
                    .context = context_,
                    .batch = {turn.batch.get(), buffers_.tensor(step, Role::batch), turn.tile.value_or(Tile()).first,
                              turn.tile ? std::optional(turn.tile->tokens) : std::nullopt},
                    .is_training = step.phase != Phase::eval,
                    .block = step.block,
                    .input_width = op.inputs.empty() ? 0 : block.value_widths[op.inputs.front()],
                    .inputs = buffers_.values(step, Role::input, op.inputs),
                    .outputs = buffers_.values(step, Role::output, op.outputs),
                    .saved = buffers_.tensors(step, Role::saved),
                    .output_gradients = buffers_.tensors(step, Role::output_gradient),
                    .input_gradient = buffers_.tensor(step, Role::target),
                    .rope_table = buffers_.tensor(step, Role::rope_table),
                    .loss_sum = buffers_.tensor(step, Role::loss_sum),
                    .router_sums = buffers_.tensor(step, Role::router_sums),
                    .is_recomputed = step.phase == Phase::backward,
                    .stored_factor = stored_factors_[step.block],
                    .tensor_group = setup_.groups[MeshAxis::tensor].get(),
                    .tensor_rank = schedule_.mesh.index_of(setup_.rank, MeshAxis::tensor),
                    .data_rank = schedule_.mesh.index_of(setup_.rank, MeshAxis::data)};
  if (call.loss_sum.defined()) {
    call.preference_sums = call.loss_sum.slice(0, 1);
    call.loss_sum = call.loss_sum.narrow(0, 0, 1);
  }
  for (const size_t output : op.outputs) call.output_widths.push_back(block.value_widths[output]);
  for (const ParameterUse& use : op.parameters) {
    // The ranks' outputs are summed, so only one of them adds the bias.
    const bool is_left_out =
        use.role == ParameterRole::bias && op.cut == TensorParallelSplit::inputs && call.tensor_rank > 0;
    const size_t index = is_left_out ? kNone : use.index;
    call.parameters.push_back(
        buffers_.parameter(step, use.is_in_adapter_group() ? Role::adapter_weights : Role::weights, index));
    call.parameter_gradients.push_back(
        buffers_.parameter(step, use.is_in_adapter_group() ? Role::adapter_gradients : Role::gradients, index));
  }
  dequantize_parameters(model_, call);
  Tensors results = step.action == Action::forward ? run_forward(call) : run_backward(call);
  TORCH_CHECK(results.size() == step.makes.size(), name_of(op.kind), " made ", results.size(),
              " tensors where the schedule has ", step.makes.size());
  for (size_t index = 0; index < results.size(); ++index) buffers_.bind(step.makes[index], std::move(results[index]));
}

void Executor::run_collective(const Step& step) {
  Collectives& collectives = *setup_.groups[step.axis];
  Tensors targets = buffers_.parts(step, Role::target);
  for (size_t index = targets.size(); step.axis == MeshAxis::tensor && step.group != kNone && index-- > 0;) {
    if (model_.groups[step.group].parameters[index].cut)
      targets.erase(std::next(targets.begin(), static_cast<ptrdiff_t>(index)));
  }
  if (step.action == Action::all_gather) {
    collectives.all_gather(buffers_.parts(step, Role::source), std::move(targets));
  } else if (step.action == Action::reduce_scatter) {
    collectives.reduce_scatter(std::move(targets));
  } else {
    collectives.all_reduce(std::move(targets));
  }
}

void Executor::run_send_recv(const Step& step, const MicroBatch& batch) {
  if (step.action == Action::post) {
    const at::Tensor value = buffers_.tensor(step, Role::input);
    posted_bytes_ = static_cast<int64_t>(value.nbytes());
    buffers_.tensor(step, Role::target)
        .narrow(0, 0, posted_bytes_)
        .view(value.scalar_type())
        .view(value.sizes())
        .copy_(value);
    return;
  }
  const at::Tensor slot = buffers_.tensor(step, Role::source);
  at::Tensor received;
  if (!step.makes.empty()) {
    const int64_t ranks = context_.tensor_ranks;
    received = setup_.device.allocate(batch.tokens() * model_.hidden_width() * bytes_of(context_.dtype), Place::device);
    buffers_.bind(step.makes.front(), received.view(scalar_type_of(context_.dtype)).view({batch.tokens() / ranks, -1}));
  }
  const bool is_earlier = step.boundary == schedule_.mesh.index_of(setup_.rank, MeshAxis::pipeline);
  setup_.groups[step.axis]->send_and_receive(slot.defined() ? slot.narrow(0, 0, posted_bytes_) : slot, received,
                                             step.boundary + (is_earlier ? 1 : 0));
}

void Executor::run_host_step(const Step& step, const MicroBatch* batch, const ProgramInputs& inputs) {
  if (step.action == Action::read_batch || step.action == Action::reread_batch) {
    write_batch(*batch, context_.kernels, span_of<std::byte>(buffers_.tensor(step, Role::target)));
  } else if (step.action == Action::fill_rope) {
    fill_rope(*model_.blocks[step.block].operators[step.op].as<ops::Rotation>().angles,
              buffers_.tensor(step, Role::target));
  } else if (step.action == Action::write_stop_flag) {
    std::ranges::copy(std::array{0.0F, inputs.asks_to_stop ? 1.0F : 0.0F},
                      span_of<float>(buffers_.tensor(step, Role::square_sum)).begin());
  } else if (step.action == Action::read_values) {
    const double scale = inputs.update.loss_scale;
    const std::span<float> sums = span_of<float>(buffers_.tensor(step, Role::loss_sum));
    readings_ = {sums.front() / scale};
    for (const float sum : sums.subspan(1)) readings_.preference_sums.push_back(static_cast<float>(sum / scale));
    const at::Tensor square_sum = buffers_.tensor(step, Role::square_sum);
    if (!square_sum.defined()) return;
    // Each replica added the same squares.
    readings_.gradient_norm =
        std::sqrt(span_of<float>(square_sum)[0] / static_cast<double>(schedule_.mesh.replicas)) / scale;
    readings_.any_asks_to_stop = span_of<float>(square_sum)[1] > 0;
  } else {
    transfer_values(schedule_, setup_.rank, step, buffers_.parts(step, step.uses.front().role), *inputs.files);
  }
}

}  // namespace headroom
