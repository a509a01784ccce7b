// Why a run saves and stops before its end: a signal, the loss of its agent, or its time limit.
#pragma once

#include <algorithm>

#include "run/launch/run_spec.h"

namespace headroom {

// From now on SIGINT, SIGTERM, SIGHUP and SIGUSR1 only ask for a stop. Any that were held back arrive now.
void take_stop_signals();
// A signal that torchrun does not handle, such as the SIGUSR1 that Slurm sends, ends it and leaves its ranks running.
// From now on the loss of the parent process counts as a signal.
void stop_when_orphaned();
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
