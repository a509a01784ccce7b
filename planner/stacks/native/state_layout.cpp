#include "planner/stacks/native/state_layout.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "planner/operators/optimizer_rules.h"
#include "support/drive_file.h"
#include "support/units.h"

namespace headroom {
namespace {

// Each layer's place in the queue for offload. Counting with the bits reversed spreads any number of them evenly, so
// that their transfers hide behind the layers between.
std::vector<int64_t> offload_turns(int64_t layers) {
  const auto count = static_cast<size_t>(layers);
  std::vector<int64_t> turns(count);
  int64_t turn = 0;
  for (size_t index = 0; index < std::bit_ceil(count); ++index) {
    size_t layer = 0;
    for (size_t bit = 1; bit < std::bit_ceil(count); bit *= 2) layer = (2 * layer) + (index / bit % 2);
    if (layer < count) turns[count - 1 - layer] = turn++;
  }
  return turns;
}

enum class PagedKind : uint8_t { master, weights, gradients, first_moment, second_moment };
constexpr size_t kPagedKinds = 5;

class Layout {
 public:
  Layout(const Schedule& schedule, const Strategy& strategy, std::vector<Buffer>& buffers)
      : schedule_(schedule),
        strategy_(strategy),
        buffers_(buffers),
        offloaded_(offloaded_layers(*schedule.model, strategy)),
        turns_(offload_turns(schedule.model->layers)),
        weight_slots_(buffers, strategy.prefetch_depth > 0),
        gradient_slots_(weight_slots_),
        weight_staging_(weight_slots_),
        staging_(weight_slots_),
        widened_{Slots(buffers, false), Slots(buffers, false)},
        drive_slots_(kPagedKinds, weight_slots_) {}

  GroupState declare(const Block& block, size_t group) {
    placement_ = &schedule_.placements[group];
    const ParameterGroup& described = schedule_.model->groups[group];
    const bool is_adapter = group == block.adapter_group;
    const auto is_among_offloaded = [&](int64_t count) {
      return block.role == BlockRole::layer ? turns_[static_cast<size_t>(block.layer)] < count
                                            : count == std::ssize(turns_);
    };
    // Adapters are small, so only their optimizer's state is sharded.
    const int stage = std::min(zero_stage(strategy_.sharding), is_adapter ? 1 : 3);
    const bool leaves_device = !is_adapter && is_among_offloaded(offloaded_.params);
    const bool has_fp32_master = described.is_trainable() && (is_adapter || !is_pure(strategy_.precision));

    GroupState state;
    if (leaves_device || (described.is_trainable() && is_among_offloaded(offloaded_.optimizer)))
      state.optimizer_place = Place::host;
    role_ = block.role;
    is_on_drive_ = state.is_on_host() && !is_adapter && is_among_offloaded(strategy_.drive_layers);
    const bool is_gathered = leaves_device || (stage == 3 && schedule_.mesh.shards > 1);
    if (is_gathered) {
      state.weight_slot = weight_slots_.take_turn(
          block.role, sized(MemoryKind::communication, Place::device, strategy_.compute_dtype(), Rows::whole));
    }
    if (!leaves_device)
      state.weights =
          own(MemoryKind::weights, Place::device, strategy_.compute_dtype(), is_gathered ? Rows::share : Rows::whole);
    declare_master(state, block.role, has_fp32_master ? DType::fp32 : strategy_.compute_dtype());
    if (!described.is_trainable()) return with_paged(std::move(state));

    const bool is_lomo = strategy_.optimizer == Optimizer::lomo;
    const bool is_tied = !described.parameters.front().tied_names.empty();
    // The two ends can sum their gradients only once the pipeline has drained.
    state.is_on_both_ends = is_tied && schedule_.mesh.pipeline > 1;
    state.has_gradient_slot = (is_lomo || stage >= 2 || leaves_device) && !state.is_on_both_ends;
    state.is_updated_in_backward = state.is_on_host() && strategy_.updates_in_backward;
    const bool has_one_gradient = is_lomo || (state.is_updated_in_backward && strategy_.grad_accum == 1);
    declare_gradients(state, block.role, /*keeps_total=*/!has_one_gradient || is_tied || !state.has_gradient_slot,
                      has_fp32_master ? strategy_.host_gradient_dtype : DType::fp32);
    declare_moments(state, has_fp32_master);
    return with_paged(std::move(state));
  }

 private:
  GroupState with_paged(GroupState state) {
    state.paged = std::exchange(paged_, {});
    return state;
  }

  Buffer sized(MemoryKind kind, Place place, DType dtype, Rows rows) const {
    return {group_bytes(*placement_, dtype, rows), kind, place, dtype, rows};
  }

  BufferId own(MemoryKind kind, Place place, DType dtype, Rows rows) {
    return declare_persistent(buffers_, sized(kind, place, dtype, rows));
  }

  // On the drive, this declares the buffer there, and returns the slot that it shares with other groups.
  BufferId own_or_paged(PagedKind paged, MemoryKind kind, Place place, DType dtype, Rows rows) {
    if (!is_on_drive_) return own(kind, place, dtype, rows);
    Buffer buffer = sized(kind, Place::drive, dtype, rows);
    buffer.bytes = round_up(buffer.bytes, kDrivePageBytes);
    const Buffer slot{.bytes = buffer.bytes + kDrivePageBytes,
                      .kind = MemoryKind::staging,
                      .place = place,
                      .dtype = dtype,
                      .rows = rows,
                      .is_page_aligned = true};
    paged_.push_back(
        {drive_slots_[static_cast<size_t>(paged)].take_turn(role_, slot), declare_persistent(buffers_, buffer)});
    return paged_.back().slot;
  }

  Stored stored(BufferId id) {
    const Buffer buffer = buffers_[id];
    if (buffer.place != Place::device) return {id};
    const Rows rows = buffer.rows == Rows::whole ? Rows::share : buffer.rows;
    return {id, staging_.take_first(sized(MemoryKind::staging, Place::pinned, buffer.dtype, rows))};
  }

  void declare_master(GroupState& state, BlockRole role, DType dtype) {
    if (dtype == strategy_.compute_dtype()) {
      state.master = stored(
          state.is_on_host() ? own_or_paged(PagedKind::master, MemoryKind::weights, Place::pinned, dtype, Rows::share)
                             : state.weights);
      return;
    }
    state.master =
        stored(own_or_paged(PagedKind::master, MemoryKind::optimizer, state.optimizer_place, dtype, Rows::share));
    if (!state.is_on_host()) return;
    // Each pass fetches the weights, so the drive has them in 16 bits too.
    if (is_on_drive_ && state.weights == kNoBuffer) {
      state.weight_staging =
          own_or_paged(PagedKind::weights, MemoryKind::weights, Place::pinned, strategy_.compute_dtype(), Rows::share);
      return;
    }
    state.weight_staging = weight_staging_.take_turn(
        role, sized(MemoryKind::staging, Place::pinned, strategy_.compute_dtype(), Rows::share));
  }

  void declare_gradients(GroupState& state, BlockRole role, bool keeps_total, DType host_dtype) {
    state.whole_gradients =
        state.has_gradient_slot
            ? gradient_slots_.take_turn(role, sized(MemoryKind::communication, Place::device, DType::fp32, Rows::whole))
            : own(MemoryKind::gradients, Place::device, DType::fp32, Rows::whole);
    if (state.is_on_host())
      state.gradient_staging =
          staging_.take_turn(role, sized(MemoryKind::staging, Place::pinned, DType::fp32, Rows::share));
    if (!keeps_total) return;
    // A total that the device has anyway goes to the host only for the update, unless the host must read it more often.
    const bool is_read_once = find_optimizer_rule(strategy_.optimizer)->preparations.empty();
    if (!state.has_gradient_slot && (!state.is_on_host() || is_read_once)) {
      state.gradients = state.whole_gradients;
      return;
    }
    state.gradients = own_or_paged(PagedKind::gradients, MemoryKind::gradients, state.optimizer_place,
                                   state.is_on_host() ? host_dtype : DType::fp32, Rows::share);
  }

  void declare_moments(GroupState& state, bool has_fp32_master) {
    const Place place = state.optimizer_place;
    const OptimizerRule& rule = *find_optimizer_rule(strategy_.optimizer);
    for (const auto& [role, rows] : rule.state) {
      // Squares of gradients would vanish in fp16.
      DType dtype = has_fp32_master || rows != Rows::share ? DType::fp32 : DType::bf16;
      if (rule.has_coded_state()) dtype = DType::byte;
      const bool is_first = role == Role::first_moment;
      (is_first ? state.first_moment : state.second_moment) = stored(own_or_paged(
          is_first ? PagedKind::first_moment : PagedKind::second_moment, MemoryKind::optimizer, place, dtype, rows));
    }
    if (!rule.preparations.empty()) {
      state.exchange = declare_mirrored(buffers_, group_bytes(*placement_, DType::fp32, Rows::value_per_column),
                                        DType::fp32, Rows::value_per_column);
    }
    state.has_fused_update = !state.is_on_host() && rule.kernel && strategy_.kernels.has(*rule.kernel);
    if (has_fp32_master || state.has_fused_update || rule.has_coded_state()) return;
    const int64_t elements = rule.values_per_weight() * std::min(kWidenedElements, placement_->share_elements);
    state.widened =
        widened_.at(state.is_on_host() ? 1 : 0).take_first({4 * elements, MemoryKind::staging, place, DType::fp32});
  }

  const Schedule& schedule_;
  const Strategy& strategy_;
  std::vector<Buffer>& buffers_;
  OffloadedLayers offloaded_;
  std::vector<int64_t> turns_;
  // These four are of the group that is being declared.
  const GroupPlacement* placement_ = nullptr;
  std::vector<Paged> paged_;
  BlockRole role_{};
  bool is_on_drive_ = false;
  Slots weight_slots_;
  Slots gradient_slots_;
  Slots weight_staging_;
  Slots staging_;  // Gradients pass through these to the host, and values to files.
  std::array<Slots, 2> widened_;
  std::vector<Slots> drive_slots_;
};

}  // namespace

BufferId GroupState::on_drive(BufferId slot) const {
  const auto found = std::ranges::find(paged, slot, &Paged::slot);
  return found == paged.end() ? kNoBuffer : found->drive;
}

std::vector<GroupState> lay_out_state(const Schedule& schedule, const Strategy& strategy, const BlockRange& blocks,
                                      std::vector<Buffer>& buffers) {
  const Model& model = *schedule.model;
  Layout layout(schedule, strategy, buffers);
  std::vector<GroupState> states(model.groups.size());
  for (size_t index = blocks.end; index-- > blocks.first;) {
    const Block& block = model.blocks[index];
    for (const size_t group : {block.group, block.adapter_group}) {
      if (group != kNone && states[group].master.buffer == kNoBuffer) states[group] = layout.declare(block, group);
    }
  }
  return states;
}

}  // namespace headroom
