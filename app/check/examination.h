// `headroom check`: from a user's files and flags to an answer.
#pragma once

#include "app/check/floor.h"
#include "app/question/question.h"
#include "importers/reading.h"

namespace headroom {

struct CheckRequest {
  std::vector<fs::path> files;
  std::vector<std::string> words;  // the command line, whose flags override the files
  AdviceLevel advice = AdviceLevel::all;
};

struct Examination {
  setup::Facts facts;
  setup::Reading reading;
  std::vector<std::string> words;  // what was read as flags, then the user's own
  std::optional<Answer> answer;    // empty where the model, or something else that matters, is not known
  std::optional<Floor> floor;
  std::string why_no_model;  // It is set where the files name none, or no language model.
  std::vector<Unmodelled> not_modelled;
  std::vector<std::string> explanation;  // It stands in where there is no answer.
  std::vector<Finding> findings;         // errors first

  // Returns nothing where the files do not say enough for a verdict.
  std::optional<Verdict> verdict() const;
  // Returns the same for the job without what is not modelled.
  std::optional<Verdict> verdict_as_modelled() const;
};

Examination examine(setup::Workspace& workspace, const CheckRequest& request);

// The examined job with more flags. Its model is null where there is none.
std::pair<Job, Strategy> with_flags(const Examination& examination, const std::string& flags);

}  // namespace headroom
