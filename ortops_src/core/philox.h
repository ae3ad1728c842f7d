// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011): random bits as a pure function of a key and a counter,
// so that both devices draw the same ones, in any order.
#pragma once

#include "core/math.h"

namespace ortops {

struct Words4 {
  uint32_t words[4];
};

// Each round's pair of words.
struct alignas(16) PhiloxKeys {
  static constexpr int kRounds = 10;
  uint32_t words[kRounds][2];

  PhiloxKeys() = default;

  ORTOPS_ANY_DEVICE PhiloxKeys(uint64_t key) {
    for (uint32_t round = 0; round < kRounds; ++round) {
      words[round][0] = static_cast<uint32_t>(key) + round * 0x9e3779b9;
      words[round][1] = static_cast<uint32_t>(key >> 32) + round * 0xbb67ae85;
    }
  }
};

ORTOPS_ANY_DEVICE Words4 philox(const PhiloxKeys& keys, Words4 counter) {
  for (const auto& [low, high] : keys.words) {
    const uint32_t* c = counter.words;
    const uint64_t first = uint64_t{0xd2511f53} * c[0], second = uint64_t{0xcd9e8d57} * c[2];
    counter = {{static_cast<uint32_t>(second >> 32) ^ c[1] ^ low, static_cast<uint32_t>(second),
                static_cast<uint32_t>(first >> 32) ^ c[3] ^ high, static_cast<uint32_t>(first)}};
  }
  return counter;
}

}  // namespace ortops
