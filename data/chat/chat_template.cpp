#include "data/chat/chat_template.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "data/unicode.h"
#include "support/errors.h"
#include "support/units.h"

namespace headroom {
namespace {

// Its words are Stanford Alpaca's prompt (tatsu-lab/stanford_alpaca), which models tuned on such data expect.
constexpr std::string_view kAlpaca = R"({% if messages[0].role != 'system' %}
{{ 'Below is an instruction that describes a task' -}}
{{ ', paired with an input that provides further context' if messages[0].input -}}
{{ '. Write a response that appropriately completes the request.\n\n' -}}
{% endif %}
{% for message in messages %}
{% if message.role == 'assistant' %}
{{ '### Response:\n' + message.content + eos_token + ('' if loop.last and not add_generation_prompt else '\n\n') -}}
{% elif message.role == 'user' %}
{{ '### Instruction:\n' + message.content + '\n\n' -}}
{{ '### Input:\n' + message.input + '\n\n' if message.input -}}
{% else %}
{{ message.content + '\n\n' -}}
{% endif %}
{% endfor %}
{{ '### Response:\n' if add_generation_prompt }})";

// Tools, calls and reasoning are written with the tags that Hermes and Qwen use, which servers already parse.
constexpr std::string_view kTurnsWithTools = R"({% if tools %}
{{ header('system') + 'You can call these tools. Write each call as JSON between <tool_call> and </tool_call>.\n<tools>\n' -}}
{% for tool in tools %}{{ (tool | tojson) + '\n' }}{% endfor %}
{{ '</tools>' + end -}}
{% endif %}
{% if documents %}
{{ header('system') + '<documents>\n' + (documents | tojson) + '\n</documents>' + end -}}
{% endif %}
{% for message in messages %}
{{ header(message.role) -}}
{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' if message.reasoning_content -}}
{{ message.content or '' -}}
{% for call in message.tool_calls or [] %}
{% set function = call.function or call %}
{{ '\n' if message.content or not loop.first -}}
{{ '<tool_call>\n{"name": ' + (function.name | tojson) + ', "arguments": ' -}}
{{ function.arguments if function.arguments is string else (function.arguments or {}) | tojson -}}
{{ '}\n</tool_call>' -}}
{% endfor %}
{{ end -}}
{% endfor %}
)";

// A format in which every message is a header, its content and an end; each is a Jinja expression.
struct TurnFormat {
  std::string_view name;
  std::string_view header;
  std::string_view content;
  std::string_view end;
  const char* end_token;  // The tokenizer must have this token, if one is given.
};

constexpr std::array kTurnFormats = {
    TurnFormat{"chatml", R"('<|im_start|>' + role + '\n')", "message.content", R"('<|im_end|>\n')", "<|im_end|>"},
    TurnFormat{"llama3", R"('<|start_header_id|>' + role + '<|end_header_id|>\n\n')", "message.content | trim",
               "'<|eot_id|>'", "<|eot_id|>"},
    TurnFormat{"zephyr", R"('<|' + role + '|>\n')", "message.content", R"(eos_token + '\n')", nullptr}};

std::string built_in_text(std::string_view name) {
  if (name == "alpaca") return std::string(kAlpaca);
  const TurnFormat& format = *std::ranges::find(kTurnFormats, name.substr(0, name.find('-')), &TurnFormat::name);
  const std::string turns =
      name.ends_with("-tools")
          ? fmt::format("{{% set end = {} %}}\n{}", format.end, kTurnsWithTools)
          : fmt::format("{{% for message in messages %}}{{{{ header(message.role) + {} + {} }}}}{{% endfor %}}\n",
                        format.content, format.end);
  return fmt::format(
      "{{% macro header(role) %}}{{{{ {} }}}}{{% endmacro %}}\n{}{{{{ header('assistant') if add_generation_prompt "
      "}}}}",
      format.header, turns);
}

bool is_built_in(std::string_view choice) { return std::ranges::count(kBuiltInTemplates, choice) > 0; }

ChatTemplate read_jinja_file(const fs::path& path) {
  std::error_code unknown;
  if (const uintmax_t bytes = fs::file_size(path, unknown); !unknown && bytes > kMiB)
    throw InputError(fmt::format("{}: too large for a chat template", path.string()));
  std::string text = read_text_file(path);
  if (!strip_front(text, [](int32_t point) { return point >= 0; }).empty())
    throw InputError(fmt::format("{}: the text is not UTF-8; save it as UTF-8", path.string()));
  return {std::move(text), path.string()};
}

std::optional<ChatTemplate> read_json_template(const fs::path& path) {
  const Json json = read_json_if_present(path);
  const JsonFields fields(json, path.string());
  if (!fields.has("chat_template")) return std::nullopt;
  ChatTemplate chat{.origin = path.string() + ": \"chat_template\""};
  if (!fields.at("chat_template").is_array()) {
    chat.text = fields.text("chat_template");
    return chat;
  }
  for (const JsonFields& named : fields.objects("chat_template")) {
    (named.text("name") == "default" ? chat.text : chat.others[named.text("name")]) = named.text("template");
  }
  if (chat.text.empty()) fields.reject("chat_template", "has none named \"default\"; give one with --chat-template");
  return chat;
}

void write_json(const fs::path& path, const Json& json) { write_file_atomically(path, json.dump(2) + "\n"); }

// Leaves a file that is not there alone.
void set_in_json_file(const fs::path& path, const char* key, const std::string& value) {
  Json config = read_json_if_present(path);
  if (!config.is_object() || config.empty() || config[key] == value) return;
  config[key] = value;
  write_json(path, config);
}

Json generation_config(const fs::path& model_folder) {
  const bool has_own = fs::exists(model_folder / "generation_config.json");
  const fs::path path = model_folder / (has_own ? "generation_config.json" : "config.json");
  const Json source = read_json_if_present(path);
  const JsonFields fields(source, path.string());
  Json config = has_own ? source : Json::object();
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (fields.has(key)) config[key] = source[key];
  }
  config.erase("_from_model_config");  // It would let config.json's stop id win.
  return config;
}

}  // namespace

void check_template_choice(const std::string& choice) {
  std::error_code ignored;
  if (choice.empty() || is_built_in(choice) || fs::exists(choice, ignored)) return;
  const std::vector<std::string> names(kBuiltInTemplates.begin(), kBuiltInTemplates.end());
  throw InputError(fmt::format("--chat-template: '{}' is not a file, nor one of {}{}",
                               escape_unprintable(choice.substr(0, 200)), join(names, ", "),
                               suggestion(choice, names)));
}

ChatTemplate chosen_template(const std::string& choice, const ModelTokenizer& model) {
  if (is_built_in(choice)) {
    // Text starts as it did in pre-training: with a start token only where the tokenizer adds one.
    const bool has_start = !model.tokenizer->start_ids().empty() && model.named_tokens.contains("bos_token");
    return {(has_start ? "{{ bos_token -}}\n" : "") + built_in_text(choice), "the " + choice + " template",
            choice == "alpaca"};
  }
  if (fs::path(choice).extension() != ".json") return read_jinja_file(choice);
  if (const std::optional<ChatTemplate> chat = read_json_template(choice)) return *chat;
  throw InputError(fmt::format("{}: \"chat_template\" is missing", choice));
}

std::optional<ChatTemplate> models_own_template(const fs::path& folder) {
  std::optional<ChatTemplate> chat = fs::exists(folder / "chat_template.jinja")
                                         ? read_jinja_file(folder / "chat_template.jinja")
                                         : read_json_template(folder / "tokenizer_config.json");
  if (!chat) chat = read_json_template(folder / "chat_template.json");
  std::error_code absent;
  for (const fs::path& file : fs::directory_iterator(folder / "additional_chat_templates", absent)) {
    if (chat && file.extension() == ".jinja") chat->others[file.stem()] = read_jinja_file(file).text;
  }
  return chat;
}

std::string template_with_tools_for(const ModelTokenizer& model) {
  const auto suits = [&model](const TurnFormat& format) {
    return format.end_token == nullptr || model.tokenizer->id_of(format.end_token);
  };
  return std::string(std::ranges::find_if(kTurnFormats, suits)->name) + "-tools";
}

std::vector<TokenId> stop_ids_of(const fs::path& model_folder) {
  const Json stops = generation_config(model_folder).value("eos_token_id", Json());
  std::vector<TokenId> ids;
  for (const Json& id : stops.is_array() ? stops : Json::array({stops})) {
    if (id.is_number_unsigned() && id <= kLargestTokenId) ids.push_back(id.get<TokenId>());
  }
  return ids;
}

void write_chat_template(const ChatTemplate& chat, const fs::path& output_folder) {
  if (!chat.others.empty()) {
    // As a list in the tokenizer's config they need no subfolder, and every version of transformers reads them.
    Json config = read_json_if_present(output_folder / "tokenizer_config.json");
    Json& list = config["chat_template"] = Json::array();
    list.push_back({{"name", "default"}, {"template", chat.text}});
    for (const auto& [name, text] : chat.others) list.push_back({{"name", name}, {"template", text}});
    write_json(output_folder / "tokenizer_config.json", config);
    for (const char* name : {"chat_template.jinja", "chat_template.json"}) fs::remove(output_folder / name);
    return;
  }
  write_file_atomically(output_folder / "chat_template.jinja", chat.text);
  // Older transformers, and some servers, read only these.
  for (const char* name : {"tokenizer_config.json", "chat_template.json"})
    set_in_json_file(output_folder / name, "chat_template", chat.text);
}

void write_stop_ids(const ChatTemplate& chat, const std::vector<TokenId>& stop_ids, const ModelTokenizer& model,
                    const fs::path& output_folder) {
  // A template that writes `eos_token` would change with it.
  if (std::ranges::count(stop_ids, model.end_id) == 0 && !contains(chat.text, "eos_token")) {
    for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"})
      set_in_json_file(output_folder / name, "eos_token", model.tokenizer->decode(stop_ids.front()));
  }
  Json config = generation_config(model.folder);
  Json& stops = config["eos_token_id"];
  if (!stops.is_array()) stops = stops.is_null() ? Json::array() : Json::array({stops});
  for (const TokenId id : stop_ids) {
    if (std::ranges::count(stops.get_ref<Json::array_t&>(), Json(id)) == 0) stops.push_back(id);
  }
  write_json(output_folder / "generation_config.json", config);
}

}  // namespace headroom
