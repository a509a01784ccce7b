// A process's place in a job that torchrun or Slurm started, as its environment tells it.
#pragma once

#include <optional>
#include <string>

namespace headroom {

struct RankEnvironment {
  int64_t rank = 0;
  int64_t ranks = 1;
  int64_t local_rank = 0;
  int64_t threads = 1;
  std::string store_host;
  uint16_t store_port = 0;
  bool has_agent_store = false;  // That address is of torchrun's store. Otherwise rank 0 is to open one there.
  bool is_on_loopback = false;
};

// Returns nothing where this process is the whole job, and starts its own ranks. Throws InputError for a variable that
// is amiss.
std::optional<RankEnvironment> read_rank_environment();

// "gpu01" for "gpu[01-04,07],big1".
std::string first_host(const std::string& slurm_node_list);

}  // namespace headroom
