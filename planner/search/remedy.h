// One thing that could be changed in a job. A stack lists these, and the advice simulates each.
#pragma once

#include <functional>

#include "planner/search/prediction.h"

namespace headroom {

struct Remedy {
  std::function<void(Strategy&)> apply;
  std::string code;  // empty for a change that fixes no mistake
  std::string cause;
  bool is_always_a_mistake = false;  // It is named even where the job fits.
  bool changes_the_result = false;
  // The cause is not named where the fix would save more of the GPU than these hold, since it then saves something
  // else.
  std::vector<MemoryKind> blamed_kinds;
};

}  // namespace headroom
