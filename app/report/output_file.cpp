#include "app/report/output_file.h"

#include <fmt/format.h>
#include <unistd.h>

#include "support/errors.h"
#include "support/files.h"

namespace headroom::report {

void check_can_write(const std::string& path, std::string_view flag) {
  std::error_code ignored;
  const fs::path folder = fs::path(path).has_parent_path() ? fs::path(path).parent_path() : ".";
  // Writing replaces what is there, which must never be a device or a pipe.
  if (fs::exists(path, ignored) && !fs::is_regular_file(path, ignored))
    throw InputError(fmt::format("{}: '{}' is a folder or a device; name a file", flag, path));
  if (!fs::is_directory(folder, ignored))
    throw InputError(fmt::format("{}: there is no folder '{}'", flag, folder.string()));
  if (access(folder.c_str(), W_OK) != 0)
    throw InputError(fmt::format("{}: cannot write in the folder '{}'", flag, folder.string()));
}

void write_output(const std::string& path, std::string_view flag, std::string_view text) {
  try {
    write_file_atomically(path, text);
  } catch (const std::runtime_error& error) {
    throw InputError(fmt::format("{}: {}", flag, error.what()));
  }
  fmt::print(stderr, "Wrote {}\n", path);
}

}  // namespace headroom::report
