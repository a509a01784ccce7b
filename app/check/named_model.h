// The model that a set-up names, which is often a path on another machine.
#pragma once

#include "app/check/examination.h"

namespace headroom {

// Where there is none, `examination` is told why.
std::optional<Model> read_model(const Flags& given, Examination& examination);

// peft passes over targets that the model lacks, and a model's own remote code may name its layers otherwise.
void keep_known_targets(const Model& model, Examination& examination);

}  // namespace headroom
