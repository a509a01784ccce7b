#include "data/jinja/syntax.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "data/jinja/lexer.h"
#include "data/unicode.h"
#include "support/errors.h"
#include "support/names.h"

namespace headroom::jinja {
namespace {

using Type = Node::Type;

constexpr int kDeepestNesting = 64;  // It counts brackets and statements.
constexpr int kDeepestTree = 256;    // Each term of a long sum counts too.

// From the loosest to the tightest, all below the comparisons.
constexpr auto kOperatorLevels = spellings("+ -", "~", "* / // %");

class Parser {
 public:
  Parser(std::string_view source, const std::string& origin)
      : tokens_(split_into_tokens(source, origin)), origin_(origin) {}

  // Up to one of the statements in `enders`, whose name comes next; or with none, to the end.
  Node block(std::string_view enders) {
    const Nested nested(*this);
    Node node = make(Type::block, "");
    while (!take_if(Token::Type::end)) {
      if (peek().type == Token::Type::text) {
        adopt(node, make(Type::output, "", make(Type::string, take().text)));
      } else if (take_if(Token::Type::open_output)) {
        adopt(node, make(Type::output, "", expression()));
        close();
      } else {
        take();
        if (is_next(enders)) return node;
        adopt(node, statement());
        close();
      }
    }
    if (!enders.empty()) fail(fmt::format("'{}' is missing", enders.substr(enders.rfind(' ') + 1)));
    return node;
  }

 private:
  struct Nested {
    explicit Nested(Parser& parser) : nesting(parser.nesting_) {
      if (++nesting > kDeepestNesting) parser.fail("nested too deeply");
    }
    Nested(const Nested&) = delete;
    Nested& operator=(const Nested&) = delete;
    ~Nested() { --nesting; }

    int& nesting;
  };

  [[noreturn]] void fail(std::string_view cause) const {
    throw InputError(fmt::format("{}:{}: {}", origin_, peek().line, cause));
  }

  [[noreturn]] void fail_here() const {
    fail(fmt::format("'{}' is not supported here", escape_unprintable(peek().text)));
  }

  const Token& peek(size_t ahead = 0) const { return tokens_[std::min(position_ + ahead, tokens_.size() - 1)]; }
  const Token& take() { return tokens_[std::min(position_++, tokens_.size() - 1)]; }

  bool is_next(std::string_view spaced_words, size_t ahead = 0) const {
    const Token& token = peek(ahead);
    return (token.type == Token::Type::name || token.type == Token::Type::symbol) && is_among(token.text, spaced_words);
  }

  bool take_if(std::string_view word) { return is_next(word) && ++position_ > 0; }
  bool take_if(Token::Type type) { return peek().type == type && ++position_ > 0; }

  void expect(std::string_view word) {
    if (!take_if(word)) fail_here();
  }

  void close() {
    if (!take_if(Token::Type::close)) fail_here();
  }

  std::string name() {
    if (peek().type != Token::Type::name) fail_here();
    return take().text;
  }

  void adopt(Node& parent, Node child) const {
    parent.depth = std::max(parent.depth, child.depth + 1);
    if (parent.depth > kDeepestTree) fail("nested too deeply");
    parent.children.push_back(std::move(child));
  }

  template <typename... Children>
  Node make(Type type, std::string text, Children... children) const {
    Node node{.type = type, .line = peek().line, .text = std::move(text)};
    (adopt(node, std::move(children)), ...);
    return node;
  }

  Node constant(Value value) const { return {.line = peek().line, .value = std::move(value)}; }

  Node body(std::string_view enders) {
    close();
    return block(enders);
  }

  // A body whose text is kept or marked, which `break` cannot leave.
  Node enclosed_body(std::string_view ender) {
    const int loops = std::exchange(loops_, 0);
    ++scopes_;
    Node node = body(ender);
    --scopes_;
    loops_ = loops;
    take();
    return node;
  }

  Node statement() {
    if (take_if("if")) return branches();
    if (take_if("for")) return loop();
    if (take_if("set")) return assignment();
    if (scopes_ == 0 && take_if("macro")) return macro();
    if (take_if("generation")) return make(Type::generation, "", enclosed_body("endgeneration"));
    if (loops_ > 0 && take_if("break")) return make(Type::leave_loop, "");
    if (loops_ > 0 && take_if("continue")) return make(Type::next_item, "");
    fail_here();
  }

  Node branches() {
    Node node = make(Type::branches, "");
    do {
      adopt(node, disjunction());
      adopt(node, body("elif else endif"));
    } while (take_if("elif"));
    if (take_if("else")) {
      adopt(node, constant(Value::of_flag(true)));
      adopt(node, body("endif"));
    }
    take();
    return node;
  }

  Node targets() {
    const bool has_brackets = take_if("(");
    Node first = make(Type::variable, name());
    if (!is_next(",") && !has_brackets) return first;
    Node tuple = make(Type::tuple, "", std::move(first));
    expect(",");
    do {
      adopt(tuple, make(Type::variable, name()));
    } while (take_if(","));
    if (has_brackets) expect(")");
    return tuple;
  }

  Node loop() {
    Node node = make(Type::loop, "", targets());
    expect("in");
    adopt(node, disjunction());
    adopt(node, take_if("if") ? expression() : constant(Value::of_flag(true)));
    ++scopes_;
    ++loops_;
    adopt(node, body("else endfor"));
    --loops_;
    adopt(node, take_if("else") ? body("endfor") : make(Type::block, ""));
    --scopes_;
    take();
    return node;
  }

  Node assignment() {
    Node target = targets();
    if (target.type == Type::variable && take_if(".")) target = make(Type::attribute, name(), std::move(target));
    Node node = make(Type::assignment, "", std::move(target));
    adopt(node, take_if("=") ? expression() : enclosed_body("endset"));
    return node;
  }

  Node macro() {
    Node node = make(Type::macro, name());
    std::vector<Node> defaults;
    expect("(");
    for_each_until(")", [&] {
      std::string parameter = name();
      defaults.push_back(take_if("=") ? expression() : constant({}));
      defaults.back().keyword = std::move(parameter);
    });
    adopt(node, enclosed_body("endmacro"));
    for (Node& fallback : defaults) adopt(node, std::move(fallback));
    return node;
  }

  template <typename Read>
  void for_each_until(std::string_view closing, Read read) {
    while (!take_if(closing)) {
      read();
      if (!is_next(closing)) expect(",");
    }
  }

  Node expression() {
    const Nested nested(*this);
    Node node = disjunction();
    while (take_if("if")) {
      Node choice = make(Type::choice, "", disjunction(), std::move(node));
      adopt(choice, take_if("else") ? expression() : constant({}));
      node = std::move(choice);
    }
    return node;
  }

  Node disjunction() {
    Node node = conjunction();
    while (take_if("or")) node = make(Type::either, "", std::move(node), conjunction());
    return node;
  }

  Node conjunction() {
    Node node = comparison();
    while (take_if("and")) node = make(Type::both, "", std::move(node), comparison());
    return node;
  }

  Node comparison() {
    if (take_if("not")) {
      const Nested nested(*this);
      return make(Type::negation, "", comparison());
    }
    Node node = operations(0);
    const bool is_negated = is_next("in", 1) && take_if("not");
    if (!is_next("== != < <= > >= in")) return node;
    const std::string symbol = take().text;
    node = make(Type::test, symbol, std::move(node), operations(0));
    if (is_negated) return make(Type::negation, "", std::move(node));
    return node;
  }

  Node operations(size_t level) {
    if (level == kOperatorLevels.size()) return with_filters(signed_term());
    Node node = operations(level + 1);
    while (is_next(kOperatorLevels.at(level))) {
      const std::string symbol = take().text;
      node = make(Type::operation, symbol, std::move(node), operations(level + 1));
    }
    return node;
  }

  Node signed_term() {
    if (!is_next("- +")) return with_suffixes(primary());
    const Nested nested(*this);
    const std::string symbol = take().text;
    return make(Type::operation, symbol, constant(Value::of_integer(0)), signed_term());
  }

  Node with_arguments(Node node) {
    for_each_until(")", [&] {
      std::string keyword = is_next("=", 1) ? name() : "";
      if (!keyword.empty()) take();
      adopt(node, expression());
      node.children.back().keyword = std::move(keyword);
    });
    return node;
  }

  Node with_filters(Node node) {
    while (is_next("| is")) {
      const bool is_test = take().text == "is";
      const bool is_negated = is_test && take_if("not");
      node = make(is_test ? Type::test : Type::filter, name(), std::move(node));
      const bool is_word = peek().type >= Token::Type::name && peek().type <= Token::Type::number;
      if (take_if("(")) {
        node = with_arguments(std::move(node));
      } else if (is_test && (is_word || is_next("[ {")) && !is_next("else or and")) {
        adopt(node, with_suffixes(primary()));
      }
      if (is_negated) node = make(Type::negation, "", std::move(node));
    }
    return node;
  }

  Node with_suffixes(Node node) {
    while (is_next(". [ (")) {
      if (take_if("(")) {
        node = with_arguments(make(Type::call, "", std::move(node)));
      } else if (take_if("[")) {
        node = subscript(std::move(node));
      } else if (take(); peek().type == Token::Type::number) {
        node = make(Type::item, "", std::move(node), number());
      } else {
        node = make(Type::attribute, name(), std::move(node));
      }
    }
    return node;
  }

  Node subscript(Node owner) {
    const auto bound = [this] { return is_next(": ]") ? constant(Value::none()) : expression(); };
    Node node = make(Type::item, "", std::move(owner), is_next(":") ? bound() : expression());
    if (take_if(":")) {
      node.type = Type::slice;
      adopt(node, bound());
      adopt(node, take_if(":") ? bound() : constant(Value::none()));
    }
    expect("]");
    return node;
  }

  Node number() {
    const std::string_view digits = peek().text;
    const auto reads = [&digits](auto& into) {
      const auto [end, error] = std::from_chars(digits.begin(), digits.end(), into);
      return end == digits.end() && error == std::errc();
    };
    int64_t integer = 0;
    double real = 0;
    const bool is_real = digits.find_first_of(".e") != std::string_view::npos;
    if (!(is_real ? reads(real) : reads(integer))) fail_here();
    take();
    return constant(is_real ? Value::of_real(real) : Value::of_integer(integer));
  }

  Node primary() {
    if (peek().type == Token::Type::number) return number();
    if (peek().type == Token::Type::string) {
      Node node = make(Type::string, "");
      while (peek().type == Token::Type::string) node.text += take().text;
      return node;
    }
    if (is_next("true True false False")) return constant(Value::of_flag(is_among(take().text, "true True")));
    if (take_if("none None")) return constant(Value::none());
    if (!is_next("( [ {")) return make(Type::variable, name());

    const char bracket = take().text.front();
    Node node = make(bracket == '(' ? Type::tuple : bracket == '[' ? Type::list : Type::dict, "");
    bool has_comma = false;
    for_each_until(bracket == '('   ? ")"
                   : bracket == '[' ? "]"
                                    : "}",
                   [&] {
                     adopt(node, expression());
                     if (bracket == '{') {
                       expect(":");
                       adopt(node, expression());
                     }
                     has_comma = is_next(",");
                   });
    if (bracket == '(' && node.children.size() == 1 && !has_comma) return std::move(node.children.front());
    return node;
  }

  std::vector<Token> tokens_;
  const std::string& origin_;
  size_t position_ = 0;
  int nesting_ = 0;
  int loops_ = 0;
  int scopes_ = 0;  // Macros are supported only outside all scopes, where they need no closure.
};

}  // namespace

Node parse(std::string_view source, const std::string& origin) { return Parser(source, origin).block(""); }

}  // namespace headroom::jinja
