// Chooses the sizes of a product's blocks, and which factors are packed.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "regions.h"
#include "tiles.h"

namespace {

// Blocks are cut at multiples of `kRowUnit`, which tiles and vectors both divide.
constexpr int kRowUnit = std::max(24, 3 * kLanes), kBlockRows = 144;
constexpr int kPartialSums = kBlockRows * 512;
constexpr int kPackedFloats = 1 << 20;
constexpr long kBeyondCache = 1 << 18;  // Floats. So many are worth prefetching.
constexpr int kShortSum = 32, kLongSum = 1 << 13;  // Terms.

inline int CeilDivide(int a, int b) { return (a + b - 1) / b; }

// Cuts `size` into the fewest pieces of at most `most`, as equal as whole `unit`s
// allow, and returns their size.
inline int Evenly(int size, int most, int unit) {
  if (size > most) size = CeilDivide(size, CeilDivide(size, most / unit * unit));
  return CeilDivide(std::max(size, 1), unit) * unit;
}

// The regions of a convolution read the same rows of `b`, as do the blocks of a tall
// region. So each row gets a place of its own, where it is kept once it is packed. The
// rows are taken to lie in runs of `run` adjacent floats, which start `pitch` apart.
struct Places {
  int first = INT32_MAX, pitch = 0, run = 1;
  int count = 0;  // 0 if nothing is kept.

  // Returns the place of the row that is `distance` floats on from a run's start.
  int At(int distance) const { return distance / pitch * run; }
};

// Finds at most `most` places, if a row is used often enough to be worth keeping.
inline Places PlacesFor(const std::vector<Region>& regions, int block_rows, int most) {
  Places places;
  const Region* one = nullptr;
  long last = 0, uses = 0;
  for (const Region& r : regions) {
    const Group terms = r.Terms();
    if (!terms.Size() || !r.Rows().Size() || !r.axes[0].size) continue;
    const int run = terms.Inner().b == 1 ? terms.Inner().size : 1;
    if (!one) one = &r, places.run = run;
    const Axis &column = r.axes[0], &other = one->axes[0];
    const bool alike = column.size == other.size && column.b == other.b;
    if (r.batch_rank || run != places.run || !alike) return {};
    long end = r.b;
    for (int i = 0; i < terms.rank - (run > 1); ++i) {
      if (terms.axes[i].b < 0) return {};
      places.pitch = std::gcd(places.pitch, terms.axes[i].b);
      end += (terms.axes[i].size - 1L) * terms.axes[i].b;
    }
    places.pitch = std::gcd(places.pitch, r.b - one->b);
    places.first = std::min(places.first, r.b), last = std::max(last, end);
    uses += terms.Size() * ((r.Rows().Size() + block_rows - 1) / block_rows);
  }
  places.pitch = std::max(places.pitch, 1);
  // An odd count starts each panel in another set of the cache.
  const long count = ((last - places.first) / places.pitch + 1) * places.run | 1;
  if (one && count <= most && 2 * uses >= 3 * count) places.count = count;
  return places;
}

// How one call is cut up. It is chosen before the call is shared among threads, since
// `most_terms` decides how sums round.
struct Blocking {
  int width = 0;                            // The columns of the widest region.
  int most_rows, most_columns, most_terms;  // Of a block.
  bool pack_a, pack_b, prefetch_b;
  int out_ahead;    // As in `Panel`.
  bool by_columns;  // Whether threads share the columns.
  Places kept;
};

// Rows that are this far apart share a few sets of the first cache, and evict each
// other.
inline bool Conflicts(int pitch) { return pitch && pitch % 128 == 0; }

// With `tiny`, even a small product is packed and has several blocks. It is for tests.
inline Blocking BlockingFor(const std::vector<Region>& regions, bool b_is_short,
                            bool tiny) {
  long height = 0, tallest = 0, members = 1, depth = 0, results = 0;
  int width = 0;
  // How far apart the terms are in `b`, and in an `a` whose rows are adjacent.
  int a_pitch = 0, b_pitch = 0;
  bool transposed = false;
  for (const Region& r : regions) {
    const Axis& column = r.axes[0];
    const Group rows = r.Rows(), terms = r.Terms();
    width = std::max(width, column.size);
    results += r.Batch().Size() * rows.Size() * column.size;
    if (!terms.Size()) continue;
    height += rows.Size(), tallest = std::max(tallest, rows.Size());
    members = std::max(members, r.Batch().Size());
    depth = std::max(depth, terms.Size());
    transposed |= column.b != 1 && column.size > 1;
    b_pitch = std::max(b_pitch, std::abs(terms.Inner().b));
    if (rows.Inner().a == 1 && rows.Size() >= 2 * kLanes && !column.a) {
      a_pitch = std::max(a_pitch, std::abs(terms.Inner().a));
    }
  }
  Blocking how;
  how.width = width, how.by_columns = width / kLanes > std::max(members, height / 6);

  // A copy pays the sooner, the worse the original lies.
  const bool deep = depth > kShortSum, long_b = depth * width >= kBeyondCache;
  const bool b_apart = b_pitch > 2 * kPanelColumns;
  how.pack_a = width >= 4 * kPanelColumns && depth >= 8 &&
               (Conflicts(a_pitch) || (deep && a_pitch > 64));
  const bool for_transposed_tiles = width <= kFewColumns && a_pitch;
  how.pack_b = b_is_short || transposed || (for_transposed_tiles && depth <= 128) ||
               (Conflicts(b_pitch) && depth >= 8 && height >= 32) ||
               ((b_apart || width % kLanes) && deep && height >= 96);
  how.prefetch_b = !b_is_short && !transposed && (how.pack_b || long_b);

  // Shorter blocks round less, and fit the first cache where `b` is read in place.
  how.most_terms = depth > kLongSum || (b_apart && !how.pack_b) ? 128 : kMostTerms;
  // In place, the lines of a block of `a` must last from one tile to the next.
  if (a_pitch > kLine && !how.pack_a) how.most_terms = a_pitch < 64 ? 96 : 64;
  // With few rows, the time goes on reading `b`. If that is wide, only a few of its
  // rows are read at once, which the processor can follow.
  const bool streams =
      depth * width >= 2 * kBeyondCache && width >= 512 && height <= 32;
  if (streams && !transposed) how.most_terms = kShortSum;

  // A weight's update has few terms, and is fastest if it goes along the weight's rows.
  const bool shallow = !deep && !transposed && width > 2 * kPanelColumns;
  how.most_rows = shallow ? 48 : kBlockRows;
  how.out_ahead = -1;
  if (deep && width > kPanelColumns && 2 * results >= kBeyondCache) how.out_ahead = 0;
  if (shallow && results >= 2 * kBeyondCache) how.out_ahead = kPanelColumns;

  const int block_rows =
      Evenly(std::min<long>(tallest, how.most_rows), kBlockRows, kRowUnit);
  how.most_columns = kPartialSums / block_rows;
  if (tiny) {
    how.pack_a = how.pack_b = true;
    how.most_rows = kRowUnit, how.most_columns = 2 * kPanelColumns,
    how.most_terms = kLine;
  }
  if (how.pack_b) how.kept = PlacesFor(regions, how.most_rows, kPackedFloats / 64);
  if (how.kept.count) {
    how.most_columns = std::min(how.most_columns, kPackedFloats / how.kept.count);
  }
  return how;
}

}  // namespace
