// One reader for each kind of file. They add facts, and give them no meaning.
#pragma once

#include "importers/facts.h"

namespace headroom::setup {

// Reads the files that were named, whatever their kind, and those that they refer to.
Facts read_files(Workspace& workspace, const std::vector<fs::path>& files);

// These return whether the document held anything of their kind.
bool read_launch_script(const Document& document, Workspace& workspace, Facts& facts);
bool read_accelerate_env(const Document& document, Facts& facts);
bool read_accelerate_dialogue(const Document& document, Facts& facts);
bool read_package_list(const Document& document, Facts& facts);
bool read_nvidia_smi(const Document& document, Facts& facts);
bool read_log(const Document& document, Facts& facts);

void read_training_script(const Document& document, Facts& facts);
void read_hostfile(const Document& document, Facts& facts);

enum class ConfigKind : uint8_t { unknown, accelerate, deepspeed, fsdp, arguments, model, other };
// YAML or JSON. With `unknown`, the keys tell its kind, which is returned.
ConfigKind read_config(const Document& document, ConfigKind kind, Facts& facts);
// YAML with spaces for the tabs that indent it. JSON stays as it is.
std::string indented_with_spaces(const Document& document);
// Without comments and trailing commas.
std::string as_strict_json(const Document& document);

// Trainer's name for an option of a training script, however it was spelt. A command line may shorten one.
std::string canonical_option(std::string_view spelling, bool may_be_shortened = false);
// The option that bears on memory and that this name is a slip of the fingers for, or nothing.
std::string intended_option(std::string_view spelling);

}  // namespace headroom::setup
