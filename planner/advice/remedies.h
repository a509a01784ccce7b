// What could be changed in a job on a stack other than ours.
#pragma once

#include <functional>

#include "planner/search/prediction.h"

namespace headroom {

struct Remedy {
  std::function<void(Strategy&)> apply;
  std::string code;  // empty for a change that fixes no mistake
  std::string cause;
  bool is_always_a_mistake = false;  // named even where the job fits
  bool changes_the_result = false;
};

// They refer to the job, which must outlive them.
std::vector<Remedy> remedies_for(const Job& job, const Prediction& current);
std::vector<Remedy> megatron_remedies(const Job& job, const Strategy& current);

}  // namespace headroom
