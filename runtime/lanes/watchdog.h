// Ends the job when a rank hangs, and names that rank. Each rank watches its own steps, the next rank's heartbeat,
// and whether any rank at all still finishes a step.
// Time is counted in ticks, so a job that is suspended as a whole goes on when it wakes.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "runtime/lanes/lanes.h"

namespace headroom {

class ControlStore;

class Watchdog {
 public:
  // Work that waits for no other rank, for as long as this lives. A lane has one at a time.
  class Task {
   public:
    Task(Watchdog& watchdog, Lane lane, const char* literal_name, double extra_seconds = 0);
    Task(const Task&) = delete;
    Task& operator=(const Task&) = delete;
    ~Task();

   private:
    Watchdog& watchdog_;
    Lane lane_;
  };

  // Work that may wait for other ranks or for a GPU, for as long as this lives. It may take any time while some rank
  // goes on finishing steps.
  class Waiting {
   public:
    Waiting(Watchdog& watchdog, const char* literal_name);
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting();

   private:
    Watchdog& watchdog_;
  };

  Watchdog(const ControlStore& control, double timeout_seconds, FailureHandler on_failure);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  void set_hang_timeout(double seconds);
  void count_finished_step() { own_steps_.fetch_add(1, std::memory_order_relaxed); }

 private:
  // Lanes take no lock here, which would order them, and so hide their races from ThreadSanitizer.
  struct Running {
    std::atomic<const char*> name = nullptr;  // null between tasks
    std::atomic<double> seconds = 0;
  };

  // Returns the seconds that passed, or a negative number once `stops` is set.
  double tick(std::unique_lock<std::mutex>& lock, const bool& stops);
  // Apart from the judge, since a store whose host hangs never answers.
  void heartbeat();
  void judge();

  const ControlStore& control_;
  FailureHandler on_failure_;
  std::mutex mutex_;
  std::condition_variable changed_;
  double timeout_seconds_;
  EnumMap<Lane, Running> running_;
  double next_rank_silent_seconds_ = 0;
  double store_silent_seconds_ = 0;
  std::atomic<const char*> waiting_in_ = nullptr;
  std::atomic<int64_t> own_steps_ = 0;
  int64_t job_steps_ = 0;  // All ranks together had done so many at the last heartbeat.
  bool stops_beating_ = false;
  bool stops_judging_ = false;
  std::thread beater_;
  std::thread judge_;
};

}  // namespace headroom
