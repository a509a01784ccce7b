#include "support/names.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <numeric>
#include <utility>

#include "support/errors.h"

namespace headroom {

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> two_back(to.size() + 1);
  std::vector<size_t> last(to.size() + 1);
  std::iota(last.begin(), last.end(), 0);
  for (size_t row = 1; row <= from.size(); ++row) {
    std::vector<size_t> edits(to.size() + 1, row);
    for (size_t column = 1; column <= to.size(); ++column) {
      const size_t replacing = last[column - 1] + (from[row - 1] == to[column - 1] ? 0 : 1);
      edits[column] = std::min({replacing, last[column] + 1, edits[column - 1] + 1});
      if (row > 1 && column > 1 && from[row - 1] == to[column - 2] && from[row - 2] == to[column - 1])
        edits[column] = std::min(edits[column], two_back[column - 2] + 1);
    }
    two_back = std::exchange(last, std::move(edits));
  }
  return last.back();
}

std::string lowercase(std::string_view text) {
  std::string result(text);
  for (char& letter : result) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return result;
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  while (!text.empty()) {
    const size_t end = std::min(text.find(separator), text.size());
    if (const std::string_view part = trim(text.substr(0, end)); !part.empty()) parts.push_back(part);
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return parts;
}

bool is_among(std::string_view word, std::string_view spaced_words) {
  return std::ranges::count(split(spaced_words, ' '), word) > 0;
}

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

std::string replace_all(std::string text, std::string_view part, std::string_view replacement) {
  if (!contains(text, part)) return text;
  std::string result;
  size_t copied = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, copied)) {
    result.append(text, copied, at - copied).append(replacement);
    copied = at + part.size();
  }
  return result.append(text, copied);
}

std::string join(std::span<const std::string> parts, std::string_view separator) {
  std::string result;
  for (const std::string& part : parts) {
    if (&part != parts.data()) result += separator;
    result += part;
  }
  return result;
}

std::string shell_quote(std::string_view text) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("_-./=:,+@").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return std::string(text);
  std::string result = "'";
  for (const char letter : text) result += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return result + "'";
}

std::string suggestion(std::string_view typed, std::span<const std::string> candidates) {
  const std::string wanted = lowercase(typed);
  const std::string* nearest = nullptr;
  size_t least_edits = std::max<size_t>(2, wanted.size() / 3) + 1;
  for (const std::string& candidate : candidates) {
    const bool completes = wanted.size() > 2 && candidate.find(wanted) != std::string::npos;
    const size_t edits = completes ? 1 : edit_distance(wanted, lowercase(candidate));
    if (edits < least_edits) {
      least_edits = edits;
      nearest = &candidate;
    }
  }
  return nearest == nullptr ? "" : fmt::format("; did you mean '{}'?", *nearest);
}

size_t index_of_name(std::string_view typed, std::span<const std::string_view> names, std::string_view origin) {
  const auto found = std::ranges::find(names, lowercase(typed));
  if (found != names.end()) return static_cast<size_t>(found - names.begin());
  const std::vector<std::string> known(names.begin(), names.end());
  throw InputError(fmt::format("{}: '{}' is not supported; the choices are {}{}", origin, typed, join(known, ", "),
                               suggestion(typed, known)));
}

}  // namespace headroom
