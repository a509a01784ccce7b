#include "support/text_stream.h"

#include <fmt/format.h>
#include <iconv.h>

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
    if (raw_.starts_with("\xFE\xFF") || raw_.starts_with("\xFF\xFE")) {
      iconv_t converter = iconv_open("UTF-8", "UTF-16");
      if (reinterpret_cast<intptr_t>(converter) == -1) fail_to_read(path_);
      from_utf16_ = {converter, iconv_close};
    }
    if (raw_.starts_with("\xEF\xBB\xBF")) raw_.erase(0, 3);
  }
  bytes_read_ += count;
  if (from_utf16_) {
    append_from_utf16(text);
  } else {
    text += raw_;
    raw_.clear();
  }
  return count > 0;
}

void TextStream::append_from_utf16(std::string& text) {
  const size_t start = text.size();
  text.resize(start + (2 * raw_.size()));
  char* source = raw_.data();
  char* target = &text[start];
  size_t source_left = raw_.size();
  size_t target_left = text.size() - start;
  // EINVAL means that the piece ends within a letter, whose bytes wait for the next piece.
  if (iconv(from_utf16_.get(), &source, &source_left, &target, &target_left) == static_cast<size_t>(-1) &&
      errno != EINVAL)
    reject_utf16(path_);
  text.resize(text.size() - target_left);
  raw_.erase(0, raw_.size() - source_left);
}

}  // namespace headroom
