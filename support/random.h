#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

namespace headroom {

// Keeps the uses of one seed apart.
enum RandomStream : uint8_t { kShuffleStream, kDropoutStream, kInitialWeightsStream, kRoundingStream };

// A seed that depends on every part and on nothing else, so that no draw depends on what was drawn before it.
// The mixing constants are SplitMix64's (Steele, Lea and Flood, 2014).
constexpr uint64_t derive_seed(std::initializer_list<uint64_t> parts) {
  uint64_t state = 0;
  for (const uint64_t part : parts) {
    state += part + 0x9e3779b97f4a7c15U;
    state = (state ^ (state >> 30U)) * 0xbf58476d1ce4e5b9U;
    state = (state ^ (state >> 27U)) * 0x94d049bb133111ebU;
    state ^= state >> 31U;
  }
  return state;
}

constexpr uint64_t derive_seed(uint64_t seed, std::string_view name) {
  for (const char letter : name) seed = derive_seed({seed, static_cast<unsigned char>(letter)});
  return seed;
}

}  // namespace headroom
