// Which of ZeRO-3's weights are gathered when (runtime/zero/partitioned_param_coordinator.py).
#pragma once

#include "planner/stacks/hf/process.h"

namespace headroom::hf {

class Coordinator {
 public:
  explicit Coordinator(const Process& process);

  void fetch(const Module& module);
  void release(const Module& module);
  // The first pass is traced. Later ones prefetch along that trace, and keep what it soon needs again.
  void end_pass();
  void release_all();
  // Evaluation takes another path through the model, so the trace is dropped.
  void forget_trace();
  const Tensor& gathered(const Weight& weight) const { return states_[weight.index].whole; }

 private:
  struct State {
    Tensor whole;
    Tensor arrived_in;  // the gather's handle holds its buffer until each of its weights has been asked for
    bool is_persistent = false;
    int64_t fetch = -1;  // the gather in flight, if any
    size_t last_call_fetched_for = 0;
    std::vector<size_t> calls;  // These calls of modules use the weight.
  };
  struct Fetch {
    std::vector<Weight*> weights;
    Tensor flat;
    StepId step = emulation::kNoStep;
  };
  struct Use {
    Weight* weight = nullptr;
    size_t call = 0;
  };

  void start_gather(std::vector<Weight*> weights, StepId after);
  void finish_gather(int64_t index);
  void prefetch();
  bool is_needed_soon(const Weight& weight) const;
  void free(const Weight& weight);
  bool is_absent(const Weight& weight) const { return !states_[weight.index].whole && states_[weight.index].fetch < 0; }

  const Process& process_;
  Engine& engine_;
  const Stream stream_;
  std::vector<State> states_;
  std::vector<Fetch> fetches_;
  int64_t live_elements_ = 0;

  bool is_traced_ = false;
  std::vector<Use> trace_;
  std::vector<int64_t> elements_before_call_ = {0};
  size_t next_call_ = 0;
  size_t next_use_ = 0;
};

}  // namespace headroom::hf
