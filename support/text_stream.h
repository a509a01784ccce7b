#pragma once

#include <fstream>
#include <memory>
#include <string>

#include "support/files.h"

namespace headroom {

// A file in UTF-8, or in UTF-16 as Windows saves it, read piece by piece as UTF-8 without a byte-order mark.
class TextStream {
 public:
  explicit TextStream(fs::path path);

  // Appends the next piece, which may end within a letter. False at the end of the file.
  bool read_more(std::string& text);

  int64_t bytes_read() const { return bytes_read_; }

 private:
  void append_from_utf16(std::string& text);

  fs::path path_;
  std::ifstream stream_;
  std::string raw_;  // These bytes were read, and are not yet given out.
  int64_t bytes_read_ = 0;
  std::shared_ptr<void> from_utf16_;  // This is an iconv_t, and is null for a file in UTF-8.
};

}  // namespace headroom
