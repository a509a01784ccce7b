// The model that a run began from, and how it is recognised later.
#pragma once

#include "models/model.h"
#include "run/checkpoints/manifest.h"

namespace headroom {

// These are keys of RunIdentity. Only a run that trains an adapter has the second, since only it needs the base again.
inline constexpr const char* kModelKey = "--model";
inline constexpr const char* kBaseWeightsKey = "base_weights";

// Hashes the config and the start of each tensor. `weights` is empty for random ones.
std::string model_fingerprint(const std::string& config_text, const Model& model, const fs::path& weights);

// Hashes every value, whatever files and types they are stored in.
std::string checksum_of_weights(const Model& model, const fs::path& weights);

// It changes when any of the weights' files is written to or replaced, and reads none of them but their headers.
std::string file_stamps(const Model& model, const fs::path& weights);

// Throws InputError unless these are the weights that the run with this identity trained its adapter on.
void check_is_base(const RunIdentity& identity, const std::string& config_text, const Model& model,
                   const fs::path& weights);

}  // namespace headroom
