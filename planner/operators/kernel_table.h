// Everything that differs between devices and kernels. The cpu bounds are tested against a counting allocator.
// The cuda ones are read from PyTorch's source, and have not been measured on a GPU.
#pragma once

#include "planner/operators/operator_rules.h"

namespace headroom {

// The cpu's attention takes this many queries at a time, and works on whole tiles of 64 keys.
inline constexpr int64_t kCpuAttentionRows = 48;
int64_t cpu_attention_padded_tokens(int64_t tokens);
// Returns the fp32 elements that each thread needs.
int64_t cpu_attention_scratch_elements(int64_t tokens, int64_t head_width, bool is_backward);

OperatorRule attention_rule(const Operator& op, const RuleContext& context);

int64_t dropout_workspace_bytes(int64_t mask_elements, const RuleContext& context);
int64_t norm_workspace_bytes(int64_t slices, int64_t slice_width);
int64_t index_add_workspace_bytes(int64_t width, const RuleContext& context);

// What any kernel may take for scalars and for the partial results of a reduction.
int64_t small_workspace_bytes(const RuleContext& context);

int64_t resident_workspace_bytes(const Cluster& cluster);

}  // namespace headroom
