// What only the training script shows. It is read as text, and never imported.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "importers/readers/python/values.h"
#include "importers/readers/readers.h"

namespace headroom::setup {
namespace {

constexpr std::string_view kBuilders = "TrainingArguments SFTConfig DPOConfig";
constexpr std::string_view kParsers =
    "parse_args_into_dataclasses parse_args_and_config parse_json_file parse_yaml_file";
// Whether a call runs is slow to work out, so it is asked only of these.
constexpr std::string_view kOtherCallees =
    "Accelerator HfDeepSpeedConfig zero.Init .from_pretrained prepare_model_for_kbit_training _checkpointing_enable "
    "_checkpointing_disable Trainer .save_pretrained .evaluate .predict .merge_and_unload";
constexpr std::string_view kDataChanges =
    ".map .filter .select .train_test_split .apply_chat_template tokenizer tokenizer.encode CompletionOnlyLM "
    "concatenate_datasets interleave_datasets";
// The user is asked for these TrainingArguments where the script sets options whose names cannot be read.
constexpr std::string_view kMemoryCriticalOptions =
    "per_device_train_batch_size gradient_accumulation_steps bf16 gradient_checkpointing deepspeed";

bool contains_any(std::string_view text, std::string_view parts) {
  return std::ranges::any_of(split(parts, ' '), [text](std::string_view part) { return contains(text, part); });
}

bool ends_with_any(std::string_view text, std::string_view endings) {
  return std::ranges::any_of(split(endings, ' '), [text](std::string_view ending) { return text.ends_with(ending); });
}

class ScriptReader {
 public:
  ScriptReader(const Document& document, Facts& facts)
      : document_(document), source_(document), values_(source_, facts), facts_(facts) {
    for (const Call& call : source_.calls()) {
      if (call.callee.ends_with(".train") && !contains(call.callee, "model")) training_ = &call;
    }
  }

  void read() {
    read_defaults();
    read_changes_to(names_given_by(fmt::format("{} parse_args parse_known_args", kParsers)));
    for (const Call& call : source_.calls()) {
      const bool is_of_data = call.callee.ends_with("load_dataset") || ends_with_any(call.callee, kDataChanges);
      const bool is_of_training = ends_with_any(call.callee, kBuilders) || ends_with_any(call.callee, kParsers) ||
                                  ends_with_any(call.callee, kOtherCallees);
      if ((!is_of_data && !is_of_training) || values_.runs(call.begin) == Truth::no) continue;
      if (is_of_data) read_data_call(call);
      if (is_of_training) read_call(call);
    }
    read_changes_to(names_given_by(kBuilders));
    read_adapters();
    read_own_code();
    if (load_ == nullptr) return;
    read_quantization();
    read_casts();
    add_statement("script.load", load_->begin, load_->callee);
    facts_.add("place.load", fact_of("from_pretrained", "", load_->inside, load_->inside));
    if (arguments_ == nullptr) return;
    add_statement("script.arguments", arguments_->begin, arguments_->callee);
    if (source_.running_order(load_->begin) < source_.running_order(arguments_->begin))
      add_statement("script.loads_first", load_->begin, load_->callee);
  }

 private:
  Fact fact_of(const std::string& spelling, std::string value, Span span, Span entry) const {
    return fact_at(document_, Syntax::python, spelling, std::move(value), span, entry);
  }

  // Records something that a call does, which no edit of one value could change.
  Fact effect_of(const Call& call, std::string value, Truth happens = Truth::yes) const {
    Fact fact = fact_at(document_, Syntax::prose, call.callee, std::move(value), {}, {call.begin, call.inside.end});
    fact.is_conditional = happens == Truth::maybe;
    fact.is_known = !fact.is_conditional;
    return fact;
  }

  void add_statement(const std::string& key, size_t offset, const std::string& spelling) {
    const Span lines = source_.lines_at(offset);
    facts_.add(key, fact_of(spelling, "true", lines, lines));
  }

  bool is_before_training(size_t offset) const {
    return training_ == nullptr || source_.running_order(offset) < source_.running_order(training_->begin);
  }

  // The script's defaults stand where the command says nothing.
  void read_defaults() {
    for (const auto& [name, span] : values_.options()) {
      const std::string option = canonical_option(name);
      facts_.add("declared." + option, fact_of(name, "", span, span));
      if (span.begin == span.end) continue;
      const std::optional<std::string> value = values_.value_of(span);
      Fact fact = fact_of(name, value.value_or(std::string(source_.text(span))), span, span);
      fact.is_known = value.has_value();
      if (!fact.value.empty()) facts_.add("arg." + option, std::move(fact), Precedence::script_default);
    }
  }

  // Nothing where the value is None. An option that is only handed on is cited, and edited, where it is given.
  std::optional<Fact> fact_for(const std::string& key, const std::string& name, const Keyword& keyword) {
    if (const Fact* option = values_.option_behind(keyword.value)) return *option;
    const std::optional<std::string> value = values_.value_of(keyword.value);
    Fact fact = fact_of(name, value.value_or(std::string(source_.text(keyword.value))), keyword.value, keyword.entry);
    fact.is_known = value.has_value();
    if (fact.value.empty()) {
      facts_.add("empty." + key, std::move(fact));
      return std::nullopt;
    }
    // Scripts turn these from text into objects, in more ways than can be followed.
    const Fact* const given = facts_.find(key);
    const bool is_converted = is_among(
        key.substr(4), "model_name_or_path dtype attn_implementation deepspeed fsdp output_dir lora_target_modules");
    return !value && is_converted && given != nullptr && given->syntax != Syntax::python ? *given : fact;
  }

  // Something that may or may not happen leaves a value unknown, unless it would change nothing.
  void change(const std::string& key, Fact fact, Truth happens) {
    const Fact* const before = facts_.find(key);
    if (happens == Truth::no ||
        (before != nullptr && happens == Truth::maybe && lowercase(before->value) == lowercase(fact.value)))
      return;
    if (happens == Truth::maybe) std::tie(fact.is_known, fact.is_conditional) = std::pair(false, true);
    facts_.add(key, std::move(fact), Precedence::script);
  }

  void add_keywords(const Call& call, std::string_view only = "") {
    const bool may_have_a_rival = values_.runs(call.begin) == Truth::maybe;
    for (const auto& [name, keyword] : values_.keywords_of(call).keywords) {
      if (!only.empty() && !is_among(name, only)) continue;
      const std::string key = fmt::format("arg.{}", name == "r" ? "lora_r" : canonical_option(name));
      const bool has_rival = !keywords_read_.insert(key).second && may_have_a_rival;
      if (std::optional<Fact> fact = fact_for(key, name, keyword))
        change(key, std::move(*fact), has_rival ? Truth::maybe : Truth::yes);
    }
  }

  // A dictionary that cannot be read may hold any of these. One of the files may be that dictionary.
  void add_hidden(const Call& call, std::string_view names) {
    if (values_.keywords_of(call).is_complete) return;
    Fact fact = effect_of(call, fmt::format("**{}", source_.text(call.spread.front())));
    if (const Fact* place = facts_.find("place.arg");
        place != nullptr && (place->syntax == Syntax::yaml || place->syntax == Syntax::json)) {
      facts_.notes.push_back(
          fmt::format("{} at {} is taken to hold the options in {}", fact.value, fact.place(), place->file.string()));
      return;
    }
    fact.is_known = false;
    if (&call != load_) facts_.add("script.changes.kwargs", fact);
    for (const std::string_view name : split(names, ' ')) {
      const std::string key = fmt::format("arg.{}", name);
      const bool has_other_half = name == "bf16" && facts_.find("arg.fp16") != nullptr;
      if (facts_.find(key) == nullptr && !has_other_half) facts_.add(key, fact);
    }
  }

  std::set<std::string> names_given_by(std::string_view callees) const {
    std::set<std::string> names;
    for (const Call& call : source_.calls()) {
      if (!ends_with_any(call.callee, callees)) continue;
      for (const Assignment& assignment : source_.assignments()) {
        if (assignment.value.begin <= call.begin && call.begin < assignment.value.end) names.insert(assignment.target);
      }
      if (ends_with_any(call.callee, kBuilders)) names.insert("trainer.args");
    }
    return names;
  }

  // `args.per_device_train_batch_size = 32`, setattr and dataclasses.replace.
  void read_changes_to(const std::set<std::string>& owners) {
    const auto apply = [this](const std::string& name, const Keyword& keyword, bool is_whole) {
      const std::string key = "arg." + canonical_option(name);
      if (!is_before_training(keyword.entry.begin)) return;
      Fact none = fact_of(name, "None", keyword.value, keyword.entry);
      Fact fact = fact_for(key, name, is_whole ? keyword : Keyword{keyword.entry, keyword.entry}).value_or(none);
      if (!is_whole) fact.syntax = Syntax::prose;
      change(key, std::move(fact), values_.runs(keyword.entry.begin));
    };
    for (const Assignment& assignment : source_.assignments()) {
      const size_t dot = assignment.target.rfind('.');
      if (dot != std::string::npos && owners.contains(assignment.target.substr(0, dot)))
        apply(assignment.target.substr(dot + 1), {assignment.value, assignment.statement}, assignment.is_whole);
    }
    for (const Call& call : source_.calls()) {
      if (call.positional.empty() || !owners.contains(std::string(source_.code(call.positional[0])))) continue;
      if (is_among(call.callee, "replace dataclasses.replace")) {
        for (const auto& [name, keyword] : call.keywords) apply(name, keyword, true);
      } else if (call.callee == "setattr" && call.positional.size() == 3) {
        const std::optional<std::string> name = values_.value_of(call.positional[1]);
        if (name) apply(*name, {call.positional[2], call.inside}, true);
        if (!name) forget_options(call);
      }
    }
  }

  void forget_options(const Call& call) {
    if (!is_before_training(call.begin) || values_.runs(call.begin) == Truth::no) return;
    Fact fact = effect_of(call, std::string(source_.text({call.begin, call.inside.end + 1})));
    fact.is_known = false;
    facts_.add("script.changes.setattr", fact);
    for (const std::string_view name : split(kMemoryCriticalOptions, ' '))
      facts_.add(fmt::format("arg.{}", name), fact, Precedence::script);
  }

  // A config counts only where it is handed on. Returns whether any is, and the one that most surely is.
  std::pair<Truth, const Call*> find_config(std::string_view callee) {
    std::pair<Truth, const Call*> best(Truth::no, nullptr);
    for (const Call& call : source_.calls()) {
      if (!call.callee.ends_with(callee)) continue;
      const Truth is_used = values_.is_handed_on(call);
      if (is_used >= best.first) best = {is_used, &call};
    }
    if (best.second != nullptr && best.first == Truth::no)
      facts_.notes.push_back(fmt::format("The {} at {} is never used", callee, effect_of(*best.second, "").place()));
    return best;
  }

  // Where only a run could tell whether a config is used, the command's own switch says.
  void add_switch(const std::string& key, Fact fact, Truth is_used) {
    const Fact* const given = facts_.find(key);
    if (is_used == Truth::maybe && given != nullptr && given->syntax != Syntax::python) return;
    if (is_used == Truth::no) fact.value = "false";
    fact.is_known = is_used == Truth::no || (fact.is_known && is_used == Truth::yes);
    fact.is_conditional = is_used == Truth::maybe;
    facts_.add(key, std::move(fact), Precedence::script);
  }

  void read_adapters() {
    const auto [is_used, call] = find_config("LoraConfig");
    if (call == nullptr) return;
    add_switch("arg.use_peft", effect_of(*call, "true"), is_used);
    if (is_used == Truth::no) return;
    add_keywords(*call);
    add_hidden(*call, "lora_r lora_target_modules");
  }

  void read_quantization() {
    const auto [is_used, call] = find_config("BitsAndBytesConfig");
    if (call == nullptr) return;
    for (const auto& [name, keyword] : values_.keywords_of(*call).keywords) {
      const std::string key = "arg." + name;
      if (!is_among(name, "load_in_4bit load_in_8bit") || load_->keywords.contains(name)) continue;
      const std::optional<Fact> fact = fact_for(key, name, keyword);
      if (fact) add_switch(key, *fact, lowercase(fact->value) == "false" ? Truth::no : is_used);
    }
    if (is_used == Truth::no) return;
    add_keywords(*call, "bnb_4bit_use_double_quant");
    add_hidden(*call, "load_in_4bit");
  }

  // `model.float()`, `model.to(torch.float32)`, or the same at the end of from_pretrained's line.
  void read_casts() {
    std::set<std::string> models = names_given_by(load_->callee);
    models.insert("model");
    for (const Call& call : source_.calls()) {
      const size_t dot = call.callee.rfind('.');
      const std::string method = call.callee.substr(dot + 1);
      if (dot == std::string::npos || !is_among(method, "float half bfloat16 to") || !is_before_training(call.begin))
        continue;
      const std::string_view first = source_.first_word_at(call.begin);
      const bool is_chained = dot == 0 && source_.open_bracket_at(call.begin) == PythonSource::kNowhere;
      if (!models.contains(is_chained ? std::string(first) : call.callee.substr(0, dot))) continue;
      Fact fact = effect_of(call, method);
      if (method == "to") {
        const std::string_view written = source_.code(call.inside);
        if (!contains_any(written, "dtype float half") || (call.positional.empty() && !call.keywords.contains("dtype")))
          continue;
        const std::optional<std::string> dtype = values_.value_of(
            call.keywords.contains("dtype") ? call.keywords.at("dtype").value : call.positional.back());
        std::tie(fact.value, fact.is_known) = std::pair(dtype.value_or(std::string(written)), dtype.has_value());
      }
      change("arg.dtype", std::move(fact), values_.runs(call.begin));
    }
  }

  void read_load(const Call& call) {
    constexpr std::string_view kKeywords =
        "dtype torch_dtype device_map attn_implementation use_flash_attention_2 load_in_4bit load_in_8bit use_cache";
    if (load_ != nullptr) {
      if (values_.runs(call.begin) == Truth::yes && is_before_training(call.begin))
        add_statement("script.second_model", call.begin, call.callee);
      return;
    }
    load_ = &call;
    const auto named = call.keywords.find("pretrained_model_name_or_path");
    const Span name = !call.positional.empty()       ? call.positional[0]
                      : named != call.keywords.end() ? named->second.value
                                                     : Span();
    if (std::optional<Fact> model =
            name.end == 0 ? std::nullopt : fact_for("arg.model_name_or_path", "from_pretrained", {name, name}))
      facts_.add("arg.model_name_or_path", std::move(*model), Precedence::script);
    add_keywords(call, kKeywords);
    add_hidden(call, "dtype");
  }

  void read_trainer(const Call& call) {
    add_statement("script.trainer", call.begin, call.callee);
    add_keywords(call, "max_seq_length packing dataset_text_field neftune_noise_alpha");
    for (const auto& [name, keyword] : values_.keywords_of(call).keywords) {
      if (values_.value_of(keyword.value) == "") continue;
      const Fact fact = fact_of(name, "true", keyword.value, keyword.entry);
      if (is_among(name, "compute_metrics preprocess_logits_for_metrics")) facts_.add("script." + name, fact);
      if (is_among(name, "optimizers compute_loss_func callbacks")) facts_.add("script.changes." + name, fact);
      if (name == "formatting_func") facts_.add("script.prepares_data", fact);
    }
  }

  void read_call(const Call& call) {
    const std::string& callee = call.callee;
    const bool builds_arguments = ends_with_any(callee, kBuilders);
    if (builds_arguments || ends_with_any(callee, kParsers) ||
        ends_with_any(callee, "Accelerator HfDeepSpeedConfig zero.Init")) {
      if (arguments_ == nullptr || source_.running_order(call.begin) < source_.running_order(arguments_->begin))
        arguments_ = &call;
    }
    if (builds_arguments) {
      if (!call.positional.empty()) {
        if (std::optional<Fact> folder =
                fact_for("arg.output_dir", "output_dir", {call.positional[0], call.positional[0]}))
          facts_.add("arg.output_dir", std::move(*folder), Precedence::script);
      }
      add_keywords(call);
      add_hidden(call, kMemoryCriticalOptions);
      if (values_.keywords_of(call).is_complete)
        facts_.add("place.arg", fact_of(callee, "", call.inside, call.inside), Precedence::script);
    } else if (callee.ends_with(".from_pretrained") && contains_any(callee, "Model ForCausalLM") &&
               !contains_any(callee, "Peft Config")) {
      read_load(call);
    } else if (callee.ends_with("prepare_model_for_kbit_training")) {
      add_statement("script.prepares_for_kbit", call.begin, callee);
      if (!call.keywords.contains("use_gradient_checkpointing"))
        add_statement("script.checkpoints_kbit", call.begin, callee);
    } else if (ends_with_any(callee, "_checkpointing_enable _checkpointing_disable")) {
      if (is_before_training(call.begin))
        change("script.gradient_checkpointing", effect_of(call, callee.ends_with("enable") ? "true" : "false"),
               values_.runs(call.begin));
    } else if (callee.ends_with("Trainer")) {
      read_trainer(call);
    } else if (callee.ends_with(".save_pretrained") && !contains_any(lowercase(callee), "token config processor") &&
               !call.keywords.contains("state_dict")) {
      facts_.add("script.save_pretrained",
                 fact_of(callee, "true", {call.begin, call.inside.begin - 1}, {call.begin, call.inside.end}));
    } else if (ends_with_any(callee, ".evaluate .predict")) {
      add_statement("script.evaluates", call.begin, callee);
    } else if (callee.ends_with(".merge_and_unload")) {
      add_statement("script.merges", call.begin, callee);
    }
  }

  void read_data_call(const Call& call) {
    if (call.callee.ends_with("load_dataset") && !call.positional.empty()) {
      const auto files = call.keywords.find("data_files");
      const Keyword name =
          files != call.keywords.end() ? files->second : Keyword{call.positional[0], call.positional[0]};
      if (std::optional<Fact> data = fact_for("script.data", "load_dataset", name))
        facts_.add("script.data", std::move(*data));
      const auto part = call.keywords.find("split");
      if (part != call.keywords.end() && contains(source_.text(part->second.value), "["))
        facts_.add("script.prepares_data", effect_of(call, "true"));
    }
    if (ends_with_any(call.callee, kDataChanges) && is_before_training(call.begin) &&
        facts_.find("script.prepares_data") == nullptr)
      facts_.add("script.prepares_data", effect_of(call, "true"));
  }

  // What makes a script's training its own, beyond any option.
  void read_own_code() {
    for (const std::string_view name : split("compute_loss training_step create_optimizer create_scheduler backward "
                                             "requires_grad requires_grad_ resize_token_embeddings __getitem__",
                                             ' ')) {
      for (const size_t at : source_.mentions(name)) {
        const bool only_reads_it =
            name == "requires_grad" &&
            !trim(source_.code({at + name.size(), source_.statement_at(at).end})).starts_with("= ");
        if (only_reads_it || values_.runs(at) == Truth::no) continue;
        add_statement(name == "__getitem__" ? "script.prepares_data" : fmt::format("script.changes.{}", name), at,
                      std::string(name));
      }
    }
  }

  const Document& document_;
  const PythonSource source_;
  PythonValues values_;
  Facts& facts_;
  std::set<std::string> keywords_read_;
  const Call* load_ = nullptr;
  const Call* arguments_ = nullptr;
  const Call* training_ = nullptr;
};

}  // namespace

void read_training_script(const Document& document, Facts& facts) { ScriptReader(document, facts).read(); }

}  // namespace headroom::setup
