#pragma once

#include <string>
#include <vector>

#include "app/question/flags.h"
#include "models/source.h"
#include "planner/advice/answer.h"
#include "planner/search/allowed.h"

namespace headroom {

// The flags, and the plan file if there is one, checked and resolved.
struct Question {
  ModelSource source;
  Job job;  // its sequence length and global batch are 0 where none was given
  int64_t samples_in_data = INT64_MAX;
  Choices choices;
  Allowed allowed;
  bool packs = false;
  AdviceLevel advice = AdviceLevel::all;
  std::optional<Dimension> largest;
  std::vector<std::string> assumptions;
  std::vector<std::string> vouched_for;  // The names that --without gave.
};

// Returns what `--set traced` says, or nothing where that leaves it to the family. `settings` are those of a plan.
std::optional<bool> choice_to_trace(const StrategyFlags& flags, Stack stack, Settings settings = {});

Question resolve_question(Flags flags);

// Unties the head if the weights that are at hand hold one of its own, and returns whether it did.
bool take_stored_head(Question& question, bool compares_all);

// Takes the global batch where none was given, and checks the sizes. `ask` begins with this.
void complete_workload(Question& question, bool searches);

// Searches what the choices leave open, or else takes the defaults.
Answer ask(Question question, bool searches);

}  // namespace headroom
