// Max-pooling of [images, height, width, channels], and its gradient.
#pragma once

#include <algorithm>

#include "vectors.h"

namespace {

constexpr int kLargestWindow = 64;
constexpr long kPadding = -1;

struct Slide {
  int size, steps, window, stride, border;  // `border` is the padding before the axis.
};

struct Pool {
  int images, channels;
  Slide down, across;

  long ImageSize() const { return long(down.size) * across.size * channels; }
  long PooledSize() const { return long(down.steps) * across.steps * channels; }
};

// Calls `visit(window, places, channel, lanes, offset)` for each vector of a pooled
// image. `window` has the offset of each of its pixels, in row-major order.
template <typename Visit>
void EachWindow(const Pool pool, Visit visit) {
  const auto [images, channels, down, across] = pool;
  long window[kLargestWindow], offset = 0;
  for (int i = 0; i < down.steps; ++i) {
    for (int j = 0; j < across.steps; ++j, offset += channels) {
      const int top = i * down.stride - down.border,
                left = j * across.stride - across.border;
      int places = 0, c = 0;
      for (long y = top; y < top + down.window; ++y) {
        for (long x = left; x < left + across.window; ++x) {
          const bool inside = y >= 0 && y < down.size && x >= 0 && x < across.size;
          window[places++] = inside ? (y * across.size + x) * channels : kPadding;
        }
      }
      for (; c + kLanes <= channels; c += kLanes)
        visit(window, places, c, AllLanes(), offset);
      if (c < channels) visit(window, places, c, Lanes(channels - c), offset);
    }
  }
}

inline void MaxPool(const Pool& pool, const float* image, float* pooled) {
  EachWindow(pool, [=](const long* window, int places, int c, auto lanes, long offset) {
    Vector best = Broadcast(kLeast);
    for (int i = 0; i < places; ++i) {
      if (window[i] != kPadding)
        best = Maximum(best, lanes.Load(image + window[i] + c));
    }
    lanes.Store(pooled + offset + c, best);
  });
}

// All of a window's cotangent goes to its first maximum, by XLA's own comparisons. With
// a `gate`, it is dropped unless the gate is positive there.
inline void MaxPoolGradient(const Pool& pool, const float* image,
                            const float* cotangent, const float* gate, Gating gating,
                            float* out) {
  const auto tiles = [](const Slide& s) {
    return s.window == s.stride && !s.border && s.steps * s.stride >= s.size;
  };
  const bool once =
      tiles(pool.down) && tiles(pool.across);  // Each pixel is written so.
  if (!once) std::fill_n(out, pool.ImageSize(), 0.0f);
  EachWindow(pool, [=](const long* window, int places, int c, auto lanes, long offset) {
    const auto pixel = [=](int i) {
      return window[i] == kPadding ? Broadcast(kLeast)
                                   : lanes.Load(image + window[i] + c);
    };
    Vector best = pixel(0);
    Integers winner = {};
    for (int i = 1; i < places; ++i) {
      const Vector x = pixel(i);
      winner = best >= x ? winner : Integers{} + i;
      best = best >= x ? best : x;
    }
    const Vector g = lanes.Load(cotangent + offset + c);
    for (int i = 0; i < places; ++i) {
      if (window[i] == kPadding) continue;
      const long at = window[i] + c;
      Vector share = winner == i ? g : Vector{};
      if (gate) share = Gated(share, lanes.Load(gate + at), gating);
      lanes.Store(out + at, once ? share : lanes.Load(out + at) + share);
    }
  });
}

}  // namespace
