// TensorFlow's random numbers: Philox 4x32-10 (Salmon et al., 2011), and the samples
// that `frontends/tensorflow/random/distributions.py` makes of its blocks.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace {
namespace philox {

enum Kind { kBits, kUniform, kNormal, kTruncatedNormal, kKinds };  // As in `philox.py`.

using Block = std::array<uint32_t, 4>;
using Samples = std::array<float, 4>;

// `stream` has the two words of the key, and then the four of the counter.
inline Block BlockAt(const uint32_t* stream, uint64_t skipped) {
  const uint64_t low = (uint64_t{stream[3]} << 32 | stream[2]) + skipped;
  const uint64_t high = (uint64_t{stream[5]} << 32 | stream[4]) + (low < skipped);
  Block x = {uint32_t(low), uint32_t(low >> 32), uint32_t(high), uint32_t(high >> 32)};
  uint32_t left = stream[0], right = stream[1];
#pragma GCC unroll 10
  for (int round = 0; round < 10; ++round) {
    const uint64_t a = uint64_t{0xD2511F53} * x[0], c = uint64_t{0xCD9E8D57} * x[2];
    x = {uint32_t(c >> 32) ^ x[1] ^ left, uint32_t(c), uint32_t(a >> 32) ^ x[3] ^ right,
         uint32_t(a)};
    left += 0x9E3779B9;
    right += 0xBB67AE85;
  }
  return x;
}

// In [0, 1), with 23 random bits.
inline Samples Uniform(const Block& words) {
  Samples x;
  for (int i = 0; i < 4; ++i) x[i] = int32_t(words[i] & 0x7FFFFF) * 0x1p-23f;
  return x;
}

// The Box-Muller transform.
inline Samples Normal(const Block& words) {
  Samples x = Uniform(words);
  for (int i = 0; i < 4; i += 2) {
    const float radius = std::sqrt(-2 * std::log(std::max(x[i], 1e-7f)));
    const float angle = 6.283185307179586 * x[i + 1];
    x[i] = std::sin(angle) * radius;
    x[i + 1] = std::cos(angle) * radius;
  }
  return x;
}

// Each group has 256 blocks set aside, from which it takes the first that it likes.
inline Samples TruncatedNormal(const uint32_t* stream, uint64_t group) {
  Samples kept;
  int count = 0;
  for (uint64_t block = 256 * group; count < 4; ++block) {
    for (const float x : Normal(BlockAt(stream, block))) {
      if (count < 4 && std::fabs(x) < 2) kept[count++] = x;
    }
  }
  return kept;
}

// Writes the groups of four from `first` up to `end`, of `size` samples in all.
void Fill(Kind kind, const uint32_t* stream, long first, long end, long size, void* out) {
  auto fill = [&](auto samples) {
    for (long group = first; group < end; ++group) {
      const auto x = samples(group);
      char* place = static_cast<char*>(out) + group * sizeof x;
      if (4 * group + 4 <= size) {
        std::memcpy(place, &x, sizeof x);
      } else {
        std::memcpy(place, &x, size % 4 * sizeof x[0]);
      }
    }
  };
  if (kind == kBits) fill([&](long i) { return BlockAt(stream, i); });
  if (kind == kUniform) fill([&](long i) { return Uniform(BlockAt(stream, i)); });
  if (kind == kNormal) fill([&](long i) { return Normal(BlockAt(stream, i)); });
  if (kind == kTruncatedNormal) fill([&](long i) { return TruncatedNormal(stream, i); });
}

}  // namespace philox
}  // namespace
