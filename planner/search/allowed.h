// --allow: changes to the job itself, which the search never makes on its own.
#pragma once

#include <string>
#include <vector>

#include "planner/job/choices.h"

namespace headroom {

enum class AllowedChange : uint8_t { precision, optimizer, tuning, global_batch, seq_len };
constexpr auto names_of(AllowedChange /*tag*/) {
  return spellings("precision", "optimizer", "tuning", "global-batch", "seq-len");
}

using Allowed = EnumMap<AllowedChange, bool>;
Allowed parse_allowed(std::string_view list);

// Takes the variant of the job with the most tokens a second, and says in `notes` what changed. The sequence is cut
// only where nothing else fits.
void take_allowed_changes(Job& job, Choices& choices, const Allowed& allowed, std::vector<std::string>& notes);

}  // namespace headroom
