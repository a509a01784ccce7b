// Reads a shell's words one at a time, with their quotes taken off and their variables put in.
#pragma once

#include "importers/readers/shell/variables.h"

namespace headroom::setup {

// Variables that double one another could otherwise fill memory.
inline constexpr size_t kLongestShellValue = size_t{1} << 18U;

struct ShellScope {
  const Document& script;
  ShellVariables variables;
  std::vector<Text> arguments;  // These are the running function's. The script itself is taken to have none.
  bool has_unknown_arguments = false;
};

class Scanner {
 public:
  Scanner(const ShellScope& scope, Text text, int depth = 0) : scope_(scope), text_(std::move(text)), depth_(depth) {}

  bool is_done() const { return at_ >= text_.size(); }
  char peek(size_t ahead = 0) const { return at_ + ahead < text_.size() ? text_[at_ + ahead].value : '\0'; }
  // In the script.
  size_t offset() const { return is_done() ? scope_.script.text.size() : text_[at_].offset; }
  void skip(size_t letters = 1) { at_ = std::min(at_ + letters, text_.size()); }
  void skip_line();
  // Whether a backslash stands here with nothing after it but spaces or a comment.
  bool is_at_continuation() const;
  // The spaces that begin the current line, and the next that holds more than a comment.
  size_t indent() const;
  struct NextLine {
    size_t indent = 0;
    bool starts_with_option = false;
  };
  NextLine next_line() const;

  // Adds none, one or several.
  void read_word(std::vector<RawWord>& words);
  // From an opening bracket: what stands between it and its partner.
  Text read_brackets();
  RawWord read_here_document(std::string_view last_line);

 private:
  size_t closing_index(size_t open) const;
  std::optional<Text> value_of(const std::string& name) const;
  std::optional<Text> look_up(size_t begin, size_t end) const;
  std::optional<Text> work_out(size_t begin, size_t end) const;
  bool is_expansion() const { return (peek() == '$' || peek() == '`') && text_[at_].is_known; }
  Text read_expansion();
  void read_quoted_letter(Text& into);
  void read_quoted(Text& into);
  void read_array(Text& into);

  const ShellScope& scope_;
  Text text_;
  int depth_;
  size_t at_ = 0;
};

bool is_blank(char letter);
// Returns the length of NAME in NAME=value or NAME+=value, and 0 for any other word.
size_t assigned_name_length(const Text& text);

}  // namespace headroom::setup
