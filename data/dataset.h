// A user's data file to samples in a token file.
#pragma once

#include <string>
#include <vector>

#include "data/record_encoder.h"
#include "data/sources.h"
#include "data/token_file.h"

namespace headroom {

enum class Overlong : uint8_t { cut, skip, shorten_prompt, refuse };
constexpr auto names_of(Overlong /*tag*/) { return spellings("cut", "skip", "shorten-prompt", "refuse"); }

struct SampleLimits {
  int64_t most_tokens = 0;
  int64_t text_tokens = 0;         // the length into which plain text is cut
  bool cuts_text_records = false;  // a .txt file is always cut; a `text` record is otherwise truncated
  // Without a choice, long samples are cut while that loses at most a tenth of all targets, and are otherwise refused.
  std::optional<Overlong> overlong;
};

// Counts how a file's records were used, skipped or cut.
struct RecordCounts {
  int64_t records = 0;
  int64_t skipped = 0;        // records that gave no sample
  int64_t empty_answers = 0;  // These two kinds of answer are no targets.
  int64_t masked_answers = 0;
  int64_t overlong = 0;           // samples longer than the limit
  int64_t truncated = 0;          // So many of the overlong ones lost their end.
  int64_t shortened_prompts = 0;  // So many of them lost a part of their prompt.
  int64_t lost_targets = 0;       // The limit cut so many targets off.
  int64_t divided_records = 0;    // So many records became several samples.
};

struct DatasetSummary : RecordCounts {
  // Each entry tells whether that sample comes from the same record as the sample before it.
  std::vector<bool> continues_record;
  std::map<int64_t, int64_t> samples_by_length;  // These are the lengths before any were cut.
};

// Streams each source in turn through `threads` threads, and keeps its order. If any record is bad, it throws
// InputError with their count and the first few.
DatasetSummary write_samples(const std::string& sources, RecordEncoder& encoder, const SampleLimits& limits,
                             int64_t threads, TokenFileWriter& writer);

// Chooses all the samples of a share of the records, at least one and never all. Equal records stay on one side.
std::vector<bool> choose_held_out(const std::vector<bool>& continues_record, const std::vector<uint64_t>& sample_hashes,
                                  double share, uint64_t seed);

}  // namespace headroom
