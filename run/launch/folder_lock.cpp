#include "run/launch/folder_lock.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <condition_variable>
#include <csignal>
#include <cstring>
#include <fstream>
#include <mutex>

#include "support/console.h"
#include "support/errors.h"

namespace headroom {
namespace {

// Returns an empty text where the file is missing.
std::string first_line_of(const fs::path& file) {
  std::string line;
  std::ifstream stream(file);
  std::getline(stream, line);
  return line;
}

// Containers on one machine share this, as they share its locks.
std::string this_kernel() { return first_line_of("/proc/sys/kernel/random/boot_id"); }

bool is_being_rewritten(const fs::path& file, const std::string& seen, const FolderLock::Options& options) {
  note(fmt::format("Waiting to see whether the run that locked {} is still alive", file.parent_path().string()));
  for (int heartbeat = 0; heartbeat < options.silent_heartbeats; ++heartbeat) {
    std::this_thread::sleep_for(options.heartbeat);
    if (first_line_of(file) != seen) return true;
  }
  return false;
}

void write_heartbeat(int descriptor, int64_t heartbeat) {
  const std::string line = fmt::format("{} {:10} {:10}\n", this_kernel(), getpid(), heartbeat);
  // A heartbeat that a full disk loses is no reason to end the run.
  if (pwrite(descriptor, line.data(), line.size(), 0) > 0) fdatasync(descriptor);
}

// The launcher waits for signals on its main thread, so this one must take none.
std::jthread start_heartbeat(int descriptor, std::chrono::milliseconds period) {
  sigset_t all{};
  sigset_t before{};
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::jthread thread([descriptor, period](const std::stop_token& stop) {
    std::mutex mutex;
    std::condition_variable_any wake;
    std::unique_lock lock(mutex);
    for (int64_t heartbeat = 1; !wake.wait_for(lock, stop, period, [&stop] { return stop.stop_requested(); });
         ++heartbeat)
      write_heartbeat(descriptor, heartbeat);
  });
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return thread;
}

}  // namespace

FolderLock::FolderLock(const fs::path& folder, const Options& options) : path_(folder / kLockFile) {
  std::error_code ignored;
  fs::create_directories(folder, ignored);
  descriptor_ = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor_ < 0)
    throw InputError(fmt::format("--output: cannot use '{}': {}", folder.string(), std::strerror(errno)));

  const bool has_flock = options.lock_file(descriptor_, LOCK_EX | LOCK_NB) == 0;
  struct stat status{};
  bool is_held = (!has_flock && errno == EWOULDBLOCK) || (fstat(descriptor_, &status) == 0 && status.st_nlink == 0);
  // On one machine, getting the `flock` proves that the last holder has ended.
  if (const std::string seen = first_line_of(path_);
      !is_held && !seen.empty() && !(has_flock && seen.starts_with(this_kernel())))
    is_held = is_being_rewritten(path_, seen, options);
  if (is_held) {
    close(descriptor_);
    throw InputError(fmt::format("--output: another run is using '{}'", folder.string()));
  }
  write_heartbeat(descriptor_, 0);
  heartbeat_ = start_heartbeat(descriptor_, options.heartbeat);
}

FolderLock::~FolderLock() {
  heartbeat_ = {};
  std::error_code ignored;
  fs::remove(path_, ignored);
  close(descriptor_);
}

}  // namespace headroom
