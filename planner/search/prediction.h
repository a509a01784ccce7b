#pragma once

#include "planner/job/job.h"
#include "planner/simulator/memory.h"
#include "planner/simulator/timeline.h"
#include "planner/stacks/stacks.h"

namespace headroom {

// A prediction is never `unknown`. An answer is, where something in its job is not modelled.
enum class Verdict : uint8_t { fits, tight, gpu_oom, host_oom, invalid, unknown };
constexpr auto names_of(Verdict /*tag*/) {
  return spellings("fits", "tight", "gpu-oom", "host-oom", "invalid", "unknown");
}

struct Prediction {
  Strategy strategy;
  Verdict verdict{};
  Phase phase{};  // The job first fails in this phase, or else has its GPU's peak in it.
  GpuMemory gpu;
  HostMemory host;
  double step_seconds = 0;
  std::vector<GpuMemory> stages;  // empty without a pipeline
  // An estimate has only lower bounds on the peaks, and a rough time. A verdict of failure is sure, and no other is.
  bool is_estimate = false;
  int64_t simulated_events = 0;  // This measures the work that it took.

  bool can_run() const { return verdict == Verdict::fits || verdict == Verdict::tight; }
};

// A need that cuts into the first, or passes one of the others, is tight. The second is for the emulated stacks.
int64_t native_margin_bytes(const Cluster& cluster);
int64_t comfortable_gpu_bytes(const Cluster& cluster);
int64_t comfortable_host_bytes(const Cluster& cluster);

// Fills in `waits` too, if it is given.
Prediction predict(const Job& job, const Strategy& strategy, CriticalPath* waits = nullptr);

// Takes a small part of that time for a deep model. For any other, it returns the prediction itself.
Prediction estimate(const Job& job, const Strategy& strategy);
// Returns the prediction that an estimate stands for.
Prediction made_exact(const Job& job, const Prediction& prediction);

double tokens_per_second_per_gpu(const Job& job, const Prediction& prediction);

// The larger of need over capacity on the GPU and on the host.
double fullness(const Job& job, const Prediction& prediction);

}  // namespace headroom
