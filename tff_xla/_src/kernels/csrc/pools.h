// Max-pooling of [images, height, width, channels], and its gradient.
#pragma once

#include <algorithm>
#include <limits>

#include "vectors.h"

namespace {

struct Slide {
  int size, steps, window, stride, border;  // `border` is the padding before the axis.
};

struct Pool {
  int images, channels;
  Slide down, across;

  long ImageSize() const { return long(down.size) * across.size * channels; }
  long PooledSize() const { return long(down.steps) * across.steps * channels; }

  // Calls `visit(place, offset)` in row-major order. The padding has the offset -1.
  template <typename Visit>
  void Window(int i, int j, Visit visit) const {
    const int top = i * down.stride - down.border, left = j * across.stride - across.border;
    for (int y = top, place = 0; y < top + down.window; ++y) {
      for (int x = left; x < left + across.window; ++x, ++place) {
        const bool inside = y >= 0 && y < down.size && x >= 0 && x < across.size;
        visit(place, inside ? (long(y) * across.size + x) * channels : -1);
      }
    }
  }

  // Calls `visit(i, j, channel, lanes, offset)` for each vector of a pooled image.
  template <typename Visit>
  void Each(Visit visit) const {
    for (int i = 0; i < down.steps; ++i) {
      for (int j = 0; j < across.steps; ++j) {
        const long offset = (long(i) * across.steps + j) * channels;
        int c = 0;
        for (; c + kLanes <= channels; c += kLanes) visit(i, j, c, AllLanes(), offset + c);
        if (c < channels) visit(i, j, c, Lanes(channels - c), offset + c);
      }
    }
  }
};

constexpr float kLeast = -std::numeric_limits<float>::infinity();

inline void MaxPool(const Pool& pool, const float* image, float* pooled) {
  pool.Each([&](int i, int j, int channel, auto lanes, long to) {
    Vector best = Broadcast(kLeast);
    pool.Window(i, j, [&](int, long from) {
      if (from < 0) return;
      const Vector x = lanes.Load(image + from + channel);
      best = best > x ? best : best == best ? x : best;  // Keeps NaN.
    });
    lanes.Store(pooled + to, best);
  });
}

// All of a window's cotangent goes to its first maximum, by XLA's own comparisons. With
// a `gate`, it is dropped unless the gate is positive there.
inline void MaxPoolGradient(const Pool& pool, const float* image, const float* cotangent,
                            const float* gate, float* out) {
  std::fill_n(out, pool.ImageSize(), 0.0f);
  pool.Each([&](int i, int j, int channel, auto lanes, long from) {
    Vector best = {};
    Integers winner = {};
    pool.Window(i, j, [&](int place, long at) {
      const Vector x = at < 0 ? Broadcast(kLeast) : lanes.Load(image + at + channel);
      if (place) winner = best >= x ? winner : Integers{} + place;
      best = place ? (best >= x ? best : x) : x;
    });
    const Vector g = lanes.Load(cotangent + from);
    pool.Window(i, j, [&](int place, long at) {
      if (at < 0) return;
      Vector share = winner == place ? g : Vector{};
      if (gate) share = lanes.Load(gate + at + channel) > 0 ? share : Vector{};
      lanes.Store(out + at + channel, lanes.Load(out + at + channel) + share);
    });
  });
}

}  // namespace
