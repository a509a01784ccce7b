// The records that hold a conversation: `messages`, ShareGPT's `conversations`, and Alpaca's parts.
#pragma once

#include <vector>

#include "data/jinja/value.h"
#include "support/json.h"

namespace headroom {

struct Conversation {
  jinja::List messages;  // each with "role" and "content", as apply_chat_template takes them
  jinja::Value tools = jinja::Value::none();
  jinja::Dict variables;        // the record's `documents` and `chat_template_kwargs`
  std::vector<size_t> answers;  // the messages to learn
  int64_t empty_answers = 0;    // These two are not among `answers`.
  int64_t masked_answers = 0;
};

jinja::Value to_value(const OrderedJson& json);

bool holds_conversation(const JsonFields& record);
bool is_alpaca(const JsonFields& record);

// `record_text` gives the order of keys, which a template can print. An Alpaca record's input follows its instruction
// after a blank line, or with `keeps_input_apart` is the message's "input".
Conversation read_conversation(const JsonFields& record, std::string_view record_text, bool keeps_input_apart);

// Spreadsheets and pandas save an answer such as 42 as a number.
std::string text_or_number(const JsonFields& record, std::string_view key);

}  // namespace headroom
