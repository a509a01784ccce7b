// Plain facts about a stack. Code outside planner/stacks/ asks for these, and never which stack it is.
#pragma once

#include "planner/job/settings.h"

namespace headroom {

// A measured time over the predicted one lay between these factors in four of five comparable runs.
struct TimeRange {
  double least_factor = 1;
  double most_factor = 1;
  // False where no run on this card and stack is behind the factors, which are then those of other cards and stacks.
  bool is_measured = false;
};

struct StackTraits {
  bool is_executed = false;  // `train` runs its schedule. The others are emulations of other people's trainers.
  std::vector<SettingRule::Scope> setting_scopes;  // It has these beside the scopes that every stack has.
  TimeRange time_range;                            // It holds for jobs without offload.

  // A loop with no global batch of its own has only a default for the micro-batch.
  bool has_global_batch = false;
  int64_t default_micro_batch = 1;
  bool pads_samples = true;
  bool extends_dynamic_rope = true;  // It recomputes the frequencies past the model's positions.
  bool has_lora = true;
  bool has_lomo_without_accumulation = false;

  bool keeps_checkpoint_precision =
      false;  // Unless it is told otherwise, it trains in the stored type, with no master.
  bool precision_follows_sharding = false;
  bool falls_back_to_data_parallel = false;  // Without a launcher, it wraps the model in nn.DataParallel.

  bool caches_freed_memory = true;  // Its reserved memory includes a cache that PyTorch gives back before it fails.
  bool offloads_by_layer = false;
  bool updates_weights_where_kept = false;

  int64_t most_searched_stages = 0;     // It is 0 for a stack without tensor and pipeline parallelism.
  bool sharding_fixes_degrees = false;  // A given sharding or micro-batch keeps --tp and --pp out of the search.

  bool has_model_parallelism() const { return most_searched_stages > 0; }
};

const StackTraits& traits_of(Stack stack);

}  // namespace headroom
