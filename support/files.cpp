#include "support/files.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <system_error>

#include "support/errors.h"
#include "support/text_stream.h"

namespace headroom {
namespace {

// The largest real one is a tokenizer.json of 33 MB. Data is streamed, and has no limit.
constexpr uintmax_t kLargestTextBytes = uintmax_t{256} << 20U;

std::string describe(int error_number) {
  if (error_number == EFBIG) return "the file is too large for this process's limit; raise `ulimit -f`";
  const bool is_full = error_number == ENOSPC || error_number == EDQUOT;
  return std::generic_category().message(error_number) + (is_full ? "; free some space there" : "");
}

// While this lives, a private file is created so that only its owner can open it.
class UmaskFor {
 public:
  explicit UmaskFor(bool is_private) : before_(is_private ? std::optional(umask(S_IRWXG | S_IRWXO)) : std::nullopt) {}
  UmaskFor(const UmaskFor&) = delete;
  UmaskFor& operator=(const UmaskFor&) = delete;
  ~UmaskFor() {
    if (before_) umask(*before_);
  }

 private:
  std::optional<mode_t> before_;
};

int open_flags(File::Mode mode) {
  if (mode == File::Mode::read) return O_RDONLY | O_CLOEXEC;
  return O_WRONLY | O_CLOEXEC | (mode == File::Mode::write ? 0 : O_CREAT) | (mode == File::Mode::create ? O_TRUNC : 0);
}

}  // namespace

std::string read_text_file(const fs::path& path) {
  std::error_code ignored;
  TextStream stream(path);
  const auto check_size = [&path](uintmax_t bytes) {
    if (bytes > kLargestTextBytes)
      throw InputError(fmt::format("{}: is over 256 MiB, too large for a file of this kind", path.string()));
  };
  if (const uintmax_t bytes = fs::file_size(path, ignored); !ignored) check_size(bytes);
  std::string text;
  while (stream.read_more(text)) check_size(text.size());
  return text;
}

void write_file_atomically(const fs::path& path, std::string_view text) {
  const fs::path partial = fmt::format("{}.{}.partial", path.string(), getpid());
  try {
    const File file(partial, File::Mode::create);
    file.write_at(0, std::as_bytes(std::span(text)));
    file.sync();
    fs::rename(partial, path);
  } catch (...) {
    std::error_code ignored;
    fs::remove(partial, ignored);
    throw;
  }
}

void write_new_folder(const fs::path& folder, const std::map<std::string, std::string>& files, std::string_view flag,
                      const std::set<std::string>& private_files) {
  try {
    if (fs::exists(folder) && !(fs::is_directory(folder) && fs::is_empty(folder)))
      throw InputError(
          fmt::format("'{}' already holds something, and is never overwritten; name a new folder", folder.string()));
    for (const auto& [name, text] : files) {
      fs::create_directories((folder / name).parent_path());
      const UmaskFor mask(private_files.contains(name));
      write_file_atomically(folder / name, text);
      if (text.starts_with("#!")) fs::permissions(folder / name, fs::perms::owner_exec, fs::perm_options::add);
    }
  } catch (const std::runtime_error& error) {
    throw InputError(fmt::format("{}: {}", flag, error.what()));
  }
}

bool is_readable_by_all(const fs::path& file) {
  std::error_code error;
  fs::perms needed = fs::perms::others_read;
  for (fs::path path = fs::canonical(file, error); !error && path.has_relative_path(); path = path.parent_path()) {
    if ((fs::status(path, error).permissions() & needed) == fs::perms::none) return false;
    needed = fs::perms::others_exec;
  }
  return !error;
}

std::optional<std::string> environment_variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

File::File(fs::path path, Mode mode)
    : path_(std::move(path)), mode_(mode), descriptor_(open(path_.c_str(), open_flags(mode), 0666)) {
  if (descriptor_ < 0) fail("open", errno);
}

File::~File() { close(descriptor_); }

int64_t File::size_bytes() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) fail("read", errno);
  return status.st_size;
}

void File::read_at(int64_t offset_bytes, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t count = pread(descriptor_, into.data(), into.size(), offset_bytes);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) fail("read", count == 0 ? ENODATA : errno);
    into = into.subspan(static_cast<size_t>(count));
    offset_bytes += count;
  }
}

void File::write_at(int64_t offset_bytes, std::span<const std::byte> from) const {
  while (!from.empty()) {
    const ssize_t count = pwrite(descriptor_, from.data(), from.size(), offset_bytes);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("write", errno);
    from = from.subspan(static_cast<size_t>(count));
    offset_bytes += count;
  }
}

void File::reserve(int64_t size_bytes) const {
  if (fallocate(descriptor_, 0, 0, size_bytes) == 0) return;
  // Some network file systems cannot reserve space; there the file is only sized.
  if (errno != EOPNOTSUPP || ftruncate(descriptor_, size_bytes) != 0) fail("make room for it", errno);
}

void File::truncate(int64_t size_bytes) const {
  if (ftruncate(descriptor_, size_bytes) != 0) fail("write", errno);
}

void File::lock() const { flock(descriptor_, LOCK_EX); }

void File::sync() const {
  if (fsync(descriptor_) != 0) fail("write", errno);
}

void File::fail(std::string_view verb, int error_number) const {
  const std::string message = fmt::format("{}: cannot {}: {}", path_.string(), verb, describe(error_number));
  if (mode_ == Mode::read) throw InputError(message);
  throw RunError(message);
}

UnnamedFile::UnnamedFile(Place place) {
  if (place == Place::memory) {
    descriptor_ = static_cast<int>(syscall(SYS_memfd_create, "headroom", 0));
    if (descriptor_ < 0) throw RunError(fmt::format("cannot create a file in memory: {}", describe(errno)));
    return;
  }
  // O_TMPFILE would spare the name, but NFS and Lustre lack it. The file is still empty when its name goes.
  std::string name = fs::path(environment_variable("TMPDIR").value_or("/tmp")) / "headroom-XXXXXX";
  descriptor_ = mkstemp(name.data());
  if (descriptor_ < 0)
    throw RunError(fmt::format("{}: cannot create: {}; set TMPDIR to a writable folder", name, describe(errno)));
  unlink(name.c_str());
}

UnnamedFile::~UnnamedFile() { close(descriptor_); }

fs::path UnnamedFile::path() const { return fmt::format("/proc/self/fd/{}", descriptor_); }

fs::path UnnamedFile::path_for_other_processes() const { return fmt::format("/proc/{}/fd/{}", getpid(), descriptor_); }

std::string read_bytes(const fs::path& path) {
  const File file(path, File::Mode::read);
  std::string bytes(static_cast<size_t>(file.size_bytes()), '\0');
  file.read_at(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void write_bytes(const fs::path& path, std::string_view bytes) {
  File(path, File::Mode::create).write_at(0, std::as_bytes(std::span(bytes)));
}

}  // namespace headroom
