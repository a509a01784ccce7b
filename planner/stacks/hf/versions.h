// What differs between versions of the libraries, and between families' code in transformers. Read in their sources.
#pragma once

#include <string_view>

#include "planner/job/settings.h"

namespace headroom::hf {

inline constexpr int64_t kNewestTorch = version(2, 16, 0);
inline constexpr int64_t kNewestTransformers = version(5, 27, 1);
inline constexpr int64_t kNewestDeepSpeed = version(0, 20, 3);
inline constexpr int64_t kOldestTransformers = version(4, 28);
inline constexpr int64_t kNever = INT64_MAX;

enum class Trait : uint8_t {
  // PyTorch
  has_sdpa,
  sdpa_takes_masks,
  drops_gradients_between_steps,
  has_foreach_adam,
  foreach_adam_works_in_place,
  has_expandable_segments,
  has_fsdp2,
  fused_adam_is_mature,
  nccl_avoids_record_stream,
  // transformers
  norm_multiplies_in_fp32,
  defaults_to_torch_adamw,
  defaults_to_fused_adamw,
  accumulates_without_sync,
  saves_fsdp_through_host,
  writes_safetensors,
  keeps_16_bit_logits,
  shifts_labels,
  always_makes_sdpa_inputs_contiguous,
  flash_takes_grouped_keys,
  maps_weight_files,
  builds_boolean_masks,
  sdpa_takes_grouped_keys,
  cache_copies_keys,
  is_version_5,  // the checkpoint's dtype, no cache, non-reentrant checkpointing, fused experts, 50 GB files
  fills_other_ranks_with_zeros,
  defaults_to_fsdp2,
  // DeepSpeed
  makes_moments_at_first_step,
  makes_buckets_at_first_gradient,
  flattens_on_gpu,
  stages_updates_on_host,
  always_replaces_linear,
  pins_by_default,
};

struct Versions {
  int64_t torch = kNewestTorch;
  int64_t transformers = kNewestTransformers;
  int64_t deepspeed = kNewestDeepSpeed;

  bool have(Trait trait) const;
};

// Each `since` or `until` is a version of transformers.
struct Dialect {
  std::string_view family;
  std::string_view lora_targets;  // peft's default
  int64_t since = 0;
  int64_t sdpa_since = 0;
  int64_t sdpa_until = kNever;
  int64_t flash_since = 0;
  int64_t fp32_logits_since = 0;
  int64_t fp32_softmax_since = 0;
  int64_t clamped_scores_until = 0;
  int64_t causal_buffer_until = 0;  // a boolean triangle in each layer
  int64_t rope_buffer_until = 0;    // cosines and sines for every position, in each layer
  int64_t rope_tables = 1;          // Gemma 3's windowed layers have their own
  bool has_fp32_scores = false;
  bool has_gemma_norm = false;
  bool has_scripted_gelu = false;
  bool concatenates_after_rope = false;
  bool flash_always_groups_keys = false;
  bool has_conv1d = false;           // in place of its layers' Linear
  bool has_mixtral_experts = false;  // named w1 to w3, with the router's shares left in fp32
};

// Llama's, for a family that has none of its own.
const Dialect& dialect_of(std::string_view family);

}  // namespace headroom::hf
