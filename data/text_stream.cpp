#include "data/text_stream.h"

#include <fmt/format.h>

#include "data/unicode.h"
#include "support/errors.h"

namespace headroom {
namespace {

constexpr size_t kPieceBytes = size_t{64} << 10U;

[[noreturn]] void fail_to_read(const fs::path& path) {
  throw InputError(fmt::format("{}: cannot read: {}", path.string(), std::generic_category().message(errno)));
}

[[noreturn]] void reject_utf16(const fs::path& path) {
  throw InputError(fmt::format("{}: starts as UTF-16 but is not; save it as UTF-8", path.string()));
}

}  // namespace

TextStream::TextStream(fs::path path) : path_(std::move(path)) {
  std::error_code ignored;
  if (fs::is_directory(path_, ignored)) throw InputError(fmt::format("{}: is a folder, not a file", path_.string()));
  stream_.open(path_, std::ios::binary);
  if (!stream_) fail_to_read(path_);
}

bool TextStream::read_more(std::string& text) {
  const size_t kept = raw_.size();
  raw_.resize(kept + kPieceBytes);
  const std::streamsize count = stream_.read(&raw_[kept], kPieceBytes).gcount();
  if (stream_.bad()) fail_to_read(path_);
  raw_.resize(kept + static_cast<size_t>(count));
  if (count == 0 && kept > 0) reject_utf16(path_);
  if (bytes_read_ == 0) {
    is_big_endian_ = raw_.starts_with("\xFE\xFF");
    is_utf16_ = is_big_endian_ || raw_.starts_with("\xFF\xFE");
    raw_.erase(0, is_utf16_ ? 2 : raw_.starts_with("\xEF\xBB\xBF") ? 3 : 0);
  }
  bytes_read_ += count;
  if (is_utf16_) {
    append_from_utf16(text);
  } else {
    text += raw_;
    raw_.clear();
  }
  return count > 0;
}

void TextStream::append_from_utf16(std::string& text) {
  const auto unit_at = [this](size_t index) {
    const size_t high = is_big_endian_ ? 0 : 1;
    return (static_cast<unsigned char>(raw_[index + high]) * 256) + static_cast<unsigned char>(raw_[index + 1 - high]);
  };
  size_t used = 0;
  for (; used + 2 <= raw_.size(); used += 2) {
    int32_t point = unit_at(used);
    if (point >= 0xD800 && point <= 0xDFFF) {
      if (used + 4 > raw_.size()) break;
      const int32_t low = unit_at(used += 2);
      if (point > 0xDBFF || low < 0xDC00 || low > 0xDFFF) reject_utf16(path_);
      point = 0x10000 + ((point - 0xD800) * 0x400) + (low - 0xDC00);
    }
    text += to_utf8(point);
  }
  raw_.erase(0, used);
}

}  // namespace headroom
