// Lists the differences between the families' code in transformers, as its source shows them.
#pragma once

#include <string_view>

#include "models/model.h"
#include "planner/stacks/emulation/versions.h"

namespace headroom::hf {

using emulation::kNever;
using emulation::Trait;
using emulation::Versions;

// Each `since` or `until` is a version of transformers.
struct Dialect {
  std::string_view families;      // Their model types are separated by spaces.
  std::string_view lora_targets;  // peft's default
  int64_t since = 0;
  int64_t sdpa_since = 0;
  int64_t sdpa_until = kNever;
  int64_t flash_since = 0;
  int64_t fp32_logits_since = 0;
  int64_t fp32_softmax_since = 0;
  int64_t clamped_scores_until = 0;
  int64_t causal_buffer_until = 0;  // Each layer had a boolean triangle.
  int64_t rope_buffer_until = 0;    // Each layer had cosines and sines for every position.
  int64_t rope_tables = 1;          // Gemma 3's windowed layers have their own
  bool has_liger_kernels = false;   // It is in MODEL_TYPE_TO_APPLY_LIGER_FN.
  bool has_fp32_scores = false;
  bool scales_after_embedding = false;  // The scaling is outside that module, and so after any hook on it.
  bool has_fp32_rope = false;
  bool has_positions_by_sample = false;  // Images would give each sample its own.
  bool rotates_each_at_once = false;     // Otherwise queries and keys turn together, once the values are projected too.
  bool has_scripted_gelu = false;
  bool concatenates_after_rope = false;
  bool flash_always_groups_keys = false;
  bool has_conv1d = false;           // Its layers use Conv1D in place of Linear.
  bool has_mixtral_experts = false;  // They are named w1 to w3.
  // The experts were never modules of their own, so peft does not take a linear layer's name to mean them.
  bool always_fuses_experts = false;
};

// Returns Llama's for a model that is only approximated. A traced model's is valid as long as the model is.
Dialect dialect_of(const Model& model);

}  // namespace headroom::hf
