// DeepSeek's two sublayers, which GLM's mixtures of experts have taken over.
#pragma once

#include "models/families/decoder.h"

namespace headroom {

struct LatentDefaults {
  int64_t query_rank = 0;
  int64_t plain_width = 0;  // RoPE does not turn so many columns of each head.
  int64_t value_width = 0;
};

// Multi-head latent attention: queries, and keys with values, each pass through a narrow projection.
Layer::Value latent_attention(Layer& layer, Layer::Value input, const LatentDefaults& defaults);

// Routed experts, beside shared ones that see every token.
Layer::Value routed_and_shared_experts(Layer& layer, Layer::Value input, Routing routing, int64_t usual_per_token,
                                       int64_t usual_shared);

}  // namespace headroom
