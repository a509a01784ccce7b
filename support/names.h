// Names as users type them: enum spellings, and the nearest match to a typo.
#pragma once

#include <array>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace headroom {

std::string lowercase(std::string_view text);
std::string_view trim(std::string_view text);
// Trims each part, and leaves out empty ones.
std::vector<std::string_view> split(std::string_view text, char separator);
bool is_among(std::string_view word, std::string_view spaced_words);
bool contains(std::string_view text, std::string_view part);
std::string replace_all(std::string text, std::string_view part, std::string_view replacement);
std::string join(std::span<const std::string> parts, std::string_view separator);

// One word for a shell, safe to paste whatever the text holds.
std::string shell_quote(std::string_view text);

// Counts the letters to add, drop or replace. Two neighbours that swap places count as one edit.
size_t edit_distance(std::string_view from, std::string_view to);

// "; did you mean 'x'?", or nothing when no candidate is near.
std::string suggestion(std::string_view typed, std::span<const std::string> candidates);

size_t index_of_name(std::string_view typed, std::span<const std::string_view> names, std::string_view origin);

// An enum has spellings once `names_of(Enum)` returns them, in the order of its values.
template <typename... Names>
constexpr auto spellings(Names... names) {
  return std::array<std::string_view, sizeof...(Names)>{names...};
}

template <typename Enum>
inline constexpr size_t kCountOf = names_of(Enum{}).size();

template <typename Enum>
std::string name_of(Enum value) {
  return std::string(names_of(Enum{}).at(static_cast<size_t>(value)));
}

template <typename Enum>
Enum parse_name(std::string_view typed, std::string_view origin) {
  return static_cast<Enum>(index_of_name(typed, names_of(Enum{}), origin));
}

template <typename Enum>
constexpr auto all_of() {
  std::array<Enum, kCountOf<Enum>> values{};
  for (size_t index = 0; index < values.size(); ++index) values[index] = static_cast<Enum>(index);
  return values;
}

// A plain array with one entry for each value of an enum.
template <typename Enum, typename Value>
struct EnumMap {
  std::array<Value, kCountOf<Enum>> values{};

  Value& operator[](Enum key) { return values[static_cast<size_t>(key)]; }
  const Value& operator[](Enum key) const { return values[static_cast<size_t>(key)]; }
};

}  // namespace headroom
