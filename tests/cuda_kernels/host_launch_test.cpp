// The kernels' tests are worth only as much as the host's launcher can notice.
#include "runtime/kernels/cuda/host_launch.h"

#include <gtest/gtest.h>

#include <vector>

#include "runtime/kernels/cuda/reduce.h"

namespace headroom::cuda {
namespace {

// Returns whether each warp read, twice over, what its neighbour wrote for it.
bool exchanges_rightly(bool waits_for_writes, bool waits_for_reads, uint64_t seed) {
  bool is_right = true;
  const auto run_thread = [&] {
    const int warp = thread_index() / kWarpThreads;
    for (const float round : {1.0F, 2.0F}) {
      shared_by_warp()[warp] = round;
      if (waits_for_writes) sync_block();
      is_right = is_right && shared_by_warp()[1 - warp] == round;
      if (waits_for_reads) sync_block();
    }
  };
  run_grid_on_host({1, 2 * kWarpThreads, true}, run_thread, seed);
  return is_right;
}

TEST(HostLaunch, ShowsEitherMissingBarrierUnderEverySeed) {
  for (uint64_t seed = 0; seed < 8; ++seed) {
    EXPECT_TRUE(exchanges_rightly(true, true, seed));
    EXPECT_FALSE(exchanges_rightly(false, true, seed));
    EXPECT_FALSE(exchanges_rightly(true, false, seed));
  }
}

TEST(HostLaunch, RefusesAShuffleOrABarrierThatSomeThreadsSkip) {
  const Grid grid{1, 2 * kWarpThreads, true};
  EXPECT_THROW(run_grid_on_host(grid, [] { thread_index() > 0 ? shuffle_xor(0, 1) : 0; }, 0), std::logic_error);
  EXPECT_THROW(
      run_grid_on_host(grid, [] { thread_index() < kWarpThreads ? sync_block() : void(); }, 0), std::logic_error);
}

TEST(HostLaunch, RunsEachThreadOfEachBlockOnce) {
  for (const bool threads_meet : {false, true}) {
    std::vector<int> runs(size_t{3} * 96);
    run_grid_on_host(
        {3, 96, threads_meet}, [&] { ++runs.at(static_cast<size_t>((96 * block_index()) + thread_index())); }, 5);
    EXPECT_EQ(runs, std::vector<int>(runs.size(), 1));
  }
}

}  // namespace
}  // namespace headroom::cuda
