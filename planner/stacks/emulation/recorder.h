// Writes down what an emulated PyTorch program does, as the steps and memory events of a schedule.
#pragma once

#include <deque>

#include "planner/schedule/schedule.h"

namespace headroom::emulation {

inline constexpr StepId kNoStep = UINT32_MAX;

// How far the host has got in issuing work, as a CUDA event marks it.
struct Mark {
  int64_t launches = 0;
  int64_t frees_in_flight = 0;
};

// One kernel's matrix products.
struct Product {
  double flops = 0;
  double elements = 0;  // They count both factors and the result.
  DType dtype{};
};

class Recorder {
 public:
  explicit Recorder(RankSchedule& rank) : rank_(rank) {}

  void begin_program(Program& program, Phase phase);
  void begin_section(int64_t repeats, int64_t uncut_repeats = 0);
  void set_phase(Phase phase);
  // Nothing is recorded from here on, so tensors may be destroyed in any order.
  void finish() { program_ = nullptr; }

  BufferId allocate(const Buffer& buffer);
  void free(BufferId id, bool is_used_on_another_stream);
  Buffer& buffer(BufferId id) { return rank_.buffers[id]; }
  // They were recorded, but would never have been made, and nor would a product among them.
  void cancel_temporaries_from(BufferId first);
  void note(EventType type, BufferId id = kNoBuffer);

  void launch_pointwise(double memory_bytes);
  void launch_product(const Product& product);
  void launch_attention(double flops, DType dtype);
  // These cost time only. They do not count towards the launch queue, which decides when freed blocks land.
  void add_traffic(double memory_bytes, double launches = 0);
  // Counts commands that take a place in CUDA's queue and whose time is counted elsewhere, such as an event or a wait.
  void enqueue(int64_t commands);
  void add_interpreter_seconds(double seconds);
  Step& step(StepId id) { return program_->steps[id]; }
  Cost& cost_of(StepId id) { return step(id).cost; }
  // Work on another lane, which starts after `earlier`, or else after all that has been issued so far.
  StepId start(Action action, Lane lane, int64_t bytes, MeshAxis axis = MeshAxis::data, StepId earlier = kNoStep);
  void wait_for(StepId step);
  // Ends the step on the compute lane, so that other lanes can start after it.
  StepId close_step();

  // The GPU is taken to lag as far as it may, since that holds the most memory. It is known to have caught up only
  // where the host waits for it.
  Mark mark() const { return now_; }
  void synchronize(const Mark& mark);
  void synchronize();

 private:
  Step& open_step();
  void count_launch();
  static void add_product(Cost& cost, const Product& product, double times);

  RankSchedule& rank_;
  Program* program_ = nullptr;
  Phase phase_{};
  Mark now_;
  Product last_product_;
  StepId last_product_step_ = kNoStep;
  BufferId last_product_result_ = 0;
  double bytes_ever_allocated_ = 0;
  std::deque<std::pair<BufferId, Mark>> in_flight_;
};

}  // namespace headroom::emulation
