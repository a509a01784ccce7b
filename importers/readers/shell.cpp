#include "importers/readers/shell.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <set>
#include <utility>

#include "importers/readers/arithmetic.h"
#include "importers/readers/shell/scanner.h"
#include "support/errors.h"

namespace headroom::setup {
namespace {

constexpr int kDeepestScript = 8;
// Functions that call one another could otherwise run for hours.
constexpr int64_t kMostLetters = 20'000'000;
constexpr int64_t kMostCommands = 20'000;

using Words = std::span<const RawWord>;
// Variables as they were before a command's prefix or `local` replaced them.
using Hidden = std::vector<std::pair<std::string, std::optional<RawWord>>>;

struct Shell {
  ShellScope scope;
  const ShellContext& context;
  std::vector<ShellCommand> commands;
  std::map<std::string, Text> functions;
  std::set<std::string> called;
  std::set<std::string> running;
  Hidden locals;
  int64_t letters_read = 0;
  int64_t commands_read = 0;
};

Text letters_of(const Document& document) {
  Text text;
  for (size_t offset = 0; offset < document.text.size(); ++offset)
    text.push_back({document.text[offset], static_cast<uint32_t>(offset)});
  return text;
}

Truth compare(const std::string& left, const std::string& sign, const std::string& right) {
  if (is_among(sign, "= == !=") && right.find_first_of("*?[") == std::string::npos)
    return truth_of((left == right) == (sign != "!="));
  const LookUp nothing = [](const std::string&) { return std::nullopt; };
  const std::optional<int64_t> difference = evaluate_arithmetic(fmt::format("({}) - ({})", left, right), nothing);
  if (!difference || !is_among(sign, "-eq -ne -lt -le -gt -ge")) return Truth::maybe;
  return truth_of(is_among(sign, *difference < 0 ? "-ne -lt -le" : *difference > 0 ? "-ne -gt -ge" : "-eq -le -ge"));
}

// Whether a command succeeds, for the tests of values that the script itself wrote.
Truth outcome_of(Words command) {
  std::vector<std::string> words;
  for (const RawWord& raw : command) {
    if (!raw.word().is_known) return Truth::maybe;
    words.push_back(plain(raw.text));
  }
  if (words.size() == 1 && is_among(words[0], "true false :")) return truth_of(words[0] != "false");
  if (is_among(words[0], "echo printf")) return Truth::yes;
  if (is_among(words[0], "[ [[") && is_among(words.back(), "] ]]")) {
    words.pop_back();
  } else if (words[0] != "test") {
    return Truth::maybe;
  }
  if (words.size() == 3 && is_among(words[1], "-n -z")) return truth_of(words[2].empty() == (words[1] == "-z"));
  return words.size() == 4 ? compare(words[1], words[2], words[3]) : Truth::maybe;
}

// These set up Python or the cluster, and leave a script's own variables alone.
bool is_environment_file(const fs::path& path) {
  return is_among(path.filename().string(), "activate conda.sh .bashrc .bash_profile .profile .zshrc setvars.sh") ||
         path.string().starts_with("/etc/") || path.string().starts_with("/opt/") || path.string().starts_with("/usr/");
}

class Interpreter {
 public:
  // `is_as_written` is false for the text of a string, whose line ends have been through a shell once already.
  Interpreter(Shell& shell, Text text, int depth, bool is_as_written)
      : shell_(shell),
        variables_(shell.scope.variables),
        outer_blocks_(variables_.depth()),
        letters_(std::ssize(text)),
        scanner_(shell.scope, std::move(text)),
        depth_(depth),
        is_as_written_(is_as_written) {}

  void run() {
    shell_.letters_read += depth_ > 0 ? letters_ : 0;
    while (!scanner_.is_done()) read_token();
    finish_command();
    while (variables_.depth() > outer_blocks_) variables_.close();
  }

  void call(const std::string& name, Words arguments) {
    shell_.called.insert(name);
    if (!shell_.running.insert(name).second) return;
    std::vector<Text> values;
    for (const RawWord& word : arguments) values.push_back(word.text);
    std::swap(shell_.scope.arguments, values);
    Hidden outer_locals = std::exchange(shell_.locals, {});
    run_inner(shell_.functions.at(name), is_as_written_);
    restore(std::exchange(shell_.locals, std::move(outer_locals)));
    shell_.scope.arguments = std::move(values);
    shell_.running.erase(name);
  }

 private:
  void read_token() {
    const char letter = scanner_.peek();
    if (is_blank(letter)) {
      scanner_.skip();
    } else if (letter == '#') {
      scanner_.skip_line();
    } else if (scanner_.is_at_continuation()) {
      // A space or a comment after the backslash leaves the line's end to end the command.
      const bool is_sound = scanner_.peek(1) == '\n';
      scanner_.skip_line();
      scanner_.skip(is_sound ? 1 : 0);
      expects_more_ = command_.has_backslashes = true;
    } else if (letter == '\n') {
      end_line();
    } else if (std::string_view(";|&()").find(letter) != std::string_view::npos) {
      read_operator();
    } else {
      read_word();
    }
  }

  void end_line() {
    scanner_.skip();
    if (!here_document_end_.empty()) {
      // `read -r -d '' NAME <<EOF` is a way to write a long value. Other here-documents are passed over.
      RawWord body = scanner_.read_here_document(std::exchange(here_document_end_, ""));
      if (words_.size() > 1 && plain(words_.front().text) == "read")
        set(plain(std::exchange(words_, {}).back().text), std::move(body));
    }
    if (words_.empty() && awaits_command_) return;
    // No command begins with a dash, so such a line is read as the continuation that it was meant to be.
    const Scanner::NextLine next = scanner_.next_line();
    if (!words_.empty() && (next.starts_with_option || (expects_more_ && next.indent > indent_))) {
      is_cut_ = true;
      return;
    }
    finish_command();
    close_lists();
  }

  void read_word() {
    const char letter = scanner_.peek();
    if (words_.empty()) std::tie(indent_, command_.start) = std::pair(scanner_.indent(), scanner_.offset());
    if (is_cut_ && is_as_written_) command_.cuts.push_back({word_end_, scanner_.offset()});
    is_cut_ = expects_more_ = awaits_command_ = false;
    if (letter == '<' || letter == '>' ||
        (std::isdigit(static_cast<unsigned char>(letter)) != 0 && scanner_.peek(1) == '>')) {
      read_redirection();
    } else if (letter == '{' && words_.size() == 2 && plain(words_.front().text) == "function") {
      define_function();
    } else {
      scanner_.read_word(words_);
      // A keyword opens a scope for the words after it, so it is obeyed before the command ends.
      if (words_.size() == 1 && obey_keyword(plain(words_.front().text))) words_.clear();
    }
    word_end_ = scanner_.offset();
  }

  void read_redirection() {
    const bool is_here_document = scanner_.peek() == '<' && scanner_.peek(1) == '<' && scanner_.peek(2) != '<';
    // A placeholder such as <your_port> is a word, which a shell would have taken for two redirections.
    size_t length = 1;
    while (is_name_letter(scanner_.peek(length)) || scanner_.peek(length) == '-') ++length;
    if (scanner_.peek() == '<' && length > 1 && scanner_.peek(length) == '>') return scanner_.read_word(words_);

    scanner_.skip();
    while (std::string_view("<>&- \t").find(scanner_.peek()) != std::string_view::npos) scanner_.skip();
    std::vector<RawWord> target;
    scanner_.read_word(target);
    if (is_here_document && !target.empty()) here_document_end_ = plain(target.front().text);
  }

  void read_operator() {
    const char letter = scanner_.peek();
    const bool is_doubled = scanner_.peek(1) == letter;
    if (letter == '(' && scanner_.peek(1) == ')' && !words_.empty()) {
      scanner_.skip(2);
      return define_function();
    }
    if (letter == '(' && is_doubled) return forget_what_changes(plain(scanner_.read_brackets()));
    scanner_.skip(is_doubled && letter != ')' ? 2 : 1);
    if (is_in_pattern_) {
      finish_command();
      is_in_pattern_ = letter != ')';
      if (letter == ')' && is_in(Block::choice)) variables_.begin_arm(Truth::maybe);
      return;
    }
    finish_command();
    if (is_doubled && (letter == '&' || letter == '|')) return continue_list(letter);
    if (letter == '(') return variables_.open(Block::subshell);
    if (letter != '|') close_lists();
    if (letter == ')') close(Block::subshell);
    if (letter == ';' && is_doubled && is_in(Block::choice)) {
      variables_.end_arm();
      is_in_pattern_ = true;
    }
  }

  bool is_in(Block kind) const { return variables_.depth() > outer_blocks_ && variables_.is_in(kind); }
  void close(Block kind) {
    if (!is_in(kind)) return;
    variables_.close();
    outcome_ = Truth::maybe;
  }

  void continue_list(char sign) {
    if (is_in(Block::list) && lists_.back().first != sign) close_lists();
    lists_.emplace_back(sign, outcome_);
    variables_.open(Block::list);
    variables_.begin_arm(sign == '&' ? outcome_ : opposite(outcome_));
    awaits_command_ = true;
  }

  void close_lists() {
    for (; is_in(Block::list); lists_.pop_back()) {
      const auto [sign, left] = lists_.back();
      outcome_ = sign == '&' ? std::min(left, outcome_) : std::max(left, outcome_);
      variables_.close();
    }
  }

  bool obey_keyword(const std::string& word) {
    if (is_in_pattern_ && word != "esac") return false;
    if (word == "if" || word == "{") {
      variables_.open(word == "if" ? Block::choice : Block::group);
    } else if (is_among(word, "then elif else")) {
      if (is_in(Block::choice)) variables_.end_arm();
      if (is_in(Block::choice) && word != "elif") variables_.begin_arm(word == "else" ? Truth::yes : outcome_);
    } else if (is_among(word, "fi esac done }")) {
      close(word == "}" ? Block::group : word == "done" ? Block::loop : Block::choice);
      is_in_pattern_ = false;
    } else if (word == "do") {
      variables_.open(Block::loop);
      variables_.begin_arm(std::exchange(loop_runs_, Truth::maybe));
    } else if (word == "case") {
      variables_.open(Block::choice);
      is_in_pattern_ = true;
    } else {
      return false;
    }
    return true;
  }

  // `for NAME in ...` or `while ...`
  void read_loop_head(Words words) {
    if (plain(words.front().text) == "for" && words.size() > 2) {
      const RawWord& name = words[1];
      loop_runs_ = words.size() == 3 ? Truth::no : words.back().word().is_known ? Truth::yes : Truth::maybe;
      const bool is_one = words.size() == 4 && plain(words.back().text).find_first_of("{*") == std::string::npos;
      return is_one ? set(plain(name.text), words.back()) : forget(plain(name.text));
    }
    const bool reads_arguments = std::ranges::any_of(words, [](const RawWord& word) {
      return is_among(replace_all(plain(word.text), "${", "$").substr(0, 2), "$# $1") || plain(word.text) == "getopts";
    });
    const bool has_none = shell_.scope.arguments.empty() && !shell_.scope.has_unknown_arguments;
    loop_runs_ = reads_arguments && has_none ? Truth::no : Truth::maybe;
  }

  void define_function() {
    const std::string name = plain(std::exchange(words_, {}).back().text);
    while (is_blank(scanner_.peek()) || scanner_.peek() == '\n') scanner_.skip();
    if (scanner_.peek() == '{' || scanner_.peek() == '(') shell_.functions[name] = scanner_.read_brackets();
  }

  void run_inner(Text text, bool is_as_written) {
    if (depth_ < kDeepestScript) Interpreter(shell_, std::move(text), depth_ + 1, is_as_written).run();
  }

  void source(const RawWord& path) {
    const std::string name = plain(path.text);
    if (is_environment_file(name) || contains(name, "conda")) return;
    const Document* const file = shell_.context.open ? shell_.context.open(name) : nullptr;
    if (file == nullptr) return variables_.doubt_all();
    Text text = text_at(file->text, path.span.begin);
    for (ScriptByte& letter : text) letter.is_sourced = true;
    run_inner(std::move(text), /*is_as_written=*/false);
  }

  void set(const std::string& name, RawWord value) {
    const Document& script = shell_.scope.script;
    if (value.text.size() > kLongestShellValue)
      throw InputError(
          fmt::format("{}:{}: {} grows too long", script.path.string(), script.line_at(value.span.begin), name));
    variables_.set(name, std::move(value));
  }

  void forget(const std::string& name) {
    set(name, {text_at("$" + name, scanner_.offset(), /*is_known=*/false), {word_end_, word_end_}, true});
  }

  // ((N *= 2)) and `let`
  void forget_what_changes(const std::string& expression) {
    outcome_ = Truth::maybe;
    const auto first = std::ranges::find_if(expression, is_name_letter);
    const std::string name(first, std::find_if_not(first, expression.end(), is_name_letter));
    std::string signs = expression;
    for (const char* comparison : {"==", "<=", ">=", "!="}) signs = replace_all(std::move(signs), comparison, "");
    if (contains(signs, "=") || contains(signs, "++") || contains(signs, "--")) forget(name);
    if (words_.size() == 1 && contains(expression, "$#")) words_.push_back({text_at("$#", word_end_)});
  }

  void assign(const RawWord& word, Hidden& hidden) {
    const size_t length = assigned_name_length(word.text);
    const std::string name = plain({word.text.data(), length});
    const RawWord* const earlier = variables_.find(name);
    hidden.emplace_back(name, earlier == nullptr ? std::nullopt : std::optional(*earlier));
    const bool appends = word.text[length].value == '+';
    RawWord value{appends && earlier != nullptr ? earlier->text : Text(),
                  {word.text[length].offset + (appends ? 2U : 1U), word.span.end},
                  word.is_sourced};
    value.span.begin = std::min(value.span.begin, value.span.end);
    if (appends) value.text.push_back({' ', word.text[length].offset});
    value.text.insert(value.text.end(), word.text.begin() + static_cast<int64_t>(length + (appends ? 2 : 1)),
                      word.text.end());
    set(name, std::move(value));
  }

  void restore(const Hidden& hidden) {
    for (size_t index = hidden.size(); index-- > 0;) {
      const std::optional<RawWord>& value = hidden[index].second;
      variables_.unset(hidden[index].first);
      if (value) variables_.set(hidden[index].first, *value);
    }
  }

  void finish_command() {
    const std::vector<RawWord> words = std::exchange(words_, {});
    const ShellCommand form = std::exchange(command_, {});
    is_cut_ = expects_more_ = false;
    if (words.empty() || is_in_pattern_) return;
    if (++shell_.commands_read > kMostCommands || shell_.letters_read > kMostLetters)
      throw InputError(fmt::format("{}: has more commands than any launch script", shell_.scope.script.path.string()));
    const std::string keyword = plain(words.front().text);
    if (is_among(keyword, "for while until")) return read_loop_head(words);

    const bool declares = is_among(keyword, "export local declare readonly");
    Hidden hidden;
    size_t first = 0;
    for (; first < words.size(); ++first) {
      if (assigned_name_length(words[first].text) > 0) {
        assign(words[first], keyword == "local" ? shell_.locals : hidden);
      } else if (!declares && !is_among(plain(words[first].text), "env !")) {
        break;
      }
    }
    outcome_ = first == words.size() ? Truth::yes : outcome_of(Words(words).subspan(first));
    if (keyword == "!") outcome_ = opposite(outcome_);
    if (first == words.size()) return;
    if (variables_.may_run() && !run_builtin(Words(words).subspan(first)))
      run_program(Words(words).subspan(first), form);
    restore(hidden);
  }

  bool run_builtin(Words words) {
    const std::string name = plain(words.front().text);
    std::vector<Text>& arguments = shell_.scope.arguments;
    if (shell_.functions.contains(name)) {
      call(name, words.subspan(1));
    } else if (is_among(name, "source .") && words.size() > 1) {
      source(words[1]);
    } else if (name == "exit" || (name == "return" && variables_.depth() > outer_blocks_)) {
      variables_.leave_arm();
    } else if (name == "shift") {
      const size_t count = words.size() > 1 && plain(words[1].text) == "2" ? 2 : 1;
      arguments.erase(arguments.begin(), arguments.begin() + static_cast<int64_t>(std::min(count, arguments.size())));
    } else if (name == "printf" && words.size() > 3 && plain(words[1].text) == "-v") {
      const bool copies = words.size() == 5 && is_among(plain(words[3].text), "%d %s");
      copies ? set(plain(words[2].text), words[4]) : forget(plain(words[2].text));
    } else if (is_among(name, "unset read let")) {
      for (const RawWord& word : words.subspan(1)) {
        if (name == "unset") variables_.unset(plain(word.text));
        if (name == "read") forget(plain(word.text));
        if (name == "let") forget_what_changes(plain(word.text));
      }
    } else {
      return is_among(name, "echo printf");
    }
    return true;
  }

  void run_program(Words words, const ShellCommand& form) {
    for (size_t index = 0; index + 1 < words.size(); ++index) {
      const bool is_eval = index == 0 && plain(words[index].text) == "eval";
      const std::string program = fs::path(plain(words[index - (index > 0 ? 1 : 0)].text)).filename();
      if (!is_eval && (plain(words[index].text) != "-c" || !is_among(program, "bash sh"))) continue;
      // The words before it, such as srun with its flags, are a command too.
      add_command(words.first(index), {});
      Text inner;
      for (const RawWord& part : words.subspan(index + 1, is_eval ? words.size() - 1 : 1)) {
        inner.insert(inner.end(), part.text.begin(), part.text.end());
        inner.push_back({' ', static_cast<uint32_t>(part.span.end)});
      }
      variables_.open(is_eval ? Block::group : Block::subshell);
      run_inner(std::move(inner), /*is_as_written=*/false);
      return variables_.close();
    }
    add_command(words, form);
  }

  void add_command(Words words, ShellCommand command) {
    if (words.empty()) return;
    for (const RawWord& word : words) command.words.push_back(word.word());
    command.variables = variables_.as_words();
    command.is_called = !shell_.scope.has_unknown_arguments;
    shell_.commands.push_back(std::move(command));
  }

  Shell& shell_;
  ShellVariables& variables_;
  size_t outer_blocks_;  // This text cannot close so many blocks, which were open before it.
  int64_t letters_;
  Scanner scanner_;
  int depth_;
  bool is_as_written_;

  std::vector<RawWord> words_;
  ShellCommand command_;  // It holds only the cuts until the command's words are read.
  size_t indent_ = 0;
  size_t word_end_ = 0;
  std::string here_document_end_;
  bool expects_more_ = false;    // A backslash came last.
  bool is_cut_ = false;          // The command was cut after the last word.
  bool awaits_command_ = false;  // An && or an || came last.
  bool is_in_pattern_ = false;   // The pattern of a `case` is being read.

  Truth outcome_ = Truth::maybe;  // It says whether the last command succeeded.
  Truth loop_runs_ = Truth::maybe;
  std::vector<std::pair<char, Truth>> lists_;  // Each open list has its operator, and the outcome to its left.
};

}  // namespace

std::vector<ShellCommand> split_script(const Document& script, const ShellContext& context) {
  Shell shell{{script}, context};
  for (const auto& [name, value] : context.variables) shell.scope.variables.set(name, {text_at(value, 0)});
  Interpreter(shell, letters_of(script), 0, /*is_as_written=*/true).run();

  // Something else may call these, with anything.
  shell.scope.has_unknown_arguments = true;
  for (const auto& [name, body] : std::map(shell.functions)) {
    if (shell.called.contains(name)) continue;
    shell.scope.variables.open(Block::subshell);
    Interpreter(shell, {}, 0, /*is_as_written=*/true).call(name, {});
    shell.scope.variables.close();
  }
  return std::move(shell.commands);
}

}  // namespace headroom::setup
