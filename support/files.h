#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>

namespace headroom {

namespace fs = std::filesystem;

// Reads UTF-8, or UTF-16 as Windows saves it, and returns UTF-8 without a byte-order mark.
std::string read_text_file(const fs::path& path);

// The file appears whole or not at all.
void write_file_atomically(const fs::path& path, std::string_view text);

// Writes text files, by their paths within a folder that must be new or empty. Errors name `flag`. Only the owner can
// ever read those in `private_files`.
void write_new_folder(const fs::path& folder, const std::map<std::string, std::string>& files, std::string_view flag,
                      const std::set<std::string>& private_files = {});

// Whether the permissions of a file, and of every folder above it, let any user read it.
bool is_readable_by_all(const fs::path& file);

// Unset and empty are the same.
std::optional<std::string> environment_variable(const char* name);

// An open file, read and written at explicit offsets so that ranks can share one.
class File {
 public:
  // `create` empties a file that exists, and `extend` keeps its contents.
  enum class Mode : uint8_t { read, write, create, extend };

  File(fs::path path, Mode mode);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  int64_t size_bytes() const;
  void read_at(int64_t offset_bytes, std::span<std::byte> into) const;
  void write_at(int64_t offset_bytes, std::span<const std::byte> from) const;
  void reserve(int64_t size_bytes) const;
  void truncate(int64_t size_bytes) const;
  void sync() const;
  // Waits for an exclusive lock, which ends with this object. A file system without locks gives none.
  void lock() const;

 private:
  [[noreturn]] void fail(std::string_view verb, int error_number) const;

  fs::path path_;
  Mode mode_;
  int descriptor_;
};

// A file that no folder lists, so that nothing can delete it early and nothing is left of it however the process ends.
// Child processes inherit it, and open it by the same path.
class UnnamedFile {
 public:
  enum class Place : uint8_t { memory, temporary_folder };

  explicit UnnamedFile(Place place);
  UnnamedFile(const UnnamedFile&) = delete;
  UnnamedFile& operator=(const UnnamedFile&) = delete;
  ~UnnamedFile();

  fs::path path() const;
  fs::path path_for_other_processes() const;

 private:
  int descriptor_ = -1;
};

std::string read_bytes(const fs::path& path);
void write_bytes(const fs::path& path, std::string_view bytes);

}  // namespace headroom
