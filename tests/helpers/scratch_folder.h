#pragma once

#include <cstdlib>
#include <stdexcept>

#include "support/files.h"

namespace headroom {

// A private folder under the system's temporary one, removed with its contents.
class ScratchFolder {
 public:
  ScratchFolder() {
    if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot create " + path_);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  fs::path path() const { return path_; }

 private:
  std::string path_ = fs::temp_directory_path() / "headroom-XXXXXX";
};

}  // namespace headroom
