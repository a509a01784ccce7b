// A strategy with every open detail settled, as the libraries of that version would settle it.
#pragma once

#include "planner/job/job.h"
#include "planner/stacks/emulation/fused_attention.h"
#include "planner/stacks/hf/dialects.h"

namespace headroom::hf {

// How Trainer's default AdamW works.
OptimizerImpl trainer_optimizer_impl(const Versions& versions, bool is_cpu);

class Behaviour {
 public:
  Behaviour(const Job& job, const Strategy& strategy);

  // Returns the value that was given, or else the default.
  int64_t value(Setting setting) const { return settled_[setting].value_or(0); }
  bool is_on(Setting setting) const { return value(setting) != 0; }
  bool has(Trait trait) const { return versions.have(trait); }
  // Whether transformers is at least this new. The torch stack's models are written as the newest are.
  bool reaches(int64_t transformers_version) const { return versions.transformers >= transformers_version; }
  template <typename Enum>
  Enum choice(Setting setting) const {
    return static_cast<Enum>(value(setting));
  }
  // Whether the job runs under the framework that this setting gives the version of.
  bool is_under(Setting framework) const { return is_on(framework); }
  bool has_fused_experts() const { return has(Trait::is_version_5) || dialect.always_fuses_experts; }
  // Takes `fused_norm`, `fused_rope` or `fused_gate`.
  bool fuses(Setting part) const { return is_on(part) || is_on(Setting::compiled); }
  // Whether the job asks for Liger's kernels, and Liger has none for its family.
  bool is_passed_over_by_liger() const;

  Attention attention_for(const ops::Attention& op) const;
  // These return a layer's call of attention, and the kernel that scaled_dot_product_attention would pick for it.
  // `is_masked` is given where a trace shows whether the layer has a mask.
  emulation::AttentionCall attention_call(const ops::Attention& op, int64_t samples, int64_t tokens,
                                          std::optional<bool> is_masked = {}) const;
  emulation::AttentionKernel attention_kernel(const emulation::AttentionCall& call) const;

  Versions versions;
  Dialect dialect;
  bool is_hf = false;
  bool uses_deepspeed = false;
  DType weight_dtype{};  // The forward pass finds the base model's weights in this type.
  DType load_dtype{};
  DType checkpoint_dtype{};
  std::optional<DType> autocast;
  const Quantization* stored_quantization = nullptr;  // It is the checkpoint's, where the weights stay so.
  Loss loss{};                                        // This loss really runs, whichever was asked for.

 private:
  void settle_checkpoint();
  void settle_framework();
  void settle_kernels();
  void settle_objective();
  void settle_types();
  void settle_model_code();
  void settle_deepspeed();
  void settle_fsdp();
  void assume(Setting setting, int64_t value);
  template <typename Enum>
    requires std::is_enum_v<Enum>
  void assume(Setting setting, Enum value) {
    assume(setting, static_cast<int64_t>(value));
  }

  const Job& job_;
  const Strategy& strategy_;
  Settings settled_;
};

}  // namespace headroom::hf
