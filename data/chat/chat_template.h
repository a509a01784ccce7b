// Where a chat template comes from, and how a trained model carries it.
#pragma once

#include <optional>
#include <string>

#include "data/tokenizer/model_tokenizer.h"

namespace headroom {

inline constexpr auto kBuiltInTemplates =
    spellings("alpaca", "chatml", "llama3", "zephyr", "chatml-tools", "llama3-tools", "zephyr-tools");

struct ChatTemplate {
  std::string text;
  std::string origin;
  bool is_built_in_alpaca = false;
  std::map<std::string, std::string>
      others;  // The model's other templates, by name. `tool_use` serves records with tools.
};

// Throws unless `choice`, the value of --chat-template, is empty, a built-in name or a file.
void check_template_choice(const std::string& choice);
ChatTemplate chosen_template(const std::string& choice, const ModelTokenizer& model);
std::optional<ChatTemplate> models_own_template(const fs::path& folder);

// The name of the built-in template that keeps tools, their calls and reasoning, and suits this tokenizer.
std::string template_with_tools_for(const ModelTokenizer& model);

// The ids at which the model in this folder stops generating.
std::vector<TokenId> stop_ids_of(const fs::path& model_folder);

// Both write into a folder that has the tokenizer's files.
void write_chat_template(const ChatTemplate& chat, const fs::path& output_folder);
// The stop ids join those that the model had, and the first becomes the tokenizer's `eos_token`.
void write_stop_ids(const ChatTemplate& chat, const std::vector<TokenId>& stop_ids, const ModelTokenizer& model,
                    const fs::path& output_folder);

}  // namespace headroom
