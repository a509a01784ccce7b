// YAML and JSON configs: accelerate's, DeepSpeed's, FSDP's, and the options of LLaMA-Factory, axolotl, TRL and Trainer.
#include <fmt/format.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "importers/readers/readers.h"
#include "support/errors.h"
#include "support/pasted_text.h"

namespace headroom::setup {
namespace {

// Anchors can make a small file stand for a huge one.
constexpr size_t kMostEntries = 20'000;
constexpr size_t kDeepestPath = 12;

// Blanks comments and trailing commas, keeping every offset, and notes the first of them.
std::string blank_json_extras(const Document& document, std::optional<std::pair<size_t, std::string>>& first) {
  std::string text = document.text;
  size_t last_comma = std::string::npos;
  const auto blank = [&](size_t begin, size_t end, const char* what) {
    if (!first || begin < first->first) first = {begin, what};
    std::replace_if(&text[begin], &text[end], [](char letter) { return letter != '\n'; }, ' ');
  };
  for (size_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = std::string_view(text).substr(at);
    if (rest.starts_with("//") || rest.starts_with('#'))
      blank(at, std::min(text.find('\n', at), text.size()), "a comment");
    if (rest.starts_with("/*")) blank(at, std::min(text.find("*/", at), text.size() - 2) + 2, "a comment");
    if (text[at] == '\t') text[at] = ' ';
    if (text[at] == ' ' || text[at] == '\n') continue;
    if ((text[at] == '}' || text[at] == ']') && last_comma != std::string::npos)
      blank(last_comma, last_comma + 1, "a trailing comma");
    last_comma = text[at] == ',' ? at : std::string::npos;
    if (text[at] != '"') continue;
    for (++at; at < text.size() && text[at] != '"'; ++at) at += text[at] == '\\' ? 1 : 0;
  }
  return text;
}

void check_json(const Document& document, const std::string& text) {
  try {
    parse_json(text, document.path.string());
  } catch (const InputError& error) {
    for (const auto& [line, offset] : lines_of(document)) {
      const std::string_view value = trim(line.substr(line.rfind(':') + 1));
      const bool is_placeholder = line.find("\":") != std::string_view::npos && !value.empty() &&
                                  (value[0] == '$' || value.starts_with("{{") ||
                                   (value.size() > 1 && std::isupper(static_cast<unsigned char>(value[0])) != 0 &&
                                    std::isupper(static_cast<unsigned char>(value[1])) != 0));
      if (is_placeholder)
        throw InputError(fmt::format("{}:{}: this is a template; put a value in place of {}", document.path.string(),
                                     document.line_at(offset), value.substr(0, value.find(','))));
    }
    throw;
  }
}

struct Entry {
  std::vector<std::string> path;
  Fact fact;
};

class Flattener {
 public:
  Flattener(const Document& document, Syntax syntax, std::string text)
      : document_(document), syntax_(syntax), text_(std::move(text)) {}

  std::vector<Entry> run() {
    try {
      const YAML::Node root = YAML::Load(text_);
      if (root.IsMap()) add_map(root, {});
    } catch (const YAML::Exception& error) {
      throw InputError(
          fmt::format("{}:{}: not valid YAML: {}", document_.path.string(), error.mark.line + 1, error.msg));
    }
    return std::move(entries_);
  }

 private:
  size_t offset_of(const YAML::Node& node) const {
    return std::min(static_cast<size_t>(std::max(0, node.Mark().pos)), text_.size());
  }

  // A YAML entry ends before the next line that is indented no further, and a flow or JSON one at its closing bracket.
  size_t end_of_block(size_t key, size_t value) const {
    if (value < text_.size() && (text_[value] == '{' || text_[value] == '[')) {
      int depth = 0;
      for (size_t at = value; at < text_.size(); ++at) {
        depth += text_[at] == '{' || text_[at] == '[' ? 1 : text_[at] == '}' || text_[at] == ']' ? -1 : 0;
        if (depth == 0) return at + 1;
      }
    }
    const size_t indent = key - (text_.rfind('\n', key) + 1);
    size_t end = std::min(text_.find('\n', key), text_.size());
    for (size_t line = end; line < text_.size(); line = std::min(text_.find('\n', line + 1), text_.size())) {
      const size_t first = text_.find_first_not_of(' ', line + 1);
      if (first == std::string::npos || text_[first] == '\n' || text_[first] == '#') continue;
      if (first - line - 1 <= indent && text_[first] != '-') break;
      end = std::min(text_.find('\n', first), text_.size());
    }
    return end;
  }

  Span span_of(const YAML::Node& key, const YAML::Node& value) const {
    const size_t after_colon = std::min(text_.find(':', offset_of(key)), text_.size() - 1) + 1;
    const size_t first = std::min(text_.find_first_not_of(" \n", after_colon), text_.size());
    if (value.IsNull()) {
      const size_t end = std::min(text_.find_first_of(",}#\n", after_colon), text_.size());
      return {after_colon, end};
    }
    if (!value.IsScalar())
      return {text_[first] == '{' || text_[first] == '[' ? first : after_colon, end_of_block(offset_of(key), first)};
    if (text_[first] == '"' || text_[first] == '\'')
      return {first, std::min(text_.find(text_[first], first + 1), text_.size() - 1) + 1};
    const bool is_as_written = text_.compare(first, value.Scalar().size(), value.Scalar()) == 0;
    return {first, is_as_written ? first + value.Scalar().size() : end_of_block(offset_of(key), first)};
  }

  void add_map(const YAML::Node& map, const std::vector<std::string>& parents) {
    for (const auto& item : map) {
      if (!item.first.IsScalar()) continue;
      if (entries_.size() > kMostEntries || parents.size() > kDeepestPath)
        throw InputError(fmt::format("{}: has more entries or levels than any config", document_.path.string()));
      std::vector<std::string> parts;
      if (item.second.IsScalar()) parts.emplace_back(trim(item.second.Scalar()));
      for (size_t index = 0; item.second.IsSequence() && index < item.second.size(); ++index)
        parts.emplace_back(trim(item.second[index].Scalar()));
      const Span span = span_of(item.first, item.second);
      Entry entry{parents, fact_at(document_, syntax_, item.first.Scalar(), join(parts, ","), span,
                                   {offset_of(item.first), span.end})};
      const bool lists_maps = item.second.IsSequence() && item.second.size() > 0 && item.second[0].IsMap();
      entry.fact.is_section = item.second.IsMap() || lists_maps;
      if (lists_maps) entry.fact.value.clear();
      entry.fact.is_known = !entry.fact.value.starts_with('$');
      entry.path.push_back(item.first.Scalar());
      entries_.push_back(entry);
      if (item.second.IsMap()) add_map(item.second, entry.path);
      for (size_t index = 0; lists_maps && index < item.second.size(); ++index) {
        std::vector<std::string> path = entry.path;
        path.push_back(std::to_string(index));
        if (item.second[index].IsMap()) add_map(item.second[index], path);
      }
    }
  }

  const Document& document_;
  Syntax syntax_;
  std::string text_;
  std::vector<Entry> entries_;
};

ConfigKind kind_of(const std::vector<Entry>& entries) {
  const auto has = [&entries](std::string_view keys, bool must_be_section = false) {
    return std::ranges::any_of(entries, [&](const Entry& entry) {
      return entry.path.size() == 1 && is_among(entry.path[0], keys) && (entry.fact.is_section || !must_be_section);
    });
  };
  if (has("distributed_type compute_environment num_processes")) return ConfigKind::accelerate;
  if (has("model_name_or_path base_model per_device_train_batch_size finetuning_type output_dir checkpointer "
          "tuner_type train_type dataset_name"))
    return ConfigKind::arguments;
  if (has("zero_optimization train_micro_batch_size_per_gpu train_batch_size") || has("fp16 bf16 bfloat16", true))
    return ConfigKind::deepspeed;
  if (has("model_type")) return ConfigKind::model;
  const bool is_fsdp =
      std::ranges::any_of(entries, [](const Entry& entry) { return entry.path[0].starts_with("fsdp_"); });
  return is_fsdp || has("transformer_layer_cls_to_wrap backward_prefetch") ? ConfigKind::fsdp : ConfigKind::unknown;
}

std::string key_of(ConfigKind kind, const Entry& entry) {
  const std::vector<std::string>& path = entry.path;
  if (kind == ConfigKind::deepspeed) return deepspeed_key(path);
  if (kind == ConfigKind::other) return "file." + join(path, ".");
  // A file's own notes and ms-swift's `fsdp` stand beside its `fsdp_config`.
  if (kind == ConfigKind::fsdp && path[0].starts_with('_')) return "file." + join(path, ".");
  if (kind == ConfigKind::fsdp) return path.back() == "fsdp" ? "arg.fsdp" : fsdp_key(path.back());
  if (kind == ConfigKind::accelerate) return "accelerate." + path.back();
  if (path.size() > 1 && path[0] == "deepspeed") return deepspeed_key({path.begin() + 1, path.end()});
  if (path.size() > 1 && path[0] == "fsdp_config") return fsdp_key(path.back());
  if (entry.fact.is_section && path[0] == "deepspeed") return "place.ds";
  if (path.size() == 2 && lowercase(path[0]) == "env") return "env." + path[1];
  return "option." + replace_all(join(path, "."), "-", "_");
}

bool holds_json(const Document& document) {
  return document.path.extension() == ".json" || trim(document.text).starts_with('{');
}

}  // namespace

// The older spellings that deepspeed/runtime/zero/config.py still takes.
std::string deepspeed_key(std::vector<std::string> path) {
  if (path[0] == "bfloat16") path[0] = "bf16";
  if (path.size() == 2 && path[0] == "zero_optimization") {
    if (is_among(path[1],
                 "prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters "
                 "max_reuse_distance gather_16bit_weights_on_model_save"))
      path[1] = "stage3_" + path[1];
    path[1] = replace_all(path[1], "gather_fp16_", "gather_16bit_");
  }
  return "ds." + join(path, ".");
}

std::string fsdp_key(const std::string& name) {
  return "accelerate." + (name.starts_with("fsdp_") ? name : "fsdp_" + name);
}

std::string indented_with_spaces(const Document& document) {
  return holds_json(document) ? document.text : with_tabs_as_levels(document.text);
}

ConfigKind read_config(const Document& document, ConfigKind kind, Facts& facts) {
  const bool is_json = holds_json(document);
  std::optional<std::pair<size_t, std::string>> extra;
  std::string text = is_json ? blank_json_extras(document, extra) : replace_all(document.text, "\t", " ");
  if (is_json) check_json(document, text);
  const Span top{is_json ? text.find('{') : text.size(), text.size()};
  const Syntax syntax = is_json ? Syntax::json : Syntax::yaml;
  const std::vector<Entry> entries = Flattener(document, syntax, std::move(text)).run();
  if (kind == ConfigKind::unknown) kind = kind_of(entries);
  if (kind == ConfigKind::unknown || kind == ConfigKind::model) return kind;

  std::set<std::string> seen;
  for (const Entry& entry : entries) {
    const std::string key = key_of(kind, entry);
    if (key.starts_with("option.")) {
      facts.add_option(key.substr(key.find('.') + 1), entry.fact);
    } else {
      facts.add(!entry.fact.is_section && entry.fact.value.empty() ? "empty." + key : key, entry.fact);
    }
    if (is_json && !seen.insert(join(entry.path, ".")).second) {
      facts.findings.push_back(
          {.code = "duplicate-key",
           .severity = Severity::warning,
           .message = fmt::format(
               "\"{}\" is given twice. Trainer silently takes this one, and DeepSpeed alone refuses the file.",
               entry.path.back()),
           .fix = "delete one of them",
           .origin = entry.fact.origin()});
    }
  }
  if (kind == ConfigKind::other) return kind;
  const char* const place = kind == ConfigKind::deepspeed   ? "place.ds"
                            : kind == ConfigKind::arguments ? "place.arg"
                            : kind == ConfigKind::fsdp      ? "place.fsdp"
                                                            : "place.accelerate";
  facts.add(place, fact_at(document, syntax, "", "", top, {}));
  if (extra) {
    facts.findings.push_back(
        {.code = "not-strict-json",
         .severity = Severity::warning,
         .message = fmt::format(
             "This file has {}. DeepSpeed alone reads that, but Trainer and accelerate stop with a JSONDecodeError.",
             extra->second),
         .fix = "remove comments and trailing commas",
         .origin = {document.path.string(), document.line_at(extra->first)}});
  }
  return kind;
}

std::string as_strict_json(const Document& document) {
  std::optional<std::pair<size_t, std::string>> extra;
  const Document blanked{.text = blank_json_extras(document, extra)};
  std::string text;
  for (const auto& [line, offset] : lines_of(blanked)) {
    if (!trim(line).empty()) text += std::string(line.substr(0, line.find_last_not_of(' ') + 1)) + "\n";
  }
  return text;
}

}  // namespace headroom::setup
