#include "planner/simulator/allocators.h"

#include <random>

#include "helpers.h"
#include "planner/stacks/hf/hf_stack.h"
#include "support/units.h"

namespace headroom {
namespace {

constexpr Stream kCompute = Stream::compute;

TEST(CachingAllocator, SizesSegmentsAsPyTorchDoes) {
  for (const auto& [request, segment] : {std::pair<int64_t, int64_t>(1, 2 * kMiB),
                                         {kMiB, 2 * kMiB},
                                         {kMiB + 1, 20 * kMiB},
                                         {10 * kMiB, 10 * kMiB},
                                         {(10 * kMiB) + 1, 12 * kMiB}}) {
    CachingAllocatorModel model;
    EXPECT_EQ(model.growth_bytes(request, kCompute), segment);
    model.allocate(request, kCompute);
    EXPECT_EQ(model.reserved_bytes(), segment);
  }
}

TEST(CachingAllocator, CountsARemainderTooSmallToSplit) {
  CachingAllocatorModel model;
  EXPECT_EQ(model.allocate(11 * kMiB, kCompute).bytes, 12 * kMiB);
  EXPECT_EQ(model.allocate((10 * kMiB) + 512, kCompute).bytes, (10 * kMiB) + 512);
}

TEST(CachingAllocator, ReusesOnlyOnTheSameStreamAndReleasesOnlyWholeSegments) {
  CachingAllocatorModel model;
  model.free(model.allocate(100 * kMiB, kCompute));
  const Allocation elsewhere = model.allocate(30 * kMiB, Stream::gather);
  const Allocation small = model.allocate(2 * kMiB, kCompute);
  EXPECT_EQ(model.reserved_bytes(), 130 * kMiB);
  model.free(elsewhere);
  model.release_cache();
  EXPECT_EQ(model.reserved_bytes(), 100 * kMiB);
  model.free(small);
  EXPECT_EQ(model.growth_bytes(100 * kMiB, kCompute), 0);
}

TEST(CachingAllocator, KeepsBlocksAboveTheSplitLimitForRequestsOfTheirSize) {
  CachingAllocatorModel model(64 * kMiB);
  model.free(model.allocate(100 * kMiB, kCompute));
  EXPECT_GT(model.growth_bytes(2 * kMiB, kCompute), 0);
  EXPECT_GT(model.growth_bytes(80 * kMiB, kCompute), 0);
  EXPECT_EQ(model.allocate(82 * kMiB, kCompute).bytes, 100 * kMiB);
}

TEST(ExpandableSegments, UnmapsFreePagesInTheMiddle) {
  ExpandableSegmentsModel model;
  const Allocation first = model.allocate(90 * kMiB, kCompute);
  model.allocate(10 * kMiB, kCompute);
  model.free(first);
  model.release_cache();
  EXPECT_EQ(model.reserved_bytes(), 20 * kMiB);
  model.allocate(30 * kMiB, kCompute);
  EXPECT_EQ(model.reserved_bytes(), 60 * kMiB);
}

TEST(Allocators, ForetellTheirGrowthAndGiveEverythingBack) {
  CachingAllocatorModel caching;
  ExpandableSegmentsModel expandable;
  for (AllocatorModel* model : std::array<AllocatorModel*, 2>{&caching, &expandable}) {
    RandomJobs random(11);
    std::vector<Allocation> live;
    int64_t live_bytes = 0;
    for (int turn = 0; turn < 5000; ++turn) {
      const int64_t bytes = random.from(1, int64_t{1} << random.from(8, 27));
      const auto stream = static_cast<Stream>(random.from(0, 1));
      const int64_t expected_bytes = model->reserved_bytes() + model->growth_bytes(bytes, stream);
      live_bytes += live.emplace_back(model->allocate(bytes, stream)).bytes;
      ASSERT_EQ(model->reserved_bytes(), expected_bytes);
      while (!live.empty() && random.from(0, 99) < 48) {
        std::swap(live[static_cast<size_t>(random.from(0, std::ssize(live) - 1))], live.back());
        model->free(live.back());
        live_bytes -= live.back().bytes;
        live.pop_back();
      }
      if (turn % 50 == 0) model->release_cache();
      ASSERT_GE(model->reserved_bytes(), live_bytes);
    }
    for (const Allocation& allocation : live) model->free(allocation);
    model->release_cache();
    EXPECT_EQ(model->reserved_bytes(), 0);
  }
}

TEST(PinnedCache, RoundsToPowersOfTwoAndKeepsWhatIsFreed) {
  PinnedCacheModel cache;
  cache.allocate(1025);
  EXPECT_EQ(cache.slack_bytes(), 1023);
  cache.free(1025);
  cache.allocate(1024);
  EXPECT_EQ(cache.slack_bytes(), 2048);
  cache.allocate(2000);
  EXPECT_EQ(cache.slack_bytes(), 48);
}

// A leak in the emulation would make a later step hold more than the one that is replayed.
TEST(Emulation, ASteadyStepEndsWithWhatItBeganWith) {
  RandomJobs random(13);
  for (int trial = 0; trial < 60; ++trial) {
    const Job job = random.job();
    Choices choices = with_given({.stack = Stack::hf, .tuning = static_cast<Tuning>(random.from(0, 2))},
                                 Choices{.precision = static_cast<Precision>(random.from(0, 6)),
                                         .sharding = static_cast<Sharding>(random.from(0, 7)),
                                         .checkpointed_layers = random.from(0, job.model->layers)});
    choices.settings[Setting::use_reentrant] = random.from(0, 1);
    choices.settings[Setting::fsdp_version] = random.from(1, 2);
    const RankSchedule rank = hf::lower(job, with_defaults(job, choices)).stages.front();
    int64_t growth_bytes = 0;
    for (const MemoryEvent& event : rank.step.events) {
      if (event.type > EventType::free_in_flight) continue;
      growth_bytes += (event.type == EventType::allocate ? 1 : -1) * rank.buffers[event.buffer].bytes;
    }
    EXPECT_EQ(growth_bytes, 0) << "trial " << trial;
  }
}

}  // namespace
}  // namespace headroom
