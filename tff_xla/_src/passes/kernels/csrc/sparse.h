// The two gradients of a convolution, from those cotangents that are not zero.
//
// The cotangent at one place, for one filter, scales a whole patch: of the image, for
// the weights' gradient, or of the weights, for the image's. So vectors run along the
// rows of a patch, and a word of bits says which cotangents to visit. Where the other
// factor is not finite they are all visited, since zero times it is NaN.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "pools.h"
#include "tiles.h"

namespace {
namespace sparse {

typedef uint64_t Word;
constexpr int kWord = 64;
constexpr int kMostSums = 12, kMostRows = 6;  // Of a piece.
constexpr int kBlockChannels = 32;  // The patches of `kWord` places then fit the cache.
constexpr int kGroupPixels = 512;   // Small images go together, to reuse the weights.
constexpr int kLargestFrame = 1 << 22;  // Pixels. Offsets are 32-bit.
constexpr int kLongSum = 1 << 13;       // Places.

// Images are [images, height, width, channels], and cotangents are so too, by `steps`.
struct Convolution {
  int images, channels, filters;
  Slide down, across;
  // Of the weights, which are [down, across, channels, filters, images]. The last
  // stride is 0, unless each image gets a gradient of its own.
  int start, strides[5];

  long Weight(int y, int x, int channel, int filter) const {
    return start + long(y) * strides[0] + long(x) * strides[1] +
           long(channel) * strides[2] + long(filter) * strides[3];
  }

  // The first and the last element of the weights' buffer that it uses.
  std::pair<double, double> Reach() const {
    const int sizes[] = {down.window, across.window, channels, filters, images};
    double low = start, high = start;
    for (int i = 0; i < 5; ++i)
      (strides[i] < 0 ? low : high) += (sizes[i] - 1.0) * strides[i];
    return {low, high};
  }

  // Tells whether it stays within buffers of these sizes.
  bool Fits(size_t image_size, size_t weight_size, size_t cotangent_size) const {
    double pixels = images, places = images, frame = 1, taps = 1;
    for (const Slide& s : {down, across}) {
      if (std::min({s.size, s.steps, s.window, s.stride}) < 1) return false;
      pixels *= s.size, places *= s.steps, taps *= s.window;
      frame *=
          double(s.steps) * s.stride + s.size + s.window + std::abs(1.0 * s.border);
    }
    const auto [low, high] = Reach();
    return std::min({images, channels, filters}) > 0 && frame <= kLargestFrame &&
           pixels * channels == image_size && places * filters == cotangent_size &&
           low >= 0 && high < weight_size && taps * channels * filters <= weight_size;
  }
};

// As much of a patch as the registers hold. Its last vector has `tail` lanes in use.
struct Piece {
  int row, rows, column, vectors, tail;
  int before;  // The vectors of the earlier pieces.
};

// Some channels of a group of images, each with its padding, in a buffer of their own.
class Frames {
 public:
  Frames(const Convolution& c, int first_channel)
      : channels(std::min(kBlockChannels, c.channels - first_channel)),
        places(c.down.steps * c.across.steps),
        group(std::clamp<long>(kGroupPixels / Extent(c.down) / Extent(c.across), 1,
                               c.images)),
        pitch(Extent(c.across) * channels),
        frame(Extent(c.down) * pitch),
        c_(c),
        first_channel_(first_channel) {
    for (int n = 0; n < group; ++n) {
      for (int i = 0; i < c.down.steps; ++i) {
        for (int j = 0; j < c.across.steps; ++j) {
          corners.push_back(At(n, i * c.down.stride - c.down.border,
                               j * c.across.stride - c.across.border));
        }
      }
    }
    const int run = c.across.window * channels;
    const int width = Share((run + kLanes - 1) / kLanes, kMostSums) * kLanes;
    const int height =
        Share(c.down.window, std::min(kMostRows, kMostSums * kLanes / width));
    for (int row = 0; row < c.down.window; row += height) {
      for (int column = 0; column < run; column += width) {
        const int rows = std::min(height, c.down.window - row);
        const int last = std::min(width, run - column) - 1;
        pieces.push_back(
            {row, rows, column, last / kLanes + 1, last % kLanes + 1, vectors});
        vectors += rows * pieces.back().vectors;
      }
    }
  }

  static long Extent(const Slide& s) {
    const long end = (s.steps - 1L) * s.stride + s.window - s.border;
    return std::max<long>(end, s.size) + std::max(s.border, 0);
  }

  // In vectors. A piece's last one may run past the last frame.
  long Size() const { return group * frame / kLanes + 2; }

  // Calls `visit(in_frames, in_images, lanes, channel)` for each vector of `count`
  // images. Unless it is `by_pixel`, a vector may span pixels, and has no one channel.
  template <typename Visit>
  void EachVector(int first, int count, bool by_pixel, Visit visit) const {
    const int height = c_.down.size, width = c_.across.size, all = c_.channels;
    const int pixels = channels == all && !by_pixel ? width : 1,
              run = pixels * channels;
    long from = long(first) * height * width * all + first_channel_;
    for (int n = 0; n < count; ++n) {
      for (int y = 0; y < height; ++y) {
        for (int x = 0; x < width; x += pixels, from += pixels * all) {
          const long to = At(n, y, x);
          int i = 0;
          for (; i + kLanes <= run; i += kLanes)
            visit(to + i, from + i, AllLanes(), first_channel_ + i);
          if (i < run) visit(to + i, from + i, Lanes(run - i), first_channel_ + i);
        }
      }
    }
  }

  // Calls `visit(packed, stride, weight)` for each weight of the first filter. Packed
  // weights are [piece][filter][row][column], so the next filter's is `stride` on.
  template <typename Visit>
  void EachWeight(int filters, Visit visit) const {
    for (const Piece& p : pieces) {
      const int width = p.vectors * kLanes;
      for (int i = 0; i < width - kLanes + p.tail; ++i) {
        const int x = (p.column + i) / channels, channel = (p.column + i) % channels;
        for (int r = 0; r < p.rows; ++r) {
          visit(long(p.before) * filters * kLanes + r * width + i, p.rows * width,
                c_.Weight(p.row + r, x, first_channel_ + channel, 0));
        }
      }
    }
  }

  const int channels, places, group;
  const long pitch, frame;   // The floats in a row, and in an image.
  std::vector<int> corners;  // Where the patch of each place starts.
  std::vector<Piece> pieces;
  int vectors = 0;  // In all pieces.

 private:
  // The size of the fewest equal parts of at most `most`.
  static int Share(int size, int most) {
    return (size - 1) / ((size - 1) / most + 1) + 1;
  }

  long At(int n, int y, int x) const {
    return n * frame + (y + std::max(c_.down.border, 0)) * pitch +
           long(x + std::max(c_.across.border, 0)) * channels;
  }

  const Convolution& c_;
  const int first_channel_;
};

// What one piece is summed over: at most `kWord` places, or as many filters.
struct Terms {
  const Word* used;  // For each of `count` sums.
  int count;
  const float* cotangents;
  long filters;  // From one place's cotangents to the next.
  const int* corners;
  float *frames, *packed;
  long pitch;
  int tail;
};

#define EACH_SUM \
  UNROLLED for (int r = 0; r < R; ++r) UNROLLED for (int v = 0; v < V; ++v)

// Adds patches of the frames to each filter's packed weights.
template <int R, int V>
struct ToWeights {
  static void Add(const Terms t) {
    for (int f = 0; f < t.count; ++f) {
      Word used = t.used[f];
      if (!used) continue;
      Vector sums[R][V];
      EACH_SUM sums[r][v] = Vector{};
      do {
        const long place = __builtin_ctzll(used);
        const Vector g = Broadcast(t.cotangents[place * t.filters + f]);
        const float* patch = t.frames + t.corners[place];
        EACH_SUM {
          sums[r][v] =
              MultiplyAdd(g, Load(patch + r * t.pitch + v * kLanes), sums[r][v]);
        }
      } while (used &= used - 1);
      EACH_SUM {
        float* to = t.packed + ((f * R + r) * V + v) * kLanes;
        Store(to, Load(to) + sums[r][v]);
      }
    }
  }
};

// Adds packed weights to each place's patch of the frames.
template <int R, int V>
struct ToImages {
  static void Add(const Terms t) {
    const Integers in_patch = LaneNumbers() < t.tail;
    for (int place = 0; place < t.count; ++place) {
      Word used = t.used[place];
      if (!used) continue;
      Vector sums[R][V];
      EACH_SUM sums[r][v] = Vector{};
      do {
        const long f = __builtin_ctzll(used);
        const Vector g = Broadcast(t.cotangents[place * t.filters + f]);
        const float* weights = t.packed + f * R * V * kLanes;
        EACH_SUM {
          sums[r][v] = MultiplyAdd(g, Load(weights + (r * V + v) * kLanes), sums[r][v]);
        }
      } while (used &= used - 1);
      float* const patch = t.frames + t.corners[place];
      EACH_SUM {
        float* to = patch + r * t.pitch + v * kLanes;
        Store(to, Load(to) + (v + 1 < V  ? sums[r][v]
                              : in_patch ? sums[r][v]
                                         : Vector{}));
      }
    }
  }
};

#undef EACH_SUM

template <template <int, int> class Sums, int R = 1, int V = 1>
auto AdderFor(const Piece& piece) -> void (*)(Terms) {
  if constexpr (R < kMostRows && V == 1) {
    if (piece.rows > R) return AdderFor<Sums, R + 1, V>(piece);
  }
  if constexpr (R * (V + 1) <= kMostSums) {
    if (piece.vectors > V) return AdderFor<Sums, R, V + 1>(piece);
  }
  return Sums<R, V>::Add;
}

inline Word FirstBits(int count) { return ~Word{} >> (kWord - count); }

// One bit for each lane that is not zero, as a NaN is not.
inline Word NonZero(Vector x) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(x, Vector{}, _CMP_NEQ_UQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Vector(x != 0));
#else
  Word bits = 0;
  UNROLLED for (int i = 0; i < kLanes; ++i) bits |= Word(x[i] != 0) << i;
  return bits;
#endif
}

// For each of `places`, marks those of `count` filters whose cotangent is not zero.
inline void MarkFilters(const float* g, long filters, int places, int count,
                        Word* used) {
  const int whole = (count - 1) / kLanes * kLanes;
  const Lanes tail(count - whole);
  for (int place = 0; place < places; ++place, g += filters) {
    Word bits = NonZero(tail.Load(g + whole));
    for (int f = whole - kLanes; f >= 0; f -= kLanes) {
      bits = bits << kLanes | NonZero(Load(g + f));
    }
    used[place] = bits;
  }
}

// The converse: for each filter, marks the places.
inline void MarkPlaces(const float* g, long filters, int places, int count,
                       Word* used) {
  typedef uint32_t HalfWords __attribute__((vector_size(4 * kLanes)));
  for (int f = 0; f < count; f += kLanes) {
    const Lanes lanes(std::min(kLanes, count - f));
    const auto mark = [&](int place, HalfWords bits) {
      return bits + bits - HalfWords(lanes.Load(g + place * filters + f) != 0);
    };
    HalfWords low = {}, high = {};
    for (int place = kWord / 2 - 1; place >= 0; --place) {
      if (place < places) low = mark(place, low);
      if (place + kWord / 2 < places) high = mark(place + kWord / 2, high);
    }
    for (int i = 0; i < kLanes; ++i) used[f + i] = Word(high[i]) << kWord / 2 | low[i];
  }
}

// Returns zeros, which last until this thread asks again.
inline float* Zeros(long vectors) {
  static thread_local std::vector<Vector> own;
  own.assign(vectors, Vector{});
  return reinterpret_cast<float*>(own.data());
}

// Stores sums as the product kernel does.
template <typename Some>
inline void Finish(const Epilogue& e, Vector sum, Some lanes, float* out, long at,
                   int column) {
  sum *= e.scale;
  if (e.bias) sum += lanes.Load(e.bias + column);
  if (e.addend) sum += lanes.Load(e.addend + at);
  if (e.relu) sum = sum <= 0 ? Vector{} : sum;
  if (e.gate) sum = Gated(sum, lanes.Load(e.gate + at), e.gating);
  lanes.Store(out + at, sum);
}

struct Operands {
  const float *other, *cotangents;  // The first has the images or the weights.
  float* out;
  Epilogue epilogue;
  int real;  // The cotangents of the later images count as zeros.
};

// The weights' gradient, for one block of channels and at most `kWord` filters.
inline void OfWeights(const Convolution& c, const Operands& x, const Frames& frames,
                      int first_filter, int filters) {
  const long size = long(frames.vectors) * filters * kLanes;
  float* const recent = Zeros(2 * size / kLanes + frames.Size());
  float *const earlier = recent + size, *const images = earlier + size;
  int summed = 0;
  for (int n = 0; n < x.real; n += frames.group) {
    const int count = std::min(frames.group, x.real - n), all = count * frames.places;
    Integers not_finite = {};
    frames.EachVector(n, count, false, [&](long to, long from, auto lanes, int) {
      const Vector pixels = lanes.Load(x.other + from);
      not_finite |= pixels * 0 != 0;
      lanes.Store(images + to, pixels);
    });
    const bool visit_zeros = NonZero(Vector(not_finite));
    for (int first = 0; first < all; first += kWord) {
      const int places = std::min(kWord, all - first);
      const float* g =
          x.cotangents + (long(n) * frames.places + first) * c.filters + first_filter;
      Word used[kWord];
      MarkPlaces(g, c.filters, places, filters, used);
      if (visit_zeros) std::fill_n(used, filters, FirstBits(places));
      for (const Piece& p : frames.pieces) {
        AdderFor<ToWeights>(p)({used, filters, g, c.filters, &frames.corners[first],
                                images + p.row * frames.pitch + p.column,
                                recent + long(p.before) * filters * kLanes,
                                frames.pitch, p.tail});
      }
      // A long sum would round too much if every term were added to one total.
      if ((summed += places) >= kLongSum) {
        for (long i = 0; i < size; ++i) earlier[i] += std::exchange(recent[i], 0);
        summed = 0;
      }
    }
  }
  frames.EachWeight(filters, [&](long packed, long stride, long weight) {
    for (int f = 0; f < filters; f += kLanes) {
      const int count = std::min(kLanes, filters - f);
      float sums[kLanes] = {};
      for (long i = 0, at = packed + f * stride; i < count; ++i, at += stride) {
        sums[i] = earlier[at] + recent[at];
      }
      Finish(x.epilogue, Load(sums), Lanes(count), x.out, weight + first_filter + f,
             first_filter + f);
    }
  });
}

// The gradient of the images from `first` to `end`, for one block of channels.
inline void OfImages(const Convolution& c, const Operands& x, const Frames& frames,
                     int first, int end) {
  const long size = long(frames.vectors) * c.filters * kLanes;
  float* const weights = Zeros(size / kLanes + frames.Size());
  float* const images = weights + size;
  frames.EachWeight(c.filters, [&](long packed, long stride, long weight) {
    for (long f = 0; f < c.filters; ++f) {
      weights[packed + f * stride] = x.other[weight + f * c.strides[3]];
    }
  });
  Word visit_zeros = 0;
  for (long i = 0; i < size; i += kLanes) visit_zeros |= NonZero(Load(weights + i) * 0);
  std::vector<Word> used(frames.corners.size());
  for (int n = first; n < end; n += frames.group) {
    const int count = std::min(frames.group, end - n);
    const int places = std::clamp(x.real - n, 0, count) * frames.places;
    for (int f = 0; places && f < c.filters; f += kWord) {
      const int filters = std::min(kWord, c.filters - f);
      const float* g = x.cotangents + long(n) * frames.places * c.filters + f;
      MarkFilters(g, c.filters, places, filters, used.data());
      if (visit_zeros) std::fill_n(used.data(), places, FirstBits(filters));
      for (const Piece& p : frames.pieces) {
        const long packed = long(p.before) * c.filters + long(f) * p.rows * p.vectors;
        AdderFor<ToImages>(p)({used.data(), places, g, c.filters, frames.corners.data(),
                               images + p.row * frames.pitch + p.column,
                               weights + packed * kLanes, frames.pitch, p.tail});
      }
    }
    const Epilogue e = x.epilogue;
    frames.EachVector(n, count, e.bias,
                      [&](long from, long to, auto lanes, int channel) {
                        Finish(e, lanes.Load(images + from), lanes, x.out, to, channel);
                      });
    if (places) std::fill_n(images, count * frames.frame, 0.0f);
  }
}

// Each of these computes one of several parts. No sum is split, so the parts' number
// does not change any bit.
inline void WeightsGradient(const Convolution& c, const Operands& x, long part,
                            int parts) {
  const long vectors = (c.filters + kLanes - 1) / kLanes;
  const int first = part * vectors / parts * kLanes;
  const int end = std::min<long>((part + 1) * vectors / parts * kLanes, c.filters);
  for (int channel = 0; channel < c.channels; channel += kBlockChannels) {
    const Frames frames(c, channel);
    for (int f = first; f < end; f += kWord) {
      OfWeights(c, x, frames, f, std::min(kWord, end - f));
    }
  }
}

inline void OwnWeightsGradients(const Convolution& c, const Operands& x, long part,
                                int parts) {
  for (long n = part * c.images / parts; n < (part + 1) * c.images / parts; ++n) {
    Convolution one = c;
    one.images = 1, one.start += n * c.strides[4];
    Operands own = x;
    own.other += n * c.down.size * c.across.size * c.channels;
    own.cotangents += n * c.down.steps * c.across.steps * c.filters;
    own.real = n < x.real;
    WeightsGradient(one, own, 0, 1);
  }
}

inline void ImagesGradient(const Convolution& c, const Operands& x, long part,
                           int parts) {
  const int first = part * x.real / parts;
  const int end = part + 1 < parts ? (part + 1) * x.real / parts : c.images;
  for (int channel = 0; first < end && channel < c.channels;
       channel += kBlockChannels) {
    OfImages(c, x, Frames(c, channel), first, end);
  }
}

}  // namespace sparse
}  // namespace
