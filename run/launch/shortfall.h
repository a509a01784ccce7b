// A rank whose rehearsal runs out of memory records that in the cache, so that the job is planned again with more room.
#pragma once

#include "planner/advice/answer.h"
#include "support/files.h"

namespace headroom {

fs::path shortfall_file(const Answer& answer);

// Returns the bytes that were in use when this plan ran out of memory, or 0 if it has not. The record is then removed,
// since the cause may have been another program.
int64_t take_shortfall(const Answer& answer);

// Returns the margins to try for the next plan, widest first, given how many plans have failed before this one.
std::vector<int64_t> margins_after_shortfall(const Answer& answer, int64_t used_bytes, int earlier_failures);

}  // namespace headroom
