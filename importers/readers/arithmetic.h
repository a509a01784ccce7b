#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace headroom::setup {

// The text of a name's value, or nothing where it is not known.
using LookUp = std::function<std::optional<std::string>(const std::string& name)>;

// + - * / % and brackets, on whole numbers. Empty where it cannot be worked out.
std::optional<int64_t> evaluate_arithmetic(std::string_view expression, const LookUp& look_up);

}  // namespace headroom::setup
