#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace headroom {

struct CodePoint {
  int32_t point;  // -1 for a byte that is not UTF-8
  size_t bytes;
};

// The text must not be empty.
CodePoint first_code_point(std::string_view text);
CodePoint last_code_point(std::string_view text);
std::string to_utf8(int32_t point);

inline bool is_continuation_byte(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80U; }

// Unicode's White_Space, which the tokenizers library strips.
bool is_white_space(int32_t point);
// Python's str.isspace, which adds four ASCII separators.
bool is_python_space(int32_t point);
// Python's str.isprintable.
bool is_printable(int32_t point);

template <typename Predicate>
std::string_view strip_front(std::string_view text, Predicate strips) {
  while (!text.empty() && strips(first_code_point(text).point)) text.remove_prefix(first_code_point(text).bytes);
  return text;
}

template <typename Predicate>
std::string_view strip_back(std::string_view text, Predicate strips) {
  while (!text.empty() && strips(last_code_point(text).point)) text.remove_suffix(last_code_point(text).bytes);
  return text;
}

// As a Python string literal would spell it, without the quotes. Nothing in the result can steer a terminal.
std::string escape_unprintable(std::string_view text);

// string_view::find, in linear time whatever the texts are.
size_t find_text(std::string_view text, std::string_view part, size_t start = 0);

}  // namespace headroom
