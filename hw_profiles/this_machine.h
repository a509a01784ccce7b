#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "hw_profiles/profiles.h"

namespace headroom {

struct InstalledGpu {
  std::string driver_name;
  int64_t capacity_bytes = 0;
  int64_t free_bytes = 0;  // It is the capacity, where the driver does not tell.
  int compute_capability = 0;
  int driver_version = 0;  // This is the newest CUDA that the driver takes, as in 13000.
  // Each of these is 0 where the driver does not tell.
  int multiprocessors = 0;
  double cycles_per_second = 0;
  double memory_bytes_per_second = 0;
  bool is_integrated = false;
};

// Asks the CUDA driver, so CUDA_VISIBLE_DEVICES applies. Empty where there is none.
std::vector<InstalledGpu> installed_gpus();

// Whether the name that a driver reports has one of a profile's `driver_names` in it.
bool names_card(const std::string& driver_name, const std::string& word);

// Returns the built-in profile of that card in about that size.
std::optional<GpuProfile> profile_of(const InstalledGpu& gpu);

// Works a profile out from what the driver reports. Its rates are estimates.
GpuProfile estimated_profile(const InstalledGpu& gpu);

// The machine's RAM, or the control group's limit where that is lower.
int64_t usable_ram_bytes();

}  // namespace headroom
