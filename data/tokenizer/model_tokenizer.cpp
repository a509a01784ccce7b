#include "data/tokenizer/model_tokenizer.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "data/tokenizer/sentencepiece.h"
#include "data/unicode.h"
#include "support/errors.h"

namespace headroom {
namespace {

constexpr auto kTokenNames =
    spellings("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token");

using NamedTokens = std::map<std::string, std::string>;

Json metaspace(std::string_view scheme) {
  return {{"type", "Metaspace"}, {"replacement", kSpaceMark}, {"prepend_scheme", scheme}, {"split", false}};
}

Json replacement(std::string_view pattern, std::string_view content) {
  return {{"type", "Replace"}, {"pattern", Json::object({{"Regex", pattern}})}, {"content", content}};
}

void add_sentencepiece_steps(const SentencePieceModel& model, bool is_legacy, Json& file) {
  Json normalizers = Json::array();
  if (model.removes_extra_spaces) {
    normalizers.push_back(replacement(R"(\A +|(?<! ) ++\z)", ""));
    normalizers.push_back(replacement("  +", " "));
  }
  normalizers.push_back(replacement(" ", kSpaceMark));
  // Metaspace adds no space before one that is there already, where SentencePiece does.
  if (model.adds_leading_space && is_legacy)
    normalizers.push_back(replacement(fmt::format("\\A{}", kSpaceMark), fmt::format("{0}{0}", kSpaceMark)));
  file["normalizer"] = {{"type", "Sequence"}, {"normalizers", normalizers}};
  if (model.adds_leading_space) file["pre_tokenizer"] = metaspace(is_legacy ? "always" : "first");
}

// The tokenizer.json that says the same.
Json convert_sentencepiece(const fs::path& path, const JsonFields& config, bool is_llama_class, NamedTokens& named) {
  using Type = SentencePieceModel::Type;
  const SentencePieceModel model = read_sentencepiece_model(path);
  if (!model.is_byte_pair || model.maps_letters || model.ends_words_with_spaces || !model.marks_spaces) {
    throw InputError(fmt::format(
        "{}: {}, which is not supported; tokenize the data yourself and give JSON Lines of input_ids", path.string(),
        !model.is_byte_pair  ? "is not BPE"
        : model.maps_letters ? "has normalization rules"
                             : "marks spaces unlike Llama's"));
  }
  Json file = {{"added_tokens", Json::array()}};
  Json& bpe =
      file["model"] = {{"byte_fallback", model.falls_back_to_bytes}, {"fuse_unk", true}, {"merges", Json::array()}};
  for (size_t id = 0; id < model.pieces.size(); ++id) {
    const auto& [text, score, type] = model.pieces[id];
    bpe["vocab"][text] = id;
    if (type == Type::unknown) bpe["unk_token"] = named.emplace("unk_token", text).first->second;
    if (type == Type::control || type == Type::user_defined)
      file["added_tokens"].push_back({{"id", id}, {"content", text}, {"special", type == Type::control}});
  }
  const auto text_of = [&model](TokenId id) { return model.pieces[static_cast<size_t>(id)].text; };
  for (const auto& [left, right] : merges_of(model, is_llama_class))
    bpe["merges"].push_back(Json::array({text_of(left), text_of(right)}));
  add_sentencepiece_steps(model, config.flag_or("legacy", true), file);

  named.emplace("eos_token", model.end_piece);
  const std::string& start = named.emplace("bos_token", model.start_piece).first->second;
  if (config.flag_or("add_bos_token", false) && bpe["vocab"].contains(start)) {
    Json& processor = file["post_processor"] = {{"type", "TemplateProcessing"}};
    processor["single"][0]["SpecialToken"]["id"] = start;
    processor["special_tokens"][start]["ids"][0] = bpe["vocab"][start];
  }
  return file;
}

// LlamaTokenizer keeps only the vocabulary and the merges, and puts its own steps before them.
void use_llama_steps(const JsonFields& config, Json& file, NamedTokens& named) {
  const char* const scheme = config.flag_or("legacy", false) ? "always" : "first";
  file["normalizer"] = nullptr;
  file["pre_tokenizer"] = metaspace(config.flag_or("add_prefix_space", true) ? scheme : "never");
  file["model"].update({{"byte_fallback", true}, {"unk_token", nullptr}, {"ignore_merges", false}});
  named.insert({{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}});
}

void read_named_tokens(const JsonFields& file, bool overrides, NamedTokens& named) {
  for (const std::string_view name : kTokenNames) {
    if (!file.has(name) || (!overrides && named.contains(std::string(name)))) continue;
    const std::string text = file.at(name).is_object() ? file.object(name).text("content") : file.text(name);
    if (!text.empty()) named[std::string(name)] = text;
  }
}

// Beside those of tokenizer.json, tokens are added by the config, or by an older added_tokens.json, or by being named.
void add_tokens(const fs::path& folder, const JsonFields& config, const NamedTokens& named, const std::string& origin,
                Json& file) {
  const JsonFields fields(file, origin);
  std::map<std::string, Json> by_text;
  for (size_t index = 0; const JsonFields& token :
                         fields.has("added_tokens") ? fields.objects("added_tokens") : std::vector<JsonFields>())
    by_text[token.text("content")] = file["added_tokens"][index++];
  if (config.has("added_tokens_decoder")) {
    const JsonFields tokens = config.object("added_tokens_decoder");
    for (const auto& item : config.at("added_tokens_decoder").items()) {
      const std::string_view key = item.key();
      TokenId id = -1;
      if (std::from_chars(key.begin(), key.end(), id).ptr != key.end() || id < 0 || id > kLargestTokenId)
        tokens.reject(key, "is not a token id");
      Json& token = by_text[tokens.object(key).text("content")];
      const Json known_id = token.contains("id") ? token["id"] : Json(id);
      (token = item.value())["id"] = known_id;
    }
  } else {
    const Json older = read_json_if_present(folder / "added_tokens.json");
    const JsonFields ids(older, (folder / "added_tokens.json").string());
    for (const auto& item : older.items()) {
      by_text.emplace(item.key(), Json{{"id", ids.integer(item.key(), 0, kLargestTokenId)}, {"content", item.key()}});
    }
  }
  const Json& vocabulary = fields.object("model").at("vocab");
  for (const auto& [name, text] : named) {
    if (vocabulary.contains(text)) by_text.emplace(text, Json{{"id", vocabulary[text]}, {"content", text}});
    if (const auto token = by_text.find(text); token != by_text.end()) token->second["special"] = true;
  }
  file["added_tokens"] = Json::array();
  for (auto& entry : by_text) file["added_tokens"].push_back(std::move(entry.second));
}

TokenId find_end_id(const ModelTokenizer& loaded, const JsonFields& model_config) {
  if (const auto named = loaded.named_tokens.find("eos_token"); named != loaded.named_tokens.end()) {
    if (const std::optional<TokenId> id = loaded.tokenizer->id_of(named->second)) return *id;
    throw InputError(fmt::format("{}: its \"eos_token\", {}, is not in the tokenizer", loaded.folder.string(),
                                 escape_unprintable(named->second)));
  }
  if (model_config.has("eos_token_id") && !model_config.at("eos_token_id").is_array())
    return static_cast<TokenId>(model_config.integer("eos_token_id", 0, loaded.tokenizer->largest_id()));
  throw InputError(
      fmt::format("{}: no end-of-text token; set \"eos_token\" in tokenizer_config.json", loaded.folder.string()));
}

}  // namespace

Json read_json_if_present(const fs::path& path) { return fs::exists(path) ? read_json_file(path) : Json::object(); }

ModelTokenizer load_tokenizer(const fs::path& folder, int64_t embedding_rows) {
  const bool has_json = fs::exists(folder / "tokenizer.json");
  const fs::path path = folder / (has_json ? "tokenizer.json" : "tokenizer.model");
  if (!fs::exists(path)) {
    throw InputError(fmt::format("{}: missing, and text needs it or a tokenizer.model; data of input_ids does not",
                                 (folder / "tokenizer.json").string()));
  }
  const Json config_json = read_json_if_present(folder / "tokenizer_config.json");
  const Json model_json = read_json_if_present(folder / "config.json");
  const Json names_json = read_json_if_present(folder / "special_tokens_map.json");
  const JsonFields config(config_json, (folder / "tokenizer_config.json").string());
  const JsonFields model_config(model_json, (folder / "config.json").string());
  if (config.flag_or("split_special_tokens", false)) config.reject("split_special_tokens", "is not supported");

  ModelTokenizer loaded{folder};
  read_named_tokens(config, true, loaded.named_tokens);
  read_named_tokens({names_json, (folder / "special_tokens_map.json").string()}, !config.has("added_tokens_decoder"),
                    loaded.named_tokens);
  // AutoTokenizer overrules the class for Mistral, and for a tokenizer over bytes.
  const bool is_llama_class = is_among(config.text_or("tokenizer_class", ""), "LlamaTokenizer LlamaTokenizerFast") &&
                              model_config.text_or("model_type", "") != "mistral";
  Json file =
      has_json ? read_json_file(path) : convert_sentencepiece(path, config, is_llama_class, loaded.named_tokens);
  const JsonFields fields(file, path.string());
  fields.object("model");
  if (is_llama_class && !contains(file["pre_tokenizer"].dump(), "\"ByteLevel\""))
    use_llama_steps(config, file, loaded.named_tokens);
  add_tokens(folder, config, loaded.named_tokens, path.string(), file);
  loaded.tokenizer = std::make_unique<Tokenizer>(fields);

  if (const TokenId largest = loaded.tokenizer->largest_id(); largest >= embedding_rows) {
    throw InputError(fmt::format("{}: the tokenizer gives id {} ({}), but the model's embedding has only {} rows",
                                 path.string(), largest, escape_unprintable(loaded.tokenizer->decode(largest)),
                                 embedding_rows));
  }
  loaded.end_id = find_end_id(loaded, model_config);
  loaded.named_tokens.emplace("eos_token", loaded.tokenizer->decode(loaded.end_id));
  return loaded;
}

}  // namespace headroom
