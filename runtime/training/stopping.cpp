#include "runtime/training/stopping.h"

#include <unistd.h>

#include <atomic>
#include <csignal>

namespace headroom {
namespace {

// Until a save has been timed: a slow network file system.
constexpr double kAssumedBytesPerSecond = 100e6;

std::atomic<bool> is_signalled = false;
pid_t watched_parent = 0;

}  // namespace

void take_stop_signals() {
  sigset_t signals{};
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGUSR1}) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler == SIG_IGN && signal != SIGUSR1) continue;  // as under nohup
    action = {};
    action.sa_handler = [](int /*signal*/) { is_signalled = true; };
    action.sa_flags = SA_RESTART;
    sigaction(signal, &action, nullptr);
    sigaddset(&signals, signal);
  }
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
}

void stop_when_orphaned() { watched_parent = getppid(); }

bool was_signalled() { return is_signalled || (watched_parent != 0 && getppid() != watched_parent); }

Deadline::Deadline(const RunSpec& spec)
    : unix_seconds_(spec.deadline_unix_seconds),
      save_seconds_(static_cast<double>(checkpoint_bytes(spec.job, spec.strategy)) / kAssumedBytesPerSecond) {}

// There must be time for this update, the next and a save, with half as much again and a second to exit.
bool Deadline::is_near() const {
  return unix_seconds_ > 0 && unix_seconds() + (1.5 * ((2 * update_seconds_) + save_seconds_)) + 1 > unix_seconds_;
}

}  // namespace headroom
