// Models the parts that FSDP1 and FSDP2 share: units, the order in which they are gathered, the update and saving.
#pragma once

#include "planner/stacks/hf/optimizers.h"

namespace headroom::hf {

class Fsdp : public Wrapper {
 public:
  explicit Fsdp(const Process& process);

  void set_up() final;
  void begin_micro_batch(bool is_last) final;
  void enter_block(size_t block) final;
  void leave_block(size_t block) final;
  void take_gradient(Weight& /*weight*/) final {}
  void end_backward() override;
  void update() final;
  void save() final;

 protected:
  struct Unit {
    std::vector<Weight*> weights;
    size_t first_block = 0;
    size_t last_block = 0;
    bool stays_gathered = false;  // It is not resharded between its forward and its backward pass.
    int64_t whole_bytes = 0;      // They include padding, and are in the type of the arithmetic.
    int64_t trainable_elements = 0;
    std::vector<Updated> updated;
    std::vector<Tensor> shards;

    std::vector<Tensor> whole;
    Tensor arriving;  // FSDP2's flat buffer
    StepId gather = emulation::kNoStep;
    Tensor unreduced_gradient;
    Tensor gradient_shard;
  };

  // Moves a unit from the host, and fills in `shards` and `updated`.
  virtual void shard(Unit& unit) = 0;
  virtual void start_gather(Unit& unit) = 0;
  virtual void finish_gather(Unit& unit, bool is_forward) = 0;
  virtual void reshard(Unit& unit) = 0;
  virtual void keep_unreduced(Unit& unit) = 0;
  // Frees the unit's whole gradients, and returns this rank's share of their sum.
  virtual Tensor reduce(Unit& unit) = 0;

  DType shard_dtype(const Weight& weight) const;
  Tensor make_shard(int64_t elements, DType dtype) const;
  // Returns an empty tensor unless the shard has to be brought over or cast first.
  Tensor make_gather_input(const Unit& unit);
  StepId start_all_gather(const Unit& unit);

  const Process& process_;
  const Behaviour& behaviour_;
  Engine& engine_;
  const int64_t shard_ranks_;
  const bool offloads_;
  const DType master_dtype_;
  const DType reduce_dtype_;

 private:
  void make_units();
  void gather(size_t index, bool is_forward);
  void after_backward(Unit& unit);

  std::vector<Unit> units_;  // They are in the order in which their forward passes begin.
  std::vector<size_t> unit_of_block_;
  std::vector<size_t> finished_units_;  // These have finished in the current forward pass.
  std::vector<Tensor> offloaded_gradients_;
  bool synchronizes_ = true;
  bool is_last_ = true;
  StepId earlier_compute_ = emulation::kNoStep;
  StepId last_reduction_ = emulation::kNoStep;
};

}  // namespace headroom::hf
