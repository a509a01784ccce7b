#include "data/record_encoder.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "support/errors.h"

namespace headroom {
namespace {

std::vector<int32_t> read_ids(const JsonFields& record, std::string_view key, int64_t vocabulary) {
  const Json& list = record.at(key);
  if (!list.is_array()) record.reject(key, "must be a list of token ids");
  std::vector<int32_t> ids;
  for (const Json& item : list) {
    const double id = item.is_number() ? item.get<double>() : -1;
    const bool is_token = id >= 0 && id < static_cast<double>(vocabulary) && id == std::floor(id);
    if (!is_token && (key != "labels" || id != kNoTarget)) {
      record.reject(key, fmt::format("has {} at position {}, but the model's ids run from 0 to {}", item.dump(),
                                     ids.size(), vocabulary - 1));
    }
    ids.push_back(static_cast<int32_t>(id));
  }
  return ids;
}

// Labels line up with the ids, as in transformers; targets are one place ahead.
Sample with_labels(std::vector<int32_t> ids, std::vector<int32_t> labels) {
  labels.push_back(kNoTarget);
  labels.erase(labels.begin());
  return {std::move(ids), std::move(labels)};
}

Sample read_tokenized(const JsonFields& record, int64_t vocabulary) {
  const std::vector<int32_t> ids = read_ids(record, "input_ids", vocabulary);
  const std::vector<int32_t> labels = record.has("labels") ? read_ids(record, "labels", vocabulary) : ids;
  const std::vector<int32_t> mask =
      record.has("attention_mask") ? read_ids(record, "attention_mask", 2) : std::vector<int32_t>(ids.size(), 1);
  if (labels.size() != ids.size()) record.reject("labels", "must be as long as \"input_ids\"");
  if (mask.size() != ids.size()) record.reject("attention_mask", "must be as long as \"input_ids\"");

  std::vector<int32_t> kept_ids;
  std::vector<int32_t> kept_labels;
  for (size_t index = 0; index < ids.size(); ++index) {
    if (mask[index] == 0) continue;
    kept_ids.push_back(ids[index]);
    kept_labels.push_back(labels[index]);
  }
  return with_labels(std::move(kept_ids), std::move(kept_labels));
}

Sample with_answers_as_targets(Tokenizer::Encoding chat) {
  if (chat.ids.empty()) return {};
  std::vector<int32_t> labels(chat.ids.size(), kNoTarget);
  for (size_t answer = 0; answer < chat.marks.size(); answer += 2) {
    for (size_t index = chat.marks[answer]; index < chat.marks[answer + 1]; ++index) labels[index] = chat.ids[index];
  }
  return with_labels(std::move(chat.ids), std::move(labels));
}

}  // namespace

RecordEncoder::RecordEncoder(int64_t vocabulary, std::string template_choice, std::time_t now,
                             std::function<fs::path()> find_model_folder)
    : vocabulary_(vocabulary),
      template_choice_(std::move(template_choice)),
      now_(now),
      find_model_folder_(std::move(find_model_folder)) {
  check_template_choice(template_choice_);
}

const ModelTokenizer& RecordEncoder::tokenizer() {
  return tokenizer_.get(
      [this] { return std::make_unique<ModelTokenizer>(load_tokenizer(find_model_folder_(), vocabulary_)); });
}

const ChatFormat& RecordEncoder::chat_format() {
  return chat_format_.get([this] {
    const ModelTokenizer& model = tokenizer();
    const Json config = read_json_if_present(model.folder / "tokenizer_config.json");
    const JsonFields fields(config, (model.folder / "tokenizer_config.json").string());
    if (fields.flag_or("sanitize_control_tokens", false)) fields.reject("sanitize_control_tokens", "is not supported");
    const std::optional<ChatTemplate> own = template_choice_.empty() ? models_own_template(model.folder) : std::nullopt;
    return std::make_unique<ChatFormat>(
        own ? *own : chosen_template(template_choice_.empty() ? "alpaca" : template_choice_, model), model, now_);
  });
}

Sample RecordEncoder::encode_conversation(const JsonFields& record, std::string_view record_text) {
  const ChatFormat& format = chat_format();
  const bool is_alpaca_format = format.source().is_built_in_alpaca;
  if (is_alpaca_format && template_choice_.empty() && !is_alpaca(record)) {
    throw InputError(fmt::format(
        "{}: a conversation needs a chat template, and this model has none; give --chat-template a file or one of {}",
        record.origin(), fmt::join(kBuiltInTemplates, ", ")));
  }
  const auto at_record = [&record](const std::exception& error) {
    return InputError(fmt::format("{}: {}", record.origin(), error.what()));
  };
  try {
    const Conversation conversation = read_conversation(record, record_text, is_alpaca_format);
    try {
      return with_answers_as_targets(format.encode(conversation));
    } catch (const InputError& error) {
      throw at_record(error);
    }
  } catch (const jinja::Failure& failure) {
    throw at_record(failure);
  }
}

EncodedRecord RecordEncoder::encode(const Record& raw, const std::string& file) {
  const Json json = parse_record(raw, file);
  const JsonFields record(json, fmt::format("{}:{}", file, raw.line));
  if (record.has("input_ids")) return {read_tokenized(record, vocabulary_)};
  // Data sets often have a rendered `text` beside its parts; the parts win, so that the prompt is masked.
  if (holds_conversation(record)) return {encode_conversation(record, raw.text)};
  if (!record.has("text")) {
    throw InputError(fmt::format(
        R"({}: a record needs "messages", or "conversations", or "instruction" and "output", or "text", or "input_ids")",
        record.origin()));
  }
  const std::string text = text_or_number(record, "text");
  if (trim(text).empty()) return {};
  return {{tokenizer().tokenizer->encode(text).ids}, true};
}

EncodedRecord RecordEncoder::encode_stretch(const std::string& text, bool is_first) {
  const Tokenizer& encoder = *tokenizer().tokenizer;
  if (is_first) return {{encoder.encode(text).ids}, true};
  // A line end stands in for what came before, so that the stretch gets no leading space of its own.
  auto [ids, marks] = encoder.encode("\n" + text, std::array{size_t{1}});
  ids.erase(ids.begin(), ids.begin() + static_cast<int64_t>(marks.front()));
  return {{std::move(ids)}, true};
}

}  // namespace headroom
