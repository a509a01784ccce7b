#pragma once

#include <stdexcept>

#include "planner/schedule/schedule.h"

namespace headroom {

class ScheduleError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

// Throws ScheduleError unless, however the lanes interleave:
// - no buffer is read before it is written, or after it is freed or released, and no two steps race for one;
// - only persistent buffers leave the compute lane, and each lane touches only places that it can reach;
// - a step waits only for steps issued before it, so lanes cannot deadlock;
// - a guarded step depends on the readings that decide it;
// - every step that crosses stages meets its match on the others, so stages cannot deadlock.
void verify(const Schedule& schedule);

}  // namespace headroom
