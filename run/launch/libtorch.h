// The PyTorch on this machine, learned from its files without loading it, and which one a card needs.
#pragma once

#include <optional>
#include <string>

#include "support/files.h"

namespace headroom {

struct LibTorch {
  fs::path root;
  std::string version;  // as in "2.11.0+cu130"
  std::string cuda;     // as in "13.0"; empty where there is none, or it is not known
  std::string python;   // This Python has it, if any does.

  bool is_new_enough() const;
  std::string describe() const;
};

std::optional<LibTorch> libtorch_in(const fs::path& root);

// HEADROOM_TORCH_ROOT, or else the first to be found by the activated environment's Python, the one in
// `program_folder`, or the one on PATH.
std::optional<LibTorch> active_libtorch(const fs::path& program_folder);

// The pip command for a PyTorch that has kernels for a card of this compute capability; 0 is any card.
std::string pytorch_install_command(int compute_capability);

// `build_settings` is what at::show_config prints. True where it names no architectures.
bool has_kernels_for(int compute_capability, std::string_view build_settings);

}  // namespace headroom
