// The pieces that Llama's descendants are composed of: their sizes, their embedding and head, and their sublayers.
#pragma once

#include <functional>

#include "models/families/block_builder.h"
#include "models/families/families.h"

namespace headroom {

// Holds a family's defaults for the keys that config.json leaves out.
struct DecoderDefaults {
  int64_t max_positions = 0;
  int64_t heads = 0;       // With 0, the config must say.
  int64_t kv_heads = 0;    // With 0, each head has its own keys.
  int64_t head_width = 0;  // With 0, the heads share the hidden width.
  double rotary_share = 1;
  bool ties_head = false;
  NormWeight norm_weight = NormWeight::after_cast;
  const char* activation_key = "hidden_act";
  const char* activation = "silu";
  double epsilon = 1e-6;
  std::optional<int64_t> padding_id;
  RopeSource rope;
  std::optional<RopeSource> windowed_rope;  // The layers with a window may have a RoPE of their own.
  bool pairs_neighbours = false;            // RoPE pairs each even column with the next, which the runtime cannot.
};

enum class QueryKeyNorm : uint8_t { none, each_head, all_heads };

struct AttentionParts {
  bool has_qkv_bias = false;
  bool has_output_bias = false;
  QueryKeyNorm norm = QueryKeyNorm::none;
  int64_t window_tokens = 0;
  double softcap = 0;
  bool has_rope = true;
  bool has_sinks = false;
  bool scales_queries = false;   // Each query is scaled by its position.
  bool has_output_gate = false;  // The query's projection also gives a gate for the output.
  bool is_one_projection = false;
  std::optional<double> scale;  // It is usually one over the root of a head's width.
};

struct MlpParts {
  int64_t width = 0;  // With 0 it is "intermediate_size".
  std::string module = "mlp";
  bool has_bias = false;
  bool is_one_projection = false;
};

class Decoder;

// One block, with the decoder's sizes at hand.
class Layer : public BlockBuilder {
 public:
  using Sublayer = std::function<Value(Value)>;

  Layer(const Decoder& owner, BlockRole role, const std::string& prefix, int64_t number = 0);

  // With no width, a whole row is normalised together.
  Value normed(const std::string& module, Value input, int64_t slice_width = 0);
  Value self_attention(Value input, const AttentionParts& parts);
  Value mlp(Value input, const MlpParts& parts = {});
  Value routed_mlp(Value input, const ops::Route& router,
                   const std::array<std::string_view, 3>& former_modules = {"gate_proj", "up_proj", "down_proj"});
  // Each sublayer gets the norm of the residual stream, and adds to that stream.
  void with_norms_before(const Sublayer& mix_tokens, const Sublayer& feed_forward);
  // The same with a norm after each sublayer too. It takes the names of the last three norms, and returns the stream.
  Value with_norms_around(const std::array<const char*, 3>& names, const Sublayer& mix_tokens,
                          const Sublayer& feed_forward);

  const Decoder& decoder;
  const int64_t index;
};

class Decoder {
 public:
  Decoder(const JsonFields& fields, Model& described, const DecoderDefaults& defaults);

  // `finish` may add to the embedding's block, whose value it is given.
  void add_embedding(const std::function<void(Layer&, Layer::Value)>& finish = nullptr) const;
  void add_layers(const std::function<void(Layer&)>& describe) const;
  void add_head(const ops::Loss& loss = {}) const;
  // Adds all three, with their usual forms.
  void describe(const std::function<void(Layer&)>& describe_layer) const;

  // Returns each layer's entry in the list of that key, which must be among `known`. `usual` stands in for the list.
  std::vector<std::string> layer_types(const char* key, std::string_view known,
                                       const std::function<std::string(int64_t)>& usual) const;
  // Returns each layer's attention window. `is_windowed` decides, unless the config lists the layers' types.
  std::vector<int64_t> windows(const std::function<bool(int64_t)>& is_windowed, int64_t usual_tokens = 4096) const;
  // Every layer has the window, if the config gives one.
  int64_t optional_window() const;
  ExpertShape read_experts(const char* width_key, int64_t usual_per_token,
                           const char* per_token_key = "num_experts_per_tok") const;
  // Returns angles of null where they cannot be computed, and then notes the cause in the model.
  ops::Rotation read_rotation(const RopeSource& source, int64_t head_width, int64_t rotary_width) const;
  // Notes a key that is set, and changes the model's values in a way that the runtime lacks.
  void refuse_to_train_with(const char* key) const;
  // Takes the biases of all four projections from "attention_bias".
  AttentionParts attention_with_bias(bool usually = false) const;

  const JsonFields& config;
  Model& model;
  const int64_t hidden;
  const int64_t layers;
  const double epsilon;
  const double dropout;
  const double deviation;
  const NormWeight norm_weight;
  const Activation function;
  AttentionShape shape;
  ops::Rotation rotation;
  ops::Rotation windowed_rotation;
  std::optional<int64_t> padding_id;

 private:
  bool ties_head_;
};

double read_softcap(const JsonFields& config, std::string_view key, double fallback);

}  // namespace headroom
