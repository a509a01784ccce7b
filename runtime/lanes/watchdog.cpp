#include "runtime/lanes/watchdog.h"

#include "runtime/collectives/control_store.h"
#include "support/units.h"

namespace headroom {
namespace {

constexpr double kTickShare = 0.025;
// A silent rank can leave another stuck in a step, and either stalls the whole job. So they are judged in that order.
constexpr double kSilentShare = 0.7;
constexpr double kStuckShare = 0.8;
constexpr double kStalledShare = 0.9;

}  // namespace

Watchdog::Task::Task(Watchdog& watchdog, Lane lane, const char* literal_name, double extra_seconds)
    : watchdog_(watchdog), lane_(lane) {
  watchdog_.running_[lane_].seconds.store(-extra_seconds, std::memory_order_relaxed);
  watchdog_.running_[lane_].name.store(literal_name, std::memory_order_release);
}

Watchdog::Task::~Task() { watchdog_.running_[lane_].name.store(nullptr, std::memory_order_relaxed); }

Watchdog::Waiting::Waiting(Watchdog& watchdog, const char* literal_name) : watchdog_(watchdog) {
  watchdog_.count_finished_step();
  watchdog_.waiting_in_.store(literal_name, std::memory_order_relaxed);
}

Watchdog::Waiting::~Waiting() { watchdog_.waiting_in_.store(nullptr, std::memory_order_relaxed); }

Watchdog::Watchdog(const ControlStore& control, double timeout_seconds, FailureHandler on_failure)
    : control_(control),
      on_failure_(std::move(on_failure)),
      timeout_seconds_(timeout_seconds),
      beater_(&Watchdog::heartbeat, this),
      judge_(&Watchdog::judge, this) {}

Watchdog::~Watchdog() {
  for (const auto& [thread, stops] : {std::pair(&beater_, &stops_beating_), std::pair(&judge_, &stops_judging_)}) {
    {
      const std::scoped_lock lock(mutex_);
      *stops = true;
    }
    changed_.notify_all();
    thread->join();
  }
}

void Watchdog::set_hang_timeout(double seconds) {
  const std::scoped_lock lock(mutex_);
  timeout_seconds_ = seconds;
  changed_.notify_all();
}

double Watchdog::tick(std::unique_lock<std::mutex>& lock, const bool& stops) {
  const double timeout = timeout_seconds_;
  const bool is_cut_short = changed_.wait_for(lock, std::chrono::duration<double>(kTickShare * timeout),
                                              [&] { return stops || timeout != timeout_seconds_; });
  if (stops) return -1;
  return is_cut_short ? 0 : kTickShare * timeout;
}

void Watchdog::heartbeat() {
  if (control_.ranks() == 1) return;
  try {
    int64_t last_beats = 0;
    int64_t told_steps = 0;
    for (std::unique_lock lock(mutex_); tick(lock, stops_beating_) >= 0;) {
      lock.unlock();
      const int64_t steps = own_steps_.load(std::memory_order_relaxed);
      const auto [beats, job_steps] = control_.heartbeat(steps - std::exchange(told_steps, steps));
      lock.lock();
      job_steps_ = job_steps;
      store_silent_seconds_ = 0;
      if (beats != std::exchange(last_beats, beats)) next_rank_silent_seconds_ = 0;
    }
  } catch (const std::exception& error) {
    on_failure_(error);
  }
}

void Watchdog::judge() {
  std::unique_lock lock(mutex_);
  int64_t last_steps = 0;
  double stalled_seconds = 0;
  for (double seconds = 0; (seconds = tick(lock, stops_judging_)) >= 0;) {
    const std::string advice = " (--hang-timeout is " + format_duration(timeout_seconds_) + ")";
    store_silent_seconds_ += seconds;
    next_rank_silent_seconds_ += seconds;
    if (control_.ranks() > 1 && next_rank_silent_seconds_ > kSilentShare * timeout_seconds_) {
      const bool is_cut_off = control_.is_hosted() && store_silent_seconds_ > next_rank_silent_seconds_ / 2;
      const int silent = is_cut_off ? 0 : (control_.rank() + 1) % control_.ranks();
      on_failure_(OtherRankFailed("rank " + std::to_string(silent) + " has stopped answering" + advice));
    }
    for (Running& task : running_.values) {
      const char* const name = task.name;
      task.seconds += seconds;
      if (name != nullptr && task.seconds > kStuckShare * timeout_seconds_)
        on_failure_(RunError("it hangs in its step '" + std::string(name) + "'" + advice));
    }
    const int64_t steps = job_steps_ + own_steps_.load(std::memory_order_relaxed);
    const char* const waiting_in = waiting_in_.load(std::memory_order_relaxed);
    stalled_seconds =
        waiting_in == nullptr || steps != std::exchange(last_steps, steps) ? 0 : stalled_seconds + seconds;
    if (stalled_seconds > kStalledShare * timeout_seconds_)
      on_failure_(OtherRankFailed("every rank is alive, but a collective or a GPU never finishes while " +
                                  std::string(waiting_in) + advice));
  }
}

}  // namespace headroom
