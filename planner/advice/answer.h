// Holds the answer of `fit` and `plan`, before it is put into text or JSON.
#pragma once

#include <string>
#include <vector>

#include "planner/job/choices.h"
#include "planner/job/finding.h"
#include "planner/search/prediction.h"

namespace headroom {

// Flags to add to the command, and what the simulator says of the job with them.
struct Change {
  std::string flags;
  Prediction prediction;
  bool changes_the_result = false;
  std::vector<std::string> packages;  // It needs these Python packages, and the job as it stands does not.
};

enum class Dimension : uint8_t { batch, seq_len };
constexpr auto names_of(Dimension /*tag*/) { return spellings("batch", "seq-len"); }

// The most that fits, where one more does not.
struct Largest {
  Dimension dimension{};
  int64_t value = 0;         // 0 where nothing fits
  bool is_at_limit = false;  // The model or the planner sets the limit, and memory does not.
};

struct WholeJob {
  int64_t updates = 0;
  double seconds = 0;  // The updates take this long, at the samples' mean length where that is known.
};

struct Answer {
  Job job;
  Prediction prediction;
  int64_t trainable_parameters = 0;
  bool was_searched = false;
  std::vector<Finding> findings;
  std::vector<Change> changes;  // There are some only where the job may not fit.
  std::vector<std::string> assumptions;
  std::vector<std::string> packages;  // The job needs these Python packages beside its stack's own.
  std::optional<Largest> largest;
  CriticalPath waits;
  int64_t drive_bytes = 0;  // This is the fullest node's.
  // Only a search that found a plan fills these in.
  std::optional<Change> too_large;
  std::vector<Change> roomier;
  std::optional<WholeJob> whole_job;
  std::vector<Unmodelled> not_modelled;

  // Returns the prediction's verdict where that holds whatever the unmodelled items do, and `unknown` otherwise.
  Verdict verdict() const;
};

Verdict verdict_despite(const std::vector<Unmodelled>& not_modelled, Verdict as_modelled);

// Takes out the items that the user says do not matter, and notes that they were left out.
void drop_vouched_for(const std::vector<std::string>& names, std::vector<Unmodelled>& items,
                      std::vector<std::string>& assumptions);

inline constexpr const char* kFamilyItem = "family";

// How much an answer says beyond its verdict and figures. Each takes longer than the one before.
enum class AdviceLevel : uint8_t { none, mistakes, same_job, all };

// Answers for this exact set-up, with defaults for what is not chosen.
Answer answer_fit(const Job& job, const Choices& choices, AdviceLevel level = AdviceLevel::all);

// The same at the largest micro-batch, or the longest sequence, that fits; at the smallest if none does.
Answer answer_largest(const Job& job, const Choices& choices, Dimension dimension);

// The fastest set-up that fits or, where none does, the one that comes nearest.
Answer answer_plan(const Job& job, const Choices& choices);

WholeJob whole_job_of(const Answer& answer, int64_t updates, int64_t mean_tokens);

}  // namespace headroom
