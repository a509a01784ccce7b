// Gives the defaults of the hf and torch stacks, and the set-ups that they cannot run.
#pragma once

#include "planner/job/choices.h"
#include "planner/job/finding.h"

namespace headroom::hf {

std::optional<UnsupportedOption> first_unsupported(const Job& job, const Choices& choices);
// Fills in precision, attention, loss and LoRA's targets. Throws InputError for a target that the model lacks.
void take_defaults(const Job& job, const Choices& choices, Strategy& strategy);

// Whether this version of transformers has it for this family.
bool library_has(Attention kernel, const Job& job, const Strategy& strategy);
Attention best_attention(const Job& job, const Strategy& strategy);

// The nearest precision for a card without bf16.
Precision in_fp16(const Strategy& strategy);

void add_obstacles(const Job& job, const Strategy& strategy, std::vector<Finding>& found);

// The settings that were left out and that bear on this strategy, as "KEY=VALUE".
std::vector<std::string> assumed_settings(const Job& job, const Strategy& strategy);
std::vector<std::string> packages(const Job& job, const Strategy& strategy);

std::vector<Unmodelled> not_modelled(const Job& job, const Strategy& strategy);

}  // namespace headroom::hf
