// Models of allocators. They see sizes in the order of a replay, and know nothing of schedules.
#pragma once

#include <boost/container/flat_map.hpp>
#include <boost/container/flat_set.hpp>
#include <cstdint>
#include <map>
#include <vector>

#include "planner/schedule/schedule.h"

namespace headroom {

struct Allocation {
  int64_t address = 0;
  int64_t bytes = 0;  // This is the size after rounding.
  uint8_t pool = 0;
};

class AllocatorModel {
 public:
  AllocatorModel() = default;
  AllocatorModel(const AllocatorModel&) = delete;
  AllocatorModel& operator=(const AllocatorModel&) = delete;
  virtual ~AllocatorModel() = default;

  virtual Allocation allocate(int64_t bytes, Stream stream) = 0;
  virtual void free(const Allocation& allocation) = 0;
  // Returns the bytes that the allocator has taken from the device, used or not.
  virtual int64_t reserved_bytes() const = 0;
  // Returns the bytes that this request would add to the reserved ones.
  virtual int64_t growth_bytes(int64_t bytes, Stream stream) const = 0;
  virtual void release_cache() = 0;
  // The second try, once the cache has been released.
  virtual Allocation retry(int64_t bytes, Stream stream) { return allocate(bytes, stream); }
};

// The cpu device's: it rounds, and holds nothing back.
class CountingAllocatorModel final : public AllocatorModel {
 public:
  Allocation allocate(int64_t bytes, Stream stream) override;
  void free(const Allocation& allocation) override { live_bytes_ -= allocation.bytes; }
  int64_t reserved_bytes() const override { return live_bytes_; }
  int64_t growth_bytes(int64_t bytes, Stream /*stream*/) const override { return bytes; }
  void release_cache() override {}

 private:
  int64_t live_bytes_ = 0;
};

// A small and a large one for each stream.
inline constexpr size_t kPools = 2 * kCountOf<Stream>;

// PyTorch's CUDA allocator as it comes (c10/cuda/CUDACachingAllocator.cpp): segments from cudaMalloc, split into
// blocks.
class CachingAllocatorModel final : public AllocatorModel {
 public:
  explicit CachingAllocatorModel(int64_t largest_split_bytes = 0);

  Allocation allocate(int64_t bytes, Stream stream) override;
  void free(const Allocation& allocation) override;
  int64_t reserved_bytes() const override { return reserved_bytes_; }
  int64_t growth_bytes(int64_t bytes, Stream stream) const override;
  // Gives back every segment that is wholly free.
  void release_cache() override;
  // It asks for a new segment, without looking again at the blocks that waiting for the streams has freed.
  Allocation retry(int64_t bytes, Stream stream) override { return take(bytes, stream, /*looks_in_cache=*/false); }

 private:
  static constexpr uint32_t kNoBlock = UINT32_MAX;
  struct Block {
    int64_t address = 0;
    int64_t bytes = 0;
    uint32_t previous = kNoBlock;  // This block comes before it in its segment.
    uint32_t next = kNoBlock;
    bool is_free = false;
  };
  struct FreeBlock {
    int64_t bytes = 0;
    int64_t address = 0;
    uint32_t index = 0;

    bool operator<(const FreeBlock& other) const {
      return bytes != other.bytes ? bytes < other.bytes : address < other.address;
    }
  };
  using Pool = boost::container::flat_set<FreeBlock>;

  Pool::const_iterator find(const Pool& pool, int64_t bytes) const;
  Allocation take(int64_t bytes, Stream stream, bool looks_in_cache);
  uint32_t add_block(const Block& block);
  bool is_whole_segment(uint32_t index) const;
  void insert(uint8_t pool, uint32_t index);
  void remove(uint8_t pool, const Pool::const_iterator& entry);
  void absorb_next(uint32_t index);

  int64_t largest_split_bytes_;
  std::vector<Block> blocks_;
  std::vector<uint32_t> spare_indices_;
  std::array<Pool, kPools> pools_;
  std::array<int64_t, kPools> free_segments_{};  // Each pool has so many that are wholly free.
  int64_t next_address_ = 0;
  int64_t reserved_bytes_ = 0;
};

// The same with expandable segments, which our runtime turns on.
class ExpandableSegmentsModel final : public AllocatorModel {
 public:
  Allocation allocate(int64_t bytes, Stream stream) override;
  void free(const Allocation& allocation) override;
  int64_t reserved_bytes() const override { return reserved_bytes_; }
  int64_t growth_bytes(int64_t bytes, Stream stream) const override;
  // Unmaps every page that is wholly free, even in the middle.
  void release_cache() override;

 private:
  // One growing range of addresses: the smallest hole that fits is used, or else the end.
  struct Segment {
    int64_t end = 0;
    int64_t mapped_end = 0;
    int64_t mapped_bytes = 0;
    bool has_freed = false;  // A block was freed after the cache was last released.
    boost::container::flat_map<int64_t, int64_t> hole_bytes_by_address;
    boost::container::flat_set<std::pair<int64_t, int64_t>> holes_by_size;
    std::map<int64_t, int64_t> unmapped_end_by_start;  // These are the gaps before `mapped_end`.

    void add_hole(int64_t address, int64_t bytes);
    void remove_hole(int64_t address, int64_t bytes);
    int64_t address_for(int64_t bytes) const;
    int64_t unmapped_bytes(int64_t start, int64_t stop) const;
    void forget_unmapped(int64_t start, int64_t stop);
  };

  std::array<Segment, kPools> segments_;
  int64_t reserved_bytes_ = 0;
};

// PyTorch's pinned host allocator (ATen/core/CachingHostAllocator.h).
class PinnedCacheModel {
 public:
  void allocate(int64_t bytes);
  void free(int64_t bytes);
  // Held, but not asked for.
  int64_t slack_bytes() const { return slack_bytes_; }

 private:
  std::array<int64_t, 64> free_blocks_by_power_{};
  int64_t slack_bytes_ = 0;
};

}  // namespace headroom
