// The values of a Jinja template, which behave as Python's do.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace headroom::jinja {

// A cause without a place; the template adds its name and line.
class Failure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// While one lives, all that this thread makes or reads of values is charged to it, so a template's time and memory
// are bounded by it.
class Allowance {
 public:
  explicit Allowance(size_t bytes);
  Allowance(const Allowance&) = delete;
  Allowance& operator=(const Allowance&) = delete;
  ~Allowance();
};

void spend(size_t bytes);
// Fails before a value of this size is made.
void check_size(size_t count, size_t bytes_each = 1);

class Value;
using List = std::vector<Value>;
using Dict = std::vector<std::pair<std::string, Value>>;  // in order of insertion

enum class Kind : uint8_t {
  undefined,
  none,
  boolean,
  integer,
  real,
  text,
  markup,  // text marked `safe`, which escapes what is added to it
  list,
  tuple,
  generator,  // what `map` and `select` give: true even when empty
  dict,
  name_space,
  function,
};

class Value {
 public:
  Value() = default;
  static Value none() { return {Kind::none, 0}; }
  static Value of_flag(bool flag) { return {Kind::boolean, flag ? 1 : 0}; }
  static Value of_integer(int64_t integer) { return {Kind::integer, integer}; }
  static Value of_real(double real);
  static Value of_text(std::string text, Kind kind = Kind::text);
  static Value of_list(List items, Kind kind = Kind::list);
  static Value of_dict(Dict entries, Kind kind = Kind::dict);
  // Text, or the name of a function or of what is undefined. `text` must outlive the value; threads then share no
  // count.
  static Value borrowing(const std::string& text, Kind kind);

  Kind kind() const { return kind_; }
  bool is_defined() const { return kind_ != Kind::undefined; }
  bool is_whole() const { return kind_ == Kind::integer || kind_ == Kind::boolean; }
  bool is_number() const { return is_whole() || kind_ == Kind::real; }
  bool is_text() const { return kind_ == Kind::text || kind_ == Kind::markup; }
  bool is_list() const { return kind_ >= Kind::list && kind_ <= Kind::generator; }
  bool is_true() const;

  // Each fails on a value of another kind.
  int64_t integer() const;
  double real() const;
  const std::string& text() const;
  const List& list() const;
  const Dict& dict() const;

  std::string_view name() const;
  // As if nothing in it were shared.
  size_t weight_bytes() const { return weight_bytes_; }
  // Looks a key up in a dict or a namespace, and returns null where it is missing.
  const Value* find(std::string_view key) const;
  // Sets a key of a namespace, which is the only kind of value that can change.
  void assign(const std::string& key, Value value) const;

  [[noreturn]] void reject(std::string_view wanted) const;

 private:
  Value(Kind kind, int64_t bits) : kind_(kind), bits_(bits) {}
  void count_in(const Value& part, size_t key_bytes);

  Kind kind_ = Kind::undefined;
  uint8_t depth_ = 0;
  uint32_t weight_bytes_ = sizeof(int64_t) * 4;
  int64_t bits_ = 0;
  std::shared_ptr<void> contents_;
};

void set_entry(Dict& entries, const std::string& key, Value value);

bool equal(const Value& left, const Value& right);
bool less(const Value& left, const Value& right);

// Returns the items that a `for` visits: a list's items, a dict's keys or a string's characters.
Value items_of(const Value& value);

// Python's str().
std::string to_text(const Value& value);

struct JsonStyle {
  bool only_ascii = false;
  bool sorts_keys = false;
  int64_t indent = -1;  // A negative indent puts all on one line.
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

// Python's json.dumps().
std::string to_json(const Value& value, const JsonStyle& style);

}  // namespace headroom::jinja
