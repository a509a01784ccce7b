#include "importers/facts.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <utility>

#include "importers/secrets.h"
#include "support/errors.h"
#include "support/pasted_text.h"
#include "support/units.h"

namespace headroom::setup {
namespace {

// The longest that anyone pastes is a log.
constexpr uintmax_t kLargestFileBytes = uintmax_t{64} << 20U;
// UTF-32 has three NUL bytes in a row, and no text has more.
constexpr size_t kShortestHoleBytes = 8;

std::string without_fences(const Document& document) {
  // Python's strings may hold fences of their own.
  if (!trim(document.text).starts_with("```") &&
      !(document.text.starts_with("#!") && document.path.extension() != ".py" && contains(document.text, "\n```")))
    return document.text;
  std::string text;
  for (const auto& [line, offset] : lines_of(document))
    text.append(trim(line).starts_with("```") ? "" : line).append("\n");
  return text;
}

}  // namespace

bool is_name_letter(char letter) { return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_'; }

std::vector<std::pair<std::string_view, size_t>> lines_of(const Document& document) {
  std::vector<std::pair<std::string_view, size_t>> lines;
  const std::string_view text = document.text;
  for (size_t begin = 0; begin < text.size();) {
    const size_t end = std::min(text.find('\n', begin), text.size());
    lines.emplace_back(text.substr(begin, end - begin), begin);
    begin = end + 1;
  }
  return lines;
}

int64_t Document::line_at(size_t offset) const {
  return 1 + std::ranges::count(std::string_view(text).substr(0, offset), '\n');
}

bool Workspace::has(const fs::path& path) const {
  std::error_code ignored;
  return documents_.contains(path.lexically_normal()) || fs::is_regular_file(path, ignored);
}

Document& Workspace::open(const fs::path& path) {
  if (const auto found = documents_.find(path.lexically_normal()); found != documents_.end()) return found->second;
  std::error_code unknown;
  const uintmax_t bytes = fs::file_size(path, unknown);
  if (!unknown && bytes > kLargestFileBytes)
    throw InputError(fmt::format("{}: too large to be part of a set-up", path.string()));
  return add(path, read_text_file(path));
}

Document& Workspace::add(const fs::path& path, std::string text) {
  // Several processes that write to one log over a network leave runs of NUL bytes in it.
  for (size_t at = 0; (at = text.find(std::string(kShortestHoleBytes, '\0'), at)) != std::string::npos && at > 0 &&
                      text[at - 1] != '\0';)
    text.erase(at, text.find_first_not_of('\0', at) - at);
  if (text.find('\0') != std::string::npos)
    throw InputError(
        fmt::format("{}: is not text; if it is UTF-16, save it with a byte-order mark or as UTF-8", path.string()));
  text = with_unix_line_ends(std::move(text));
  // Word processors and web pages put typeset spaces and quotes for plain ones. In Python's strings they are text.
  if (!is_among(path.extension().string(), ".ipynb .py"))
    text = replace_all(replace_all(with_plain_spaces(std::move(text)), "\u201c", "\""), "\u201d", "\"");
  const fs::path normal = path.lexically_normal();
  return documents_[normal] = {normal, without_fences({.text = std::move(text)})};
}

std::string Fact::place() const { return fmt::format("{}:{}", file.string(), line); }

std::string Fact::shown_value() const {
  const std::string lead = without_secrets(spelling) + "=";
  const std::string shown = without_secrets(lead + value);
  return shown.starts_with(lead) ? shown.substr(lead.size()) : "***";
}

std::string Fact::why_unknown() const {
  if (is_conditional)
    return fmt::format("sets {} to '{}' in a way that may not hold in every run", spelling, shown_value());
  return fmt::format("has '{}', which only a {} could work out", shown_value(),
                     syntax == Syntax::python || file.extension() == ".py" ? "run" : "shell");
}

void Fact::reject(std::string_view cause) const {
  if (!is_known) throw InputError(fmt::format("{} {}; write the value of {} there", place(), why_unknown(), spelling));
  if (syntax == Syntax::shell && span.begin == span.end)
    throw InputError(fmt::format("{}: {} has no value", place(), spelling));
  throw InputError(fmt::format("{}: {} is '{}', {}", place(), spelling, shown_value(), cause));
}

bool Fact::as_flag() const {
  const std::string word = lowercase(value);
  if (!is_known) reject("");
  if (is_among(word, "true yes on 1 t y")) return true;
  if (!word.empty() && !is_among(word, "false no off 0 f n none null")) reject("which must be true or false");
  return false;
}

int64_t Fact::as_count(int64_t least, int64_t most) const {
  const std::optional<double> number = parse_number(replace_all(value, "_", ""), real(least), real(most));
  if (!is_known || !number || *number != std::floor(*number))
    reject(fmt::format("which must be a whole number from {} to {}", least, most));
  return static_cast<int64_t>(*number);
}

double Fact::as_number() const {
  const std::optional<double> number =
      parse_number(replace_all(value, "_", ""), 0.0, std::numeric_limits<double>::max());
  if (!is_known || !number) reject("which must be a number of 0 or more");
  return *number;
}

void Facts::add(const std::string& key, Fact fact, Precedence precedence) {
  const auto found = facts_.find(key);
  if (found == facts_.end() || found->second.first <= precedence) facts_[key] = {precedence, std::move(fact)};
}

void Facts::add_option(const std::string& name, const Fact& fact, Precedence precedence) {
  add((fact.value.empty() && !fact.is_section ? "empty.option." : "option.") + name, fact, precedence);
  if (framework_) return add_canonical(name, fact, precedence);
  early_options_.emplace_back(name, fact, precedence);
}

void Facts::add_canonical(const std::string& name, const Fact& fact, Precedence precedence) {
  // A script may define any option. A framework with a command of its own knows only those that it lists.
  if (!table().lists(name) && framework() > Framework::unsloth && framework() != Framework::collie) return;
  add((fact.value.empty() && !fact.is_section ? "empty." : "") + key_of_option(name), fact, precedence);
}

void Facts::set_framework(Framework framework) {
  framework_ = framework;
  for (auto& [name, fact, precedence] : std::exchange(early_options_, {})) {
    // argparse takes the start of an option's name for the whole, and HfArgumentParser adds a --no_NAME to each switch.
    const bool is_flag = fact.spelling.starts_with("--");
    const bool negates = is_flag && name.starts_with("no_") && !table().lists(name) && table().lists(name.substr(3));
    const std::string whole = negates ? name.substr(3) : is_flag ? table().completed(name) : name;
    if (whole != name) erase("option." + name);
    if (negates) std::tie(fact.value, fact.syntax) = std::pair("false", Syntax::prose);
    add_option(whole, fact, precedence);
  }
}

std::string Facts::key_of_option(const std::string& name) const {
  const std::string canonical = table().canonical(name);
  return canonical.starts_with("accelerate.") || canonical.starts_with("launch.") ? canonical : "arg." + canonical;
}

Fact Facts::default_fact(const std::string& owner) const {
  const Fact* const place = find({"launch.launcher", "place.arg", "script.trainer", "place.accelerate", "place.ds"});
  return {.file = place == nullptr ? fs::path() : place->file,
          .line = place == nullptr ? 0 : place->line,
          .default_of = owner + "'s"};
}

void Facts::add_not_modelled(const std::string& name, const Fact& fact, const std::string& message,
                             bool may_save_memory) {
  if (std::ranges::count(not_modelled, name, &Unmodelled::name) == 0)
    not_modelled.push_back({name, message, may_save_memory, fact.origin()});
}

bool is_off(const Fact& fact) { return fact.is_known && means_off(fact.value); }

std::string as_written(const Fact& fact) {
  // The start of a long list is enough to find it by.
  constexpr size_t kLongestValue = 80;
  if (fact.value.empty() || lowercase(fact.value) == "true" || fact.value.size() > kLongestValue ||
      contains(fact.value, "\n"))
    return fact.spelling;
  return without_secrets(fact.spelling + " " + fact.value);
}

const Fact* Facts::find(const std::string& key) const {
  const auto found = facts_.find(key);
  return found == facts_.end() ? nullptr : &found->second.second;
}

const Fact* Facts::find(std::initializer_list<const char*> keys) const {
  for (const char* key : keys) {
    if (const Fact* fact = find(std::string(key))) return fact;
  }
  return nullptr;
}

const Fact* Facts::if_on(std::initializer_list<const char*> keys) const {
  for (const char* key : keys) {
    const Fact* const fact = find(std::string(key));
    if (fact != nullptr && !fact->is_auto() && fact->as_flag()) return fact;
  }
  return nullptr;
}

std::string Facts::text(std::initializer_list<const char*> keys, std::string_view fallback) const {
  const Fact* const fact = find(keys);
  return lowercase(fact == nullptr ? fallback : fact->value);
}

std::vector<std::pair<std::string, const Fact*>> Facts::under(std::string_view prefix) const {
  std::vector<std::pair<std::string, const Fact*>> found;
  for (const auto& [key, ranked] : facts_) {
    if (key.starts_with(prefix)) found.emplace_back(key.substr(prefix.size()), &ranked.second);
  }
  return found;
}

Fact fact_at(const Document& document, Syntax syntax, std::string spelling, std::string value, Span span, Span entry) {
  return {std::move(value), std::move(spelling), document.path, document.line_at(entry.begin), syntax, span, entry};
}

}  // namespace headroom::setup
