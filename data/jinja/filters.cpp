// Filters, and the methods of strings and mappings.
#include <fmt/format.h>
#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <functional>
#include <map>
#include <set>

#include "data/jinja/builtins.h"
#include "data/unicode.h"
#include "support/names.h"

namespace headroom::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

bool is_given(const Value& argument) { return argument.is_defined() && argument.kind() != Kind::none; }

Value strip(std::string_view text, const Value& letters, bool front, bool back) {
  const auto strips = [&letters](int32_t point) {
    if (!is_given(letters)) return is_python_space(point);
    spend(letters.text().size());
    return contains(letters.text(), to_utf8(point));
  };
  if (front) text = strip_front(text, strips);
  if (back) text = strip_back(text, strips);
  return Value::of_text(std::string(text));
}

bool is_cased(int32_t point) {
  const utf8proc_category_t category = utf8proc_category(point);
  return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

// `raises_after` tells from the letter before, or -1 at the start, whether a letter becomes a capital.
Value change_case(std::string_view text, bool (*raises_after)(int32_t)) {
  std::string changed;
  for (int32_t before = -1; !text.empty();) {
    const auto [point, bytes] = first_code_point(text);
    const bool raises = raises_after(before);
    const int32_t result = raises ? utf8proc_toupper(point) : utf8proc_tolower(point);
    // Unicode's SpecialCasing.txt gives these several letters, or one that depends on the context.
    const bool is_special = raises ? point == 0xDF || (point >= 0x1F80 && point <= 0x1FFF) ||
                                         utf8proc_category(result) == UTF8PROC_CATEGORY_LL
                                   : point == 0x130 || point == 0x3A3;
    if (is_special) throw Failure(fmt::format("changing the case of '{}' is not supported", to_utf8(point)));
    changed += to_utf8(result);
    text.remove_prefix(bytes);
    before = point;
  }
  return Value::of_text(std::move(changed));
}

Value to_lower(std::string_view text) {
  return change_case(text, [](int32_t) { return false; });
}

Value split_at_spaces(std::string_view text, int64_t most_cuts) {
  List parts;
  for (text = strip_front(text, is_python_space); !text.empty(); text = strip_front(text, is_python_space)) {
    const size_t bytes_after =
        std::ssize(parts) == most_cuts ? 0 : strip_front(text, std::not_fn(is_python_space)).size();
    parts.push_back(Value::of_text(std::string(text.substr(0, text.size() - bytes_after))));
    text.remove_prefix(text.size() - bytes_after);
  }
  return Value::of_list(std::move(parts));
}

Value split_text(std::string_view text, const Value& separator, const Value& limit) {
  const int64_t most_cuts = is_given(limit) ? limit.integer() : -1;
  if (!is_given(separator)) return split_at_spaces(text, most_cuts);
  if (separator.text().empty()) throw Failure("an empty separator is not supported");
  List parts;
  for (size_t cut = 0; cut != kNowhere;) {
    cut = std::ssize(parts) == most_cuts ? kNowhere : find_text(text, separator.text());
    parts.push_back(Value::of_text(std::string(text.substr(0, cut))));
    if (cut != kNowhere) text.remove_prefix(cut + separator.text().size());
  }
  return Value::of_list(std::move(parts));
}

Value join_items(const List& items, const std::string& separator) {
  check_size(items.size(), separator.size());
  std::string joined;
  for (const Value& item : items) joined.append(&item == items.data() ? "" : separator).append(to_text(item));
  return Value::of_text(std::move(joined));
}

Value pairs_of(const Value& mapping, Kind kind) {
  List pairs;
  for (const auto& [key, value] : mapping.dict())
    pairs.push_back(Value::of_list({Value::of_text(key), value}, Kind::tuple));
  return Value::of_list(std::move(pairs), kind);
}

Value call_text_method(std::string_view name, const std::string& text, const Arguments& arguments) {
  spend(text.size());
  if (name == "strip" || name == "lstrip" || name == "rstrip")
    return strip(text, arguments.bind("chars")[0], name != "rstrip", name != "lstrip");
  if (name == "startswith" || name == "endswith") {
    const Value wanted = arguments.bind("")[0];
    spend(wanted.weight_bytes());
    return Value::of_flag(std::ranges::any_of(wanted.is_list() ? wanted.list() : List{wanted}, [&](const Value& part) {
      return name == "startswith" ? text.starts_with(part.text()) : text.ends_with(part.text());
    }));
  }
  if (name == "split") {
    const auto [separator, limit] = arguments.bind("sep", "maxsplit");
    return split_text(text, separator, limit);
  }
  if (name == "replace") {
    const auto [before, after, limit] = arguments.bind("old", "new", "count");
    return join_items(split_text(text, Value::of_text(before.text()), limit).list(), after.text());
  }
  if (name == "join") return join_items(items_of(arguments.bind("")[0]).list(), text);
  if (is_one_of(name, "upper", "lower", "capitalize", "title")) arguments.bind();
  if (name == "upper") return change_case(text, [](int32_t) { return true; });
  if (name == "lower") return to_lower(text);
  if (name == "capitalize") return change_case(text, [](int32_t before) { return before < 0; });
  if (name == "title") return change_case(text, [](int32_t before) { return before < 0 || !is_cased(before); });
  throw Failure(fmt::format("the method '{}' is not supported", name));
}

// Follows a path such as "function.name" or "0".
Value follow(Value item, const Value& path) {
  if (!is_given(path)) return item;
  if (!path.is_text()) return item_of(item, path);
  spend(path.weight_bytes());
  for (const std::string_view part : split(path.text(), '.')) {
    int64_t index = 0;
    const bool is_index = std::from_chars(part.begin(), part.end(), index).ptr == part.end();
    item = item_of(item, is_index ? Value::of_integer(index) : Value::of_text(std::string(part)));
  }
  return item;
}

Value key_of(const Value& item, const Value& path, const Value& is_case_sensitive) {
  const Value key = follow(item, path);
  return key.is_text() && !is_case_sensitive.is_true() ? to_lower(key.text()) : key;
}

Value sort_items(const List& items, const Value& path, const Value& is_case_sensitive, bool reverses) {
  std::multimap<Value, Value, std::function<bool(const Value&, const Value&)>> sorted(
      [reverses](const Value& left, const Value& right) { return reverses ? less(right, left) : less(left, right); });
  for (const Value& item : items) sorted.emplace(key_of(item, path, is_case_sensitive), item);
  List result;
  for (const auto& entry : sorted) result.push_back(entry.second);
  return Value::of_list(std::move(result));
}

Value unique_items(const List& items, const Arguments& arguments) {
  const auto [is_case_sensitive, path] = arguments.bind("case_sensitive", "attribute");
  std::set<Value, decltype(&less)> seen(less);
  List kept;
  for (const Value& item : items) {
    if (seen.insert(key_of(item, path, is_case_sensitive)).second) kept.push_back(item);
  }
  return Value::of_list(std::move(kept), Kind::generator);
}

Value shift(Arguments& arguments) {
  if (arguments.positional.empty()) return {};
  Value first = std::move(arguments.positional.front());
  arguments.positional.erase(arguments.positional.begin());
  return first;
}

Value select_items(std::string_view name, const List& items, Arguments arguments) {
  const Value path = name.ends_with("attr") ? shift(arguments) : Value();
  const Value test = shift(arguments);
  List kept;
  for (const Value& item : items) {
    const Value subject = follow(item, path);
    const bool passes = test.is_defined() ? apply_test(test.text(), subject, arguments) : subject.is_true();
    if (passes == name.starts_with("select")) kept.push_back(item);
  }
  return Value::of_list(std::move(kept), Kind::generator);
}

Value map_items(const List& items, Arguments arguments) {
  const Value filter = shift(arguments);
  if (filter.is_defined() && filter.text() == "map") throw Failure("'map' inside 'map' is not supported");
  List results;
  for (const Value& item : items) {
    if (filter.is_defined()) {
      results.push_back(apply_filter(filter.text(), item, arguments));
    } else {
      const auto [path, fallback] = arguments.bind("attribute", "default");
      const Value found = follow(item, path);
      results.push_back(found.is_defined() || !is_given(fallback) ? found : fallback);
    }
  }
  return Value::of_list(std::move(results), Kind::generator);
}

Value apply_list_filter(std::string_view name, const Value& input, const Arguments& arguments) {
  const Value all = items_of(input);
  const List& items = all.list();
  if (is_one_of(name, "first", "last", "list", "reverse")) arguments.bind();
  if (name == "first" || name == "last")
    return items.empty() ? Value() : name == "first" ? items.front() : items.back();
  spend(items.size() * sizeof(Value));
  if (name == "list") return Value::of_list(items);
  if (name == "reverse") {
    const List reversed(items.rbegin(), items.rend());
    return input.is_text() ? join_items(reversed, "") : Value::of_list(reversed, Kind::generator);
  }
  if (name == "join") {
    const auto [separator, path] = arguments.bind("d", "attribute");
    List parts;
    for (const Value& item : items) parts.push_back(follow(item, path));
    return join_items(parts, to_text(separator));
  }
  if (name == "sort") {
    const auto [reverses, is_case_sensitive, path] = arguments.bind("reverse", "case_sensitive", "attribute");
    return sort_items(items, path, is_case_sensitive, reverses.is_true());
  }
  if (name == "unique") return unique_items(items, arguments);
  return name == "map" ? map_items(items, arguments) : select_items(name, items, arguments);
}

// transformers replaces Jinja's own, which escapes HTML.
Value dump_json(const Value& input, const Arguments& arguments) {
  const auto [only_ascii, indent, separators, sorts_keys] =
      arguments.bind("ensure_ascii", "indent", "separators", "sort_keys");
  JsonStyle style{.only_ascii = only_ascii.is_true(), .sorts_keys = sorts_keys.is_true()};
  if (is_given(indent)) {
    style.indent = std::max<int64_t>(indent.integer(), 0);
    style.item_separator = ',';
  }
  if (is_given(separators)) {
    style.item_separator = to_text(item_of(separators, Value::of_integer(0)));
    style.key_separator = to_text(item_of(separators, Value::of_integer(1)));
  }
  return Value::of_text(to_json(input, style));
}

int64_t length_of(const Value& input) {
  if (input.is_text()) {
    spend(input.text().size());
    return std::ssize(input.text()) - std::ranges::count_if(input.text(), is_continuation_byte);
  }
  if (input.kind() == Kind::generator) input.reject("a list");
  return input.kind() == Kind::dict ? std::ssize(input.dict()) : std::ssize(items_of(input).list());
}

int64_t to_integer(const Value& input) {
  if (input.is_whole()) return input.integer();
  if (input.is_number() && std::abs(input.real()) < 0x1p62) return static_cast<int64_t>(input.real());
  spend(input.weight_bytes());
  const std::string_view digits = trim(input.text());
  int64_t result = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), result);
  if (end != digits.end() || error != std::errc()) throw Failure("'int' is supported only on whole numbers");
  return result;
}

bool starts_title_word(int32_t before) {
  return before < 0 || is_python_space(before) || contains("-({[<", to_utf8(before));
}

}  // namespace

Value call_method(std::string_view name, const Value& owner, const Arguments& arguments) {
  if (!owner.is_defined()) owner.reject("something with methods");
  if (owner.is_text()) return call_text_method(name, owner.text(), arguments);
  if (owner.kind() != Kind::dict || !is_one_of(name, "get", "items", "keys", "values"))
    throw Failure(fmt::format("the method '{}' is not supported on this value", name));
  if (name == "get") {
    const auto [key, fallback] = arguments.bind("", "");
    const Value* found = key.is_text() ? owner.find(key.text()) : nullptr;
    return found != nullptr ? *found : arguments.positional.size() > 1 ? fallback : Value::none();
  }
  arguments.bind();
  if (name == "items") return pairs_of(owner, Kind::list);
  if (name == "keys") return items_of(owner);
  List values;
  for (const auto& entry : owner.dict()) values.push_back(entry.second);
  return Value::of_list(std::move(values));
}

Value apply_filter(std::string_view name, const Value& input, const Arguments& arguments) {
  if (name == "trim") return call_text_method("strip", to_text(input), arguments);
  if (name == "tojson") return dump_json(input, arguments);
  if (name == "default" || name == "d") {
    const auto [fallback, replaces_false] = arguments.bind("default_value", "boolean");
    if (replaces_false.is_true() ? input.is_true() : input.is_defined()) return input;
    return arguments.positional.empty() && !fallback.is_defined() ? Value::of_text("") : fallback;
  }
  if (is_one_of(name, "length", "count", "string", "safe", "title", "int", "items")) {
    arguments.bind();
    if (name == "length" || name == "count") return Value::of_integer(length_of(input));
    if (name == "string") return input.is_text() ? input : Value::of_text(to_text(input));
    if (name == "safe") return Value::of_text(to_text(input), Kind::markup);
    if (name == "title") return change_case(to_text(input), starts_title_word);
    if (name == "int") return Value::of_integer(to_integer(input));
    return input.is_defined() ? pairs_of(input, Kind::generator) : Value::of_list({}, Kind::generator);
  }
  if (is_one_of(name, "upper", "lower", "capitalize", "replace"))
    return call_text_method(name, to_text(input), arguments);
  if (name == "dictsort") {
    const Value is_case_sensitive = arguments.bind("case_sensitive")[0];
    return sort_items(pairs_of(input, Kind::list).list(), Value::of_integer(0), is_case_sensitive, false);
  }
  // Jinja's take none for an empty list.
  if (is_one_of(name, "map", "select", "reject", "selectattr", "rejectattr"))
    return apply_list_filter(name, input.is_true() ? input : Value(), arguments);
  if (is_one_of(name, "first", "last", "list", "reverse", "join", "sort", "unique"))
    return apply_list_filter(name, input, arguments);
  throw Failure(fmt::format("the filter '{}' is not supported", name));
}

}  // namespace headroom::jinja
