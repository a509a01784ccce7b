#pragma once

#include <regex>
#include <string>
#include <string_view>
#include <vector>

namespace headroom::setup {

// std::regex recurses, so it is only ever given this much.
inline constexpr size_t kLongestLine = 2000;

// The first match, then its groups; or nothing.
inline std::vector<std::string> match(std::string_view text, const std::regex& pattern) {
  text = text.substr(0, kLongestLine);
  std::match_results<std::string_view::const_iterator> found;
  if (!std::regex_search(text.begin(), text.end(), found, pattern)) return {};
  return {found.begin(), found.end()};
}

}  // namespace headroom::setup
