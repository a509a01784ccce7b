// Follows the replay that simulate_memory makes, for those who need more than its peaks.
#pragma once

#include "planner/simulator/memory.h"

namespace headroom {

class MemoryObserver {
 public:
  virtual ~MemoryObserver() = default;

  virtual void begin_step(const Program& program, StepId step) = 0;
  // These report buffers on the device. A step's scratch is no buffer.
  virtual void made(BufferId buffer) = 0;
  virtual void freed(BufferId buffer) = 0;
  // Wherever a peak could fall, and at the end of each step.
  virtual void measure(const BytesByKind& device) = 0;
};

MemoryForecast replay_memory(const Schedule& schedule, const RankSchedule& rank, const Cluster& cluster,
                             MemoryObserver* observer);

}  // namespace headroom
