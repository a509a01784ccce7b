// Templates drop what they were not written for, and say nothing. To see what one keeps, each part of a conversation
// that it might drop gets a tag of its own, and the tags are looked for in what it renders.
#pragma once

#include <optional>

#include "data/chat/conversation.h"

namespace headroom {

class TaggedParts {
 public:
  // `rendered` is the whole conversation in the template. A prompt's text that stands there needs no tag.
  TaggedParts(const Conversation& conversation, std::string_view rendered);

  bool empty() const { return parts_.empty(); }
  const Conversation& conversation() const { return tagged_; }

  // Names the first part that this answer needs and that a rendering of the tagged conversation lacks. An answer needs
  // its own parts, and those of the prompt since the answer before.
  std::optional<std::string> first_missing(size_t answer, std::string_view tagged_rendering) const;

 private:
  struct Part {
    size_t answer;
    std::string name;
  };

  std::string new_tag(size_t answer, std::string name);
  jinja::Value with_tagged_names(const jinja::Value& list, size_t answer, const std::string& name);
  void tag_message(size_t index, size_t answer, std::string_view rendered);

  Conversation tagged_;
  std::vector<Part> parts_;
};

}  // namespace headroom
