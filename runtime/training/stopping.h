// Why a run saves and stops before its end: a signal, or its time limit.
#pragma once

#include <algorithm>

#include "run/launch/run_spec.h"

namespace headroom {

// From now on SIGINT, SIGTERM, SIGHUP and SIGUSR1 only ask for a stop. Any that were held back arrive now.
void take_stop_signals();
bool was_signalled();

class Deadline {
 public:
  explicit Deadline(const RunSpec& spec);

  void note_update(double seconds) { update_seconds_ = std::max(update_seconds_, seconds); }
  void note_save(double seconds) { save_seconds_ = seconds; }
  // Whether the update that is about to start should be the last.
  bool is_near() const;

 private:
  double unix_seconds_;
  double update_seconds_ = 0;
  double save_seconds_;
};

}  // namespace headroom
