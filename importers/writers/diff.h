#pragma once

#include "importers/facts.h"

namespace headroom::setup {

// As `diff -u` prints it. Empty where the texts are the same.
std::string unified_diff(const Document& before, const Document& after);

}  // namespace headroom::setup
