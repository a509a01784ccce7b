#include "support/pasted_text.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "support/names.h"

namespace headroom {

std::string with_unix_line_ends(std::string text) {
  return replace_all(replace_all(std::move(text), "\r\n", "\n"), "\r", "\n");
}

std::string with_plain_spaces(std::string text) {
  for (const std::string_view space : {"\u00A0", "\u202F", "\u2009"}) text = replace_all(std::move(text), space, " ");
  return text;
}

std::string with_tabs_as_levels(std::string_view text) {
  // Each line is its indent, and the rest with its end.
  std::vector<std::pair<std::string_view, std::string_view>> lines;
  std::optional<size_t> level;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
    text.remove_prefix(line.size());
    const size_t width = std::min(line.find_first_not_of(" \t"), line.size());
    const auto& [indent, rest] = lines.emplace_back(line.substr(0, width), line.substr(width));
    if (width > 0 && !contains(indent, "\t") && !trim(rest).empty() && !rest.starts_with('#'))
      level = std::min(width, level.value_or(width));
  }
  // No style has wider levels, and the cap bounds what a file of tabs can grow to.
  const std::string spaces(std::min<size_t>(level.value_or(2), 8), ' ');
  std::string result;
  for (const auto& [indent, rest] : lines) result.append(replace_all(std::string(indent), "\t", spaces)).append(rest);
  return result;
}

}  // namespace headroom
