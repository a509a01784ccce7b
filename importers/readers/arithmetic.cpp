#include "importers/readers/arithmetic.h"

#include <charconv>

#include "importers/facts.h"

namespace headroom::setup {
namespace {

class ComputeChoice {
 public:
  using Value = std::optional<int64_t>;

  ComputeChoice(std::string_view text, const LookUp& look_up) : rest_(text), look_up_(look_up) {}

  Value whole() {
    const Value value = sum();
    return trim(rest_).empty() ? value : std::nullopt;
  }

 private:
  // Deeper nesting is no launch script's, and would only use up the stack.
  static constexpr int kDeepest = 32;

  char take_one_of(std::string_view letters) {
    rest_ = trim(rest_);
    if (rest_.empty() || letters.find(rest_.front()) == std::string_view::npos) return 0;
    const char letter = rest_.front();
    rest_.remove_prefix(1);
    return letter;
  }

  Value operand() {
    if (take_one_of("(") != 0) {
      const Value value = ++depth_ < kDeepest ? sum() : std::nullopt;
      --depth_;
      return take_one_of(")") != 0 ? value : std::nullopt;
    }
    const bool has_dollar = take_one_of("$") != 0;
    const bool is_braced = take_one_of("{") != 0;
    size_t length = 0;
    while (length < rest_.size() && (is_name_letter(rest_[length]) || rest_[length] == '.')) ++length;
    std::string word(rest_.substr(0, length));
    rest_.remove_prefix(length);
    if (is_braced && take_one_of("}") == 0) return std::nullopt;
    if (has_dollar || word.find_first_not_of("0123456789") != std::string::npos) word = look_up_(word).value_or("");
    int32_t number = 0;
    const auto [after, error] = std::from_chars(word.data(), std::to_address(word.end()), number);
    return error == std::errc() && after == std::to_address(word.end()) ? Value(number) : std::nullopt;
  }

  Value product() {
    Value value = operand();
    while (const char sign = take_one_of("*/%")) {
      const Value other = operand();
      int64_t result = 0;
      if (!value || !other || (sign == '*' ? __builtin_mul_overflow(*value, *other, &result) : *other <= 0))
        return std::nullopt;
      value = sign == '*' ? result : sign == '/' ? *value / *other : *value % *other;
    }
    return value;
  }

  Value sum() {
    Value value = product();
    while (const char sign = take_one_of("+-")) {
      const Value other = product();
      int64_t result = 0;
      if (!value || !other ||
          (sign == '+' ? __builtin_add_overflow(*value, *other, &result)
                       : __builtin_sub_overflow(*value, *other, &result)))
        return std::nullopt;
      value = result;
    }
    return value;
  }

  std::string_view rest_;
  const LookUp& look_up_;
  int depth_ = 0;
};

}  // namespace

std::optional<int64_t> evaluate_arithmetic(std::string_view expression, const LookUp& look_up) {
  return ComputeChoice(expression, look_up).whole();
}

}  // namespace headroom::setup
