#include "planner/stacks/hf/dialects.h"

#include <algorithm>

#include "models/adapters.h"
#include "models/tracing/trace.h"
#include "support/names.h"

namespace headroom::hf {
namespace {

constexpr std::string_view kQueryAndValue = "q_proj,v_proj";

constexpr Dialect llama_like(std::string_view family, int64_t since, int64_t sdpa_since, int64_t flash_since,
                             int64_t rope_buffer_until = 0) {
  return {.families = family,
          .lora_targets = kQueryAndValue,
          .since = since,
          .sdpa_since = sdpa_since,
          .flash_since = flash_since,
          .rope_buffer_until = rope_buffer_until,
          .has_liger_kernels = true};
}

// These have had SDPA and flash attention from the start. peft has no default targets for most of them, and Llama's
// stand in.
constexpr Dialect recent(std::string_view families, int64_t since, Dialect dialect) {
  dialect.families = families;
  dialect.lora_targets = kQueryAndValue;
  dialect.since = dialect.sdpa_since = dialect.flash_since = since;
  return dialect;
}

constexpr Dialect latent(std::string_view families, int64_t since) {
  Dialect dialect = recent(families, since, {.concatenates_after_rope = true});
  dialect.lora_targets = "q_proj,q_b_proj,kv_b_proj";
  return dialect;
}

constexpr std::array kDialects = {
    Dialect{.families = "llama",
            .lora_targets = kQueryAndValue,
            .since = version(4, 28),
            .sdpa_since = version(4, 36),
            .flash_since = version(4, 34),
            .fp32_logits_since = version(4, 31),
            .clamped_scores_until = version(4, 31),
            .rope_buffer_until = version(4, 41),
            .has_liger_kernels = true,
            .flash_always_groups_keys = true},
    llama_like("mistral", version(4, 34), version(4, 37), version(4, 34), version(4, 42)),
    Dialect{.families = "mixtral",
            .lora_targets = kQueryAndValue,
            .since = version(4, 36),
            .sdpa_since = version(4, 37),
            .flash_since = version(4, 36),
            .rope_buffer_until = version(4, 48),
            .has_liger_kernels = true,
            .has_mixtral_experts = true},
    llama_like("qwen2", version(4, 37), version(4, 37), version(4, 37), version(4, 45)),
    recent("qwen2_vl", version(4, 45), {.has_liger_kernels = true, .has_positions_by_sample = true}),
    recent("qwen2_5_vl", version(4, 49), {.has_liger_kernels = true, .has_positions_by_sample = true}),
    llama_like("qwen3", version(4, 51), version(4, 51), version(4, 51)),
    llama_like("qwen3_moe", version(4, 51), version(4, 51), version(4, 51)),
    recent("qwen2_moe", version(4, 40), {}),
    recent("ministral", version(4, 57), {.has_liger_kernels = true}),
    recent("qwen3_vl", version(4, 57), {.has_liger_kernels = true, .has_positions_by_sample = true}),
    recent("qwen3_vl_moe", version(4, 57),
           {.has_liger_kernels = true, .has_positions_by_sample = true, .always_fuses_experts = true}),
    recent("qwen3_next", version(4, 57), {.has_liger_kernels = true, .concatenates_after_rope = true}),
    recent("qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text", version(5, 2),
           {.has_liger_kernels = true,
            .has_positions_by_sample = true,
            .concatenates_after_rope = true,
            .always_fuses_experts = true}),
    recent("mistral3", version(4, 50), {}),
    recent("ministral3", version(5, 0), {}),
    recent("gemma", version(4, 38), {.has_liger_kernels = true}),
    recent("gemma4 gemma4_text", version(5, 5),
           {.has_liger_kernels = true, .rotates_each_at_once = true, .always_fuses_experts = true}),
    // Only kernels from the Hub take its sinks.
    Dialect{.families = "gpt_oss",
            .lora_targets = kQueryAndValue,
            .since = version(4, 55),
            .sdpa_since = kNever,
            .flash_since = kNever,
            .fp32_softmax_since = kNever,
            .has_liger_kernels = true,
            .concatenates_after_rope = true,
            .always_fuses_experts = true},
    latent("deepseek_v2", version(4, 54)),
    latent("deepseek_v3", version(4, 51)),
    latent("glm4_moe_lite", version(5, 0)),
    recent("glm", version(4, 46), {.concatenates_after_rope = true}),
    recent("glm4", version(4, 52), {.has_liger_kernels = true, .concatenates_after_rope = true}),
    recent("glm4_moe", version(4, 54), {.concatenates_after_rope = true}),
    recent("olmo2", version(4, 47), {.has_liger_kernels = true, .has_fp32_rope = true}),
    recent("olmo3", version(4, 57), {.has_liger_kernels = true, .has_fp32_rope = true}),
    recent("olmoe", version(4, 45), {}),
    recent("granite", version(4, 45), {.has_liger_kernels = true, .scales_after_embedding = true}),
    recent("smollm3", version(4, 53), {.has_liger_kernels = true}),
    Dialect{.families = "gemma2",
            .lora_targets = kQueryAndValue,
            .since = version(4, 42),
            .sdpa_since = version(4, 42),
            .sdpa_until = version(5, 21),
            .flash_since = version(4, 42),
            .has_liger_kernels = true},
    Dialect{.families = "gemma3_text",
            .lora_targets = kQueryAndValue,
            .since = version(4, 50),
            .sdpa_since = version(4, 50),
            .flash_since = version(4, 50),
            .rope_tables = 2,
            .has_liger_kernels = true},
    Dialect{.families = "phi3",
            .lora_targets = "qkv_proj",
            .since = version(4, 41),
            .sdpa_since = version(4, 45),
            .flash_since = version(4, 41),
            .has_liger_kernels = true,
            .concatenates_after_rope = true},
    Dialect{.families = "gpt2",
            .lora_targets = "c_attn",
            .sdpa_since = version(4, 42),
            .flash_since = version(4, 40),
            .fp32_logits_since = version(4, 48),
            .fp32_softmax_since = kNever,
            .causal_buffer_until = version(5, 2),
            .has_conv1d = true},
    Dialect{.families = "gpt_neox",
            .lora_targets = "query_key_value",
            .sdpa_since = version(4, 42),
            .flash_since = version(4, 36),
            .fp32_logits_since = version(4, 49),
            .fp32_softmax_since = version(4, 49),
            .causal_buffer_until = version(4, 49),
            .rope_buffer_until = version(4, 45),
            .concatenates_after_rope = true},
    Dialect{.families = "gptj",
            .lora_targets = kQueryAndValue,
            .sdpa_since = version(5, 24),
            .flash_since = version(4, 39),
            .causal_buffer_until = version(4, 45),
            .has_fp32_scores = true},
    Dialect{.families = "opt",
            .lora_targets = kQueryAndValue,
            .sdpa_since = version(4, 46),
            .flash_since = version(4, 36),
            .fp32_logits_since = version(4, 49),
            .clamped_scores_until = version(4, 49)},
    Dialect{.families = "bloom",
            .lora_targets = "query_key_value",
            .sdpa_since = kNever,
            .flash_since = kNever,
            .fp32_logits_since = version(4, 49),
            .has_scripted_gelu = true},
};

// The trace itself has all else that sets a family apart. Where peft has no default targets, all are taken.
Dialect traced_dialect(const tracing::Trace& trace) {
  return {.lora_targets = trace.lora_targets.empty() ? kAllLinear : std::string_view(trace.lora_targets),
          .sdpa_since = trace.has_sdpa ? 0 : kNever,
          .flash_since = trace.has_flash ? 0 : kNever};
}

}  // namespace

Dialect dialect_of(const Model& model) {
  if (model.trace) return traced_dialect(*model.trace);
  const auto* const found =
      std::ranges::find_if(kDialects, [&model](const Dialect& each) { return is_among(model.family, each.families); });
  return found == kDialects.end() ? kDialects.front() : *found;
}

}  // namespace headroom::hf
