// A schedule is what each rank does, step by step, and the buffers that each step makes, uses and frees.
// The simulator replays it and the runtime executes it; neither knows how it was sharded or offloaded.
#pragma once

#include <boost/container/small_vector.hpp>
#include <cstdint>
#include <memory>
#include <vector>

#include "planner/schedule/placement.h"
#include "support/dtype.h"

namespace headroom {

using BufferId = uint32_t;
using StepId = uint32_t;
inline constexpr BufferId kNoBuffer = UINT32_MAX;

template <typename Item, size_t kInline>
using SmallList = boost::container::small_vector<Item, kInline>;

// PyTorch's CUDA allocator rounds every request up to this, and the cpu and dry devices do likewise.
inline constexpr int64_t kAllocationUnitBytes = 512;

// `pinned_cache` is PyTorch's pinned allocator, which rounds up to a power of two and never gives memory back.
enum class Place : uint8_t { device, host, pinned, pinned_cache, drive };
constexpr auto names_of(Place /*tag*/) { return spellings("device", "host", "pinned", "pinned cache", "drive"); }

// PyTorch's allocator reuses a block only on the stream that it was made on.
enum class Stream : uint8_t { compute, gather, reduce, copy };
constexpr auto names_of(Stream /*tag*/) { return spellings("compute", "gather", "reduce", "copy"); }

enum class MemoryKind : uint8_t {
  weights,
  weight_copies,  // autocast's, in 16 bits
  gradients,
  optimizer,  // moments, and the fp32 master where there is one
  activations,
  logits,
  temporaries,
  communication,  // slots for gathered weights and for gradients not yet reduced
  staging,        // batches, tables, and slots for copies between device and host
  workspace,      // kernels' own scratch, an upper bound
  vllm,           // the share of the card that a colocated vLLM takes
  pinned_slack,   // host only: the pinned allocator's rounding, and its free blocks
  processes,      // host only: code, libraries and stacks
  cpu_devices,    // host only: the cpu device's memory is RAM too
};
constexpr auto names_of(MemoryKind /*tag*/) {
  return spellings("weights", "weight_copies", "gradients", "optimizer", "activations", "logits", "temporaries",
                   "communication", "staging", "workspace", "vllm", "pinned_slack", "processes", "cpu_devices");
}

// Which rows of a parameter group a buffer holds, or a step touches. Adafactor keeps one value for each row of a
// rank's share, and one for each column. 8-bit AdamW keeps a share's moments as codes and scales. Between
// `begin_tiles` and `end_tiles`, `tile` is the current tile's rows of a value that has all tokens.
enum class Rows : uint8_t { none, whole, share, value_per_row, value_per_column, coded_share, tile };

struct Buffer {
  int64_t bytes = 0;
  MemoryKind kind{};
  Place place = Place::device;
  DType dtype = DType::byte;
  Rows rows = Rows::none;
  // Persistent buffers are allocated once, by the load program, and only they may cross lanes.
  bool is_persistent = false;
  Stream stream = Stream::compute;
  bool is_on_one_rank = false;  // One rank of each node holds it, and not every rank.
  // It stops growing at some number of layers, as a bucket does, so it says nothing of a deeper model.
  bool is_capped = false;
  bool is_page_aligned =
      false;  // Its contents start at a page, as a drive needs. `bytes` has a page to spare for that.
};

// Other stacks allocate in an order that is not ours to choose, so their steps list it event by event.
enum class EventType : uint8_t {
  allocate,
  free,
  free_in_flight,  // no longer allocated, but not to be reused until it lands
  land,
  empty_cache,
  end_of_forward,
};

struct MemoryEvent {
  EventType type{};
  BufferId buffer = kNoBuffer;
};

// Steps on one lane run in order. Lanes run side by side, ordered only by Step::after.
enum class Lane : uint8_t { compute, network, to_device, to_host, host, drive };
constexpr auto names_of(Lane /*tag*/) {
  return spellings("compute", "network", "to-device", "to-host", "host", "drive");
}
constexpr bool runs_on_host(Lane lane) { return lane >= Lane::host; }

enum class Phase : uint8_t { load, forward, loss, backward, optimizer, eval, save };
constexpr auto names_of(Phase /*tag*/) {
  return spellings("load", "forward", "loss", "backward", "optimizer", "eval", "save");
}

enum class Action : uint8_t {
  allocate,         // makes the persistent buffers, with no contents
  zero,             // target
  release,          // target's contents are dead until it is next written
  copy,             // source -> target, converting the type within one place
  accumulate,       // target += source
  read_weights,     // the model's files -> target
  write_weights,    // source -> the output folder
  read_state,       // a checkpoint of the run -> its one buffer, whose role says which state it is
  write_state,      // the reverse
  read_batch,       // the next micro-batch -> target
  reread_batch,     // the oldest micro-batch that awaits its backward pass -> target
  fill_rope,        // cosines and sines for every position -> target
  forward,          // one operator; makes its outputs, then what else it saves
  backward,         // one operator; makes its inputs' gradients and adds to its parameters'
  add_gradients,    // makes the sum of two inputs
  begin_tiles,      // makes values for all tokens; the steps up to `end_tiles` then run once for each tile of tokens
  write_tile,       // input -> the tile's rows of target
  end_tiles,        // is the last use of the values that only the tiles read
  stash,            // inputs -> target, end to end
  unstash,          // makes those inputs again from source
  all_gather,       // source's share -> target's whole
  reduce_scatter,   // sums target over the ranks; only each rank's share of the result is kept
  all_reduce,       // sums target over the ranks; on the tensor axis, only the parameters that are not cut
  post,             // input -> target, to be sent to a neighbouring stage
  send_recv,        // with the stage across a boundary, at once: sends source, and makes what it receives
  write_stop_flag,  // square_sum = zero, followed by whether this rank asks to stop
  sum_squares,      // square_sum += gradients squared
  read_values,      // loss_sum and square_sum -> readings, for the host to decide by
  average_rows,     // Adafactor: gradients -> the rows' averages, and the columns' sums in exchange
  scale_gradients,  // Adafactor: exchange -> the columns' averages; gradients -> steps, with their squares in exchange
  update,           // the optimizer's step on weights
};
constexpr auto names_of(Action /*tag*/) {
  return spellings("allocate", "zero", "release", "copy", "accumulate", "read weights", "write weights", "read state",
                   "write state", "read batch", "reread batch", "fill RoPE table", "forward", "backward",
                   "add gradients", "begin tiles", "write tile", "end tiles", "stash", "unstash", "all-gather",
                   "reduce-scatter", "all-reduce", "post", "send/recv", "write stop flag", "sum squares", "read values",
                   "average rows", "scale gradients", "update");
}

constexpr bool is_collective(Action action) {
  return action == Action::all_gather || action == Action::reduce_scatter || action == Action::all_reduce;
}

// Names the role that a buffer plays in the step that uses it.
enum class Role : uint8_t {
  source,
  target,
  input,
  output,
  saved,  // This is a tensor that an operator made only for its own backward pass.
  output_gradient,
  weights,
  gradients,
  first_moment,
  second_moment,
  adapter_weights,
  adapter_gradients,
  exchange,  // sums that the optimizer needs from the other shards
  widened,   // room for 16-bit state in fp32, a piece at a time
  batch,
  rope_table,
  loss_sum,
  router_sums,  // For each expert, this has the tokens that it got and the sum of their probabilities, over all layers.
  square_sum,
  readings,
};

enum class Access : uint8_t { read, write, update, release };

struct Use {
  Role role{};
  BufferId buffer = kNoBuffer;
  Access access = Access::read;
  Rows rows = Rows::none;
  uint16_t value = 0;  // For an operator's input or output, this is the block's value that the buffer holds.
};

// A guarded step is skipped unless its condition holds. The readings that decide it are the same on every rank.
enum class Guard : uint8_t { always, gradients_are_finite };

struct Cost {
  double flops = 0;
  double memory_bytes = 0;  // These pass through the memory of the lane's own processor.
  double link_bytes = 0;    // the size of a copy, or the whole buffer of a collective
  double launches = 0;
  // An operator that works with its tensor group makes this many collectives of `link_bytes`, which may be sums.
  double exchanges = 0;
  bool exchanges_sum = false;
  bool is_16_bit = false;
  // A step that stands for many kernels counts here those that are not part of its `flops`.
  double fp32_flops = 0;
  double pointwise_bytes = 0;
  double attention_flops = 0;  // A fused kernel does these, and `flops` leaves them out.
  // Python takes this long to issue the step, and may then wait for it to end.
  double interpreter_seconds = 0;
  bool blocks_interpreter = false;
  bool is_in_turns = false;  // It is a copy that all ranks make, one after another.
};

// A step needs this memory only while it runs. Temporaries are ours and exact; the workspace bounds the kernel's own.
struct Scratch {
  SmallList<int64_t, 4> temporary_bytes;
  int64_t workspace_bytes = 0;
};

struct Step {
  Action action{};
  Lane lane = Lane::compute;
  Phase phase{};
  Guard guard = Guard::always;
  MeshAxis axis{};        // A step that communicates does so along this axis.
  uint16_t boundary = 0;  // A send/recv runs between this stage and the next.
  size_t group = kNone;
  size_t block = kNone;
  size_t op = kNone;
  SmallList<Use, 6> uses;
  SmallList<BufferId, 4> makes;
  SmallList<BufferId, 4> frees;
  // Waits for the latest run of each of these. In a repeated section that may be a later step of the round before.
  SmallList<StepId, 2> after;
  Scratch scratch;
  Cost cost;
  uint32_t first_event = 0;
  uint32_t end_event = 0;

  // A rank starts these in the order of issue, whatever their lanes.
  bool communicates() const { return is_collective(action) || action == Action::send_recv || cost.exchanges > 0; }
  bool crosses_stages() const { return communicates() && axis >= MeshAxis::pipeline; }
};

struct Section {
  StepId first = 0;
  StepId end = 0;
  int64_t repeats = 1;
  // Played on top of any limit, so that every stage of a pipeline is cut short by the same micro-batches.
  int64_t uncut_repeats = 0;

  int64_t rounds(int64_t most_repeats) const {
    return repeats - uncut_repeats <= most_repeats ? repeats : uncut_repeats + most_repeats;
  }
};

// Every lane has finished the program before, as far as this one could tell, when it starts.
struct Program {
  std::vector<Step> steps;
  std::vector<Section> sections;
  std::vector<MemoryEvent> events;  // a repeated section's are those of one round that stands for all

  // Visits steps in the order in which they are issued, cutting repeats short at `most_repeats`.
  template <typename Visitor>
  void for_each_step(int64_t most_repeats, const Visitor& visit) const {
    for (const Section& section : sections) {
      for (int64_t round = 0; round < section.rounds(most_repeats); ++round) {
        for (StepId id = section.first; id < section.end; ++id) visit(id, steps[id]);
      }
    }
  }
};

// Each micro-batch in flight has a frame: its own copy of the buffers that are not persistent.
class FrameCursor {
 public:
  explicit FrameCursor(int64_t frames) : frames_(static_cast<size_t>(frames)) {}

  // Call for each step in the order of issue. Returns the frame that it works in.
  size_t enter(const Step& step) {
    if (step.action == Action::read_batch) frame_ = opened_++ % frames_;
    if (step.action == Action::reread_batch) frame_ = resumed_++ % frames_;
    return frame_;
  }

 private:
  size_t frames_;
  size_t frame_ = 0;
  size_t opened_ = 0;
  size_t resumed_ = 0;
};

// One rank, standing for all the ranks of its stage.
struct RankSchedule {
  int64_t frames = 1;  // the most micro-batches in flight
  std::vector<Buffer> buffers;
  int64_t resident_workspace_bytes = 0;  // what kernel libraries keep for the whole run
  bool is_only_process = false;          // one process drives all the GPUs
  // No step of an update waits for the host to read its results, so the next update can be queued before that.
  bool can_queue_ahead = false;
  bool updates_before_norm = false;  // Some weights change before the gradients are known to be finite.
  Program load;
  Program first_step;  // It is empty unless the first update differs from later ones.
  Program step;        // one update
  Program evaluate;    // one micro-batch
  Program save;
  Program checkpoint;  // these two allocate nothing, and are written only for a run
  Program restore;

  size_t instance_of(BufferId id, size_t frame) const {
    return frame == 0 || buffers[id].is_persistent ? id : id + (frame * buffers.size());
  }
  size_t instance_count() const { return static_cast<size_t>(frames) * buffers.size(); }
};

struct AllocatorSettings {
  bool has_expandable_segments = true;
  bool releases_cache = false;      // It does so, and tries again, before it fails.
  int64_t largest_split_bytes = 0;  // max_split_size_mb; 0 is no limit
  // A freed block that waits for another stream then counts as allocated, as it does in PyTorch's "active" bytes.
  bool counts_waiting_blocks = false;
};

struct Schedule {
  Mesh mesh;
  AllocatorSettings allocator;
  int64_t stages_in_turn = 1;     // GPUs that each do as much as the rank described, one after another
  int64_t interpreter_bytes = 0;  // what each process holds beyond LibTorch
  int64_t communicators = 1;      // NCCL takes its buffers for each
  // On the native stack, this is one rank's part of the model, with any adapters.
  std::shared_ptr<const Model> model;
  std::vector<GroupPlacement> placements;  // Each group of parameters has one.
  std::vector<RankSchedule> stages;
};

// Under DPO the loss's sum is followed by these, and then by room for the log-probability of each sample that the data
// ranks evaluate together.
enum PreferenceSum : uint8_t { kChosenRewards, kRejectedRewards, kRightPairs, kFirstLogProbability };

// One micro-batch in one buffer, so that it is one copy. Samples lie end to end, without padding.
struct BatchLayout {
  int64_t tokens = 0;
  int64_t samples = 0;

  // Each field has room for every token. The first five are int64, the weights are fp32, and the rest are int32.
  // Labels, target rows and weights are for the targets alone, and fill only the start of theirs.
  int64_t positions_offset_bytes() const { return 8 * tokens; }
  int64_t labels_offset_bytes() const { return 16 * tokens; }
  int64_t target_rows_offset_bytes() const { return 24 * tokens; }
  int64_t dropout_seeds_offset_bytes() const { return 32 * tokens; }
  int64_t weights_offset_bytes() const { return 40 * tokens; }
  int64_t order_by_id_offset_bytes() const { return 44 * tokens; }
  int64_t order_by_position_offset_bytes() const { return 48 * tokens; }
  int64_t starts_offset_bytes() const { return 52 * tokens; }
  int64_t bytes() const { return starts_offset_bytes() + (4 * (samples + 1)); }
};

}  // namespace headroom
