// config.json to operators. Keys that a file leaves out take transformers' defaults, except the model's sizes.
#pragma once

#include <functional>
#include <string>

#include "models/model.h"
#include "support/json.h"

namespace headroom {

// Far above any real model, and low enough that no product of sizes overflows 64 bits.
inline constexpr int64_t kMostLayers = 1024;
inline constexpr int64_t kMostHeads = 1024;
inline constexpr int64_t kWidestHead = 1024;
inline constexpr int64_t kWidestLayer = 262'144;
inline constexpr int64_t kLargestVocabulary = 4'194'304;
inline constexpr int64_t kMostPositions = 1'073'741'824;

inline constexpr int64_t kMostExpertsInAllLayers = 32'768;

// `stored_parameters` counts the checkpoint's, or returns 0. It is called only for an unknown decoder.
Model describe_model(const JsonFields& config, std::string name, const std::function<int64_t()>& stored_parameters);

bool is_built_in(const JsonFields& config);
// Whether "architectures" names a causal language model, with towers or without.
bool names_causal_model(const JsonFields& config);
// Returns the model of a trace of this config.
Model describe_traced_model(const JsonFields& config, std::string name, std::shared_ptr<const tracing::Trace> trace);

// One for each family, called by describe_model.
void describe_llama(const JsonFields& config, Model& model);
void describe_mistral(const JsonFields& config, Model& model);
void describe_ministral3(const JsonFields& config, Model& model);
void describe_mixtral(const JsonFields& config, Model& model);
void describe_qwen2(const JsonFields& config, Model& model);
void describe_qwen2_moe(const JsonFields& config, Model& model);
void describe_qwen3(const JsonFields& config, Model& model);
void describe_qwen3_moe(const JsonFields& config, Model& model);
void describe_qwen3_5(const JsonFields& config, Model& model);
void describe_qwen3_5_moe(const JsonFields& config, Model& model);
void describe_qwen3_next(const JsonFields& config, Model& model);
void describe_gemma(const JsonFields& config, Model& model);
void describe_gemma2(const JsonFields& config, Model& model);
void describe_gemma3(const JsonFields& config, Model& model);
void describe_gemma4(const JsonFields& config, Model& model);
void describe_gpt_oss(const JsonFields& config, Model& model);
void describe_deepseek_v2(const JsonFields& config, Model& model);
void describe_deepseek_v3(const JsonFields& config, Model& model);
void describe_glm(const JsonFields& config, Model& model);
void describe_glm4(const JsonFields& config, Model& model);
void describe_glm4_moe(const JsonFields& config, Model& model);
void describe_glm4_moe_lite(const JsonFields& config, Model& model);
void describe_phi3(const JsonFields& config, Model& model);
void describe_olmo2(const JsonFields& config, Model& model);
void describe_olmo3(const JsonFields& config, Model& model);
void describe_olmoe(const JsonFields& config, Model& model);
void describe_granite(const JsonFields& config, Model& model);
void describe_smollm3(const JsonFields& config, Model& model);
void describe_gpt2(const JsonFields& config, Model& model);
void describe_gpt_neox(const JsonFields& config, Model& model);
void describe_gptj(const JsonFields& config, Model& model);
void describe_opt(const JsonFields& config, Model& model);
void describe_bloom(const JsonFields& config, Model& model);
void describe_unknown_decoder(const JsonFields& whole_config, int64_t stored_parameters, Model& model);

Activation read_activation(const JsonFields& config, std::string_view key, std::string_view fallback);
// The share of each head that RoPE turns, under any of the names that transformers has had for it.
int64_t read_rotary_width(const JsonFields& config, int64_t head_width, double fallback_share);
double read_dropout(const JsonFields& config, std::string_view key, double fallback);
int64_t width_of_each_head(const JsonFields& config, std::string_view heads_key, int64_t hidden, int64_t heads);
double read_initial_deviation(const JsonFields& config);

}  // namespace headroom
