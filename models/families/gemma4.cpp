// Gemma 4, with heads of two widths, keys that later layers share, and an embedding for each layer.
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <span>

#include "models/families/decoder.h"
#include "support/units.h"

namespace headroom {
namespace {

class Gemma4 {
 public:
  Gemma4(const JsonFields& config, Model& model)
      : config_(config),
        decoder_(config, model,
                 {.max_positions = 131072,
                  .heads = 8,
                  .kv_heads = 4,
                  .head_width = 256,
                  .ties_head = true,
                  .norm_weight = NormWeight::before_cast,
                  .activation_key = "hidden_activation",
                  .activation = "gelu_pytorch_tanh",
                  .padding_id = 0}),
        windows_(decoder_.windows([](int64_t layer) { return (layer + 1) % 6 != 0; }, 512)),
        first_sharing_layer_(decoder_.layers - config.integer_or("num_kv_shared_layers", 0, 0, decoder_.layers - 1)),
        layer_input_width_(config.integer_or("hidden_size_per_layer_input",
                                             config.is_null("hidden_size_per_layer_input") ? 0 : 256, 0, kWidestHead)) {
    windows_.back() = 0;
    if (config.text_or("use_bidirectional_attention", "") == "all")
      config.reject("use_bidirectional_attention", "makes this no causal language model");
  }

  void describe() {
    decoder_.add_embedding([this](Layer& block, Layer::Value embedded) {
      add_layer_inputs(block, scaled_by_root(block, embedded, decoder_.hidden));
    });
    decoder_.add_layers([this](Layer& layer) { describe(layer); });
    decoder_.add_head({read_softcap(config_, "final_logit_softcapping", 0)});
  }

 private:
  struct KeysAndValues {
    size_t block = 0;
    Layer::Value keys = 0;
    Layer::Value values = 0;
    int64_t width = 0;
  };

  static Layer::Value scaled_by_root(Layer& block, Layer::Value embedded, int64_t width) {
    return block.scale(embedded, {{.factor = std::sqrt(real(width)), .rounds_factor = true}});
  }
  static Layer::Value divided_by_root(Layer& block, Layer::Value value, int64_t width) {
    return block.scale(value, {{1 / std::sqrt(real(width))}});
  }

  // Layers of one kind and head width share their angles, and so one table.
  const ops::Rotation& rotation_of(const AttentionShape& shape) {
    constexpr RopeSource kWindowed{.layer_type = "sliding_attention", .takes_scaling = false};
    constexpr RopeSource kGlobal{.theta = 1e6,
                                 .usual_parameters = R"({"rope_type": "proportional", "partial_rotary_factor": 0.25})"};
    const bool is_windowed = shape.window_tokens > 0;
    const auto [entry, is_new] = rotations_.try_emplace({is_windowed, shape.head_width});
    if (is_new)
      entry->second = decoder_.read_rotation(is_windowed ? kWindowed : kGlobal, shape.head_width, shape.head_width);
    return entry->second;
  }

  // Each layer has an embedding of its own, to which a projection of the main one is added.
  void add_layer_inputs(Layer& block, Layer::Value embedded) {
    if (layer_input_width_ == 0) return;
    const int64_t width = decoder_.layers * layer_input_width_;
    const int64_t rows = config_.integer_or("vocab_size_per_layer_input", 262'144, 1, kLargestVocabulary);
    if (rows < decoder_.model.vocabulary)
      decoder_.model.why_not_native = "some tokens have no embedding for each layer";
    const Layer::Value own = scaled_by_root(
        block, block.embedding("embed_tokens_per_layer", width, decoder_.padding_id, rows), layer_input_width_);
    const Layer::Value projected =
        divided_by_root(block, block.linear("per_layer_model_projection", embedded, {width}), decoder_.hidden);
    layer_inputs_ = divided_by_root(
        block, block.add(block.normed("per_layer_projection_norm", projected, layer_input_width_), own), 2);
    block.slice(embedded, decoder_.hidden);
  }

  // The layers that see all tokens have wider heads, and may have fewer keys.
  AttentionShape shape_of(int64_t layer) const {
    AttentionShape shape = decoder_.shape;
    shape.window_tokens = windows_[static_cast<size_t>(layer)];
    shape.scale = 1;
    const int64_t global_width = config_.integer_or("global_head_dim", 512, 2, kWidestHead);
    const int64_t global_kv_heads = config_.integer_or("num_global_key_value_heads", shape.kv_heads, 1, shape.heads);
    if (config_.has("per_layer_config")) {
      const JsonFields layers = config_.object("per_layer_config");
      for (const auto& [key, value] : layers.json().items()) {
        if (parse_number<int64_t>(key, 0, kMostLayers) != layer) continue;
        const JsonFields own = layers.object(key);
        shape.head_width = own.integer_or("head_dim", shape.head_width, 2, kWidestHead);
        shape.kv_heads = own.integer_or("num_key_value_heads", shape.kv_heads, 1, shape.heads);
        if (value.size() > value.count("head_dim") + value.count("num_key_value_heads"))
          decoder_.model.unread_keys.emplace_back("per_layer_config");
      }
    } else if (shape.window_tokens == 0) {
      shape.head_width = global_width;
      if (config_.flag_or("attention_k_eq_v", false)) shape.kv_heads = global_kv_heads;
    }
    if (shape.heads % shape.kv_heads != 0)
      config_.reject("num_attention_heads", "must be a multiple of every layer's key heads");
    return shape;
  }

  Layer::Value attend(Layer& layer, Layer::Value input) {
    const AttentionShape shape = shape_of(layer.index);
    const int64_t head = shape.head_width;
    const bool has_bias = config_.flag_or("attention_bias", false);
    const auto project = [&](const char* name, int64_t heads) {
      return layer.linear(name, input, {heads * head, has_bias});
    };
    const auto turned = [&](const char* norm, Layer::Value x) {
      return layer.rope(layer.normed(norm, x, head), rotation_of(shape));
    };
    const Layer::Value queries = turned("self_attn.q_norm", project("self_attn.q_proj", shape.heads));
    KeysAndValues& last = last_made_.at(shape.window_tokens > 0 ? 1 : 0);
    KeysAndValues used{decoder_.model.blocks.size() - 1, 0, 0, shape.kv_heads * head};
    if (layer.index < first_sharing_layer_) {
      const Layer::Value keys = project("self_attn.k_proj", shape.kv_heads);
      const bool reuses_keys = config_.flag_or("attention_k_eq_v", false) && shape.window_tokens == 0;
      const Layer::Value values = reuses_keys ? keys : project("self_attn.v_proj", shape.kv_heads);
      used.keys = turned("self_attn.k_norm", keys);
      used.values = layer.normed("", values, head);
      last = used;
      // The last layer of each kind that makes keys always leaves them for the later ones.
      const auto later = std::span(windows_)
                             .first(static_cast<size_t>(first_sharing_layer_))
                             .subspan(static_cast<size_t>(layer.index) + 1);
      if (std::ranges::count(later, shape.window_tokens) == 0) {
        layer.export_value(used.keys);
        layer.export_value(used.values);
      }
    } else {
      if (last.width != used.width)
        config_.reject("num_kv_shared_layers", "leaves a layer with no earlier one of its shape to take keys from");
      used.keys = layer.side_value(last.block, last.keys);
      used.values = layer.side_value(last.block, last.values);
    }
    return layer.linear("self_attn.o_proj", layer.attention(queries, used.keys, used.values, shape, decoder_.dropout),
                        {decoder_.hidden, has_bias});
  }

  // The experts work beside the dense MLP, on their own norm of the residual stream.
  Layer::Value feed_forward(Layer& layer, Layer::Value residual) const {
    const bool is_doubled = config_.flag_or("use_double_wide_mlp", false) && layer.index >= first_sharing_layer_;
    const Layer::Value dense =
        layer.mlp(layer.normed("pre_feedforward_layernorm", residual),
                  {config_.integer("intermediate_size", 1, kWidestLayer) * (is_doubled ? 2 : 1)});
    if (!config_.flag_or("enable_moe_block", false)) return dense;
    const Layer::Value first = layer.normed("post_feedforward_layernorm_1", dense);
    const ExpertShape shape = decoder_.read_experts("moe_intermediate_size", 8, "top_k_experts");
    const Layer::Value judged = divided_by_root(
        layer, layer.rms_norm("router.scale", residual, {decoder_.hidden, decoder_.epsilon}), decoder_.hidden);
    const Layer::Value shares =
        layer.route_by_scores("router.per_expert_scale", layer.linear("router.proj", judged, {shape.count}),
                              {.shape = shape, .keeps_fp32_shares = true, .renormalizes = true});
    const Layer::Value routed = layer.experts("experts", layer.normed("pre_feedforward_layernorm_2", residual), shares,
                                              {shape, decoder_.function});
    return layer.add(first, layer.normed("post_feedforward_layernorm_2", routed));
  }

  void describe(Layer& layer) {
    const Layer::Value own = layer_input_width_ > 0 ? layer.slice(layer.side_value(0, layer_inputs_),
                                                                  layer_input_width_, layer.index * layer_input_width_)
                                                    : 0;
    const Layer::Value attended = attend(layer, layer.normed("input_layernorm", kBlockInput));
    Layer::Value stream = layer.add(kBlockInput, layer.normed("post_attention_layernorm", attended));
    stream = layer.add(stream, layer.normed("post_feedforward_layernorm", feed_forward(layer, stream)));
    if (layer_input_width_ > 0) {
      const Layer::Value gate =
          layer.activation(layer.linear("per_layer_input_gate", stream, {layer_input_width_}), decoder_.function);
      const Layer::Value change = layer.linear("per_layer_projection", layer.multiply(gate, own), {decoder_.hidden});
      stream = layer.add(stream, layer.normed("post_per_layer_input_norm", change));
    }
    layer.scale_by_stored("layer_scalar", stream);
  }

  const JsonFields& config_;
  const Decoder decoder_;
  std::vector<int64_t> windows_;
  const int64_t first_sharing_layer_;
  const int64_t layer_input_width_;
  Layer::Value layer_inputs_ = 0;
  std::map<std::pair<bool, int64_t>, ops::Rotation> rotations_;
  // The layers that see all tokens have one, and those with a window another.
  std::array<KeysAndValues, 2> last_made_;
};

}  // namespace

void describe_gemma4(const JsonFields& config, Model& model) { Gemma4(config, model).describe(); }

}  // namespace headroom
