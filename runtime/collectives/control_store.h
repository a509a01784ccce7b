#pragma once

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "run/launch/rank_environment.h"
#include "support/errors.h"
#include "support/files.h"

namespace c10d {
class Store;
}

namespace headroom {

inline constexpr std::chrono::milliseconds kCollectiveTimeout = std::chrono::minutes(30);  // c10d's own default

// Its message names that rank.
class OtherRankFailed : public RunError {
 public:
  using RunError::RunError;
};

// All the ranks of a job, in touch through c10d's key-value store. For setting up and for rare, small messages.
class ControlStore {
 public:
  // On one machine, through a file, which needs no port.
  ControlStore(const fs::path& file, int rank, int ranks);
  // Rank 0 hosts the store, also under torchrun, whose own holds the keys of earlier tries and ends with its agent.
  explicit ControlStore(const RankEnvironment& environment);
  ControlStore(const ControlStore&) = delete;
  ControlStore& operator=(const ControlStore&) = delete;
  ~ControlStore();

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }
  bool is_on_loopback() const { return is_on_loopback_; }
  // On rank 0's node, rather than in a file.
  bool is_hosted() const { return is_hosted_; }

  // Waits for all the others, and returns what each gave, by rank. Throws RunError if one has given up.
  std::vector<std::string> exchange(const std::string& mine);
  struct Counts {
    int64_t next_rank_heartbeats;
    int64_t job_steps;
  };
  // Shows that this rank is alive and has finished so many more steps. Throws as `exchange` does.
  Counts heartbeat(int64_t new_steps) const;

  // A note in torchrun's own store, which outlives a restart of the ranks. Without torchrun there are none.
  void leave_note(const std::string& key) const;
  bool has_note(const std::string& key) const;
  // Returns within a second, even where the store does not answer.
  void give_up(const std::string& message) const;
  // The store's host must not go before the others have read their last message.
  void leave();

  // A part of the store, for one group of ranks to connect through.
  c10::intrusive_ptr<c10d::Store> store_for(const std::string& group) const;

 private:
  struct Connection;

  std::unique_ptr<Connection> connection_;
  int rank_;
  int ranks_;
  bool is_on_loopback_ = true;
  bool is_hosted_ = false;
  int64_t exchanges_ = 0;
};

}  // namespace headroom
