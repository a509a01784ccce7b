// Just enough of Python's syntax to find calls, assignments and functions, and the order in which they run.
#pragma once

#include "importers/facts.h"

namespace headroom::setup {

struct Keyword {
  Span value;
  Span entry;  // the keyword with its value
};
using Keywords = std::map<std::string, Keyword>;

struct Call {
  std::string callee;  // as in "transformers.AutoModel.from_pretrained"
  size_t begin = 0;
  Span inside;  // This covers what lies between the brackets.
  std::vector<Span> positional;
  Keywords keywords;
  std::vector<Span> spread;  // what follows each **
  std::string qualified;     // This is the callee with the module that it was imported from, where that is known.
  bool is_imported = false;
};

struct Class {
  std::string name;
  std::string base;  // The first base class is qualified as a callee is.
  size_t begin = 0;
};

struct Assignment {
  std::string target;  // "size", "args.size" or "options['size']"
  Span value;
  Span statement;
  bool is_whole = true;   // false for +=, a part of a tuple, or a loop's variable
  bool is_field = false;  // It assigns a field of a class.
};

struct Function {
  std::string name;
  size_t begin = 0;
  std::vector<std::pair<std::string, Span>> parameters;  // each with its default, which may be empty
  bool is_decorated = false;
};

class PythonSource {
 public:
  static constexpr size_t kNowhere = std::string::npos;

  explicit PythonSource(const Document& document);

  // Those inside another's brackets come before it.
  const std::vector<Call>& calls() const { return calls_; }
  const std::vector<Assignment>& assignments() const { return assignments_; }
  const std::vector<Function>& functions() const { return functions_; }
  const std::vector<Class>& classes() const { return classes_; }
  bool imports(std::string_view package) const;

  std::string_view text(Span span) const;
  // The same, with comments and the insides of strings blanked.
  std::string_view code(Span span) const;
  Span trimmed(Span span) const;
  std::vector<Span> split_at_commas(Span span) const;
  // The first that no brackets enclose. A word has to stand alone.
  size_t find_outside_brackets(Span span, std::string_view sign) const;
  // The innermost bracket that is open at `offset`.
  size_t open_bracket_at(size_t offset) const;
  // Where a name stands alone in code.
  std::vector<size_t> mentions(std::string_view name) const;
  // The call that is all of this span.
  const Call* call_at(Span span) const;

  // From its first letter to its last, and as whole lines.
  Span statement_at(size_t offset) const;
  Span lines_at(size_t offset) const;
  std::string_view first_word_at(size_t offset) const;
  // The start of the statement that opens the block, which for `if x: y` is on the same line.
  size_t enclosing_statement(size_t offset) const;
  // The start of the one before, in the same block.
  size_t previous_statement(size_t offset) const;
  const Function* function_around(size_t offset) const;
  // Sorts as the calls run: by where the functions that hold them are first called.
  std::vector<size_t> running_order(size_t offset) const;

 private:
  struct Statement {
    Span span;
    size_t indent = 0;
    size_t parent = kNowhere;  // This is where the parent starts.
  };

  void blank_strings_and_comments();
  void find_statements();
  void add_statements(Span line, size_t indent);
  void find_import(Span statement);
  void find_class(Span statement);
  std::optional<std::string> qualify(std::string_view name) const;
  void find_calls();
  void find_assignment(Span statement);
  void find_function(size_t index);
  size_t index_at(size_t offset) const;

  const Document& document_;
  std::string code_;
  std::vector<Statement> statements_;
  std::vector<Call> calls_;
  std::vector<Assignment> assignments_;
  std::vector<Function> functions_;
  std::vector<Class> classes_;
  std::map<std::string, std::string, std::less<>> imported_;  // It maps each local name to its whole path.
};

std::string_view leading_name(std::string_view text);

}  // namespace headroom::setup
