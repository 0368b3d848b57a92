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

// The offsets of a window's pixels, in row-major order. Some may be `kPadding`.
struct AnyWindow {
  const long* offsets;
  int places;

  bool Has(int i) const { return offsets[i] != kPadding; }
  long operator[](int i) const { return offsets[i]; }
};

// The same of a square window within the image, whose loops the compiler can unroll.
template <int kSide>
struct SquareWindow {
  long corner, pitch, channels;
  static constexpr int places = kSide * kSide;

  bool Has(int) const { return true; }
  long operator[](int i) const {
    return corner + i / kSide * pitch + i % kSide * channels;
  }
};

// Calls `visit(window, channel, lanes, wide, offset)` for each vector of a pooled
// image. `wide` is for the image. It may have more lanes than there are channels, which
// is faster, and then reaches only into the next pixels of the same row.
template <int kSide, typename Visit>
void EachWindowOfSide(const Pool pool, const Visit visit) {
  const int channels = pool.channels;
  const Slide down = pool.down, across = pool.across;
  const long pitch = long(across.size) * channels;
  const auto each_vector = [=](const auto window, long offset) {
    int c = 0;
    for (; c + kLanes <= channels; c += kLanes)
      visit(window, c, AllLanes(), AllLanes(), offset);
    if (c < channels)
      visit(window, c, Lanes(channels - c), Lanes(channels - c), offset);
  };
  const int spare = channels < kLanes ? (kLanes - 1) / channels : 0;  // Pixels.
  long offsets[kLargestWindow], offset = 0;
  for (int i = 0; i < down.steps; ++i) {
    const long top = i * down.stride - down.border;
    const bool square = kSide && top >= 0 && top + kSide <= down.size;
    for (int j = 0; j < across.steps; ++j, offset += channels) {
      const long left = j * across.stride - across.border;
      if (square && left >= 0 && left + kSide <= across.size) {
        const SquareWindow<std::max(kSide, 1)> window{top * pitch + left * channels,
                                                      pitch, channels};
        if (spare && left + kSide + spare <= across.size) {
          visit(window, 0, Lanes(channels), AllLanes(), offset);
        } else {
          each_vector(window, offset);
        }
        continue;
      }
      int places = 0;
      for (long y = top; y < top + down.window; ++y) {
        for (long x = left; x < left + across.window; ++x) {
          const bool inside = y >= 0 && y < down.size && x >= 0 && x < across.size;
          offsets[places++] = inside ? y * pitch + x * channels : kPadding;
        }
      }
      each_vector(AnyWindow{offsets, places}, offset);
    }
  }
}

template <typename Visit>
__attribute__((flatten)) void EachWindow(const Pool& pool, const Visit visit) {
  const int side = pool.down.window == pool.across.window ? pool.down.window : 0;
  if (side == 2) return EachWindowOfSide<2>(pool, visit);
  if (side == 3) return EachWindowOfSide<3>(pool, visit);
  EachWindowOfSide<0>(pool, visit);
}

// Calls `visit(i)` for each pixel of a window, from the `first` on.
template <typename Visit>
void EachPixel(const AnyWindow& window, int first, Visit visit) {
  for (int i = first; i < window.places; ++i) visit(i);
}

template <int kSide, typename Visit>
void EachPixel(const SquareWindow<kSide>&, int first, Visit visit) {
  UNROLLED for (int i = first; i < kSide * kSide; ++i) visit(i);
}

inline void MaxPool(const Pool& pool, const float* image, float* pooled) {
  EachWindow(pool, [=](const auto window, int c, auto lanes, auto wide, long offset) {
    Vector best = window.Has(0) ? wide.Load(image + window[0] + c) : Broadcast(kLeast);
    EachPixel(window, 1, [&](int i) {
      if (window.Has(i)) best = Maximum(best, wide.Load(image + window[i] + c));
    });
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
  EachWindow(pool, [=](const auto window, int c, auto lanes, auto wide, long offset) {
    const auto pixel = [=](int i) {
      return window.Has(i) ? wide.Load(image + window[i] + c) : Broadcast(kLeast);
    };
    Vector best = pixel(0);
    Integers winner = {};
    EachPixel(window, 1, [&](int i) {
      const Vector x = pixel(i);
      winner = best >= x ? winner : Integers{} + i;
      best = best >= x ? best : x;
    });
    // It is zero in the lanes that only `wide` has.
    const Vector g = lanes.Load(cotangent + offset + c);
    const Vector closed = Gated(g, Vector{}, gating);
    EachPixel(window, 0, [&](int i) {
      if (!window.Has(i)) return;
      const long at = window[i] + c;
      const Vector open = !gate ? g : wide.Load(gate + at) > 0 ? g : closed;
      const Vector share = winner == i ? open : Vector{};
      wide.Store(out + at, once ? share : wide.Load(out + at) + share);
    });
  });
}

}  // namespace
