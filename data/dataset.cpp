#include "data/dataset.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <future>
#include <unordered_map>

#include "support/errors.h"
#include "support/progress.h"
#include "support/random.h"
#include "support/units.h"

namespace headroom {
namespace {

// This is some milliseconds of work, and a thread starts in a tenth of one.
constexpr size_t kBatchBytes = 128 * kKiB;
constexpr size_t kMostSamples = INT32_MAX;
constexpr auto kQuietTime = std::chrono::seconds(2);

// Truncates, cuts, skips and counts.
class SampleWriter {
 public:
  SampleWriter(const std::string& file, const RecordEncoder& encoder, const SampleLimits& limits,
               TokenFileWriter& writer)
      : file_(file), encoder_(encoder), limits_(limits), writer_(writer) {}

  void add_record(EncodedRecord record) {
    const size_t samples_before = writer_.samples().size();
    first_of_record_ = samples_before;
    if (record.is_plain_text && !record.samples.front().ids.empty()) {
      add_text(record.samples.front().ids, limits_.cuts_text_records ? Cuts::one_record : Cuts::never);
      end_text();
    } else if (encoder_.options().reads_pairs && !record.samples.empty()) {
      add_pair(std::move(record.samples));
    } else {
      for (Sample& sample : record.samples) add_whole(std::move(sample));
    }
    ++summary_.records;
    summary_.skipped += writer_.samples().size() == samples_before ? 1 : 0;
    summary_.divided_records +=
        writer_.samples().size() > samples_before + (encoder_.options().reads_pairs ? 2 : 1) ? 1 : 0;
    summary_.empty_answers += record.empty_answers;
    summary_.masked_answers += record.masked_answers;
  }

  void add_stretch(const EncodedRecord& stretch) { add_text(stretch.samples.front().ids, Cuts::records_of_their_own); }

  void end_source() {
    end_text();
    if (cuts_ == Cuts::records_of_their_own)
      summary_.records += static_cast<int64_t>(writer_.samples().size() - first_of_source_);
    cuts_ = Cuts::never;
    first_of_source_ = writer_.samples().size();
  }

  DatasetSummary finish() {
    if (summary_.records == 0) throw InputError(fmt::format("{}: has no records", file_));
    if (writer_.samples().empty() && summary_.lost_targets == 0) {
      throw InputError(fmt::format(
          "{}: no record has an answer or a text to learn{}", file_,
          summary_.empty_answers > 0 ? "; skipped " + format_plural(summary_.empty_answers, "empty answer") : ""));
    }
    const int64_t all_targets = kept_targets_ + summary_.lost_targets;
    const bool is_refused = limits_.overlong == Overlong::refuse && summary_.overlong > 0;
    if (writer_.samples().empty() || is_refused || (!limits_.overlong && 10 * summary_.lost_targets > all_targets)) {
      throw InputError(
          fmt::format("{}: a limit of {} tokens would lose {} of the {} targets, in {}; raise --seq-len ({} keeps them "
                      "all), or give --overlong cut, skip or shorten-prompt",
                      file_, limits_.most_tokens, summary_.lost_targets, all_targets,
                      format_plural(summary_.overlong, "sample"), longest_tokens_));
    }
    return std::move(summary_);
  }

 private:
  enum class Cuts : uint8_t { never, one_record, records_of_their_own };

  void append(const Sample& sample) {
    if (writer_.samples().size() == kMostSamples)
      throw InputError(fmt::format("{}: has more than {} samples", file_, kMostSamples));
    summary_.continues_record.push_back(cuts_ != Cuts::records_of_their_own &&
                                        writer_.samples().size() > first_of_record_);
    writer_.append(sample);
    kept_targets_ += writer_.samples().back().targets;
  }

  // Takes out the middle of what comes before the first target, so that the instructions at its start and the question
  // at its end stay. The prompt keeps a quarter of the length even where the answer must then be cut.
  void shorten_prompt(Sample& sample, int64_t length) {
    const int64_t prompt =
        std::ranges::find_if(sample.targets, [](int32_t id) { return id != kNoTarget; }) - sample.targets.begin();
    const int64_t kept = std::max(prompt - (length - limits_.most_tokens), limits_.most_tokens / 4);
    if (kept >= prompt) return;
    for (std::vector<int32_t>* tokens : {&sample.ids, &sample.targets})
      tokens->erase(tokens->begin() + (kept / 2), tokens->begin() + (kept / 2) + (prompt - kept));
    ++summary_.shortened_prompts;
  }

  // `longest_tokens` is the sample's own length, or that of the longer of its pair. Returns the targets that are left.
  int64_t fit_to_limit(Sample& sample, int64_t longest_tokens) {
    ++summary_.samples_by_length[std::ssize(sample.ids)];
    if (longest_tokens <= limits_.most_tokens) return count_targets(sample);
    summary_.overlong += std::ssize(sample.ids) > limits_.most_tokens ? 1 : 0;
    longest_tokens_ = std::max(longest_tokens_, longest_tokens);
    if (limits_.overlong == Overlong::shorten_prompt) shorten_prompt(sample, longest_tokens);
    if (limits_.overlong == Overlong::skip) return 0;
    if (std::ssize(sample.ids) <= limits_.most_tokens) return count_targets(sample);
    sample.ids.resize(static_cast<size_t>(limits_.most_tokens));
    sample.targets.resize(sample.ids.size());
    sample.targets.back() = kNoTarget;
    const int64_t kept_targets = count_targets(sample);
    summary_.truncated += kept_targets > 0 ? 1 : 0;
    return kept_targets;
  }

  void add_whole(Sample sample) {
    const int64_t targets = count_targets(sample);
    if (targets == 0) return;
    const int64_t kept_targets = fit_to_limit(sample, std::ssize(sample.ids));
    summary_.lost_targets += targets - kept_targets;
    if (kept_targets > 0) append(sample);
  }

  // The two keep the same prompt, and stay or go together.
  void add_pair(std::vector<Sample> pair) {
    const int64_t targets = count_targets(pair[0]) + count_targets(pair[1]);
    const int64_t longest_tokens = std::max(std::ssize(pair[0].ids), std::ssize(pair[1].ids));
    const int64_t chosen_targets = fit_to_limit(pair[0], longest_tokens);
    const int64_t rejected_targets = fit_to_limit(pair[1], longest_tokens);
    const bool is_kept = chosen_targets > 0 && rejected_targets > 0;
    summary_.lost_targets += targets - (is_kept ? chosen_targets + rejected_targets : 0);
    if (!is_kept) return;
    for (const Sample& sample : pair) append(sample);
  }

  // A piece's last target is the next piece's first token, so no token goes unlearned. Each piece has the start tokens,
  // which a model expects, but only the first learns what follows them.
  void add_text(const std::vector<TokenId>& ids, Cuts cuts) {
    std::vector<TokenId> start_ids = encoder_.used_tokenizer()->tokenizer->start_ids();
    if (std::ssize(start_ids) >= limits_.text_tokens) start_ids.clear();  // they would leave no room for text
    if (text_.empty()) text_ = start_ids;
    cuts_ = cuts;
    for (const TokenId id : ids) {
      if (cuts != Cuts::never && std::ssize(text_) >= limits_.text_tokens) {
        write_piece(id);
        text_ = start_ids;
        repeated_ids_ = text_.size();
      }
      text_.push_back(id);
    }
  }

  void write_piece(TokenId next) {
    Sample sample{std::exchange(text_, {})};
    sample.targets.assign(sample.ids.begin() + 1, sample.ids.end());
    sample.targets.push_back(next);
    std::fill_n(sample.targets.begin(), repeated_ids_, kNoTarget);
    if (cuts_ == Cuts::never || (pieces_ == 0 && next == kNoTarget)) return add_whole(std::move(sample));
    if (count_targets(sample) == 0) return;
    ++summary_.samples_by_length[std::ssize(sample.ids)];
    append(sample);
    ++pieces_;
  }

  void end_text() {
    if (text_.empty()) return;
    if (const TokenId end_id = encoder_.used_tokenizer()->end_id; text_.back() != end_id) add_text({end_id}, cuts_);
    write_piece(kNoTarget);
    pieces_ = repeated_ids_ = 0;
  }

  const std::string& file_;
  const RecordEncoder& encoder_;
  SampleLimits limits_;
  TokenFileWriter& writer_;
  DatasetSummary summary_;
  int64_t kept_targets_ = 0;
  int64_t longest_tokens_ = 0;
  size_t first_of_record_ = 0;
  size_t first_of_source_ = 0;
  std::vector<TokenId> text_;  // the piece being filled
  size_t repeated_ids_ = 0;
  size_t pieces_ = 0;
  Cuts cuts_ = Cuts::never;
};

struct Batch {
  std::vector<Record> records;
  std::string error;  // It was met after them, and ends the reading.
};

// Counts the bad records, and keeps the first few errors.
struct BadRecords {
  static constexpr size_t kMostShown = 5;

  void add(std::string error) {
    ++count;
    if (shown.size() < kMostShown) shown.push_back(std::move(error));
  }

  void add(const BadRecords& later) {
    for (const std::string& error : later.shown) add(error);
    count += later.count - std::ssize(later.shown);
  }

  [[noreturn]] void reject(const std::string& file, int64_t good_records) const {
    if (count == 1) throw InputError(shown.front());
    throw InputError(fmt::format("{}: {} of {} records are bad{}:\n  {}", file, count, count + good_records,
                                 count > std::ssize(shown) ? "; these are the first" : "", join(shown, "\n  ")));
  }

  int64_t count = 0;
  std::vector<std::string> shown;
};

struct EncodedBatch {
  std::vector<EncodedRecord> records;
  BadRecords bad;
};

Batch read_batch(SourceReader& reader) {
  Batch batch;
  try {
    for (size_t bytes = 0; bytes < kBatchBytes;) {
      std::optional<Record> record = reader.next();
      if (!record) break;
      bytes += record->text.size() + sizeof(Record);
      batch.records.push_back(std::move(*record));
    }
  } catch (const InputError& error) {
    batch.error = error.what();
  }
  return batch;
}

// A weight that is no whole number takes evenly spaced records once more than the others.
int64_t copies_of(int64_t record, double weight) {
  return std::llround(std::ceil(real(record + 1) * weight) - std::ceil(real(record) * weight));
}

void add_source(const DataSource& source, RecordEncoder& encoder, int64_t threads, SampleWriter& samples) {
  const std::string& name = source.path;
  const double weight = source.weight();
  SourceReader reader(source, readable_columns(encoder.options().columns));
  const bool is_plain_text = reader.is_plain_text();
  if (is_plain_text && (weight != 1 || encoder.options().reads_pairs))
    throw InputError(fmt::format("{}: is one text, and has no records to {}", name, weight != 1 ? "weigh" : "compare"));
  const auto encode = [&](const Batch& batch, bool is_first) {
    EncodedBatch encoded;
    encoded.records.reserve(batch.records.size());
    for (const Record& record : batch.records) {
      try {
        encoded.records.push_back(is_plain_text
                                      ? encoder.encode_stretch(record.text, is_first && encoded.records.empty())
                                      : encoder.encode(record, name));
      } catch (const UnusableTokenizer&) {
        throw;
      } catch (const InputError& error) {
        encoded.bad.add(error.what());
      }
    }
    if (!batch.error.empty()) encoded.bad.add(batch.error);
    return encoded;
  };

  const auto quiet_until = std::chrono::steady_clock::now() + kQuietTime;
  ProgressLine progress;
  BadRecords bad;
  int64_t good_records = 0;
  std::deque<std::future<EncodedBatch>> in_flight;
  for (bool has_more = true, is_first = true; has_more || !in_flight.empty();) {
    // One more than there are threads, so that none waits while the oldest batch is written.
    while (has_more && std::ssize(in_flight) <= threads) {
      Batch batch = read_batch(reader);
      has_more = !batch.records.empty() && batch.error.empty();
      // Where no more threads may be started, the batch is encoded when it is awaited.
      in_flight.push_back(std::async(threads > 1 ? std::launch::async | std::launch::deferred : std::launch::deferred,
                                     [&encode, shared = std::make_shared<Batch>(std::move(batch)), is_first] {
                                       return encode(*shared, is_first);
                                     }));
      is_first = false;
    }
    EncodedBatch encoded = in_flight.front().get();
    bad.add(encoded.bad);
    for (EncodedRecord& record : encoded.records) {
      const int64_t copies = copies_of(good_records++, weight);
      if (bad.count > 0 || copies == 0) continue;
      for (int64_t copy = 1; copy < copies; ++copy) samples.add_record(record);
      is_plain_text ? samples.add_stretch(record) : samples.add_record(std::move(record));
    }
    in_flight.pop_front();
    if (progress.is_due() && std::chrono::steady_clock::now() > quiet_until) {
      progress.show(reader.total_bytes() == 0 ? 0 : reader.bytes_read(), std::max<int64_t>(1, reader.total_bytes()),
                    fmt::format("{}: tokenized {}", name, format_bytes(reader.bytes_read())));
    }
  }
  if (bad.count > 0) bad.reject(name, good_records);
  if (good_records == 0) throw InputError(fmt::format("{}: has no records", name));
  samples.end_source();
}

}  // namespace

DatasetSummary write_samples(const std::string& sources, RecordEncoder& encoder, const SampleLimits& limits,
                             int64_t threads, TokenFileWriter& writer) {
  SampleWriter samples(sources, encoder, limits, writer);
  for (const DataSource& source : expand_patterns(parse_sources(sources)))
    add_source(source, encoder, threads, samples);
  return samples.finish();
}

std::vector<bool> choose_held_out(const std::vector<bool>& continues_record, const std::vector<uint64_t>& sample_hashes,
                                  double share, uint64_t seed) {
  constexpr uint64_t kHeldOutStream = 0x68656C64;  // It differs from every RandomStream.
  // Records count as equal by their first sample, which also keeps together those that differ only further on.
  std::unordered_map<uint64_t, std::optional<bool>> is_held_out;
  for (size_t sample = 0; sample < sample_hashes.size(); ++sample) {
    if (!continues_record[sample]) is_held_out.try_emplace(sample_hashes[sample]);
  }
  const int64_t records = std::ssize(is_held_out);
  if (records < 2) throw InputError("--eval-split: the data has only one distinct record, so none can be held out");
  auto left = static_cast<uint64_t>(records);
  auto wanted =
      static_cast<uint64_t>(std::clamp<int64_t>(std::llround(share * static_cast<double>(records)), 1, records - 1));
  std::vector<bool> is_chosen(continues_record.size());
  for (size_t sample = 0; sample < is_chosen.size(); ++sample) {
    if (continues_record[sample]) {
      is_chosen[sample] = is_chosen[sample - 1];
      continue;
    }
    std::optional<bool>& choice = is_held_out[sample_hashes[sample]];
    // This is Knuth's selection sampling.
    if (!choice) {
      choice = derive_seed({seed, kHeldOutStream, left}) % left < wanted;
      wanted -= *choice ? 1U : 0U;
      --left;
    }
    is_chosen[sample] = *choice;
  }
  return is_chosen;
}

}  // namespace headroom
