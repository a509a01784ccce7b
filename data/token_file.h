// Tokenized samples on disk, grouped into sequences. The launcher writes them once, and each rank reads only those
// that it trains on. Without packing, each sample is a sequence.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "support/files.h"

namespace headroom {

inline constexpr int32_t kNoTarget = -100;  // as in PyTorch

struct Sample {
  std::vector<int32_t> ids;
  std::vector<int32_t> targets;  // what should follow each id, or kNoTarget
};

struct SampleEntry {
  int64_t offset_bytes = 0;
  int32_t tokens = 0;
  int32_t targets = 0;
};

struct SequenceEntry {
  uint32_t first_sample = 0;  // samples are numbered through the file, sequence by sequence
  uint32_t samples = 0;
  int32_t tokens = 0;
  int32_t targets = 0;
};

class TokenFileWriter {
 public:
  explicit TokenFileWriter(const fs::path& path) : path_(path), file_(path, File::Mode::create) {}

  void append(const Sample& sample);
  const std::deque<SampleEntry>& samples() const { return samples_; }
  // Hashes each sample's ids.
  std::vector<uint64_t> sample_hashes();
  // The chosen samples become the other file's, or are dropped if that is null.
  void move_samples(const std::vector<bool>& is_chosen, TokenFileWriter* other);

  // Takes each sample's sequence, numbered from 0 with none left out. Returns a hash of the file's contents.
  uint64_t finish(const std::vector<uint32_t>& sequence_of_sample);

 private:
  void write(std::span<const std::byte> bytes);
  void flush();

  fs::path path_;
  File file_;
  std::vector<std::byte> unwritten_;
  int64_t written_bytes_ = 0;
  uint64_t hash_ = 0;
  std::deque<SampleEntry> samples_;  // a vector would need thrice the room while it grows
};

class TokenFile {
 public:
  explicit TokenFile(const fs::path& path);

  const std::vector<SequenceEntry>& entries() const { return entries_; }
  std::vector<Sample> read(size_t sequence) const;

 private:
  File file_;
  int64_t samples_offset_bytes_ = 0;
  std::vector<SequenceEntry> entries_;
};

int64_t count_targets(const Sample& sample);

}  // namespace headroom
