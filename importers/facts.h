// What a user's files say, before any of it is given a meaning. Each fact remembers where it stands, to be cited and
// edited.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "planner/job/finding.h"
#include "support/files.h"

namespace headroom::setup {

struct Document {
  fs::path path;  // as it is shown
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

// What can be told without a run. In this order, `and` is the least and `or` the greatest.
enum class Truth : uint8_t { no, maybe, yes };
constexpr Truth truth_of(bool holds) { return holds ? Truth::yes : Truth::no; }
constexpr Truth opposite(Truth truth) { return truth == Truth::maybe ? truth : truth_of(truth == Truth::no); }

bool is_name_letter(char letter);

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
  Span span;                    // of the value; empty for a flag that has none
  Span entry;                   // of the key with its value
  bool is_known = true;         // false where it needs a variable that is not set, a command's output, or Python
  bool is_conditional = false;  // unknown because only some runs have it

  Origin origin() const { return {file.string(), line}; }
  // "launch.sh:3"
  std::string place() const;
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
enum class Precedence : uint8_t { script_default, file, command, script };

// Keys are dotted, and begin with where they apply:
//   arg.         an option of the training script, under Trainer's name for it
//   accelerate.  a key of accelerate's config, its sections flattened
//   ds.          a path in DeepSpeed's config
//   data.        a key of one of axolotl's datasets, after its number
//   declared.    an option that the training script defines
//   file.        a path in any other YAML or JSON
//   env., launch., slurm., script., version., machine., log.
//   empty.       before any of those, a key that is written with no value
//   reference.   before any of those, the file that it turned out to name
//   place.       where a new option of that kind would be written
class Facts {
 public:
  void add(const std::string& key, Fact fact, Precedence precedence = Precedence::file);
  void erase(const std::string& key) { facts_.erase(key); }
  const Fact* find(const std::string& key) const;
  // The first of these that is stated.
  const Fact* find(std::initializer_list<const char*> keys) const;
  // The fact, if it is stated and true.
  const Fact* if_on(std::initializer_list<const char*> keys) const;
  std::string text(std::initializer_list<const char*> keys, std::string_view fallback = "") const;
  std::vector<std::pair<std::string, const Fact*>> under(std::string_view prefix) const;

  std::vector<Finding> findings;   // of the files' form
  std::vector<std::string> notes;  // choices made while reading

 private:
  std::map<std::string, std::pair<Precedence, Fact>> facts_;
};

// Each line with its offset.
std::vector<std::pair<std::string_view, size_t>> lines_of(const Document& document);

// A fact for part of a document.
Fact fact_at(const Document& document, Syntax syntax, std::string spelling, std::string value, Span span, Span entry);

}  // namespace headroom::setup
