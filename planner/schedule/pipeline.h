// The order in which a pipeline's stages work, and how their programs are played side by side.
#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "planner/schedule/schedule.h"

namespace headroom {

// One pass over one micro-batch. It first receives its input, unless it begins at the end of the pipeline.
struct Turn {
  bool is_backward = false;
  bool sends_first = false;  // the last turn's result goes out in the same send/recv, since neither side would wait
  bool sends_last = false;   // its own result goes out at once
  bool is_final = false;     // It is the last turn of the update.
};

// Turns that repeat, as a Section does.
struct Round {
  std::vector<Turn> turns;
  int64_t repeats = 1;
  int64_t uncut_repeats = 0;
};

// 1F1B (Narayanan et al. 2021): a forward pass for each later stage, then one forward and one backward in turn, then
// the backward passes that are left.
std::vector<Round> one_forward_one_backward(int64_t stage, int64_t stages, int64_t micro_batches);

inline int64_t micro_batches_in_flight(int64_t stage, int64_t stages, int64_t micro_batches) {
  return std::min(stages - stage, micro_batches);
}

struct StageStep {
  size_t stage = 0;
  StepId step = 0;
};

// Hands `play` each stage's steps in order: alone, or with those of the other stages that they wait for. Returns the
// steps at which stages would wait for ever, if there are any.
std::vector<StageStep> play_stages(const Schedule& schedule, const Program RankSchedule::* program,
                                   int64_t most_repeats, const std::function<void(std::span<const StageStep>)>& play);

}  // namespace headroom
