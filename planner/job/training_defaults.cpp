#include "planner/job/training_defaults.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "planner/job/choices.h"

namespace headroom {
namespace {

// The batch and the updates in an epoch grow alike, so a small file still gets tens of updates. docs/figures.md has
// the losses that this reaches.
int64_t batch_near_square_root(int64_t sequences) {
  const auto root = static_cast<uint64_t>(std::sqrt(static_cast<double>(sequences)));
  return std::clamp<int64_t>(static_cast<int64_t>(std::bit_floor(root)), 1, kDefaultGlobalBatch);
}

double rate_that_learns(const Strategy& strategy, bool from_scratch) {
  // A plain step is the rate times a gradient whose norm is at most 1. This is the rate in LOMO's own configuration.
  if (strategy.optimizer == Optimizer::sgd || strategy.optimizer == Optimizer::lomo) return 3e-2;
  // These are TRL's default for DPO, and the rate that its guide gives for adapters.
  if (strategy.objective == Objective::dpo) return strategy.tuning == Tuning::full ? 1e-6 : 1e-5;
  // Unsloth's guide and axolotl's examples take this for adapters. New weights need at least as much.
  if (strategy.tuning != Tuning::full || from_scratch) return 2e-4;
  return 2e-5;  // TRL's default, and that of axolotl's examples
}

}  // namespace

constexpr TrainingDefaults native_defaults{batch_near_square_root, rate_that_learns};
constexpr TrainingDefaults trainer_defaults{[](int64_t sequences) { return std::min(kDefaultGlobalBatch, sequences); },
                                            [](const Strategy& /*strategy*/, bool /*from_scratch*/) { return 5e-5; }};

}  // namespace headroom
