// A script's variables, followed through its branches. Where only a run could tell which branch is taken, what the
// branches agree on stays known and the rest does not.
#pragma once

#include <memory>
#include <span>

#include "importers/readers/shell.h"

namespace headroom::setup {

struct ScriptByte {
  char value = 0;
  uint32_t offset = 0;   // It counts from the start of the script.
  bool is_known = true;  // false in an expansion that is left as it was written
  bool is_conditional = false;
  bool is_sourced = false;
};
using Text = std::vector<ScriptByte>;

std::string plain(std::span<const ScriptByte> text);
Text text_at(std::string_view letters, size_t offset, bool is_known = true);

struct RawWord {
  Text text;
  Span span;
  bool is_sourced = false;

  Word word() const;
};

// `list` is what follows && or ||. A subshell keeps its assignments to itself.
enum class Block : uint8_t { choice, loop, list, group, subshell };

class ShellVariables {
 public:
  const RawWord* find(const std::string& name) const;
  void set(const std::string& name, RawWord value);
  void unset(const std::string& name) { values_.erase(name); }
  // After something that may have changed any of them.
  void doubt_all();
  std::map<std::string, Word> as_words() const;

  // A block is a row of arms, of which at most one runs.
  void open(Block kind);
  void begin_arm(Truth condition);
  void end_arm();
  // `exit`: what this arm assigned never reaches the code after the block.
  void leave_arm();
  void close();
  bool is_in(Block kind) const { return !blocks_.empty() && blocks_.back().kind == kind; }
  size_t depth() const { return blocks_.size(); }
  bool may_run() const;

 private:
  using Values = std::map<std::string, std::shared_ptr<const RawWord>>;
  struct OpenBlock {
    Block kind{};
    Values before;
    std::vector<Values> arms;  // Each arm that may run leaves the variables so.
    bool may_skip_all = true;
    bool may_run = true;
    bool is_in_arm = false;
  };

  Values values_;
  std::vector<OpenBlock> blocks_;
};

}  // namespace headroom::setup
