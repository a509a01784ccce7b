// scaled_dot_product_attention: which kernel PyTorch picks, and what each allocates.
#pragma once

#include "planner/stacks/emulation/engine.h"

namespace headroom::emulation {

enum class AttentionKernel : uint8_t { flash, efficient, math, cpu_flash };
constexpr auto names_of(AttentionKernel /*tag*/) { return spellings("flash", "memory-efficient", "math", "CPU flash"); }

struct AttentionCall {
  int64_t samples = 0;
  int64_t tokens = 0;  // Each sample has so many.
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_width = 0;
  int64_t narrower_value_width = 0;  // It is 0 where values are as wide as keys.
  double dropout = 0;
  DType dtype{};
  bool has_mask = false;
  bool mask_needs_gradient = false;
  int64_t other_key_tokens = 0;  // It is 0 where there are as many keys as queries.

  int64_t output_elements() const {
    return samples * tokens * heads * (narrower_value_width > 0 ? narrower_value_width : head_width);
  }
  int64_t key_tokens() const { return other_key_tokens > 0 ? other_key_tokens : tokens; }
  int64_t score_elements() const { return samples * heads * tokens * key_tokens(); }
};

struct AttentionSupport {
  int compute_capability = 0;  // 0 on the cpu device
  bool has_sdpa = true;
  bool efficient_takes_masks = true;
  int64_t widest_flash_head = 256;
};

// Follows aten/src/ATen/native/transformers/cuda/sdp_utils.cpp. cuDNN's kernel, which some versions prefer on Hopper,
// saves what the others do, and is counted as whichever of them would run.
AttentionKernel choose_kernel(const AttentionCall& call, const AttentionSupport& support);

// `mask` may be empty, and is boolean where its type is `byte`.
Tensor fused_attention(AttentionKernel kernel, const AttentionCall& call, Tensor query, Tensor key, Tensor value,
                       Tensor mask);

}  // namespace headroom::emulation
