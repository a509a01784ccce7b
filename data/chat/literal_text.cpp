#include "data/chat/literal_text.h"

#include <algorithm>

#include "data/unicode.h"

namespace headroom {
namespace {

bool belongs_in_a_message(const std::string& token) {
  constexpr auto kWords = spellings("think", "thought", "reasoning", "tool_call", "tool_response");
  const std::string name = lowercase(token);
  return std::ranges::any_of(kWords, [&name](std::string_view word) { return contains(name, word); });
}

}  // namespace

LiteralText::LiteralText(const Tokenizer& tokenizer, std::string_view rendered) {
  for (const auto& [id, text] : tokenizer.added_tokens()) {
    if (strip_front(text, is_white_space).empty() || first_code_point(text).bytes == text.size()) continue;
    if ((tokenizer.is_special(id) || contains(rendered, text)) && !belongs_in_a_message(text))
      structure_.add({text, id});
  }
}

bool LiteralText::spells_token(const jinja::Value& value) const {
  if (value.is_text()) return structure_.find(value.text(), 0).has_value();
  if (value.is_list())
    return std::ranges::any_of(value.list(), [this](const auto& item) { return spells_token(item); });
  return value.kind() == jinja::Kind::dict && std::ranges::any_of(value.dict(), [this](const auto& entry) {
           return structure_.find(entry.first, 0) || spells_token(entry.second);
         });
}

jinja::Value LiteralText::protect(const jinja::Value& value) const {
  using jinja::Value;
  if (!spells_token(value)) return value;
  if (value.is_list()) {
    jinja::List items;
    for (const Value& item : value.list()) items.push_back(protect(item));
    return Value::of_list(std::move(items));
  }
  if (!value.is_text()) {
    jinja::Dict entries;
    for (const auto& [key, item] : value.dict())
      entries.emplace_back(protect(Value::of_text(key)).text(), protect(item));
    return Value::of_dict(std::move(entries));
  }
  const std::string_view text = value.text();
  std::string marked;
  size_t copied = 0;
  while (const auto match = structure_.find(text, copied)) {
    const size_t inside = match->start + first_code_point(text.substr(match->start)).bytes;
    marked.append(text, copied, inside - copied).append(kLiteralMark);
    copied = inside;
  }
  return Value::of_text(marked.append(text, copied));
}

}  // namespace headroom
