#include "data/jinja/value.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>

#include "data/unicode.h"
#include "support/names.h"

namespace headroom::jinja {
namespace {

constexpr size_t kLargestValueBytes = size_t{256} << 20U;  // four times the largest record
constexpr int kDeepestValue = 128;                         // printing and freeing recurse; JSON is held to 100

thread_local size_t bytes_left = SIZE_MAX;

std::string real_to_text(double real) {
  const std::string text = fmt::format("{}", real);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

void append_repr(const Value& value, std::string& out) {
  if (value.kind() == Kind::text) {
    const std::string escaped = escape_unprintable(value.text());
    const bool takes_double_quotes = contains(escaped, "'") && !contains(escaped, "\"");
    const char quote = takes_double_quotes ? '"' : '\'';
    out += quote;
    for (const char letter : escaped) out.append(letter == quote ? 1 : 0, '\\') += letter;
    out += quote;
  } else if (value.kind() == Kind::list || value.kind() == Kind::tuple) {
    out += value.kind() == Kind::list ? '[' : '(';
    for (const Value& item : value.list()) append_repr(item, out.append(&item == value.list().data() ? "" : ", "));
    out += value.kind() == Kind::list ? "]" : value.list().size() == 1 ? ",)" : ")";
  } else if (value.kind() == Kind::dict) {
    out += '{';
    for (const auto& entry : value.dict()) {
      append_repr(Value::borrowing(entry.first, Kind::text), out.append(&entry == value.dict().data() ? "" : ", "));
      append_repr(entry.second, out.append(": "));
    }
    out += '}';
  } else if (value.is_number() || value.kind() == Kind::none) {
    out += to_text(value);
  } else {
    value.reject("something that can be printed");
  }
}

void append_json_text(std::string_view text, bool only_ascii, std::string& out) {
  constexpr std::string_view kShortlyEscaped = "\"\\\n\r\t\b\f";
  out += '"';
  while (!text.empty()) {
    const auto [point, bytes] = first_code_point(text);
    if (const size_t index = kShortlyEscaped.find(text.front()); index != std::string_view::npos) {
      out += {'\\', "\"\\nrtbf"[index]};
    } else if (point >= ' ' && (point < 0x7F || !only_ascii)) {
      out += text.substr(0, bytes);
    } else if (point <= 0xFFFF) {
      out += fmt::format("\\u{:04x}", point);
    } else {
      out += fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((point - 0x10000) / 0x400), 0xDC00 + (point % 0x400));
    }
    text.remove_prefix(bytes);
  }
  out += '"';
}

void append_json(const Value& value, const JsonStyle& style, int64_t depth, std::string& out) {
  const auto break_line = [&](int64_t level) {
    if (style.indent < 0) return;
    check_size(static_cast<size_t>(style.indent), static_cast<size_t>(level));
    out.append("\n").append(static_cast<size_t>(style.indent * level), ' ');
  };
  bool is_empty = true;
  const auto start_item = [&] {
    if (!std::exchange(is_empty, false)) out += style.item_separator;
    break_line(depth + 1);
    check_size(out.size());
  };
  if (value.is_text()) {
    append_json_text(value.text(), style.only_ascii, out);
  } else if (value.kind() == Kind::list || value.kind() == Kind::tuple) {
    out += '[';
    for (const Value& item : value.list()) {
      start_item();
      append_json(item, style, depth + 1, out);
    }
    if (!is_empty) break_line(depth);
    out += ']';
  } else if (value.kind() == Kind::dict) {
    std::vector<const Dict::value_type*> entries;
    for (const auto& entry : value.dict()) entries.push_back(&entry);
    if (style.sorts_keys) std::ranges::sort(entries, {}, &Dict::value_type::first);
    out += '{';
    for (const auto* entry : entries) {
      start_item();
      append_json_text(entry->first, style.only_ascii, out);
      append_json(entry->second, style, depth + 1, out.append(style.key_separator));
    }
    if (!is_empty) break_line(depth);
    out += '}';
  } else if (value.is_number() || value.kind() == Kind::none) {
    out += value.kind() == Kind::none ? "null" : lowercase(to_text(value));
  } else {
    value.reject("something that JSON can hold");
  }
}

}  // namespace

Allowance::Allowance(size_t bytes) { bytes_left = bytes; }
Allowance::~Allowance() { bytes_left = SIZE_MAX; }

void spend(size_t bytes) {
  if (bytes > bytes_left) throw Failure("takes too many steps");
  bytes_left -= bytes;
}

void check_size(size_t count, size_t bytes_each) {
  if (bytes_each > 0 && count > std::min(kLargestValueBytes, bytes_left) / bytes_each)
    throw Failure("makes too large a value");
}

Value Value::of_real(double real) { return {Kind::real, std::bit_cast<int64_t>(real)}; }

Value Value::of_text(std::string text, Kind kind) {
  check_size(text.size());
  Value value(kind, 0);
  value.weight_bytes_ += static_cast<uint32_t>(text.size());
  spend(value.weight_bytes_);
  value.contents_ = std::make_shared<std::string>(std::move(text));
  return value;
}

Value Value::of_list(List items, Kind kind) {
  spend(items.size() * sizeof(Value));
  Value value(kind, 0);
  for (const Value& item : items) value.count_in(item, 0);
  value.contents_ = std::make_shared<List>(std::move(items));
  return value;
}

Value Value::of_dict(Dict entries, Kind kind) {
  Value value(kind, 0);
  for (const auto& [key, item] : entries) {
    spend(key.size() + sizeof(Value));
    value.count_in(item, key.size());
  }
  value.contents_ = std::make_shared<Dict>(std::move(entries));
  return value;
}

Value Value::borrowing(const std::string& text, Kind kind) {
  Value value(kind, 0);
  value.weight_bytes_ += static_cast<uint32_t>(text.size());
  value.contents_ = std::shared_ptr<void>(std::shared_ptr<void>(), const_cast<std::string*>(&text));
  return value;
}

void Value::count_in(const Value& part, size_t key_bytes) {
  // Only a namespace can change, so this rules out cycles.
  if (part.kind_ == Kind::name_space) throw Failure("a namespace inside another value is not supported");
  if (part.depth_ >= kDeepestValue) throw Failure("nests values too deeply");
  const size_t weight = size_t{weight_bytes_} + part.weight_bytes_ + key_bytes;
  if (weight > kLargestValueBytes) throw Failure("makes too large a value");
  weight_bytes_ = static_cast<uint32_t>(weight);
  depth_ = std::max(depth_, static_cast<uint8_t>(part.depth_ + 1));
}

bool Value::is_true() const {
  if (is_number()) return real() != 0;
  if (is_text()) return !text().empty();
  if (kind_ == Kind::list || kind_ == Kind::tuple) return !list().empty();
  if (kind_ == Kind::dict) return !dict().empty();
  return kind_ != Kind::undefined && kind_ != Kind::none;
}

int64_t Value::integer() const {
  if (!is_whole()) reject("a whole number");
  return bits_;
}

double Value::real() const {
  if (!is_number()) reject("a number");
  return kind_ == Kind::real ? std::bit_cast<double>(bits_) : static_cast<double>(bits_);
}

const std::string& Value::text() const {
  if (!is_text()) reject("a string");
  return *static_cast<const std::string*>(contents_.get());
}

const List& Value::list() const {
  if (!is_list()) reject("a list");
  return *static_cast<const List*>(contents_.get());
}

const Dict& Value::dict() const {
  if (kind_ != Kind::dict && kind_ != Kind::name_space) reject("a mapping");
  return *static_cast<const Dict*>(contents_.get());
}

std::string_view Value::name() const {
  const bool has_name = contents_ != nullptr && (kind_ == Kind::undefined || kind_ == Kind::function);
  return has_name ? std::string_view(*static_cast<const std::string*>(contents_.get())) : "";
}

const Value* Value::find(std::string_view key) const {
  spend(dict().size() * (key.size() + 1));
  for (const auto& [name, value] : dict()) {
    if (name == key) return &value;
  }
  return nullptr;
}

void Value::assign(const std::string& key, Value value) const {
  if (kind_ != Kind::name_space) reject("a namespace");
  Value().count_in(value, 0);
  set_entry(*static_cast<Dict*>(contents_.get()), key, std::move(value));
}

void Value::reject(std::string_view wanted) const {
  constexpr auto kNames =
      spellings("an undefined value", "none", "a boolean", "a number", "a number", "a string", "a string", "a list",
                "a tuple", "a generator", "a mapping", "a namespace", "a function");
  if (kind_ == Kind::undefined && !name().empty()) throw Failure(fmt::format("'{}' is undefined", name()));
  throw Failure(fmt::format("expected {}, found {}", wanted, kNames.at(static_cast<size_t>(kind_))));
}

void set_entry(Dict& entries, const std::string& key, Value value) {
  spend((entries.size() + 1) * (key.size() + 1));
  const auto found = std::ranges::find(entries, key, &Dict::value_type::first);
  if (found == entries.end()) {
    entries.emplace_back(key, std::move(value));
  } else {
    found->second = std::move(value);
  }
}

bool equal(const Value& left, const Value& right) {
  spend(std::min(left.weight_bytes(), right.weight_bytes()));
  if (left.is_whole() && right.is_whole()) return left.integer() == right.integer();
  if (left.is_number() && right.is_number()) return left.real() == right.real();
  if (left.is_text() && right.is_text()) return left.text() == right.text();
  if (left.kind() != right.kind()) return false;
  if (left.kind() == Kind::list || left.kind() == Kind::tuple)
    return std::ranges::equal(left.list(), right.list(), equal);
  if (left.kind() == Kind::dict) {
    return left.dict().size() == right.dict().size() && std::ranges::all_of(left.dict(), [&](const auto& entry) {
             const Value* other = right.find(entry.first);
             return other != nullptr && equal(entry.second, *other);
           });
  }
  if (left.kind() != Kind::undefined && left.kind() != Kind::none) left.reject("something that can be compared");
  return true;
}

bool less(const Value& left, const Value& right) {
  spend(std::min(left.weight_bytes(), right.weight_bytes()));
  if (left.is_whole() && right.is_whole()) return left.integer() < right.integer();
  return left.is_text() ? left.text() < right.text() : left.real() < right.real();
}

Value items_of(const Value& value) {
  if (value.is_list()) return value;
  List items;
  if (value.is_text()) {
    check_size(value.text().size(), sizeof(Value));
    for (std::string_view rest = value.text(); !rest.empty(); rest.remove_prefix(items.back().text().size()))
      items.push_back(Value::of_text(std::string(rest.substr(0, first_code_point(rest).bytes))));
  } else if (value.kind() == Kind::dict) {
    for (const auto& entry : value.dict()) items.push_back(Value::of_text(entry.first));
  } else if (value.is_defined()) {
    value.reject("a list");
  }
  return Value::of_list(std::move(items));
}

std::string to_text(const Value& value) {
  spend(value.weight_bytes());
  if (value.is_text()) return value.text();
  switch (value.kind()) {
    case Kind::undefined:
      return "";
    case Kind::none:
      return "None";
    case Kind::boolean:
      return value.is_true() ? "True" : "False";
    case Kind::integer:
      return std::to_string(value.integer());
    case Kind::real:
      return real_to_text(value.real());
    default:
      std::string out;
      append_repr(value, out);
      return out;
  }
}

std::string to_json(const Value& value, const JsonStyle& style) {
  spend(value.weight_bytes());
  std::string out;
  append_json(value, style, 0, out);
  return out;
}

}  // namespace headroom::jinja
