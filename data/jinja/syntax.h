#pragma once

#include <string>
#include <vector>

#include "data/jinja/value.h"

namespace headroom::jinja {

struct Node {
  // Beside each, its children. Arguments come last.
  enum class Type : uint8_t {
    constant,    // none; `value`
    string,      // none; `text`
    variable,    // none
    list,        // items
    tuple,       // items
    dict,        // key, value, key, value...
    attribute,   // owner
    item,        // owner, key
    slice,       // owner, start, stop, step
    call,        // callee
    filter,      // input
    test,        // input
    negation,    // operand
    both,        // left, right
    either,      // left, right
    operation,   // left, right; `text` is the operator
    choice,      // condition, if true, if false
    block,       // statements
    output,      // expression
    branches,    // condition, block, condition, block...
    loop,        // targets, items, condition, block, block for no items
    assignment,  // targets, expression or block
    macro,       // block, then each parameter's default, with the parameter as its `keyword`
    generation,  // block
    leave_loop,
    next_item,
  };

  Type type = Type::constant;
  int line = 0;
  std::string text;
  std::vector<Node> children;
  Value value;
  std::string keyword;  // A named argument has one.
  int depth = 0;
};

// A block. Throws InputError, which names the line, for what is not Jinja or is outside the subset.
Node parse(std::string_view source, const std::string& origin);

}  // namespace headroom::jinja
