#include "runtime/kernels/cuda/host_launch.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <memory>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <vector>

// Another fibre may change any register, so g++ must not work out from the body which ones a call leaves alone.
#if __has_attribute(noipa)
#define SWITCHES_STACKS [[gnu::noipa, gnu::no_sanitize_address]]
#else
#define SWITCHES_STACKS [[gnu::noinline, gnu::no_sanitize_address]]
#endif

namespace headroom::cuda {
namespace {

enum class Stop : uint8_t { at_shuffle, at_barrier, at_end };

// swapcontext makes a system call at each switch, and a fortified longjmp refuses to change stacks. So ucontext only
// starts a fibre, and the compiler's own jumps switch between them. Those two may not be in one function.
using ResumePoint = std::array<void*, 5>;

SWITCHES_STACKS void resume(ResumePoint& point) { __builtin_longjmp(point.data(), 1); }

SWITCHES_STACKS void switch_fibres(ResumePoint& from, ResumePoint& to) {
  if (__builtin_setjmp(from.data()) == 0) resume(to);
}

// A thread that can be suspended. Between blocks it waits at the end of the kernel.
struct Fibre {
  static constexpr size_t kStackBytes = size_t{64} << 10U;

  ResumePoint point{};
  std::unique_ptr<std::array<char, kStackBytes>> stack =
      std::make_unique_for_overwrite<std::array<char, kStackBytes>>();
  Stop stop = Stop::at_end;
  // A lane may write its next value before a slower one has read the last, so they take turns in two places.
  std::array<float, 2> offered{};
  size_t shuffles = 0;
};

struct HostGrid {
  HostGrid(const Grid& shape, const std::function<void()>& kernel, uint64_t seed);
  HostGrid(const HostGrid&) = delete;
  HostGrid& operator=(const HostGrid&) = delete;
  ~HostGrid();

  void run_block();
  Stop run_warp(int warp);
  void suspend(Stop stop);

  Grid grid;
  const std::function<void()>& run_thread;
  std::mt19937_64 random;
  std::vector<int> warps;
  std::array<int, kWarpThreads> lanes{};
  std::vector<Fibre> fibres;
  ResumePoint scheduler{};
  std::array<float, kMostBlockThreads / kWarpThreads> shared{};
  int64_t block = 0;
  int thread = 0;
};

thread_local HostGrid* running_grid = nullptr;

void run_fibre() {
  while (true) {
    running_grid->suspend(Stop::at_end);
    running_grid->run_thread();
  }
}

// Returns once the fibre has suspended itself for the first time.
SWITCHES_STACKS void start_fibre(Fibre& fibre, ResumePoint& scheduler) {
  ucontext_t context{};
  getcontext(&context);
  context.uc_stack = {.ss_sp = fibre.stack->data(), .ss_size = Fibre::kStackBytes};
  makecontext(&context, run_fibre, 0);
  if (__builtin_setjmp(scheduler.data()) == 0) setcontext(&context);
}

HostGrid::HostGrid(const Grid& shape, const std::function<void()>& kernel, uint64_t seed)
    : grid(shape),
      run_thread(kernel),
      random(seed),
      warps(static_cast<size_t>(shape.threads / kWarpThreads)),
      fibres(shape.threads_meet ? static_cast<size_t>(shape.threads) : 0) {
  std::iota(warps.begin(), warps.end(), 0);
  std::iota(lanes.begin(), lanes.end(), 0);
  running_grid = this;
  for (Fibre& fibre : fibres) {
    start_fibre(fibre, scheduler);
    ++thread;
  }
}

HostGrid::~HostGrid() { running_grid = nullptr; }

void HostGrid::suspend(Stop stop) {
  Fibre& fibre = fibres.at(static_cast<size_t>(thread));
  fibre.stop = stop;
  switch_fibres(fibre.point, scheduler);
}

Stop HostGrid::run_warp(int warp) {
  if (!grid.threads_meet) {
    for (const int lane : lanes) {
      thread = (warp * kWarpThreads) + lane;
      run_thread();
    }
    return Stop::at_end;
  }
  const auto own = std::span(fibres).subspan(static_cast<size_t>(warp) * kWarpThreads, kWarpThreads);
  do {
    for (const int lane : lanes) {
      thread = (warp * kWarpThreads) + lane;
      switch_fibres(scheduler, own[static_cast<size_t>(lane)].point);
    }
    if (std::ranges::count(own, own.front().stop, &Fibre::stop) != kWarpThreads)
      throw std::logic_error("the lanes of a warp stopped at different places");
  } while (own.front().stop == Stop::at_shuffle);
  return own.front().stop;
}

void HostGrid::run_block() {
  shared.fill(NAN);
  for (size_t waiting = warps.size(); waiting > 0;) {
    std::ranges::shuffle(warps, random);
    std::ranges::shuffle(lanes, random);
    waiting = 0;
    for (const int warp : warps) waiting += run_warp(warp) == Stop::at_barrier ? 1U : 0U;
    if (waiting > 0 && waiting < warps.size()) throw std::logic_error("only some warps of a block reached a barrier");
  }
}

}  // namespace

int thread_index() { return running_grid->thread; }
int thread_count() { return running_grid->grid.threads; }
int64_t block_index() { return running_grid->block; }
int64_t block_count() { return running_grid->grid.blocks; }
void sync_block() { running_grid->suspend(Stop::at_barrier); }
float* shared_by_warp() { return running_grid->shared.data(); }

float shuffle_xor(float value, int lane_mask) {
  std::vector<Fibre>& fibres = running_grid->fibres;
  Fibre& own = fibres.at(static_cast<size_t>(thread_index()));
  const size_t turn = own.shuffles++ % own.offered.size();
  own.offered.at(turn) = value;
  running_grid->suspend(Stop::at_shuffle);
  return fibres.at(static_cast<size_t>(thread_index() ^ lane_mask)).offered.at(turn);
}

void run_grid_on_host(const Grid& grid, const std::function<void()>& run_thread, uint64_t seed) {
  if (grid.blocks == 0) return;
  if (grid.threads < 1 || grid.threads > kMostBlockThreads || grid.threads % kWarpThreads != 0)
    throw std::logic_error("a block must be whole warps, and within the kernels' launch bounds");
  HostGrid host(grid, run_thread, seed);
  for (int64_t turn = 0; turn < grid.blocks; ++turn) {
    host.block = seed % 2 == 0 ? turn : grid.blocks - 1 - turn;
    host.run_block();
  }
}

}  // namespace headroom::cuda
