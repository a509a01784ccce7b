#pragma once

#include <cstdint>
#include <vector>

namespace headroom {

class JsonFields;

// Rotary position embedding, with any scaling already applied.
struct Rope {
  std::vector<double> radians_per_token;  // one for each pair of a head's columns
  double magnitude = 1;
  bool changes_past_max_positions = false;  // Dynamic scaling does, and these frequencies do not cover that.
  // LongRoPE has other frequencies for sequences of more than this many tokens.
  int64_t short_tokens = 0;
  std::vector<double> long_radians_per_token;

  const std::vector<double>& frequencies_at(int64_t seq_len) const {
    return short_tokens > 0 && seq_len > short_tokens ? long_radians_per_token : radians_per_token;
  }
  int64_t rotary_width() const { return 2 * static_cast<int64_t>(radians_per_token.size()); }
};

// Which of a model's RoPEs is read, and what the family takes where config.json is silent.
struct RopeSource {
  double theta = 10'000;
  const char* layer_type = "full_attention";  // transformers 5 may list the parameters by this.
  const char* theta_key = "rope_theta";
  bool takes_scaling = true;  // "rope_scaling" applies to these layers.
  const char* usual_parameters = "{}";
};

// Reads rope_theta and rope_scaling, or transformers 5's rope_parameters.
Rope read_rope(const JsonFields& config, const RopeSource& source, int64_t rotary_width, int64_t max_positions);

}  // namespace headroom
