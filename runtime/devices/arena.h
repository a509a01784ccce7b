#pragma once

#include <atomic>
#include <optional>

#include "planner/simulator/allocators.h"

namespace headroom {

// The cpu device's memory. malloc gives large blocks back to the system, and each reuse then pays for page faults.
// This keeps its pages, in huge ones where the system has them, and places blocks as the planner predicts.
class Arena {
 public:
  // Returns nothing where the system will not lend the addresses, as under `ulimit -v`.
  std::optional<Allocation> allocate(int64_t bytes, Stream stream);
  void free(const Allocation& allocation) { places_.free(allocation); }
  void* address_of(const Allocation& allocation) const {
    return starts_.at(allocation.pool).load() + allocation.address;
  }
  // The only call that needs no lock. Empty for memory from elsewhere.
  std::optional<Stream> stream_of(const void* address) const;

 private:
  ExpandableSegmentsModel places_;
  std::array<std::atomic<std::byte*>, kPools> starts_{};
  std::array<int64_t, kPools> usable_bytes_{};
};

}  // namespace headroom
