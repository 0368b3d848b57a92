// The bits of `jax.random`: Threefry-2x32 with 20 rounds, of each element's index.
// Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3", 2011.
#pragma once

#include <algorithm>

#include "vectors.h"

namespace {

typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));

// Each round waits for the last, so several vectors are hashed side by side.
constexpr int kHashedVectors = 4, kHashed = kHashedVectors * kLanes;

// Writes 32 bits for each index from `first` up to `end`.
void RandomBits(const uint32_t* key, long first, long end, uint32_t* out) {
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t keys[] = {key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA};
  for (; first < end; first += kHashed) {
    Words x[kHashedVectors], y[kHashedVectors];
    UNROLLED for (int i = 0; i < kHashedVectors; ++i) {
      x[i] = Words{} + keys[0];
      y[i] = Words(LaneNumbers()) + uint32_t(first + i * kLanes + keys[1]);
    }
    UNROLLED for (int group = 1; group <= 5; ++group) {
      UNROLLED for (int round = 0; round < 4; ++round) {
        const int bits = kRotations[(group - 1) % 2 * 4 + round];
        UNROLLED for (int i = 0; i < kHashedVectors; ++i) {
          x[i] += y[i];
          y[i] = (y[i] << bits | y[i] >> (32 - bits)) ^ x[i];
        }
      }
      UNROLLED for (int i = 0; i < kHashedVectors; ++i) {
        x[i] += keys[group % 3];
        y[i] += keys[(group + 1) % 3] + group;
      }
    }
    Words bits[kHashedVectors];
    UNROLLED for (int i = 0; i < kHashedVectors; ++i) bits[i] = x[i] ^ y[i];
    if (end - first >= kHashed) {
      std::memcpy(out + first, bits, sizeof bits);
    } else {
      std::memcpy(out + first, bits, (end - first) * sizeof *out);
    }
  }
}

}  // namespace
