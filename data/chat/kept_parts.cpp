#include "data/chat/kept_parts.h"

#include <fmt/format.h>

#include <algorithm>

#include "data/chat/tool_calls.h"
#include "data/unicode.h"
#include "support/names.h"

namespace headroom {
namespace {

constexpr std::string_view kThoughtStart = "<think>";
constexpr std::string_view kThoughtEnd = "</think>";

// Digits survive a template's changes of case, its escaping and its trimming.
std::string tag_of(size_t part) { return fmt::format("7304918{:05}2651", part); }

std::string_view text_at(const jinja::Value& dict, std::string_view key) {
  const jinja::Value* const value = dict.kind() == jinja::Kind::dict ? dict.find(key) : nullptr;
  return value != nullptr && value->is_text() ? std::string_view(value->text()) : std::string_view();
}

}  // namespace

TaggedParts::TaggedParts(const Conversation& conversation, std::string_view rendered) : tagged_(conversation) {
  size_t index = 0;
  for (const size_t answer : conversation.answers) {
    for (; index <= answer; ++index) tag_message(index, answer, rendered);
  }
  if (conversation.tools.is_list())
    tagged_.tools = with_tagged_names(conversation.tools, conversation.answers.front(), "the record's tools");
  for (auto& [name, value] : tagged_.variables) {
    if (name == "documents" && value.is_list())
      value = with_tagged_names(value, conversation.answers.front(), "the record's documents");
  }
}

std::string TaggedParts::new_tag(size_t answer, std::string name) {
  parts_.push_back({answer, std::move(name)});
  return tag_of(parts_.size() - 1);
}

jinja::Value TaggedParts::with_tagged_names(const jinja::Value& list, size_t answer, const std::string& name) {
  jinja::List items = list.list();
  for (jinja::Value& item : items) {
    const char* const key = text_at(function_of(item), "name").empty() ? "text" : "name";
    if (const std::string_view text = text_at(function_of(item), key); !text.empty())
      item = with_function_entry(item, key, jinja::Value::of_text(std::string(text) + new_tag(answer, name)));
  }
  return jinja::Value::of_list(std::move(items));
}

void TaggedParts::tag_message(size_t index, size_t answer, std::string_view rendered) {
  const jinja::Value original = tagged_.messages[index];
  jinja::Value& message = tagged_.messages[index];
  const auto part_named = [index](const char* part) { return fmt::format("the {} of message {}", part, index + 1); };
  const jinja::Value* const calls = original.find("tool_calls");
  const bool has_calls = calls != nullptr && calls->is_true();
  if (has_calls)
    message = with_entry(message, "tool_calls", with_tagged_names(*calls, answer, part_named("tool calls")));

  // An earlier answer's reasoning is no part of a prompt, and templates rightly leave it out.
  if (index == answer && !trim(text_at(original, "reasoning_content")).empty()) {
    const std::string tag = new_tag(answer, part_named("reasoning"));
    for (const char* key : {"reasoning_content", "thinking", "reasoning"}) {
      if (const std::string_view text = text_at(original, key); !text.empty())
        message = with_entry(message, key, jinja::Value::of_text(std::string(text) + tag));
    }
  }

  const std::string_view content = text_at(original, "content");
  const size_t thought_end = text_at(original, "role") == "assistant" ? content.find(kThoughtEnd) : std::string::npos;
  const bool has_thought = thought_end != std::string::npos;
  const std::string_view said =
      trim(has_thought ? content.substr(content.rfind(kThoughtEnd) + kThoughtEnd.size()) : content);
  const bool tags_text = !said.empty() && (has_calls || find_text(rendered, said) == std::string::npos);
  const std::string_view thought = has_thought ? trim(content.substr(0, thought_end)) : "";
  const bool tags_thought = index == answer && !thought.empty() && thought != kThoughtStart;
  if (!tags_text && !tags_thought) return;
  std::string tagged(content);
  if (tags_thought) tagged.insert(thought_end, new_tag(answer, part_named("reasoning")));
  if (tags_text) tagged += new_tag(answer, part_named("text"));
  message = with_entry(message, "content", jinja::Value::of_text(std::move(tagged)));
}

std::optional<std::string> TaggedParts::first_missing(size_t answer, std::string_view tagged_rendering) const {
  for (size_t part = 0; part < parts_.size(); ++part) {
    if (parts_[part].answer == answer && find_text(tagged_rendering, tag_of(part)) == std::string::npos)
      return parts_[part].name;
  }
  return std::nullopt;
}

}  // namespace headroom
