// A model's torch.nn.Parameters as the job has them: with adapters, quantised, and with experts fused or apart.
#pragma once

#include <deque>
#include <vector>

#include "models/tracing/trace.h"
#include "planner/stacks/emulation/engine.h"
#include "planner/stacks/hf/behaviour.h"

namespace headroom::hf {

using emulation::Engine;
using emulation::Scoped;
using emulation::Tensor;

struct Weight {
  int64_t elements = 0;  // A quantised matrix packs several values into each element.
  int64_t rows = 0;      // 0 for a vector
  int64_t quantized_values = 0;
  DType dtype{};
  bool is_trainable = false;
  bool is_adapter = false;
  bool is_embedding = false;
  bool is_idle = false;  // It never gets a gradient, as a tower's does not.
  size_t index = 0;
  size_t block = 0;  // This block is the first to use it.

  emulation::Leaf leaf;
  Tensor on_host;    // It is held from loading until the wrapper is set up.
  Tensor on_device;  // It is empty for a sharded weight.
  Tensor scales;     // A quantised matrix has them, and they are never sharded.

  int64_t bytes() const { return elements * bytes_of(dtype); }
};

// One torch.nn.Module's own parameters. Containers and activations have none.
struct Module {
  Weight* weight = nullptr;
  Weight* bias = nullptr;
};

struct LinearModule {
  Module base;
  Module adapter_in;
  Module adapter_out;
  Module magnitude;  // DoRA has one for each output.
  int64_t in_width = 0;
  int64_t out_width = 0;
  int64_t copies = 1;  // Its weights stand for those of so many equal experts.
};

// An operator's modules: one, or for experts each matrix.
using OperatorModules = std::vector<LinearModule>;

class Weights {
 public:
  Weights(const Model& model, const Strategy& strategy, const Behaviour& behaviour);

  const OperatorModules& of(size_t block, size_t op) const { return modules_[block][op]; }
  const LinearModule& head() const { return modules_.back()[0][0]; }
  // These are for a traced model: one of its parameters, and the type that the model as a whole is said to have.
  const LinearModule& of_traced(size_t parameter) const { return traced_[parameter]; }
  DType traced_dtype() const { return traced_dtype_; }
  auto begin() { return all_.begin(); }
  auto end() { return all_.end(); }
  size_t size() const { return all_.size(); }
  int64_t trainable_elements() const { return trainable_elements_; }
  // Trainer's two parameter groups, with weight decay and without, leaving out an empty one.
  std::vector<std::vector<Weight*>> optimizer_groups();

 private:
  Weight* add(int64_t elements, int64_t rows, size_t block);
  // `path` is the name of the module's weight.
  LinearModule add_linear(std::string_view path, int64_t in_width, int64_t out_width, size_t block, int64_t copies = 1,
                          bool is_quantizable = true);
  void quantize(Weight& weight, std::string_view path) const;
  void add_adapter(LinearModule& linear, int64_t rank, size_t block);
  bool is_target(std::string_view module) const;
  Weight* add_trained_copy(const Weight& original, size_t block);
  LinearModule add_router(const Operator& op, int64_t hidden, size_t block);
  OperatorModules add_fused_experts(const Operator& op, int64_t hidden, size_t block);
  void add_towers();
  OperatorModules add_experts(const Operator& op, int64_t hidden, size_t block);
  LinearModule add_score(int64_t in_width, size_t block);
  OperatorModules add_operator(const Operator& op, size_t block);
  LinearModule add_bare_parameter(const tracing::TracedParameter& parameter, size_t block);
  LinearModule add_traced_parameter(const tracing::TracedParameter& parameter, size_t block);
  void add_traced(const tracing::Trace& trace);

  const Model& model_;
  const Strategy& strategy_;
  const Behaviour& behaviour_;
  std::vector<std::string_view> targets_;
  std::deque<Weight> all_;
  int64_t trainable_elements_ = 0;
  std::vector<std::vector<OperatorModules>> modules_;
  std::vector<LinearModule> traced_;
  DType traced_dtype_{};
};

// A loop over equal experts is emulated in so many groups, each of which holds and saves what its members do.
int64_t expert_groups(const ExpertShape& shape);

// The names that --lora-targets may use for this model.
std::vector<std::string> adaptable_modules(const Model& model);

}  // namespace headroom::hf
