#include "app/report/page/escaping.h"

#include <utf8proc.h>

#include <algorithm>

#include "support/names.h"

namespace headroom::report {
namespace {

constexpr utf8proc_int32_t kNotUtf8 = -1;

template <typename Visitor>
void for_each_code_point(std::string_view text, const Visitor& visit) {
  while (!text.empty()) {
    utf8proc_int32_t point = 0;
    const utf8proc_ssize_t read =
        utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &point);
    const auto bytes = static_cast<size_t>(std::max<utf8proc_ssize_t>(read, 1));
    visit(read < 0 ? kNotUtf8 : point, text.substr(0, bytes));
    text.remove_prefix(bytes);
  }
}

bool is_control(utf8proc_int32_t point) {
  const bool breaks_or_turns_the_line = (point >= 0x2028 && point <= 0x202E) || (point >= 0x2066 && point <= 0x2069);
  return utf8proc_category(point) == UTF8PROC_CATEGORY_CC || breaks_or_turns_the_line;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  for_each_code_point(text, [&result](utf8proc_int32_t point, std::string_view bytes) {
    result += point == kNotUtf8 ? "\uFFFD" : is_control(point) ? " " : bytes;
  });
  return result;
}

size_t display_width(std::string_view text) {
  size_t width = 0;
  for_each_code_point(text, [&width](utf8proc_int32_t point, std::string_view /*bytes*/) {
    width += point == kNotUtf8 || is_control(point) ? 1 : static_cast<size_t>(utf8proc_charwidth(point));
  });
  return width;
}

std::string escape_html(std::string_view text) {
  std::string result = replace_all(printable(text), "&", "&amp;");
  result = replace_all(replace_all(std::move(result), "<", "&lt;"), ">", "&gt;");
  return replace_all(std::move(result), "\"", "&quot;");
}

std::string escape_markdown(std::string_view text) {
  const std::string line(trim(printable(text)));
  const size_t after_digits = line.find_first_not_of("0123456789");
  std::string result;
  for (size_t at = 0; at < line.size(); ++at) {
    const std::string_view letter = std::string_view(line).substr(at, 1);
    const std::string_view rest = std::string_view(line).substr(at + 1);
    const bool starts_list = at == after_digits && contains(at == 0 ? "-+" : ".)", letter) &&
                             (rest.empty() || contains(" -", rest.substr(0, 1)));
    const bool starts_link = (letter == ":" && rest.starts_with("//")) || (letter == "." && result.ends_with("www"));
    if (starts_list || starts_link || contains("\\`*_[]|#~$@", letter)) result += '\\';
    result += letter == "<" ? "&lt;" : letter == ">" ? "&gt;" : letter == "&" ? "&amp;" : letter;
  }
  return result;
}

std::string escape_csv(std::string_view text) {
  std::string field(trim(printable(text)));
  if (!field.empty() && contains("=+-@", field.substr(0, 1))) field.insert(0, 1, '\'');
  return field.find_first_of("\",;") == std::string::npos ? field : '"' + replace_all(field, "\"", "\"\"") + '"';
}

}  // namespace headroom::report
