#pragma once

#include <optional>
#include <span>

#include "planner/job/job.h"
#include "planner/schedule/schedule.h"

namespace headroom {

using BytesByKind = EnumMap<MemoryKind, int64_t>;
using BytesByPhase = EnumMap<Phase, int64_t>;

struct GpuMemory {
  int64_t peak_allocated_bytes = 0;
  int64_t peak_reserved_bytes = 0;
  int64_t overhead_bytes = 0;  // the CUDA context and NCCL
  int64_t saved_for_backward_bytes = 0;
  int64_t allocator_retries = 0;  // Each retry empties the cache, and waits for the GPU.
  // This is the most that is allocated if a temporary cannot reuse the memory that it had the time before.
  int64_t peak_with_stranded_block_bytes = 0;
  Phase peak_phase{};
  BytesByKind by_kind;  // These are live at the peak of allocated memory.
  BytesByPhase by_phase;
  BytesByPhase by_phase_without_workspace;

  int64_t peak_used_bytes() const { return peak_reserved_bytes + overhead_bytes; }
  // How much lower the peak would be if kernels took no scratch.
  int64_t workspace_bytes() const;
};

// The RAM of the fullest node.
struct HostMemory {
  int64_t peak_bytes = 0;
  Phase peak_phase{};
  BytesByKind by_kind;
  BytesByPhase by_phase;
};

struct Overflow {
  bool is_on_gpu = false;
  Phase phase{};
};

struct MemoryForecast {
  GpuMemory gpu;  // This is the fullest GPU.
  HostMemory host;
  std::vector<GpuMemory> stages;           // empty without a pipeline
  std::optional<Overflow> first_overflow;  // the replay goes on past it, so the peaks are what the job would need
};

// Replays a whole job: load, updates, evaluation and saving.
MemoryForecast simulate_memory(const Schedule& schedule, const Cluster& cluster);

// How many ranks of each stage are on the node whose ranks take the most, given what a rank of each stage takes.
std::vector<int64_t> ranks_on_fullest_node(std::span<const int64_t> bytes_by_stage, const Cluster& cluster);

// GPU memory that the allocator cannot have.
int64_t gpu_overhead_bytes(const Cluster& cluster);

}  // namespace headroom
