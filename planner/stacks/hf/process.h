// One rank of an emulated job, and the hooks through which DDP, DeepSpeed and FSDP take part in it.
#pragma once

#include <memory>

#include "planner/stacks/emulation/checkpoint.h"
#include "planner/stacks/hf/weights.h"
#include "support/units.h"

namespace headroom::hf {

// DeepSpeed's Python for one of its hooks, and for each tensor that ZeRO-3 moves between ranks or places.
// docs/predictions.md says what these rest on.
inline constexpr double kHookSeconds = 30e-6;
inline constexpr double kMovedTensorSeconds = 500e-6;

struct Process {
  const Job& job;
  const Strategy& strategy;
  const Behaviour& behaviour;
  Engine& engine;
  Weights& weights;
  // In a sketch, this is the deep model for which the job's shallow one stands.
  const Model* sketched = nullptr;

  // A sketch leaves out what overhangs a rank's partition, since a shallow model's overhang says nothing of a deep
  // one's.
  bool is_sketch() const { return sketched != nullptr; }
  // Where a framework chooses by the model's size, a sketch must choose as the deep model does.
  double size_factor() const {
    return is_sketch() ? real(sketched->parameter_count()) / real(job.model->parameter_count()) : 1;
  }
  int64_t ranks() const { return job.cluster.gpus; }
  // The driver stages a copy of memory that is not pinned, which takes about as long again.
  int64_t host_link_bytes(int64_t bytes) const { return behaviour.is_on(Setting::pin_memory) ? bytes : 2 * bytes; }
};

// Hooks that need a twin in the backward pass put it on the tape.
class Wrapper {
 public:
  Wrapper() = default;
  Wrapper(const Wrapper&) = delete;
  Wrapper& operator=(const Wrapper&) = delete;
  virtual ~Wrapper() = default;

  // Loads the weights, and makes whatever lasts for the whole job.
  virtual void set_up() = 0;

  virtual void begin_micro_batch(bool /*is_last*/) {}
  virtual void enter_block(size_t /*block*/) {}
  virtual void leave_block(size_t /*block*/) {}
  virtual void enter_module(const Module& /*module*/, bool /*input_needs_gradient*/) {}
  virtual void leave_module(const Module& /*module*/, bool /*output_needs_gradient*/) {}
  // The memory that a linear layer keeps alive by saving this weight, beyond what its owner keeps.
  virtual Tensor saved_with(const Weight& /*weight*/) { return {}; }
  // The same for any other code, which keeps that memory alive if it saves a view of the weight.
  virtual Tensor held_by_view(const Weight& /*weight*/) { return {}; }
  virtual std::vector<Tensor>* leaked_inputs() { return nullptr; }
  // Converts the model's output as the wrapper does before Trainer sees it.
  virtual Tensor collect(const Tensor& logits) { return logits; }

  virtual void begin_backward() {}
  virtual void take_gradient(Weight& weight) = 0;
  virtual void end_backward() {}
  virtual void update() = 0;
  virtual void save() = 0;
};

std::unique_ptr<Wrapper> make_replicated(const Process& process);  // one GPU, DataParallel and DDP
std::unique_ptr<Wrapper> make_zero_1_or_2(const Process& process);
std::unique_ptr<Wrapper> make_zero_3(const Process& process);
std::unique_ptr<Wrapper> make_fsdp_1(const Process& process);
std::unique_ptr<Wrapper> make_fsdp_2(const Process& process);

}  // namespace headroom::hf
