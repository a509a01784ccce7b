// A causal language model of no known family is described as the Llama, or the Mixtral, of its sizes.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "models/families/families.h"

namespace headroom {
namespace {

int64_t first_of(const JsonFields& config, std::initializer_list<const char*> keys, int64_t most,
                 int64_t fallback = 0) {
  for (const char* key : keys) {
    // Some families list a size for each layer.
    if (config.has(key) && config.at(key).is_array() && !config.at(key).empty()) {
      const Json largest = {{key, *std::max_element(config.at(key).begin(), config.at(key).end())}};
      return JsonFields(largest, config.origin()).integer(key, 1, most);
    }
    if (config.has(key) && config.at(key) != 0) return config.integer(key, 1, most);
  }
  if (fallback == 0) config.reject(*keys.begin(), "is missing, so this unknown kind of model cannot even be estimated");
  return fallback;
}

JsonFields text_model_of(const JsonFields& config) {
  for (const char* key : {"text_config", "llm_config", "language_config", "decoder"}) {
    if (config.has(key) && config.at(key).is_object()) return config.object(key);
  }
  return config;
}

}  // namespace

void describe_unknown_decoder(const JsonFields& whole_config, int64_t stored_parameters, Model& model) {
  const JsonFields config = text_model_of(whole_config);
  const int64_t hidden = first_of(config, {"hidden_size", "n_embd", "d_model"}, kWidestLayer);
  const int64_t layers =
      first_of(config, {"num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"}, kMostLayers);
  // A model without attention gets heads of Llama's width.
  const int64_t heads = first_of(config, {"num_attention_heads", "n_head", "n_heads", "num_heads"}, kMostHeads,
                                 std::clamp<int64_t>(hidden / 128, 1, kMostHeads));
  const int64_t experts =
      first_of(config, {"num_local_experts", "num_experts", "n_routed_experts"}, kMostExpertsInAllLayers / layers, 1);
  // Where no width is given: the gated MLP with as many weights as a plain one four times as wide.
  int64_t inner = first_of(config,
                           {experts > 1 ? "moe_intermediate_size" : "intermediate_size", "intermediate_size",
                            "ffn_hidden_size", "ffn_dim", "n_inner"},
                           kWidestLayer, std::min(kWidestLayer, 8 * hidden / 3));
  model.vocabulary = first_of(config, {"vocab_size", "padded_vocab_size"}, kLargestVocabulary);
  model.is_approximate = true;

  Json nearest = {
      {"hidden_size", hidden},
      {"num_hidden_layers", layers},
      {"num_attention_heads", heads},
      {"num_key_value_heads",
       first_of(config, {"num_key_value_heads", "num_kv_heads", "multi_query_group_num"}, heads, heads)},
      {"head_dim", (first_of(config, {"head_dim"}, kWidestHead, std::max<int64_t>(1, hidden / heads)) + 1) / 2 * 2},
      {"max_position_embeddings",
       first_of(config, {"max_position_embeddings", "n_positions", "max_seq_len"}, kMostPositions, kMostPositions)},
      {"num_local_experts", experts},
      {"num_experts_per_tok", first_of(config, {"num_experts_per_tok"}, experts, std::min<int64_t>(experts, 2))},
      {"tie_word_embeddings", config.flag_or("tie_word_embeddings", false)}};
  const Model blank = model;
  const auto describe = [&] {
    model = blank;
    nearest["intermediate_size"] = inner;
    (experts > 1 ? describe_mixtral : describe_llama)(JsonFields(nearest, config.origin()), model);
  };
  describe();

  // The MLP's width takes up the difference from the checkpoint, and what is left over belongs to no operator.
  const int64_t parameters_per_unit = 3 * hidden * layers * experts;
  const int64_t mlp_parameters = stored_parameters - (model.parameter_count() - (inner * parameters_per_unit));
  if (mlp_parameters < parameters_per_unit) return;
  inner = std::min(kWidestLayer, mlp_parameters / parameters_per_unit);
  describe();
  model.undescribed_parameters = stored_parameters - model.parameter_count();
}

}  // namespace headroom
