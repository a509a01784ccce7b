#include "data/unicode.h"

#include <fmt/format.h>
#include <utf8proc.h>

#include <array>
#include <cstring>

namespace headroom {

CodePoint first_code_point(std::string_view text) {
  utf8proc_int32_t point = 0;
  const utf8proc_ssize_t bytes =
      utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &point);
  return bytes > 0 ? CodePoint{point, static_cast<size_t>(bytes)} : CodePoint{-1, 1};
}

CodePoint last_code_point(std::string_view text) {
  size_t bytes = 1;
  while (bytes < 4 && bytes < text.size() && is_continuation_byte(text[text.size() - bytes])) ++bytes;
  const CodePoint letter = first_code_point(text.substr(text.size() - bytes));
  return letter.bytes == bytes ? letter : CodePoint{-1, 1};
}

std::string to_utf8(int32_t point) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  return {reinterpret_cast<const char*>(bytes.data()), static_cast<size_t>(utf8proc_encode_char(point, bytes.data()))};
}

bool is_white_space(int32_t point) {
  if (point <= 0x85) return point == ' ' || (point >= '\t' && point <= '\r') || point == 0x85;
  const utf8proc_category_t category = utf8proc_category(point);
  return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

bool is_python_space(int32_t point) { return is_white_space(point) || (point >= 0x1C && point <= 0x1F); }

bool is_printable(int32_t point) {
  if (point < 0x7F) return point >= ' ';
  const utf8proc_category_t category = utf8proc_category(point);
  return category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS;
}

std::string escape_unprintable(std::string_view text) {
  constexpr std::string_view kShortlyEscaped = "\\\n\r\t";
  std::string escaped;
  while (!text.empty()) {
    const auto [point, bytes] = first_code_point(text);
    if (const size_t index = kShortlyEscaped.find(text.front()); index != std::string_view::npos) {
      escaped += {'\\', "\\nrt"[index]};
    } else if (is_printable(point)) {
      escaped += text.substr(0, bytes);
    } else if (point <= 0xFF) {
      escaped += fmt::format("\\x{:02x}", point < 0 ? static_cast<unsigned char>(text.front()) : point);
    } else {
      escaped += point <= 0xFFFF ? fmt::format("\\u{:04x}", point) : fmt::format("\\U{:08x}", point);
    }
    text.remove_prefix(bytes);
  }
  return escaped;
}

size_t find_text(std::string_view text, std::string_view part, size_t start) {
  if (start > text.size() || part.size() > text.size() - start) return std::string_view::npos;
  if (part.empty()) return start;
  const void* found = memmem(&text[start], text.size() - start, part.data(), part.size());
  return found == nullptr ? std::string_view::npos : static_cast<size_t>(static_cast<const char*>(found) - text.data());
}

}  // namespace headroom
