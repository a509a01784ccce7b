// Keeps a second run out of a folder for as long as this process lives, however it ends.
#pragma once

#include <sys/file.h>

#include <chrono>
#include <functional>
#include <thread>

#include "support/files.h"

namespace headroom {

inline constexpr const char* kLockFile = ".lock";

// Some cluster file systems have no `flock`, or one that holds only within a node. So the holder also keeps rewriting
// the file, and a run that finds another node's writing there watches whether it goes on.
class FolderLock {
 public:
  struct Options {
    // NFS may show a reader nothing new for some seconds, so the file is opened anew for each look.
    std::chrono::milliseconds heartbeat{1000};
    int silent_heartbeats = 15;  // After so many, the holder is taken to have been killed.
    std::function<int(int, int)> lock_file = flock;
  };

  // Throws InputError if another run holds the folder.
  FolderLock(const fs::path& folder, const Options& options);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

 private:
  fs::path path_;
  int descriptor_ = -1;
  std::jthread heartbeat_;
};

}  // namespace headroom
