#include "planner/stacks/hf/versions.h"

#include <algorithm>

namespace headroom::hf {
namespace {

struct Span {
  Trait trait{};
  int64_t Versions::* library = nullptr;
  int64_t since = 0;
  int64_t until = kNever;
};

constexpr std::array kSpans = {
    Span{Trait::has_sdpa, &Versions::torch, version(2, 0)},
    Span{Trait::sdpa_takes_masks, &Versions::torch, version(2, 1)},
    Span{Trait::drops_gradients_between_steps, &Versions::torch, version(2, 0)},
    Span{Trait::has_foreach_adam, &Versions::torch, version(2, 0)},
    Span{Trait::foreach_adam_works_in_place, &Versions::torch, version(2, 1)},
    Span{Trait::has_expandable_segments, &Versions::torch, version(2, 1)},
    Span{Trait::has_fsdp2, &Versions::torch, version(2, 3)},
    Span{Trait::fused_adam_is_mature, &Versions::torch, version(2, 8)},
    Span{Trait::nccl_avoids_record_stream, &Versions::torch, version(2, 8)},
    Span{Trait::norm_multiplies_in_fp32, &Versions::transformers, version(4, 31)},
    Span{Trait::defaults_to_torch_adamw, &Versions::transformers, version(4, 32)},
    Span{Trait::defaults_to_fused_adamw, &Versions::transformers, version(4, 54)},
    Span{Trait::accumulates_without_sync, &Versions::transformers, version(4, 30)},
    Span{Trait::saves_fsdp_through_host, &Versions::transformers, version(4, 30)},
    Span{Trait::writes_safetensors, &Versions::transformers, version(4, 35)},
    Span{Trait::keeps_16_bit_logits, &Versions::transformers, version(4, 46)},
    Span{Trait::shifts_labels, &Versions::transformers, version(4, 49)},
    Span{Trait::always_makes_sdpa_inputs_contiguous, &Versions::transformers, version(4, 48), version(4, 56)},
    Span{Trait::flash_takes_grouped_keys, &Versions::transformers, version(4, 48)},
    Span{Trait::maps_weight_files, &Versions::transformers, version(4, 51)},
    Span{Trait::builds_boolean_masks, &Versions::transformers, version(4, 53)},
    Span{Trait::sdpa_takes_grouped_keys, &Versions::transformers, version(4, 54)},
    Span{Trait::cache_copies_keys, &Versions::transformers, version(4, 56)},
    Span{Trait::is_version_5, &Versions::transformers, version(5, 0)},
    Span{Trait::fills_other_ranks_with_zeros, &Versions::transformers, version(5, 6), version(5, 23)},
    Span{Trait::defaults_to_fsdp2, &Versions::transformers, version(5, 10)},
    Span{Trait::makes_moments_at_first_step, &Versions::deepspeed, version(0, 13, 5)},
    Span{Trait::makes_buckets_at_first_gradient, &Versions::deepspeed, version(0, 18, 3)},
    Span{Trait::flattens_on_gpu, &Versions::deepspeed, version(0, 19, 0)},
    Span{Trait::stages_updates_on_host, &Versions::deepspeed, version(0, 17, 0)},
    Span{Trait::always_replaces_linear, &Versions::deepspeed, version(0, 19, 4)},
    Span{Trait::pins_by_default, &Versions::deepspeed, version(0, 19, 5)},
};
static_assert(std::ranges::is_sorted(kSpans, {}, &Span::trait) &&
              kSpans.size() == static_cast<size_t>(Trait::pins_by_default) + 1);

constexpr std::string_view kQueryAndValue = "q_proj,v_proj";

constexpr Dialect llama_like(std::string_view family, int64_t since, int64_t sdpa_since, int64_t flash_since,
                             int64_t rope_buffer_until = 0) {
  return {.family = family,
          .lora_targets = kQueryAndValue,
          .since = since,
          .sdpa_since = sdpa_since,
          .flash_since = flash_since,
          .rope_buffer_until = rope_buffer_until};
}

constexpr std::array kDialects = {
    Dialect{.family = "llama",
            .lora_targets = kQueryAndValue,
            .since = version(4, 28),
            .sdpa_since = version(4, 36),
            .flash_since = version(4, 34),
            .fp32_logits_since = version(4, 31),
            .clamped_scores_until = version(4, 31),
            .rope_buffer_until = version(4, 41),
            .flash_always_groups_keys = true},
    llama_like("mistral", version(4, 34), version(4, 37), version(4, 34), version(4, 42)),
    Dialect{.family = "mixtral",
            .lora_targets = kQueryAndValue,
            .since = version(4, 36),
            .sdpa_since = version(4, 37),
            .flash_since = version(4, 36),
            .rope_buffer_until = version(4, 48),
            .has_mixtral_experts = true},
    llama_like("qwen2", version(4, 37), version(4, 37), version(4, 37), version(4, 45)),
    llama_like("qwen3", version(4, 51), version(4, 51), version(4, 51)),
    llama_like("qwen3_moe", version(4, 51), version(4, 51), version(4, 51)),
    Dialect{.family = "gemma2",
            .lora_targets = kQueryAndValue,
            .since = version(4, 42),
            .sdpa_since = version(4, 42),
            .sdpa_until = version(5, 21),
            .flash_since = version(4, 42),
            .has_gemma_norm = true},
    Dialect{.family = "gemma3_text",
            .lora_targets = kQueryAndValue,
            .since = version(4, 50),
            .sdpa_since = version(4, 50),
            .flash_since = version(4, 50),
            .rope_tables = 2,
            .has_gemma_norm = true},
    Dialect{.family = "phi3",
            .lora_targets = "qkv_proj",
            .since = version(4, 41),
            .sdpa_since = version(4, 45),
            .flash_since = version(4, 41),
            .concatenates_after_rope = true},
    Dialect{.family = "gpt2",
            .lora_targets = "c_attn",
            .sdpa_since = version(4, 42),
            .flash_since = version(4, 40),
            .fp32_logits_since = version(4, 48),
            .fp32_softmax_since = kNever,
            .causal_buffer_until = version(5, 2),
            .has_conv1d = true},
    Dialect{.family = "gpt_neox",
            .lora_targets = "query_key_value",
            .sdpa_since = version(4, 42),
            .flash_since = version(4, 36),
            .fp32_logits_since = version(4, 49),
            .fp32_softmax_since = version(4, 49),
            .causal_buffer_until = version(4, 49),
            .rope_buffer_until = version(4, 45),
            .concatenates_after_rope = true},
    Dialect{.family = "gptj",
            .lora_targets = kQueryAndValue,
            .sdpa_since = version(5, 24),
            .flash_since = version(4, 39),
            .causal_buffer_until = version(4, 45),
            .has_fp32_scores = true},
    Dialect{.family = "opt",
            .lora_targets = kQueryAndValue,
            .sdpa_since = version(4, 46),
            .flash_since = version(4, 36),
            .fp32_logits_since = version(4, 49),
            .clamped_scores_until = version(4, 49)},
    Dialect{.family = "bloom",
            .lora_targets = "query_key_value",
            .sdpa_since = kNever,
            .flash_since = kNever,
            .fp32_logits_since = version(4, 49),
            .has_scripted_gelu = true},
};

}  // namespace

bool Versions::have(Trait trait) const {
  const Span& span = kSpans.at(static_cast<size_t>(trait));
  return this->*span.library >= span.since && this->*span.library < span.until;
}

const Dialect& dialect_of(std::string_view family) {
  const auto* const found = std::ranges::find(kDialects, family, &Dialect::family);
  return found == kDialects.end() ? kDialects.front() : *found;
}

}  // namespace headroom::hf
