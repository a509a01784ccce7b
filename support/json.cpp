#include "support/json.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "support/errors.h"

namespace headroom {
namespace {

// Copying and printing a value recurse, so depth is bounded. Real files nest fewer than ten levels.
constexpr int kDeepestNesting = 100;

// The library would first build the whole value, at some 60 bytes for each bracket.
void check_nesting(std::string_view text, std::string_view origin) {
  int depth = 0;
  bool in_string = false;
  for (size_t index = 0; index < text.size(); ++index) {
    const char letter = text[index];
    if (letter == '"') in_string = !in_string;
    if (in_string) {
      if (letter == '\\') ++index;
    } else if (letter == ']' || letter == '}') {
      --depth;
    } else if ((letter == '[' || letter == '{') && ++depth > kDeepestNesting) {
      throw InputError(fmt::format("{}: nested more than {} levels deep", origin, kDeepestNesting));
    }
  }
}

// The library's message without its code, its position and the raw bytes that it last read.
std::string cause_of(const Json::exception& error) {
  std::string_view message = error.what();
  for (const std::string_view lead : {"] ", " - "}) {
    const size_t start = message.find(lead);
    if (start != std::string_view::npos) message.remove_prefix(start + lead.size());
  }
  if (message.find("ill-formed UTF-8") != std::string_view::npos) return "the text is not UTF-8; save it as UTF-8";
  return std::string(message.substr(0, message.find("; last read")));
}

}  // namespace

Json parse_json(std::string_view text, std::string_view origin, int64_t first_line) {
  check_nesting(text, origin);
  try {
    return Json::parse(text, nullptr, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const Json::parse_error& error) {
    const int64_t line = first_line + std::ranges::count(text.substr(0, std::max<size_t>(error.byte, 1) - 1), '\n');
    throw InputError(fmt::format("{}:{}: not valid JSON: {}", origin, line, cause_of(error)));
  } catch (const Json::exception& error) {
    throw InputError(fmt::format("{}: not valid JSON: {}", origin, cause_of(error)));
  }
}

Json read_json_file(const fs::path& path) { return parse_json(read_text_file(path), path.string()); }

std::string format_json(const OrderedJson& value) {
  return value.dump(2, ' ', false, OrderedJson::error_handler_t::replace) + "\n";
}

JsonFields::JsonFields(const Json& object, std::string origin) : object_(&object), origin_(std::move(origin)) {
  if (!object.is_object()) {
    throw InputError(fmt::format("{}: expected a JSON object, found {}", origin_, object.type_name()));
  }
}

bool JsonFields::has(std::string_view key) const {
  if (asked_ != nullptr) asked_->emplace(key);
  const auto found = object_->find(key);
  return found != object_->end() && !found->is_null();
}

bool JsonFields::is_null(std::string_view key) const { return object_->contains(key) && !has(key); }

const Json& JsonFields::at(std::string_view key) const {
  if (!has(key)) reject(key, "is missing");
  return *object_->find(key);
}

int64_t JsonFields::integer(std::string_view key, int64_t least, int64_t most) const {
  const Json& value = at(key);
  // 4096.0 and 1e3 are whole numbers too.
  const double number = value.is_number() ? value.get<double>() : NAN;
  if (number == std::floor(number) && std::abs(number) < 0x1p63) {
    const auto whole = value.get<int64_t>();
    if (whole >= least && whole <= most) return whole;
  }
  reject_value(key, fmt::format("a whole number from {} to {}", least, most));
}

int64_t JsonFields::integer_or(std::string_view key, int64_t fallback, int64_t least, int64_t most) const {
  return has(key) ? integer(key, least, most) : fallback;
}

double JsonFields::number(std::string_view key, double least, double most) const {
  const Json& value = at(key);
  if (value.is_number() && value.get<double>() >= least && value.get<double>() <= most) return value.get<double>();
  reject_value(key, fmt::format("a number from {:g} to {:g}", least, most));
}

double JsonFields::number_or(std::string_view key, double fallback, double least, double most) const {
  return has(key) ? number(key, least, most) : fallback;
}

bool JsonFields::flag_or(std::string_view key, bool fallback) const {
  if (!has(key)) return fallback;
  if (!at(key).is_boolean()) reject_value(key, "true or false");
  return at(key).get<bool>();
}

std::string JsonFields::text(std::string_view key) const {
  if (!at(key).is_string()) reject_value(key, "a string");
  return at(key).get<std::string>();
}

std::string JsonFields::text_or(std::string_view key, std::string_view fallback) const {
  return has(key) ? text(key) : std::string(fallback);
}

std::vector<std::string> JsonFields::texts(std::string_view key) const {
  if (!std::ranges::all_of(array(key), &Json::is_string)) reject_value(key, "a list of strings");
  return at(key).get<std::vector<std::string>>();
}

JsonFields JsonFields::object(std::string_view key) const { return {at(key), place_of(key)}; }

std::vector<JsonFields> JsonFields::objects(std::string_view key) const {
  std::vector<JsonFields> result;
  for (const Json& item : array(key)) result.emplace_back(item, fmt::format("{}[{}]", place_of(key), result.size()));
  return result;
}

void JsonFields::reject(std::string_view key, std::string_view cause) const {
  throw InputError(fmt::format("{} {}", place_of(key), cause));
}

std::string JsonFields::place_of(std::string_view key) const { return fmt::format("{}: \"{}\"", origin_, key); }

const Json& JsonFields::array(std::string_view key) const {
  if (!at(key).is_array()) reject_value(key, "a list");
  return at(key);
}

void JsonFields::reject_value(std::string_view key, std::string_view wanted) const {
  constexpr size_t kLongestQuote = 60;
  std::string found = at(key).dump(-1, ' ', /*ensure_ascii=*/true);
  if (found.size() > kLongestQuote) found = found.substr(0, kLongestQuote) + "...";
  reject(key, fmt::format("must be {}, not {}", wanted, found));
}

}  // namespace headroom
