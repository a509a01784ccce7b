// Copies of a model with only a few of each kind of layer, so that equal layers are priced once.
#pragma once

#include <memory>
#include <optional>

#include "models/model.h"

namespace headroom {

// The longer one has one more period of the model's repeated layers than the shorter.
struct ShortModels {
  std::shared_ptr<const Model> shorter;
  std::shared_ptr<const Model> longer;
  int64_t periods_left_out = 0;  // The longer model lacks so many periods.
};

// Returns nothing where the two together would be nearly as deep as the model.
std::optional<ShortModels> shorten(const Model& model);

}  // namespace headroom
