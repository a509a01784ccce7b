// Where the host lane reads parameters and their state from, or writes them to: each rank only its own elements.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "models/weights/safetensors.h"
#include "run/checkpoints/slices.h"
#include "run/launch/run_spec.h"

namespace headroom {

class ValueFiles {
 public:
  ValueFiles() = default;
  ValueFiles(const ValueFiles&) = delete;
  ValueFiles& operator=(const ValueFiles&) = delete;
  virtual ~ValueFiles() = default;

  virtual void read(Role role, const Parameter& parameter, int64_t first_element, std::span<float> into) const = 0;
  // Returns null unless the files have the parameter in NF4.
  virtual const StoredTensor* find_nf4(const Parameter& /*parameter*/) const { return nullptr; }
  virtual void write(Role role, const Parameter& parameter, int64_t first_element,
                     std::span<const float> from) const = 0;
};

// The model's files, any adapter that the run goes on from, and the output's. What the first two lack, as adapters or
// with --from-scratch, is drawn at random, the same under every plan.
class WeightFiles final : public ValueFiles {
 public:
  explicit WeightFiles(const RunSpec& spec);

  void read(Role role, const Parameter& parameter, int64_t first_element, std::span<float> into) const override;
  void write(Role role, const Parameter& parameter, int64_t first_element, std::span<const float> from) const override;
  const StoredTensor* find_nf4(const Parameter& parameter) const override;

 private:
  StoredTensors sources_;
  StoredTensors targets_;
  uint64_t seed_;
};

class CheckpointFiles final : public ValueFiles {
 public:
  CheckpointFiles(const fs::path& checkpoint, const std::vector<StateFile>& files) : slices_(checkpoint, files) {}

  void read(Role role, const Parameter& parameter, int64_t first_element, std::span<float> into) const override {
    slices_.read(state_name(role, parameter), first_element, into);
  }
  void write(Role role, const Parameter& parameter, int64_t first_element, std::span<const float> from) const override {
    slices_.write(state_name(role, parameter), first_element, from);
  }

 private:
  Slices slices_;
};

// The part of a stored tensor that a rank's buffer holds. An 8-bit moment is two such tensors, its codes and its
// scales.
struct Holding {
  Parameter parameter;  // It has the name that the tensor is stored by.
  DType dtype{};
  std::vector<Patch> patches;
  bool is_writer = false;  // Of all the ranks that hold the value, this one writes it.
};

std::vector<Holding> holdings_of(const Schedule& schedule, int64_t rank, size_t group, size_t index, Rows rows,
                                 DType dtype);

// Between the files and the one buffer of a step that reads or writes them. Padding is read as zero.
void transfer_values(const Schedule& schedule, int64_t rank, const Step& step, const std::vector<at::Tensor>& parts,
                     const ValueFiles& files);

}  // namespace headroom
