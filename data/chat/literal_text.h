// A message is text. Where it spells a token that gives a conversation its structure, such as <|im_end|>, that spelling
// must not end the turn or open another.
#pragma once

#include "data/jinja/value.h"
#include "data/tokenizer/tokenizer.h"

namespace headroom {

class LiteralText {
 public:
  LiteralText() = default;
  // The structure's tokens are the special ones, and those in `rendered`, which is a plain conversation in the
  // template. Tags that belong within a message, such as <think>, are not among them.
  LiteralText(const Tokenizer& tokenizer, std::string_view rendered);

  // Puts kLiteralMark into each such spelling, in every text within the value.
  jinja::Value protect(const jinja::Value& value) const;

 private:
  bool spells_token(const jinja::Value& value) const;

  AddedTokens structure_;
};

}  // namespace headroom
