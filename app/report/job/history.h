// One job in time: when each step runs, and what the fullest GPU holds meanwhile.
#pragma once

#include <map>

#include "planner/search/prediction.h"
#include "planner/simulator/timeline.h"

namespace headroom::report {

struct MemorySample {
  double at = 0;  // In an update this counts seconds, and elsewhere the share that is done.
  BytesByKind bytes;
  int64_t total_bytes = 0;
  bool is_peak = false;  // It marks the peak of the whole job.
};

// Buffers of one size, kind and origin.
struct BufferGroup {
  std::string origin;
  MemoryKind kind{};
  int64_t bytes = 0;  // Each one takes so many.
  int64_t count = 0;
};

class JobHistory {
 public:
  JobHistory(const Job& job, const Strategy& strategy);
  JobHistory(const JobHistory&) = delete;
  JobHistory& operator=(const JobHistory&) = delete;

  // The first update where the peak falls in it, and otherwise one that stands for all.
  const Program& update() const { return peak_program_ == &rank_->first_step ? rank_->first_step : rank_->step; }
  bool is_first_update() const { return &update() != &rank_->step; }
  bool is_peak_in_update() const { return peak_program_ == &update(); }

  std::vector<Span> spans(int64_t most_repeats) const;
  // In order of time. Of each of so many equal slices, the fullest moment is kept, and the last.
  std::vector<MemorySample> memory_over(const std::vector<Span>& spans, size_t slices) const;
  // The same for the program that has the peak, in the order of its allocations.
  std::vector<MemorySample> memory_around_peak(size_t slices) const;

  // All that is alive at the peak, most bytes first.
  const std::vector<BufferGroup>& buffers_at_peak() const { return buffers_at_peak_; }
  // As in "backward linear, layer 3".
  std::string describe(const Step& step) const;

 private:
  using StepLevels = std::vector<BytesByKind>;
  class Recorder;

  const Model& model() const { return *(schedule_.model ? schedule_.model : job_.model); }
  MemorySample sample_of(const Program& program, StepId step, size_t index, double at) const;
  void group_buffers(const std::vector<BufferId>& alive);

  Job job_;
  Schedule schedule_;
  const RankSchedule* rank_ = nullptr;
  std::map<const Program*, std::vector<StepLevels>> levels_;
  const Program* peak_program_ = nullptr;
  StepId peak_step_ = 0;
  int64_t peak_bytes_ = -1;
  std::vector<BufferGroup> buffers_at_peak_;
};

double end_seconds(const std::vector<Span>& spans);

}  // namespace headroom::report
