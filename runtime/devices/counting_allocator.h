#pragma once

#include <c10/core/Allocator.h>

#include <mutex>
#include <unordered_map>

#include "runtime/devices/arena.h"

namespace headroom {

// Stands in for a card: counts every tensor that LibTorch allocates, kernels' own temporaries included, and fails at
// its limit. Memory counts as the device's unless the thread has said that it works for the host, so a kernel's
// worker threads are never missed.
class CountingAllocator final : public c10::Allocator {
 public:
  enum class Pool : uint8_t { device, host };

  // `type` is CPU, or Meta, for which no memory is taken. It lives as long as the process.
  static CountingAllocator& install(c10::DeviceType type, int64_t limit_bytes, bool poisons);

  // Returns the pool that this thread used until now.
  static Pool use_pool(Pool pool);
  bool is_from(const c10::DataPtr& pointer, Pool pool);

  c10::DataPtr allocate(size_t bytes) override;
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

  int64_t take_peak_bytes(Pool pool);

 private:
  struct Block {
    Pool pool;
    int64_t counted_bytes;
    std::optional<Allocation> in_arena;
  };
  struct Count {
    int64_t live_bytes = 0;
    int64_t peak_bytes = 0;
  };

  CountingAllocator(c10::DeviceType type, int64_t limit_bytes, bool poisons)
      : type_(type), limit_bytes_(limit_bytes), poisons_(poisons) {}
  Count& count_of(Pool pool) { return pool == Pool::device ? device_ : host_; }
  static void release(void* address);

  c10::DeviceType type_;
  int64_t limit_bytes_;
  bool poisons_;
  std::mutex mutex_;
  std::unordered_map<void*, Block> blocks_;
  Arena arena_;
  Count device_;
  Count host_;
};

}  // namespace headroom
