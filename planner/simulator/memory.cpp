#include "planner/simulator/memory.h"

#include <algorithm>
#include <deque>
#include <memory>
#include <utility>

#include "planner/simulator/allocators.h"
#include "planner/simulator/memory_observer.h"
#include "support/errors.h"
#include "support/units.h"

namespace headroom {
namespace {

// The second round meets the holes that the first left behind.
constexpr int64_t kRoundsReplayed = 2;

// No allocator grows by more than the request and two large pages.
constexpr int64_t kLargestRoundingBytes = 40 * kMiB;

// Times the ranks of a node, this still leaves room in 64 bits.
constexpr int64_t kMostBytes = int64_t{1} << 53U;

void check_countable(int64_t bytes) {
  if (bytes > kMostBytes) throw InputError("this job needs more memory than can be counted, over 8 PiB");
}

int64_t total(const BytesByKind& bytes) { return std::reduce(bytes.values.begin(), bytes.values.end()); }

std::unique_ptr<AllocatorModel> allocator_of(const AllocatorSettings& settings, const Cluster& cluster) {
  if (cluster.is_cpu()) return std::make_unique<CountingAllocatorModel>();
  if (settings.has_expandable_segments) return std::make_unique<ExpandableSegmentsModel>();
  return std::make_unique<CachingAllocatorModel>(settings.largest_split_bytes);
}

// One thread allocates, so the order of issue is the order of allocation however the lanes interleave.
class Replay {
 public:
  Replay(const Schedule& schedule, const RankSchedule& rank, const Cluster& cluster, MemoryObserver* observer)
      : observer_(observer),
        rank_(rank),
        buffers_(rank.buffers),
        cluster_(cluster),
        processes_(rank.is_only_process ? 1 : cluster.gpus_per_node()),
        releases_cache_(schedule.allocator.releases_cache),
        counts_waiting_blocks_(schedule.allocator.counts_waiting_blocks && !cluster.is_cpu()),
        allocator_(allocator_of(schedule.allocator, cluster)),
        allocations_(rank.instance_count()),
        bytes_if_made_twice_(allocations_.size()) {
    forecast_.gpu.overhead_bytes = gpu_overhead_bytes(cluster);
    if (!cluster.is_cpu())
      forecast_.gpu.overhead_bytes += (schedule.communicators - 1) * collective_library_bytes(cluster.gpu);
    host_[MemoryKind::processes] = (cluster.host.process_bytes + schedule.interpreter_bytes) * processes_;
    if (cluster.is_cpu() && schedule.model) arena_.emplace();
    if (rank.resident_workspace_bytes > 0) take(rank.resident_workspace_bytes, MemoryKind::workspace);
  }

  void run(const Program& program) {
    if (program.events.empty()) {
      FrameCursor frames(rank_.frames);
      program.for_each_step(kRoundsReplayed, [&](StepId id, const Step& step) {
        frame_ = frames.enter(step);
        if (observer_ != nullptr) observer_->begin_step(program, id);
        run(step);
        if (observer_ != nullptr) observer_->measure(device_);
      });
      return;
    }
    std::optional<Phase> phase;
    for (StepId id = 0; id < program.steps.size(); ++id) {
      const Step& step = program.steps[id];
      if (observer_ != nullptr) observer_->begin_step(program, id);
      // A phase may allocate nothing.
      if (std::exchange(phase, step.phase) != step.phase) note_peaks(step.phase);
      for (uint32_t event = step.first_event; event < step.end_event; ++event) apply(program.events[event], step.phase);
      if (observer_ != nullptr) observer_->measure(device_);
    }
  }

  const MemoryForecast& forecast() const { return forecast_; }

 private:
  Allocation take(int64_t bytes, MemoryKind kind, Stream stream = Stream::compute) {
    const int64_t room_bytes =
        cluster_.gpu.capacity_bytes - forecast_.gpu.overhead_bytes - allocator_->reserved_bytes();
    const bool retries = releases_cache_ && bytes + kLargestRoundingBytes > room_bytes &&
                         allocator_->growth_bytes(bytes, stream) > std::max<int64_t>(0, room_bytes);
    if (retries) {
      empty_cache();
      ++forecast_.gpu.allocator_retries;
    }
    Allocation allocation = retries ? allocator_->retry(bytes, stream) : allocator_->allocate(bytes, stream);
    if (arena_) {
      allocation = arena_->allocate(bytes, stream);
      int64_t& end_bytes = arena_end_bytes_.at(allocation.pool);
      end_bytes = std::max(end_bytes, allocation.address + allocation.bytes);
    }
    check_countable(device_[kind] += allocation.bytes);
    return allocation;
  }

  void give_back(const Allocation& allocation, MemoryKind kind) {
    allocator_->free(allocation);
    if (arena_) arena_->free(allocation);
    device_[kind] -= allocation.bytes;
  }

  // It waits for every stream first.
  void empty_cache() {
    while (!in_flight_.empty()) land();
    allocator_->release_cache();
  }

  void stop_counting(BufferId id) {
    device_[buffers_[id].kind] -= allocations_[id].bytes;
    if (observer_ != nullptr) observer_->freed(id);
  }

  // The other stream is done with the oldest waiting block, which can now be reused.
  void land() {
    const BufferId id = in_flight_.front();
    in_flight_.pop_front();
    allocator_->free(allocations_[id]);
    if (counts_waiting_blocks_) stop_counting(id);
  }

  void make(BufferId id) {
    const Buffer& buffer = buffers_[id];
    check_countable(buffer.bytes);
    if (buffer.place == Place::drive) return;
    if (buffer.place == Place::device) {
      const size_t instance = rank_.instance_of(id, frame_);
      allocations_[instance] = take(buffer.bytes, buffer.kind, buffer.stream);
      bytes_if_made_twice_[instance] = total(device_) + buffer.bytes;
      if (observer_ != nullptr) observer_->made(id);
      return;
    }
    if (buffer.place == Place::pinned_cache) pinned_cache_.allocate(buffer.bytes);
    count_on_host(buffer, buffer.bytes);
  }

  void free(BufferId id) {
    const Buffer& buffer = buffers_[id];
    if (buffer.place == Place::device) {
      const size_t instance = rank_.instance_of(id, frame_);
      int64_t& stranded_bytes = forecast_.gpu.peak_with_stranded_block_bytes;
      stranded_bytes = std::max(stranded_bytes, bytes_if_made_twice_[instance]);
      give_back(allocations_[instance], buffer.kind);
      if (observer_ != nullptr) observer_->freed(id);
      return;
    }
    if (buffer.place == Place::pinned_cache) pinned_cache_.free(buffer.bytes);
    count_on_host(buffer, -buffer.bytes);
  }

  void count_on_host(const Buffer& buffer, int64_t bytes) {
    check_countable(host_[buffer.kind] += bytes * (buffer.is_on_one_rank ? 1 : processes_));
    host_[MemoryKind::pinned_slack] = pinned_cache_.slack_bytes() * processes_;
  }

  void apply(const MemoryEvent& event, Phase phase) {
    switch (event.type) {
      case EventType::allocate:
        make(event.buffer);
        live_forward_bytes_ += forward_bytes(event.buffer);
        note_peaks(phase);
        break;
      case EventType::free:
        free(event.buffer);
        live_forward_bytes_ -= forward_bytes(event.buffer);
        break;
      case EventType::free_in_flight:
        live_forward_bytes_ -= forward_bytes(event.buffer);
        in_flight_.push_back(event.buffer);
        if (!counts_waiting_blocks_) stop_counting(event.buffer);
        break;
      case EventType::land:
        // They land in order, unless emptying the cache has landed them already.
        if (!in_flight_.empty() && in_flight_.front() == event.buffer) land();
        break;
      case EventType::empty_cache:
        empty_cache();
        break;
      case EventType::end_of_forward:
        note_saved(live_forward_bytes_);
        break;
    }
  }

  // Returns the bytes that a buffer adds to those saved by the forward pass, whichever block the allocator gives it.
  int64_t forward_bytes(BufferId id) const {
    using enum MemoryKind;
    const Buffer& buffer = buffers_[id];
    const bool counts = buffer.kind == activations || buffer.kind == logits || buffer.kind == weight_copies ||
                        buffer.kind == temporaries;
    return counts && buffer.place == Place::device ? round_up(buffer.bytes, kAllocationUnitBytes) : 0;
  }

  void note_saved(int64_t bytes) {
    forecast_.gpu.saved_for_backward_bytes = std::max(forecast_.gpu.saved_for_backward_bytes, bytes);
  }

  void run(const Step& step) {
    const bool ends_first_forward = step.action == Action::post && forecast_.gpu.saved_for_backward_bytes == 0;
    if (step.phase == Phase::loss || ends_first_forward) note_saved(device_[MemoryKind::activations]);
    for (const BufferId id : step.makes) make(id);

    const MemoryKind temporary_kind = step.phase == Phase::loss ? MemoryKind::logits : MemoryKind::temporaries;
    SmallList<std::pair<Allocation, MemoryKind>, 12> scratch;
    for (const int64_t bytes : step.scratch.temporary_bytes)
      scratch.emplace_back(take(bytes, temporary_kind), temporary_kind);
    if (step.scratch.workspace_bytes > 0)
      scratch.emplace_back(take(step.scratch.workspace_bytes, MemoryKind::workspace), MemoryKind::workspace);
    note_peaks(step.phase);
    for (const auto& [allocation, kind] : scratch) give_back(allocation, kind);

    for (const BufferId id : step.frees) free(id);
  }

  void note_peaks(Phase phase) {
    const auto raise = [](int64_t& peak, int64_t bytes) { return std::exchange(peak, std::max(peak, bytes)) < bytes; };
    if (observer_ != nullptr) observer_->measure(device_);
    GpuMemory& gpu = forecast_.gpu;
    const int64_t allocated_bytes = total(device_);
    raise(gpu.by_phase[phase], allocated_bytes);
    raise(gpu.by_phase_without_workspace[phase], allocated_bytes - device_[MemoryKind::workspace]);
    raise(gpu.peak_reserved_bytes, allocator_->reserved_bytes());
    if (raise(gpu.peak_allocated_bytes, allocated_bytes)) {
      gpu.peak_phase = phase;
      gpu.by_kind = device_;
    }

    HostMemory& host = forecast_.host;
    check_countable(allocated_bytes);
    if (cluster_.is_cpu())
      host_[MemoryKind::cpu_devices] =
          std::max(allocated_bytes, arena_end_bytes_[0] + arena_end_bytes_[1]) * processes_;
    if (cluster_.gpu.shares_host_memory)
      host_[MemoryKind::cpu_devices] = (allocator_->reserved_bytes() + gpu.overhead_bytes) * processes_;
    const int64_t host_bytes = total(host_);
    raise(host.by_phase[phase], host_bytes);
    if (raise(host.peak_bytes, host_bytes)) {
      host.peak_phase = phase;
      host.by_kind = host_;
    }

    const bool gpu_overflows = gpu.peak_used_bytes() > cluster_.gpu.capacity_bytes;
    if (!forecast_.first_overflow && (gpu_overflows || host_bytes > cluster_.host_ram_bytes.value_or(INT64_MAX))) {
      forecast_.first_overflow = Overflow{gpu_overflows, phase};
    }
  }

  MemoryObserver* const observer_;
  const RankSchedule& rank_;
  const std::vector<Buffer>& buffers_;
  const Cluster& cluster_;
  const int64_t processes_;  // One node runs so many.
  const bool releases_cache_;
  const bool counts_waiting_blocks_;
  std::unique_ptr<AllocatorModel> allocator_;
  // Where our cpu device places its tensors. The holes count as the host's, but not against the device's cap.
  std::optional<ExpandableSegmentsModel> arena_;
  std::array<int64_t, kPools> arena_end_bytes_{};
  PinnedCacheModel pinned_cache_;
  std::deque<BufferId> in_flight_;
  std::vector<Allocation> allocations_;
  std::vector<int64_t> bytes_if_made_twice_;
  size_t frame_ = 0;
  int64_t live_forward_bytes_ = 0;
  BytesByKind device_;
  BytesByKind host_;
  MemoryForecast forecast_;
};

// Each stage was replayed as if it filled a node. Their peaks are taken to coincide.
HostMemory host_of_stages(const std::vector<HostMemory>& stages, const Cluster& cluster) {
  std::vector<int64_t> peaks;
  std::ranges::transform(stages, std::back_inserter(peaks), &HostMemory::peak_bytes);
  const std::vector<int64_t> ranks = ranks_on_fullest_node(peaks, cluster);
  HostMemory host;
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    const auto share = [&](int64_t bytes) { return bytes / cluster.gpus_per_node() * ranks[stage]; };
    if (ranks[stage] > 0) host.peak_phase = std::max(host.peak_phase, stages[stage].peak_phase);
    host.peak_bytes += share(stages[stage].peak_bytes);
    for (const MemoryKind kind : all_of<MemoryKind>()) host.by_kind[kind] += share(stages[stage].by_kind[kind]);
    for (const Phase phase : all_of<Phase>()) host.by_phase[phase] += share(stages[stage].by_phase[phase]);
  }
  return host;
}

}  // namespace

int64_t GpuMemory::workspace_bytes() const {
  return peak_allocated_bytes - std::ranges::max(by_phase_without_workspace.values);
}

MemoryForecast replay_memory(const Schedule& schedule, const RankSchedule& rank, const Cluster& cluster,
                             MemoryObserver* observer) {
  Replay replay(schedule, rank, cluster, observer);
  for (const Program* program : {&rank.load, &rank.first_step, &rank.step, &rank.evaluate, &rank.save})
    replay.run(*program);
  return replay.forecast();
}

MemoryForecast simulate_memory(const Schedule& schedule, const Cluster& cluster) {
  if (schedule.stages.size() == 1) return replay_memory(schedule, schedule.stages.front(), cluster, nullptr);
  Cluster any_host = cluster;
  any_host.host_ram_bytes.reset();
  MemoryForecast all;
  const auto note_overflow = [&all](const std::optional<Overflow>& overflow) {
    if (overflow && (!all.first_overflow || overflow->phase < all.first_overflow->phase)) all.first_overflow = overflow;
  };
  std::vector<HostMemory> hosts;
  for (const RankSchedule& rank : schedule.stages) {
    const MemoryForecast forecast = replay_memory(schedule, rank, any_host, nullptr);
    all.stages.push_back(forecast.gpu);
    hosts.push_back(forecast.host);
    note_overflow(forecast.first_overflow);
  }
  all.gpu = std::ranges::max(all.stages, {}, &GpuMemory::peak_used_bytes);
  all.host = host_of_stages(hosts, cluster);
  for (const Phase phase : all_of<Phase>()) {
    const int64_t bytes = phase == all.host.peak_phase ? all.host.peak_bytes : all.host.by_phase[phase];
    if (bytes > cluster.host_ram_bytes.value_or(INT64_MAX)) note_overflow(Overflow{.phase = phase});
  }
  return all;
}

std::vector<int64_t> ranks_on_fullest_node(std::span<const int64_t> bytes_by_stage, const Cluster& cluster) {
  const int64_t stage_ranks = cluster.gpus / std::ssize(bytes_by_stage);
  const int64_t node_ranks = cluster.gpus_per_node();
  const auto stage_of = [stage_ranks](int64_t rank) { return static_cast<size_t>(rank / stage_ranks); };
  int64_t fullest = 0;
  int64_t most_bytes = 0;
  for (int64_t first = 0; first < cluster.gpus; first += node_ranks) {
    int64_t bytes = 0;
    for (int64_t rank = first; rank < first + node_ranks; ++rank) bytes += bytes_by_stage[stage_of(rank)];
    if (std::exchange(most_bytes, std::max(most_bytes, bytes)) < bytes) fullest = first;
  }
  std::vector<int64_t> ranks(bytes_by_stage.size());
  for (int64_t rank = fullest; rank < fullest + node_ranks; ++rank) ++ranks[stage_of(rank)];
  return ranks;
}

int64_t gpu_overhead_bytes(const Cluster& cluster) {
  if (cluster.is_cpu()) return 0;
  return cluster.gpu.context_bytes + (cluster.gpus > 1 ? collective_library_bytes(cluster.gpu) : 0);
}

}  // namespace headroom
