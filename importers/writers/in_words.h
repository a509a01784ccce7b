#pragma once

#include <string>

namespace headroom::setup {

// Our flags, as what a Trainer user would change: "--checkpointing full" is "turn on gradient_checkpointing".
std::string in_users_words(const std::string& flags);

}  // namespace headroom::setup
