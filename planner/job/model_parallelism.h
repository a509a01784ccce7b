// Which degrees a job can take, and how its layers are dealt to the stages.
#pragma once

#include <string>
#include <vector>

#include "planner/job/choices.h"
#include "planner/schedule/placement.h"

namespace headroom {

// Names the flag at fault and the cause, or returns an empty text where the chosen --tp and --pp can run.
std::string why_not_parallel(const Job& job, const Choices& choices);

// Accumulation and shard groups count on a known number of data ranks. On our stack, so do a sharding and a
// micro-batch.
bool fixes_degrees(const Choices& choices);
// The degrees that a search may take, the simplest first.
std::vector<Degrees> open_degrees(const Job& job, const Choices& choices);

Mesh mesh_of(const Job& job, const Strategy& strategy);

enum class Balance : uint8_t { time, parameters };
// Layers for each stage, so that the heaviest is as light as can be with the embedding and the head.
std::vector<int64_t> balanced_stages(const Job& job, int64_t stages, Balance balance);

struct BlockRange {
  size_t first = 0;
  size_t end = 0;
};
std::vector<BlockRange> blocks_by_stage(const Model& model, const Strategy& strategy);

// Each layer's place in the queue for checkpointing and for activation offload. Every stage's first layers go first,
// so that any number of them slows the stages alike.
std::vector<int64_t> layer_turns(const Model& model, const Strategy& strategy);

}  // namespace headroom
