// Bounds a deep model's memory and estimates its time, from the schedules of two shallow copies of it.
#pragma once

#include "planner/simulator/memory.h"

namespace headroom {

struct Sketch {
  // Each has one stage, whose steps list their events. The longer one has one more period of layers.
  Schedule shorter;
  Schedule longer;
  double periods_left_out = 0;
  double time_factor = 1;  // It adds what a stage waits for in a pipeline.
  bool bounds_host = true;
};

struct SketchFigures {
  BytesByPhase gpu_bytes;  // They count allocated memory.
  BytesByPhase host_bytes;
  double step_seconds = 0;
};

// What is live at any one moment grows linearly with the layers, apart from capped buffers. A peak is the largest of
// those lines, so the line through two of its points stays below it.
SketchFigures extrapolate(const Sketch& sketch, const Cluster& cluster);

}  // namespace headroom
