#pragma once

#include <ctime>

#include "data/chat/chat_template.h"
#include "data/chat/conversation.h"
#include "data/chat/kept_parts.h"
#include "data/chat/literal_text.h"
#include "data/chat/tool_calls.h"
#include "data/jinja/template.h"

namespace headroom {

// Turns a conversation into the ids that apply_chat_template gives, and finds the answers among them. An answer runs
// from where generation would start through the token that ends its turn. Threads may share one.
class ChatFormat {
 public:
  // Refuses a template that it cannot run, or that does not end an answer with a token of its own.
  ChatFormat(ChatTemplate source, const ModelTokenizer& model, std::time_t now);

  // Gives one sample, or several where the template rewrites earlier turns, so that each answer follows the prompt that
  // it would really get. The marks are each answer's first token and the one after its last. It refuses a conversation
  // of which the template would drop a part.
  std::vector<Tokenizer::Encoding> encode(Conversation conversation) const;

  const ChatTemplate& source() const { return source_; }
  std::vector<TokenId> stop_ids() const;
  // Returns the ids of the whole conversation in one piece, and those of the prompt for its last `answer_messages`.
  std::pair<std::vector<TokenId>, std::vector<TokenId>> encode_whole(Conversation conversation,
                                                                     size_t answer_messages) const;

 private:
  // The conversation up to some message, and the answers that are learnt in it.
  struct Excerpt {
    size_t messages = 0;
    jinja::Rendering rendering;
    std::string tagged_text;
    std::vector<size_t> answers;
    // Each answer has one, or npos where the text does not start with its prompt.
    std::vector<size_t> prompt_bytes;
  };

  jinja::Rendering render_whole(Conversation& conversation) const;
  std::vector<Excerpt> divide(const Conversation& conversation, jinja::Rendering whole) const;
  std::vector<size_t> answer_bounds(const Conversation& conversation, const Excerpt& excerpt) const;
  [[noreturn]] void refuse_dropped(const std::string& part) const;
  jinja::Rendering render(const Conversation& conversation, size_t messages, bool asks_for_answer) const;
  void learn_stop_token(const std::string& text, std::string_view answer);
  void protect(Conversation& conversation) const;
  void learn_stop_token_of_calls(std::string_view after_call);
  size_t answer_start(const Conversation& conversation, size_t message, std::string_view text) const;
  size_t answer_end(const Conversation& conversation, size_t message, std::string_view text, size_t start) const;
  std::vector<size_t> marked_answers(const jinja::Rendering& rendering) const;
  [[noreturn]] void refuse(std::string_view cause) const;

  ChatTemplate source_;
  const ModelTokenizer& model_;
  jinja::Template template_;
  std::time_t now_;
  AddedTokens added_tokens_;
  AddedTokens stop_tokens_;
  std::vector<TokenId> stop_ids_;
  LiteralText literal_text_;
  ArgumentForms argument_forms_;
};

}  // namespace headroom
