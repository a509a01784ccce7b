#include "models/families/families.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "models/families/towers.h"
#include "models/families/unread_keys.h"
#include "models/lowering.h"
#include "models/tracing/traced_model.h"

namespace headroom {

namespace {

struct Family {
  std::string_view model_type;
  void (*describe)(const JsonFields&, Model&);
};

constexpr std::array kFamilies = {
    Family{"llama", describe_llama},
    Family{"mistral", describe_mistral},
    Family{"ministral", describe_mistral},
    Family{"ministral3", describe_ministral3},
    Family{"mixtral", describe_mixtral},
    Family{"qwen2", describe_qwen2},
    Family{"qwen2_moe", describe_qwen2_moe},
    Family{"qwen3", describe_qwen3},
    Family{"qwen3_moe", describe_qwen3_moe},
    Family{"qwen3_5_text", describe_qwen3_5},
    Family{"qwen3_5_moe_text", describe_qwen3_5_moe},
    Family{"qwen3_next", describe_qwen3_next},
    Family{"gemma", describe_gemma},
    Family{"gemma2", describe_gemma2},
    Family{"gemma3_text", describe_gemma3},
    Family{"gemma4_text", describe_gemma4},
    Family{"gpt_oss", describe_gpt_oss},
    Family{"deepseek_v2", describe_deepseek_v2},
    Family{"deepseek_v3", describe_deepseek_v3},
    Family{"glm", describe_glm},
    Family{"glm4", describe_glm4},
    Family{"glm4_moe", describe_glm4_moe},
    Family{"glm4_moe_lite", describe_glm4_moe_lite},
    Family{"phi3", describe_phi3},
    Family{"olmo2", describe_olmo2},
    Family{"olmo3", describe_olmo3},
    Family{"olmoe", describe_olmoe},
    Family{"granite", describe_granite},
    Family{"smollm3", describe_smollm3},
    Family{"gpt2", describe_gpt2},
    Family{"gpt_neox", describe_gpt_neox},
    Family{"gptj", describe_gptj},
    Family{"opt", describe_opt},
    Family{"bloom", describe_bloom},
};

// A checkpoint with towers around a text model.
struct Multimodal {
  std::string_view model_type;
  std::string_view text_type;
  Towers (*towers)(const JsonFields&, int64_t);
  int64_t usual_vocabulary = 0;
  bool usually_ties_head = false;
  const char* text_defaults = "{}";  // These are where the text model's own differ from its family's.
};

constexpr const char* kQwen2VlDefaults = R"({"rope_theta": 1e6, "rms_norm_eps": 1e-5})";

constexpr std::array kMultimodals = {
    Multimodal{"gemma3", "gemma3_text", gemma3_towers, 262'208, true},
    Multimodal{"gemma4", "gemma4_text", gemma4_towers, 262'144, true},
    Multimodal{"mistral3", "mistral", mistral3_towers, 131'072, true},
    Multimodal{"qwen2_vl", "qwen2", qwen2_vl_towers, 152'064, false, kQwen2VlDefaults},
    Multimodal{"qwen2_5_vl", "qwen2", qwen2_5_vl_towers, 152'064, false, kQwen2VlDefaults},
    Multimodal{"qwen3_vl", "qwen3", qwen3_vl_towers, 151'936, false, R"({"rope_theta": 5e5})"},
    Multimodal{"qwen3_vl_moe", "qwen3_moe", qwen3_vl_towers, 151'936, false,
               R"({"rope_theta": 5e5, "norm_topk_prob": true})"},
    Multimodal{"qwen3_5", "qwen3_5_text", qwen3_5_towers, 248'320},
    Multimodal{"qwen3_5_moe", "qwen3_5_moe_text", qwen3_5_towers, 248'320},
};

const Family* family_of(std::string_view model_type) {
  const auto* const found = std::ranges::find(kFamilies, model_type, &Family::model_type);
  return found == kFamilies.end() ? nullptr : found;
}

std::optional<DType> read_checkpoint_dtype(const JsonFields& config) {
  const std::string name = config.text_or("dtype", config.text_or("torch_dtype", ""));
  for (const DType dtype : {DType::fp32, DType::bf16, DType::fp16}) {
    if (name == name_of(dtype)) return dtype;
  }
  return std::nullopt;
}

// transformers adds this loss only where the routers' scores are asked for. Gemma 4's routers, which have no matrix of
// their own, have none.
void add_balance_loss(const JsonFields& config, Model& model) {
  if (!config.flag_or("output_router_logits", false)) return;
  std::vector<ops::Route*> routers;
  for (Block& block : model.blocks) {
    for (Operator& op : block.operators) {
      if (op.kind == OperatorKind::route && op.weight() != kNone)
        routers.push_back(&std::get<ops::Route>(op.attributes));
    }
  }
  const double weight = config.number_or("router_aux_loss_coef", 0.001, 0, 1e9);
  if (routers.empty() || weight == 0) return;
  const ops::Balance balance{weight, std::ssize(routers), routers.front()->shape.count};
  for (ops::Route* router : routers) router->balance = balance;
  std::get<ops::Loss>(model.blocks.back().operators.back().attributes).balance = balance;
}

void describe_known(const Family& family, JsonFields config, Model& model) {
  AskedKeys asked;
  config.note_keys_in(asked);
  model.vocabulary = config.integer("vocab_size", 1, kLargestVocabulary);
  family.describe(config, model);
  add_balance_loss(config, model);
  add_unread_keys(config, asked, model.unread_keys);
}

// The first Qwen-VL configs have the text model's keys at their top.
void describe_multimodal(const Multimodal& kind, const JsonFields& config, Model& model) {
  const JsonFields given = config.has("text_config") ? config.object("text_config") : config;
  const std::string stated_type = lowercase(given.text_or("model_type", ""));
  const Family* const stated = family_of(stated_type);
  if (stated == nullptr && !stated_type.empty() && !stated_type.starts_with(kind.model_type))
    model.unread_keys.emplace_back("text_config");
  Json text = Json::parse(kind.text_defaults);
  text.update(given.json());
  text["tie_word_embeddings"] =
      config.flag_or("tie_word_embeddings", given.flag_or("tie_word_embeddings", kind.usually_ties_head));
  if (!given.has("vocab_size")) text["vocab_size"] = kind.usual_vocabulary;
  if (!model.checkpoint_dtype) model.checkpoint_dtype = read_checkpoint_dtype(given);
  model.base_prefix = "model.language_model.";
  describe_known(stated != nullptr ? *stated : *family_of(kind.text_type), {text, given.origin()}, model);
  model.towers = kind.towers(config, model.hidden_width());
}

std::string why_not_readable(const Quantization& quantization, const std::string& model_type) {
  // bitsandbytes stores GPT-2's matrices transposed, which no reader here undoes.
  if (quantization.is_nf4) return model_type == "gpt2" ? "of GPT-2" : "";
  const bool is_decoded =
      quantization.method == QuantizationMethod::fp8 || quantization.method == QuantizationMethod::mxfp4;
  return is_decoded ? "" : "that is not in NF4, FP8 or MXFP4";
}

Model begin_model(const JsonFields& config, std::string name) {
  const std::string model_type = lowercase(config.text("model_type"));
  Model model;
  model.name = std::move(name);
  // Stored plans name Gemma 3 by its text model.
  model.family = model_type == "gemma3" ? "gemma3_text" : model_type;
  model.checkpoint_dtype = read_checkpoint_dtype(config);
  return model;
}

void read_stored_quantization(const JsonFields& config, Model& model) {
  if (!config.has("quantization_config")) return;
  model.quantization = read_quantization(config.object("quantization_config"));
  if (!model.checkpoint_dtype) model.checkpoint_dtype = DType::bf16;
  if (const std::string cause = why_not_readable(*model.quantization, model.family); !cause.empty())
    model.why_not_native =
        fmt::format("{}: \"quantization_config\" marks a quantized checkpoint {}", config.origin(), cause);
}

void check_is_decoder(const JsonFields& config, const std::string& model_type) {
  if (names_causal_model(config)) return;
  std::vector<std::string> known;
  known.reserve(kFamilies.size());
  for (const Family& family : kFamilies) known.emplace_back(family.model_type);
  const std::string nearest = suggestion(model_type, known);
  config.reject(
      "model_type",
      fmt::format(
          "'{}' is not supported: it is no known family, and \"architectures\" names no causal language model{}",
          model_type, nearest.empty() ? "; the families are " + join(known, ", ") : nearest));
}

}  // namespace

bool names_causal_model(const JsonFields& config) {
  const auto is_causal = [&config](const std::string& name) {
    const bool has_towers = name.ends_with("ForConditionalGeneration") && !config.flag_or("is_encoder_decoder", false);
    return has_towers || name.ends_with("ForCausalLM") || contains(name, "LMHead") || name.ends_with("Decoder");
  };
  return config.has("architectures") && std::ranges::any_of(config.texts("architectures"), is_causal);
}

bool is_built_in(const JsonFields& config) {
  const std::string model_type = lowercase(config.text("model_type"));
  return family_of(model_type) != nullptr || std::ranges::count(kMultimodals, model_type, &Multimodal::model_type) > 0;
}

Model describe_model(const JsonFields& config, std::string name, const std::function<int64_t()>& stored_parameters) {
  const std::string model_type = lowercase(config.text("model_type"));
  Model model = begin_model(config, std::move(name));
  const Family* const family = family_of(model_type);
  const auto* const multimodal = std::ranges::find(kMultimodals, model_type, &Multimodal::model_type);
  if (multimodal != kMultimodals.end()) {
    describe_multimodal(*multimodal, config, model);
  } else if (family != nullptr) {
    describe_known(*family, config, model);
  } else {
    check_is_decoder(config, model_type);
    describe_unknown_decoder(config, stored_parameters(), model);
  }
  read_stored_quantization(config, model);
  if (model.is_approximate) {
    model.why_not_native = fmt::format("{}: \"model_type\" is '{}'", config.origin(), model_type);
  } else if (const std::string lacking = missing_operator(model); model.why_not_native.empty() && !lacking.empty()) {
    model.why_not_native =
        fmt::format("{}: '{}' has {}, which the runtime lacks", config.origin(), model_type, lacking);
  }
  return model;
}

Model describe_traced_model(const JsonFields& config, std::string name, std::shared_ptr<const tracing::Trace> trace) {
  Model model = begin_model(config, std::move(name));
  if (!model.checkpoint_dtype && config.has("text_config"))
    model.checkpoint_dtype = read_checkpoint_dtype(config.object("text_config"));
  tracing::describe_traced(std::move(trace), model);
  read_stored_quantization(config, model);
  model.why_not_native = fmt::format("{}: '{}' is only traced", config.origin(), model.family);
  return model;
}

Activation read_activation(const JsonFields& config, std::string_view key, std::string_view fallback) {
  constexpr auto kNames = spellings("silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast", "relu");
  constexpr std::array kFunctions = {Activation::silu,      Activation::silu,
                                     Activation::gelu,      Activation::gelu_tanh_composed,
                                     Activation::gelu_tanh, Activation::gelu_tanh_composed,
                                     Activation::relu};
  const std::string place = config.origin() + ": \"" + std::string(key) + "\"";
  return kFunctions.at(index_of_name(config.text_or(key, fallback), kNames, place));
}

int64_t read_rotary_width(const JsonFields& config, int64_t head_width, double fallback_share) {
  double share = config.number_or("partial_rotary_factor", config.number_or("rotary_pct", fallback_share, 0, 1), 0, 1);
  if (config.has("rope_parameters"))
    share = config.object("rope_parameters").number_or("partial_rotary_factor", share, 0, 1);
  return static_cast<int64_t>(static_cast<double>(head_width) * share);
}

double read_dropout(const JsonFields& config, std::string_view key, double fallback) {
  return config.number_or(key, fallback, 0, 0.99);
}

int64_t width_of_each_head(const JsonFields& config, std::string_view heads_key, int64_t hidden, int64_t heads) {
  if (hidden % heads != 0 || hidden / heads > kWidestHead) {
    config.reject(heads_key, fmt::format("({}) must divide the hidden size ({}) into heads of at most {}", heads,
                                         hidden, kWidestHead));
  }
  return hidden / heads;
}

double read_initial_deviation(const JsonFields& config) { return config.number_or("initializer_range", 0.02, 0, 1); }

}  // namespace headroom
