#include "data/jinja/template.h"

#include <fmt/format.h>

#include <algorithm>

#include "data/jinja/builtins.h"
#include "data/unicode.h"
#include "support/errors.h"
#include "support/names.h"

namespace headroom::jinja {
namespace {

using Type = Node::Type;

constexpr size_t kLargestSourceBytes = size_t{1} << 20U;
constexpr int kDeepestCalls = 512;  // It counts the nodes being evaluated, through macros too.
// A rendering may do a fixed amount of work, and more for each byte of its variables. Work is counted in bytes made or
// read, and a step counts as kStepBytes.
constexpr size_t kStepBytes = 32;
constexpr size_t kFixedAllowanceBytes = size_t{64} << 20U;
constexpr size_t kAllowancePerByte = 256;

struct Scope {
  const Scope* outer = nullptr;
  Dict variables;
  const List* loop_items = nullptr;
  size_t loop_index = 0;
};

enum class Flow : uint8_t { onward, next_item, leave_loop };

class Renderer {
 public:
  Renderer(Dict variables, std::time_t now) : top_{.variables = std::move(variables)}, now_(now) {}

  Rendering run(const Node& root) {
    execute(root, top_);
    return std::move(out_);
  }

  int line() const { return line_; }

 private:
  struct Step {
    Step(Renderer& renderer, const Node& node) : depth(renderer.depth_) {
      renderer.line_ = node.line;
      spend(kStepBytes);
      if (++depth > kDeepestCalls) throw Failure("calls macros too deeply");
    }
    Step(const Step&) = delete;
    Step& operator=(const Step&) = delete;
    ~Step() { --depth; }

    int& depth;
  };

  Flow execute(const Node& node, Scope& scope) {
    const Step step(*this, node);
    const std::vector<Node>& parts = node.children;
    switch (node.type) {
      case Type::block:
        for (const Node& statement : parts) {
          if (const Flow flow = execute(statement, scope); flow != Flow::onward) return flow;
        }
        break;
      case Type::output:
        out_.text += to_text(evaluate(parts[0], scope));
        check_size(out_.text.size());
        break;
      case Type::branches:
        for (size_t index = 0; index < parts.size(); index += 2) {
          if (evaluate(parts[index], scope).is_true()) return execute(parts[index + 1], scope);
        }
        break;
      case Type::loop:
        return run_loop(node, scope);
      case Type::assignment:
        assign(parts[0], evaluate(parts[1], scope), scope);
        break;
      case Type::macro:
        macros_.push_back(&node);
        set_entry(scope.variables, node.text, Value::borrowing(node.text, Kind::function));
        break;
      case Type::generation:
        mark_generation(parts[0], scope);
        break;
      default:
        return node.type == Type::leave_loop ? Flow::leave_loop : Flow::next_item;
    }
    return Flow::onward;
  }

  void mark_generation(const Node& block, const Scope& scope) {
    if (!std::exchange(may_mark_, false))
      throw Failure("'generation' inside a macro, a 'set' or itself is not supported");
    Scope inner{&scope};
    out_.generation_bounds.push_back(out_.text.size());
    execute(block, inner);
    out_.generation_bounds.push_back(out_.text.size());
    may_mark_ = true;
  }

  Value capture(const Node& block, Scope inner) {
    std::string before = std::exchange(out_.text, {});
    const bool may_mark = std::exchange(may_mark_, false);
    execute(block, inner);
    may_mark_ = may_mark;
    return Value::of_text(std::exchange(out_.text, std::move(before)));
  }

  void assign(const Node& target, Value value, Scope& scope) {
    if (target.type == Type::variable) {
      set_entry(scope.variables, target.text, std::move(value));
    } else if (target.type == Type::attribute) {
      evaluate(target.children[0], scope).assign(target.text, std::move(value));
    } else {
      const Value items = items_of(value);
      if (items.list().size() != target.children.size()) throw Failure("unpacks the wrong number of values");
      for (size_t index = 0; index < target.children.size(); ++index)
        assign(target.children[index], items.list()[index], scope);
    }
  }

  Flow run_loop(const Node& node, const Scope& scope) {
    const Value all = items_of(evaluate(node.children[1], scope));
    // Jinja tests each item only when it comes to it, so a condition that the body can change would differ here.
    List items;
    for (const Value& item : all.list()) {
      Scope inner{&scope};
      if (node.children[2].type != Type::constant) assign(node.children[0], item, inner);
      reads_namespace_ = false;
      if (evaluate(node.children[2], inner).is_true()) items.push_back(item);
      if (reads_namespace_) return run_loop_lazily(node, all.list(), scope);
    }
    for (size_t index = 0; index < items.size(); ++index) {
      Scope inner{&scope, {}, &items, index};
      assign(node.children[0], items[index], inner);
      if (execute(node.children[3], inner) == Flow::leave_loop) break;
    }
    Scope inner{&scope};
    return items.empty() ? execute(node.children[4], inner) : Flow::onward;
  }

  // The later items are not known yet, so the `loop` variable is refused.
  Flow run_loop_lazily(const Node& node, const List& items, const Scope& scope) {
    const List unknown;
    bool has_run = false;
    for (const Value& item : items) {
      Scope inner{&scope, {}, &unknown};
      assign(node.children[0], item, inner);
      if (!evaluate(node.children[2], inner).is_true()) continue;
      has_run = true;
      if (execute(node.children[3], inner) == Flow::leave_loop) break;
    }
    Scope inner{&scope};
    return has_run ? Flow::onward : execute(node.children[4], inner);
  }

  static Value loop_attribute(const Scope& scope, std::string_view name) {
    const List& items = *scope.loop_items;
    if (items.empty()) throw Failure("'loop' is not supported where the loop's condition reads a namespace");
    const size_t index = scope.loop_index;
    const auto count = [](size_t number) { return Value::of_integer(static_cast<int64_t>(number)); };
    if (name == "index0" || name == "index") return count(index + (name == "index" ? 1 : 0));
    if (name == "revindex0" || name == "revindex") return count(items.size() - index - (name == "revindex" ? 0 : 1));
    if (name == "first") return Value::of_flag(index == 0);
    if (name == "last") return Value::of_flag(index + 1 == items.size());
    if (name == "length") return count(items.size());
    if (name == "previtem") return index > 0 ? items[index - 1] : Value();
    if (name == "nextitem") return index + 1 < items.size() ? items[index + 1] : Value();
    throw Failure(fmt::format("'loop.{}' is not supported", name));
  }

  Value look_up(const std::string& name, const Scope& innermost) {
    for (const Scope* scope = &innermost; scope != nullptr; scope = scope->outer) {
      spend(scope->variables.size() * (1 + (name.size() / kStepBytes)));
      if (scope->loop_items != nullptr && name == "loop") throw Failure("'loop' is supported only as 'loop.name'");
      for (const auto& [key, value] : scope->variables) {
        if (key != name) continue;
        reads_namespace_ |= value.kind() == Kind::name_space;
        return value;
      }
    }
    if (is_one_of(name, "varargs", "kwargs", "caller", "self"))
      throw Failure(fmt::format("'{}' is not supported", name));
    const bool is_global =
        is_one_of(name, "raise_exception", "strftime_now", "namespace", "dict", "range", "cycler", "joiner", "lipsum");
    return Value::borrowing(name, is_global ? Kind::function : Kind::undefined);
  }

  Value evaluate_attribute(const Node& node, const Scope& innermost) {
    const Node& owner = node.children[0];
    if (owner.type == Type::variable && owner.text == "loop") {
      for (const Scope* scope = &innermost; scope != nullptr; scope = scope->outer) {
        if (scope->loop_items != nullptr) return loop_attribute(*scope, node.text);
      }
    }
    return attribute_of(evaluate(owner, innermost), node.text);
  }

  Arguments arguments_of(const Node& node, const Scope& scope, size_t first = 1) {
    Arguments arguments;
    for (const Node& argument : std::span(node.children).subspan(first)) {
      if (argument.keyword.empty()) {
        arguments.positional.push_back(evaluate(argument, scope));
      } else {
        set_entry(arguments.named, argument.keyword, evaluate(argument, scope));
      }
    }
    line_ = node.line;
    return arguments;
  }

  Value call_macro(const Node& macro, const Arguments& arguments) {
    const auto defaults = std::span(macro.children).subspan(1);
    std::vector<std::string_view> names;
    for (const Node& fallback : defaults) names.emplace_back(fallback.keyword);
    List values(names.size());
    arguments.bind_into(names, values);
    Scope inner{&top_};
    for (size_t index = 0; index < names.size(); ++index) {
      spend(arguments.named.size());
      const bool is_given = index < arguments.positional.size() ||
                            std::ranges::count(arguments.named, names[index], &Dict::value_type::first) > 0;
      set_entry(inner.variables, defaults[index].keyword, is_given ? values[index] : evaluate(defaults[index], inner));
    }
    return capture(macro.children[0], std::move(inner));
  }

  Value format_now(const std::string& format) const {
    spend(format.size());
    std::tm parts{};
    localtime_r(&now_, &parts);
    std::array<char, 256> text{};
    const size_t bytes = std::strftime(text.data(), text.size(), format.c_str(), &parts);
    // Python's own treats these differently from C's.
    if (bytes == 0 || contains(format, "%f") || contains(lowercase(format), "%z"))
      throw Failure("this format of 'strftime_now' is not supported");
    return Value::of_text({text.data(), bytes});
  }

  Value call(const Node& node, const Scope& scope) {
    const Node& callee = node.children[0];
    if (callee.type == Type::attribute) {
      const Value owner = evaluate(callee.children[0], scope);
      return call_method(callee.text, owner, arguments_of(node, scope));
    }
    const Value function = evaluate(callee, scope);
    if (function.kind() != Kind::function) function.reject("a function");
    const std::string_view name = function.name();
    const Arguments arguments = arguments_of(node, scope);
    spend(macros_.size());
    for (const Node* macro : macros_) {
      if (macro->text.data() == name.data()) return call_macro(*macro, arguments);
    }
    if (name == "raise_exception") throw Failure("the template says: " + to_text(arguments.bind("message")[0]));
    if (name == "strftime_now") return format_now(arguments.bind("format")[0].text());
    if (name == "range") return range_of(arguments);
    if ((name == "namespace" || name == "dict") && arguments.positional.empty())
      return Value::of_dict(arguments.named, name == "dict" ? Kind::dict : Kind::name_space);
    throw Failure(fmt::format("this call of '{}' is not supported", name));
  }

  Value evaluate_operands(const Node& node, const Scope& scope) {
    List operands = arguments_of(node, scope, 0).positional;
    switch (node.type) {
      case Type::item:
        return item_of(operands[0], operands[1]);
      case Type::slice:
        return slice_of(operands[0], operands[1], operands[2], operands[3]);
      case Type::operation:
        return apply_operator(node.text, operands[0], operands[1]);
      case Type::dict: {
        Dict entries;
        for (size_t index = 0; index < operands.size(); index += 2)
          set_entry(entries, operands[index].text(), operands[index + 1]);
        return Value::of_dict(std::move(entries));
      }
      default:
        return Value::of_list(std::move(operands), node.type == Type::list ? Kind::list : Kind::tuple);
    }
  }

  Value evaluate(const Node& node, const Scope& scope) {
    const Step step(*this, node);
    const std::vector<Node>& parts = node.children;
    switch (node.type) {
      case Type::constant:
        return node.value;
      case Type::string:
        return Value::borrowing(node.text, Kind::text);
      case Type::variable:
        return look_up(node.text, scope);
      case Type::attribute:
        return evaluate_attribute(node, scope);
      case Type::call:
        return call(node, scope);
      case Type::filter:
      case Type::test: {
        const Value input = evaluate(parts[0], scope);
        const Arguments arguments = arguments_of(node, scope);
        return node.type == Type::filter ? apply_filter(node.text, input, arguments)
                                         : Value::of_flag(apply_test(node.text, input, arguments));
      }
      case Type::negation:
        return Value::of_flag(!evaluate(parts[0], scope).is_true());
      case Type::both:
      case Type::either: {
        const Value left = evaluate(parts[0], scope);
        return left.is_true() == (node.type == Type::either) ? left : evaluate(parts[1], scope);
      }
      case Type::choice:
        return evaluate(parts[evaluate(parts[0], scope).is_true() ? 1 : 2], scope);
      case Type::block:
        return capture(node, Scope{&scope});
      default:
        return evaluate_operands(node, scope);
    }
  }

  Scope top_;
  std::time_t now_;
  Rendering out_;
  std::vector<const Node*> macros_;
  int line_ = 1;
  int depth_ = 0;
  bool may_mark_ = true;
  bool reads_namespace_ = false;
};

}  // namespace

Template::Template(std::string_view source, std::string origin) : origin_(std::move(origin)) {
  if (source.size() > kLargestSourceBytes) throw InputError(fmt::format("{}: too large for a chat template", origin_));
  root_ = parse(source, origin_);
}

Rendering Template::render(Dict variables, std::time_t now) const {
  size_t input_bytes = 0;
  for (const auto& entry : variables) input_bytes += entry.second.weight_bytes();
  const Allowance allowance(kFixedAllowanceBytes + (kAllowancePerByte * input_bytes));
  Renderer renderer(std::move(variables), now);
  try {
    return renderer.run(root_);
  } catch (const Failure& failure) {
    constexpr size_t kLongestCause = 300;
    const std::string cause = escape_unprintable(std::string_view(failure.what()).substr(0, kLongestCause));
    throw InputError(fmt::format("{}:{}: {}", origin_, renderer.line(), cause));
  }
}

}  // namespace headroom::jinja
