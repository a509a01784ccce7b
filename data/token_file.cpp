// The layout: each sample's ids and targets, an entry for each sample, an entry for each sequence, and a Footer.
#include "data/token_file.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "support/random.h"
#include "support/units.h"

namespace headroom {
namespace {

struct Footer {
  int64_t samples_offset_bytes = 0;
  size_t sequences = 0;
};

template <typename Value>
std::span<const std::byte> bytes_of(const Value& value) {
  return std::as_bytes(std::span(&value, 1));
}

Sample read_sample(const File& file, const SampleEntry& entry) {
  const auto tokens = static_cast<size_t>(entry.tokens);
  Sample sample{std::vector<int32_t>(tokens), std::vector<int32_t>(tokens)};
  const std::span<std::byte> ids = std::as_writable_bytes(std::span(sample.ids));
  file.read_at(entry.offset_bytes, ids);
  file.read_at(entry.offset_bytes + std::ssize(ids), std::as_writable_bytes(std::span(sample.targets)));
  return sample;
}

}  // namespace

int64_t count_targets(const Sample& sample) {
  return std::ssize(sample.targets) - std::ranges::count(sample.targets, kNoTarget);
}

void TokenFileWriter::append(const Sample& sample) {
  samples_.push_back({written_bytes_ + std::ssize(unwritten_), static_cast<int32_t>(sample.ids.size()),
                      static_cast<int32_t>(count_targets(sample))});
  const std::span<const std::byte> ids = std::as_bytes(std::span(sample.ids));
  unwritten_.insert(unwritten_.end(), ids.begin(), ids.end());  // a flush here could split a word of the hash
  write(std::as_bytes(std::span(sample.targets)));
}

std::vector<uint64_t> TokenFileWriter::sample_hashes() {
  flush();
  const File file(path_, File::Mode::read);
  std::vector<uint64_t> hashes;
  hashes.reserve(samples_.size());
  for (const SampleEntry& entry : samples_) {
    std::string ids(static_cast<size_t>(entry.tokens) * sizeof(int32_t), '\0');
    file.read_at(entry.offset_bytes, std::as_writable_bytes(std::span(ids)));
    hashes.push_back(std::hash<std::string>()(ids));
  }
  return hashes;
}

void TokenFileWriter::move_samples(const std::vector<bool>& is_chosen, TokenFileWriter* other) {
  flush();
  const File file(path_, File::Mode::read);
  size_t kept = 0;
  for (size_t index = 0; index < samples_.size(); ++index) {
    if (!is_chosen[index]) {
      samples_[kept++] = samples_[index];
    } else if (other != nullptr) {
      other->append(read_sample(file, samples_[index]));
    }
  }
  samples_.resize(kept);
}

uint64_t TokenFileWriter::finish(const std::vector<uint32_t>& sequence_of_sample) {
  std::vector<SequenceEntry> sequences(samples_.empty() ? 0 : size_t{std::ranges::max(sequence_of_sample)} + 1);
  for (const uint32_t sequence : sequence_of_sample) ++sequences[sequence].samples;
  for (uint32_t first = 0; SequenceEntry & sequence : sequences) {
    sequence.first_sample = first;
    first += std::exchange(sequence.samples, 0);
  }
  std::vector<uint32_t> order(samples_.size());
  for (uint32_t index = 0; index < order.size(); ++index) {
    SequenceEntry& sequence = sequences[sequence_of_sample[index]];
    order[sequence.first_sample + sequence.samples++] = index;
    sequence.tokens += samples_[index].tokens;
    sequence.targets += samples_[index].targets;
  }

  const Footer footer{written_bytes_ + std::ssize(unwritten_), sequences.size()};
  for (const uint32_t index : order) write(bytes_of(samples_[index]));
  for (const SequenceEntry& sequence : sequences) write(bytes_of(sequence));
  write(bytes_of(footer));
  flush();
  return hash_;
}

void TokenFileWriter::write(std::span<const std::byte> bytes) {
  unwritten_.insert(unwritten_.end(), bytes.begin(), bytes.end());
  if (std::ssize(unwritten_) >= kMiB) flush();
}

void TokenFileWriter::flush() {
  for (size_t index = 0; index < unwritten_.size(); index += sizeof(uint64_t)) {
    uint64_t word = 0;
    std::memcpy(&word, &unwritten_[index], sizeof(word));
    hash_ = derive_seed({hash_ ^ word});
  }
  file_.write_at(written_bytes_, unwritten_);
  written_bytes_ += std::ssize(unwritten_);
  unwritten_.clear();
}

TokenFile::TokenFile(const fs::path& path) : file_(path, File::Mode::read) {
  Footer footer;
  const int64_t footer_offset_bytes = file_.size_bytes() - static_cast<int64_t>(sizeof(footer));
  file_.read_at(footer_offset_bytes, std::as_writable_bytes(std::span(&footer, 1)));
  samples_offset_bytes_ = footer.samples_offset_bytes;
  entries_.resize(footer.sequences);
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(entries_));
  file_.read_at(footer_offset_bytes - std::ssize(bytes), bytes);
}

std::vector<Sample> TokenFile::read(size_t sequence) const {
  const SequenceEntry& entry = entries_.at(sequence);
  std::vector<SampleEntry> places(entry.samples);
  file_.read_at(samples_offset_bytes_ + static_cast<int64_t>(entry.first_sample * sizeof(SampleEntry)),
                std::as_writable_bytes(std::span(places)));
  std::vector<Sample> samples;
  samples.reserve(places.size());
  for (const SampleEntry& place : places) samples.push_back(read_sample(file_, place));
  return samples;
}

}  // namespace headroom
