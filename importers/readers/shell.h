// Splits a shell script into commands and words, as text only. Nothing is run: a variable has the value that the script
// itself gave it, and whatever needs the environment or a command's output stays as it was written, marked unknown.
#pragma once

#include <functional>

#include "importers/facts.h"

namespace headroom::setup {

struct Word {
  std::string text;
  Span span;  // For part of a variable's value, this is where that was assigned.
  bool is_known = true;
  bool is_conditional = false;  // The value is unknown because only some runs have it.
  bool is_sourced = false;      // It comes from another file or from arithmetic, so `span` only cites it.
};

struct ShellCommand {
  std::vector<Word> words;
  std::map<std::string, Word> variables;  // These are their values when it runs, with its own assignments.
  std::vector<Span> cuts;                 // the gaps between its words at which bash would end it
  size_t start = 0;                       // Its first word is written at this offset.
  bool has_backslashes = false;
  bool is_called = true;  // false in a function that the script never calls
};

struct ShellContext {
  std::map<std::string, std::string> variables;  // The scheduler would set these.
  // The file that `source` names, or null where it is not here.
  std::function<const Document*(const std::string& path)> open;
};

// The strings of `bash -c` and `eval` are split too, and functions where they are called.
std::vector<ShellCommand> split_script(const Document& script, const ShellContext& context = {});

}  // namespace headroom::setup
