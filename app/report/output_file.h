// The files that --out, --html and --trace name. Errors are InputErrors that name the flag.
#pragma once

#include <string>
#include <string_view>

namespace headroom::report {

// For before the work, so that none is lost to a mistyped folder.
void check_can_write(const std::string& path, std::string_view flag);
void write_output(const std::string& path, std::string_view flag, std::string_view text);

}  // namespace headroom::report
