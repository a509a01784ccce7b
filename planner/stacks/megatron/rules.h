// Gives the options and the defaults of Megatron-LM and nanotron, as their sources show them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "planner/job/choices.h"
#include "planner/job/finding.h"

namespace headroom::megatron {

// A strategy with every open detail settled.
struct Details {
  Details(const Job& job, const Strategy& strategy);

  int64_t torch_version = 0;
  bool is_nanotron = false;
  bool is_collie = false;  // It has Megatron-LM's parallel layers, in plain PyTorch modules under DeepSpeed.
  bool splits_tokens = false;
  DType gradient_dtype{};
  bool has_gradient_buffer = false;  // Without one, autograd's own gradients are the only ones.
  bool records_streams = false;      // a collective's tensors are not reused until the GPU has caught up
};

void take_defaults(const Job& job, const Choices& choices, Strategy& strategy);
std::vector<std::string> assumed_settings(const Job& job, const Strategy& strategy);

Attention best_attention(const Job& job, const Strategy& strategy);
std::optional<UnsupportedOption> first_unsupported(const Job& job, const Choices& choices);
void add_obstacles(const Job& job, const Strategy& strategy, std::vector<Finding>& found);

}  // namespace headroom::megatron
