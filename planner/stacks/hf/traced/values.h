// The values of a traced program while it is played, and the steps of PyTorch's own operators.
#pragma once

#include "models/tracing/trace.h"
#include "planner/stacks/hf/model/modules.h"

namespace headroom::hf {

// A value that is saved in a loop is saved in every turn. This stands for it in the turns that are not played.
struct OtherTurns {
  int64_t bytes = 0;
  Tensor saved;
};

struct TracedValue {
  Tensor tensor;  // It is empty for a mask that is not built, and once Python has let go of it.
  DType dtype{};  // This outlasts the tensor, since later steps may take their type from it.
  std::shared_ptr<OtherTurns> other_turns;
  const Weight* parameter = nullptr;
};

using TracedSizes = std::shared_ptr<const std::vector<int64_t>>;

class TracedValues {
 public:
  TracedValues(const Pass& pass, TracedSizes sizes, size_t count);

  TracedValue& operator[](tracing::ValueId id) { return values_[static_cast<size_t>(id)]; }
  // Returns an empty tensor for an input that the step does not have.
  Tensor input(const tracing::Step& step, size_t place);
  int64_t size(tracing::SizeId id) const { return (*sizes_)[static_cast<size_t>(id)]; }
  const TracedSizes& sizes() const { return sizes_; }
  // Returns the type that an output's rule gives, where `promoted` is that of its inputs.
  DType dtype_of(const tracing::Output& output, DType promoted);
  // Returns the output with its size and type, and no memory.
  Tensor described(const tracing::Output& output, DType promoted = DType::fp32);

  void set(const tracing::Output& output, Tensor tensor);
  // The same for a step that the emulation has a rule for, which in a loop also saves its other turns.
  void set_result(const tracing::Step& step, Tensor tensor, bool saves_operands);
  void free_after(const tracing::Step& step);
  void run_operator(const tracing::Step& step);

 private:
  // Returns how many turns each played one stands for.
  double turns_of(const tracing::Step& step) const;
  TracedValue make_output(const tracing::Step& step, const tracing::Output& output,
                          std::span<const TracedValue> operands, DType promoted);
  void record(const tracing::Step& step, std::span<TracedValue> operands);

  const Pass& pass_;
  Engine& engine_;
  TracedSizes sizes_;
  std::vector<TracedValue> values_;
};

}  // namespace headroom::hf
