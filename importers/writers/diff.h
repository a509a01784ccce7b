#pragma once

#include "importers/facts.h"

namespace headroom::setup {

// Returns what `diff -u` would print, with any secret hidden. It is empty where the texts are the same.
std::string unified_diff(const Document& before, const Document& after);

}  // namespace headroom::setup
