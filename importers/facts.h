// Holds what a user's files say, before it is given a meaning. Each fact remembers its place, so it can be cited and
// edited.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "importers/frameworks/framework.h"
#include "planner/job/finding.h"
#include "support/files.h"

namespace headroom::setup {

struct Document {
  fs::path path;  // This is the path as messages show it.
  std::string text;

  int64_t line_at(size_t offset) const;
};

// The files of a set-up, read once and from then on edited only in memory.
class Workspace {
 public:
  // Line ends become \n, and the fences of a block copied from Markdown become empty lines.
  Document& open(const fs::path& path);
  Document& add(const fs::path& path, std::string text);
  bool has(const fs::path& path) const;
  const std::map<fs::path, Document>& documents() const { return documents_; }

 private:
  std::map<fs::path, Document> documents_;
};

enum class Syntax : uint8_t { shell, yaml, json, python, prose };

// A condition's value, as far as it is known without a run. In this order, `and` is the minimum and `or` the maximum.
enum class Truth : uint8_t { no, maybe, yes };
constexpr Truth truth_of(bool holds) { return holds ? Truth::yes : Truth::no; }
constexpr Truth opposite(Truth truth) { return truth == Truth::maybe ? truth : truth_of(truth == Truth::no); }

bool is_name_letter(char letter);

// These are the values of a switch that a script turns on only for cards with bf16, or only for those without.
inline constexpr std::string_view kWithBf16 = "where the card has bf16";
inline constexpr std::string_view kWithoutBf16 = "where the card lacks bf16";

struct Span {
  size_t begin = 0;
  size_t end = 0;
};

struct Fact {
  std::string value;
  std::string spelling;  // the key as it was written
  fs::path file;
  int64_t line = 0;
  Syntax syntax = Syntax::prose;
  Span span;                    // This covers the value, and is empty for a flag that has none.
  Span entry;                   // This covers the key and its value.
  bool is_known = true;         // false where it needs a variable that is not set, a command's output, or Python
  bool is_conditional = false;  // The value is unknown because only some runs have it.
  bool is_section = false;      // Its entries are facts of their own.
  std::string default_of;       // It names who chose the value where the files do not.

  Origin origin() const { return {file.string(), line}; }
  // "launch.sh:3"
  std::string place() const;
  // Returns the value for a message, with any token, key or password in it hidden.
  std::string shown_value() const;
  // "has '$B', which only a shell could work out"
  std::string why_unknown() const;
  [[noreturn]] void reject(std::string_view cause) const;
  bool is_auto() const { return lowercase(value) == "auto"; }
  bool as_flag() const;
  int64_t as_count(int64_t least, int64_t most) const;
  // Throws InputError unless the value is a number of 0 or more.
  double as_number() const;
};

// Who wins where two state the same thing. Among equals, the later does.
enum class Precedence : uint8_t { script_default, file, command, script, framework };

// Keys are dotted, and begin with where they apply:
//   option.      an option as it was written, with its whole path; in a script, a keyword after its call's name
//   arg.         the same option under Trainer's name for it, if the framework has it
//   accelerate.  a key of accelerate's config, its sections flattened
//   ds.          a path in DeepSpeed's config
//   declared.    an option that the training script defines
//   file.        a path in any other YAML or JSON
//   uses.        a config class whose defaults hold
//   env., launch., slurm., script., version., machine., log.
//   empty.       before any of those, a key that is written with no value
//   reference.   before any of those, the file that it turned out to name
//   place.       where a new option of that kind would be written
class Facts {
 public:
  void add(const std::string& key, Fact fact, Precedence precedence = Precedence::file);
  // Adds an option as it was written and, once the framework is known, under its canonical name.
  void add_option(const std::string& name, const Fact& fact, Precedence precedence = Precedence::file);
  void erase(const std::string& key) { facts_.erase(key); }
  const Fact* find(const std::string& key) const;
  // The first of these that is stated.
  const Fact* find(std::initializer_list<const char*> keys) const;
  // The fact, if it is stated and true.
  const Fact* if_on(std::initializer_list<const char*> keys) const;
  std::string text(std::initializer_list<const char*> keys, std::string_view fallback = "") const;
  std::vector<std::pair<std::string, const Fact*>> under(std::string_view prefix) const;

  // Gives the options that were added so far their canonical names.
  void set_framework(Framework framework);
  Framework framework() const { return framework_.value_or(Framework::trainer); }
  const OptionTable& table() const { return table_of(framework()); }
  // Returns the key under which the readers find an option, as in "arg.max_length" for "cutoff_len".
  std::string key_of_option(const std::string& name) const;
  // Returns a fact for a value that `owner` chose, placed where the user could state another.
  Fact default_fact(const std::string& owner) const;
  void add_not_modelled(const std::string& name, const Fact& fact, const std::string& message, bool may_save_memory);

  std::vector<Unmodelled> not_modelled;
  std::vector<Finding> findings;   // These are about the form of the files.
  std::vector<std::string> notes;  // choices made while reading

 private:
  void add_canonical(const std::string& name, const Fact& fact, Precedence precedence);

  std::map<std::string, std::pair<Precedence, Fact>> facts_;
  std::optional<Framework> framework_;
  std::vector<std::tuple<std::string, Fact, Precedence>> early_options_;
};

// Returns whether a value is one of the ways to say that an option is not used.
bool is_off(const Fact& fact);
// Returns an option as a file writes it, as in "--optim adamw_8bit".
std::string as_written(const Fact& fact);

// Each line with its offset.
std::vector<std::pair<std::string_view, size_t>> lines_of(const Document& document);

// A fact for part of a document.
Fact fact_at(const Document& document, Syntax syntax, std::string spelling, std::string value, Span span, Span entry);

}  // namespace headroom::setup
