#include "data/jinja/lexer.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "data/unicode.h"
#include "support/errors.h"
#include "support/names.h"

namespace headroom::jinja {
namespace {

constexpr std::string_view kDigits = "0123456789";
constexpr std::string_view kNameLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789";

// Jinja reads every kind of line end as \n, and drops one at the very end.
std::string with_plain_line_ends(std::string_view source) {
  std::string plain;
  for (size_t index = 0; index < source.size(); ++index) {
    if (!source.substr(index).starts_with("\r\n")) plain += source[index] == '\r' ? '\n' : source[index];
  }
  if (plain.ends_with('\n')) plain.pop_back();
  return plain;
}

class Lexer {
 public:
  Lexer(std::string_view source, const std::string& origin)
      : source_(with_plain_line_ends(source)), rest_(source_), origin_(origin) {}

  std::vector<Token> run() {
    for (read_text(); !rest_.empty(); read_text()) {
      const char kind = take(2).back();
      if (rest_.starts_with('-') || rest_.starts_with('+')) take(1);
      if (kind == '#') {
        skip_comment();
      } else {
        read_tag(kind == '%');
      }
    }
    add(Token::Type::end, "");
    return std::move(tokens_);
  }

 private:
  [[noreturn]] void fail(std::string_view cause) const {
    throw InputError(fmt::format("{}:{}: {}", origin_, line_, cause));
  }

  void add(Token::Type type, std::string_view text) { tokens_.push_back({type, std::string(text), line_}); }

  std::string_view take(size_t bytes) {
    const std::string_view taken = rest_.substr(0, bytes);
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void skip_spaces() { take(rest_.size() - strip_front(rest_, is_python_space).size()); }

  void read_text() {
    const bool starts_line = rest_.size() == source_.size() || source_[source_.size() - rest_.size() - 1] == '\n';
    size_t tag = rest_.find('{');
    while (tag != std::string_view::npos && rest_.substr(tag + 1, 1).find_first_of("{%#") != 0)
      tag = rest_.find('{', tag + 1);
    std::string_view text = take(tag);
    const std::string_view sign = rest_.size() > 2 ? rest_.substr(2, 1) : "";
    if (sign == "-") {
      text = strip_back(text, is_python_space);
    } else if (!rest_.empty() && rest_[1] != '{' && sign != "+") {
      const size_t line_start = text.rfind('\n') + 1;
      if ((line_start > 0 || starts_line) && strip_front(text.substr(line_start), is_python_space).empty())
        text = text.substr(0, line_start);
    }
    if (!text.empty()) add(Token::Type::text, text);
  }

  void trim_after_tag(char sign, bool is_block) {
    if (sign == '-') skip_spaces();
    if (sign != '+' && is_block && rest_.starts_with('\n')) take(1);
  }

  void skip_comment() {
    const size_t end = rest_.find("#}");
    if (end == std::string_view::npos) fail("a comment is never closed");
    const std::string_view comment = take(end + 2);
    trim_after_tag(end > 0 ? comment[end - 1] : ' ', true);
  }

  void read_tag(bool is_block) {
    add(is_block ? Token::Type::open_block : Token::Type::open_output, "");
    const std::string_view closing = is_block ? "%}" : "}}";
    int braces = 0;
    for (skip_spaces(); !rest_.empty(); skip_spaces()) {
      const char first = rest_.front();
      const size_t sign_bytes = first == '-' || (first == '+' && is_block) ? 1 : 0;
      if (braces == 0 && rest_.substr(sign_bytes).starts_with(closing)) {
        add(Token::Type::close, take(sign_bytes + closing.size()));
        trim_after_tag(first, is_block);
        return;
      }
      if (first == '"' || first == '\'') {
        add(Token::Type::string, read_string());
      } else if (kDigits.find(first) != std::string_view::npos) {
        add(Token::Type::number, take(number_bytes()));
      } else if (kNameLetters.find(first) != std::string_view::npos) {
        add(Token::Type::name, take(rest_.find_first_not_of(kNameLetters)));
      } else {
        braces += (first == '{' ? 1 : 0) - (first == '}' ? 1 : 0);
        add(Token::Type::symbol,
            take(is_among(rest_.substr(0, 2), "== != <= >= // **") ? 2 : first_code_point(rest_).bytes));
      }
    }
    fail("a tag is never closed");
  }

  size_t number_bytes() const {
    const size_t whole = rest_.find_first_not_of(kNameLetters);
    // In `pair.0.1`, each number is an index.
    const bool has_fraction = whole != std::string_view::npos && tokens_.back().text != "." && rest_[whole] == '.' &&
                              rest_.substr(whole + 1, 1).find_first_of(kDigits) == 0;
    return has_fraction ? rest_.find_first_not_of(kNameLetters, whole + 1) : whole;
  }

  std::string read_string() {
    const char quote = take(1).front();
    std::string text;
    while (!rest_.empty()) {
      const char letter = take(1).front();
      if (letter == quote) return text;
      if (letter == '\\' && !rest_.empty()) {
        text += read_escape();
      } else {
        text += letter;
      }
    }
    fail("a string is never closed");
  }

  std::string read_escape() {
    const char letter = take(1).front();
    if (const size_t index = std::string_view("\\'\"abfnrtv").find(letter); index != std::string_view::npos)
      return {"\\'\"\a\b\f\n\r\t\v"[index]};
    if (letter == '\n') return "";
    if (letter == 'N' || static_cast<unsigned char>(letter) >= 0x80 || kDigits.find(letter) < 8)
      fail("this escape in a string is not supported");
    const size_t count = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (count == 0) return {'\\', letter};
    const std::string_view digits = take(count);
    uint32_t point = 0;
    const char* const end = std::from_chars(digits.begin(), digits.end(), point, 16).ptr;
    if (end != digits.end() || point > 0x10FFFF || (point >= 0xD800 && point <= 0xDFFF))
      fail("an escape in a string names no letter");
    return to_utf8(static_cast<int32_t>(point));
  }

  std::string source_;
  std::string_view rest_;
  const std::string& origin_;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> split_into_tokens(std::string_view source, const std::string& origin) {
  return Lexer(source, origin).run();
}

}  // namespace headroom::jinja
