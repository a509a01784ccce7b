// Undoes what editors, word processors and web pages do to a config on its way here.
#pragma once

#include <string>
#include <string_view>

namespace headroom {

std::string with_unix_line_ends(std::string text);
// Replaces no-break and thin spaces.
std::string with_plain_spaces(std::string text);
// YAML allows no tab in an indent. Each becomes one level: the smallest indent that is made of spaces, or else two.
std::string with_tabs_as_levels(std::string_view text);

}  // namespace headroom
