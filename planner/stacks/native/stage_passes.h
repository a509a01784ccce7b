#pragma once

#include <vector>

#include "planner/stacks/native/activation_stash.h"
#include "planner/stacks/native/gather_queue.h"
#include "planner/stacks/native/native_stack.h"
#include "planner/stacks/native/optimizer_steps.h"
#include "planner/stacks/native/rope_tables.h"

namespace headroom {

enum class Detail : uint8_t { operators, outline };

// Holds the inputs from which one stage of a schedule is written.
struct StagePlan {
  const Job& job;
  const Strategy& strategy;
  const Schedule& schedule;
  int64_t index = 0;
  BlockRange blocks;
  int64_t frames = 1;
  Detail detail = Detail::operators;
};

// A stage's blocks as steps over one micro-batch, with the gathers, offload and reductions between them.
class StagePasses {
 public:
  using Values = std::vector<BlockValues>;  // It starts at the stage's first block.

  StagePasses(const StagePlan& stage, const ModelState& state, const OptimizerSteps& optimizer,
              std::vector<Buffer>& buffers);

  void add_fill_rope(ProgramBuilder& program) const { rope_tables_.add_fills(program); }
  void add_batch(ProgramBuilder& program, Action action) const;

  // Each takes what comes in at one end of the stage, and returns what goes out at the other.
  BufferId add_evaluation(ProgramBuilder& program, BufferId input) const;
  Values add_forward(ProgramBuilder& program, BufferId input) const;
  BufferId add_backward(ProgramBuilder& program, Values values, BufferId gradient, bool is_last) const;
  // Back to back, so that weights can stay in their slots from one to the other.
  void add_both(ProgramBuilder& program, bool is_last, InBackward work) const;

 private:
  const BlockPasses& passes_of(size_t block) const { return passes_[block - blocks_.first]; }
  std::vector<BlockPasses> describe_blocks() const;
  std::vector<int64_t> offloaded_bytes() const;
  bool is_among_first_layers(size_t block, int64_t count) const;
  bool is_checkpointed(size_t block) const;
  bool is_head(size_t block) const { return model_.blocks[block].role == BlockRole::head; }
  bool backward_reads_weights(size_t block) const;
  size_t trained_group(size_t block) const;
  BlockBuffers buffers_of(size_t block) const;
  std::vector<size_t> groups_read(bool going_forward, bool going_back) const;

  void add_outlined(ProgramBuilder& program, size_t block, OutlinePass pass) const;
  BlockValues inputs_of(size_t block, BufferId input, const Values& earlier) const;
  BlockValues add_block_forward(ProgramBuilder& program, size_t block, const BlockValues& given,
                                ForwardMode mode) const;
  BufferId add_block_backward(ProgramBuilder& program, size_t block, const BlockValues& values, BufferId gradient,
                              SideGradients& side_gradients) const;
  Values go_forward(ProgramBuilder& program, GatherQueue& gathers, BufferId input) const;
  BufferId go_back(ProgramBuilder& program, GatherQueue& gathers, Values values, BufferId gradient, bool is_last,
                   InBackward work) const;

  const Model& model_;
  const Strategy& strategy_;
  const ModelState& state_;
  const OptimizerSteps& optimizer_;
  BlockRange blocks_;
  bool is_outline_;
  size_t first_trained_;
  std::vector<int64_t> turns_;
  RuleContext context_;
  std::vector<BlockPasses> passes_;
  ActivationStash stash_;
  Mirrored batch_;
  RopeTables rope_tables_;
  BufferId router_sums_;
};

}  // namespace headroom
