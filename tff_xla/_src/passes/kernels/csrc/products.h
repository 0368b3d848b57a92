// A sum of products over strided axes, cut into blocks that stay in the caches.
// `kernels/regions.py` describes such a sum, and says what its axes mean.
#pragma once

#include <algorithm>
#include <memory>

#include "tiles.h"

namespace {

constexpr int kMostAxes = 16;
constexpr int kBlockRows = 192, kBlockPanels = 8;
constexpr long kBeyondCache = 1 << 19;  // Floats. So many are worth prefetching.
constexpr int kPartialSums = kBlockPanels * kBlockRows * kPanelColumns;
constexpr int kLongSum = 1 << 13;  // Terms.

struct Axis {
  int size, a, b, out;  // The last three are strides.
  int limit;            // Which run-time size cuts it short, or -1.
};

struct Operands {
  const float *a, *b = nullptr;
  float* out;
  Epilogue epilogue;
  int bias_size;
  bool in_order;
  const Bfloat16* short_b = nullptr;  // In place of `b`.
};

// Its axes are the column's, then the batch's, the rows' and the terms'.
struct Region {
  int a, b, out;  // Where its first elements are.
  int batch_rank, row_rank, term_rank;
  Axis axes[kMostAxes];

  int OutputRank() const { return 1 + batch_rank + row_rank; }
  int Rank() const { return OutputRank() + term_rank; }
};

// Some axes, counted through as one.
struct Group {
  const Axis* axes;
  int rank;

  long Size() const {
    long size = 1;
    for (int i = 0; i < rank; ++i) size *= axes[i].size;
    return size;
  }

  int Offset(int index, int Axis::* stride) const {
    int offset = 0;
    for (int i = rank - 1; i >= 0 && index; index /= axes[i--].size) {
      offset += index % axes[i].size * axes[i].*stride;
    }
    return offset;
  }

  // Lists the offsets of `count` indices: in `a`, and by another stride.
  void List(int first, int count, int Axis::* stride, int* in_a, int* in_other) const {
    const Axis inner = rank ? axes[rank - 1] : Axis{1};
    const Integers lanes = LaneNumbers();
    for (int done = 0, run; done < count; done += run) {
      const int a = Offset(first + done, &Axis::a),
                other = Offset(first + done, stride);
      run = std::min(count - done, inner.size - (first + done) % inner.size);
      for (int i = 0; i < run; i += kLanes) {
        const Lanes part(std::min(kLanes, run - i));
        part.Store(in_a + done + i, a + (i + lanes) * inner.a);
        part.Store(in_other + done + i, other + (i + lanes) * (inner.*stride));
      }
    }
  }
};

struct alignas(64) Scratch {
  float packed[(kMostTerms + kLanes) * kPanelColumns];
  float partial[kPartialSums], set_aside[kPartialSums];
  int a_rows[kBlockRows], out_rows[kBlockRows];
  int terms[2 * kMostTerms], unpacked_terms[kMostTerms];
};

inline int CeilDivide(int a, int b) { return (a + b - 1) / b; }

// Cuts `size` into the fewest equal pieces of at most `most`, and returns their size.
inline int Evenly(int size, int most) {
  return size <= most ? std::max(size, 1) : CeilDivide(size, CeilDivide(size, most));
}

// A long sum would round too much if every block were added to one total. So the total
// so far is set aside now and then, and returns before the last block.
inline void Regroup(int k, int step, bool last, int size, float* partial,
                    float* aside) {
  if (k < kLongSum) return;
  if (k % kLongSum < step) {
    for (int i = 0; i < size; ++i) {
      aside[i] = (k < 2 * kLongSum ? 0 : aside[i]) + std::exchange(partial[i], 0);
    }
  }
  for (int i = 0; last && i < size; ++i) partial[i] += aside[i];
}

inline void Multiply(const Region& region, const Operands& x, int most_terms) {
  static thread_local const std::unique_ptr<Scratch> own(new Scratch);
  Scratch& scratch = *own;
  const Axis& column = region.axes[0];
  const Group batch{region.axes + 1, region.batch_rank};
  const Group rows{batch.axes + batch.rank, region.row_rank};
  const Group terms{rows.axes + rows.rank, region.term_rank};
  const int members = batch.Size(), height = rows.Size(), depth = terms.Size();
  if (!column.size) return;
  const int vectors = CeilDivide(column.size, kLanes);
  const int panels = CeilDivide(vectors, kMostVectors);
  const int narrowest = vectors / panels, wider = vectors % panels;
  const bool pack = x.short_b || (column.b != 1 && column.size > 1);
  // A weight's update has few terms, and is fastest if it goes along the weight's rows.
  const bool shallow = !pack && depth <= 32 && panels > 1;
  const bool long_b = !pack && long(depth) * column.size >= kBeyondCache;
  const bool long_addend =
      x.epilogue.addend && long(height) * column.size >= kBeyondCache;
  const int row_step = Evenly(height, shallow ? 24 : kBlockRows);
  const int panel_step = kBlockPanels * kBlockRows / row_step;
  const int term_step = CeilDivide(Evenly(depth, most_terms), kLine) * kLine;
  const int last_term_stride = terms.rank ? terms.axes[terms.rank - 1].b : 0;
  int* const b_terms = pack ? scratch.unpacked_terms : scratch.terms + kMostTerms;
  for (int k = 0; pack && k < term_step; ++k)
    scratch.terms[kMostTerms + k] = k * kPanelColumns;
  int listed_rows = -1, listed_terms = -1;  // The next block is often the same.
  Panel p;
  p.a_rows = scratch.a_rows, p.out_rows = scratch.out_rows,
  p.term_offsets = scratch.terms;
  p.in_order = x.in_order;

  for (int member = 0; member < members; ++member) {
    const float* const a = x.a + region.a + batch.Offset(member, &Axis::a);
    const int b = region.b + batch.Offset(member, &Axis::b);
    const int out = region.out + batch.Offset(member, &Axis::out);
    for (int m = 0; m < height; m += row_step) {
      const int count = std::min(row_step, height - m);
      if (std::exchange(listed_rows, m) != m) {
        rows.List(m, count, &Axis::out, scratch.a_rows, scratch.out_rows);
      }
      for (int block = 0; block < panels; block += panel_step) {
        for (int k = 0; k == 0 || k < depth; k += term_step) {
          p.terms = std::min(term_step, depth - k);
          p.first = k == 0, p.last = k + p.terms == depth;
          if (std::exchange(listed_terms, k) != k) {
            terms.List(k, p.terms, &Axis::b, scratch.terms, b_terms);
          }
          for (int i = block; i < std::min(block + panel_step, panels); ++i) {
            const int n = (i * narrowest + std::min(i, wider)) * kLanes;
            p.columns = std::min((narrowest + (i < wider)) * kLanes, column.size - n);
            p.a = a + n * column.a;
            p.out = x.out + out + n;
            const int place = (i - block) * row_step * kPanelColumns;
            p.partial = scratch.partial + place;
            Regroup(k, term_step, p.last, count * kPanelColumns, p.partial,
                    scratch.set_aside + place);
            p.epilogue = x.epilogue.At(out + n, out % x.bias_size + n);
            const long next_block = long(term_step) * last_term_stride - n;
            const long next_panel = i + 1 < panels ? p.columns : next_block;
            p.b_ahead = long_b ? next_panel : 0;
            p.addend_ahead = long_addend && p.last ? p.columns : 0;
            const int start = b + n * column.b;
            p.b = pack ? scratch.packed : x.b + start;
            if (x.short_b) {
              Pack(x.short_b + start, b_terms, p.terms, column.b, p.columns,
                   scratch.packed);
            } else if (pack) {
              Pack(x.b + start, b_terms, p.terms, column.b, p.columns, scratch.packed);
            }
            MultiplyPanel(p, count, column.a != 0);
          }
        }
      }
    }
  }
}

// Leaves out the first `count` steps of an axis.
inline void Skip(Region& region, int index, int count) {
  Axis& axis = region.axes[index];
  axis.size -= count;
  region.a += count * axis.a;
  region.b += count * axis.b;
  region.out += count * axis.out;
}

// Computes one of several parts of a region. No sum is split, so the parts' number does
// not change any bit.
inline void MultiplyPart(Region region, const Operands& x, int part, int parts) {
  // With few rows, the time goes on reading `b`. If that is wide, only a few of its
  // rows are read at once, which the processor can follow.
  const Group rows{region.axes + 1 + region.batch_rank, region.row_rank};
  const Group terms{rows.axes + rows.rank, region.term_rank};
  const Axis& column = region.axes[0];
  const bool streams = column.b == 1 && column.size >= 512 && rows.Size() <= 32 &&
                       terms.Size() * column.size >= kBeyondCache;
  if (parts > 1) {
    int longest = 0, most = region.axes[0].size / kLanes;
    for (int i = 1; i < region.OutputRank(); ++i) {
      const int pieces = region.axes[i].size / (i > region.batch_rank ? 6 : 1);
      if (pieces >= most) longest = i, most = pieces;
    }
    const int size = region.axes[longest].size, unit = longest ? 1 : kLanes;
    const int share = CeilDivide(size, parts * unit) * unit;
    if (part * share >= size) return;
    Skip(region, longest, part * share);
    region.axes[longest].size = std::min(share, region.axes[longest].size);
  }
  Multiply(region, x, streams ? 32 : kMostTerms);
}

// Applies the run-time sizes. Beyond them the results are sums of no terms.
inline void MultiplyWithin(Region region, const Operands& x, const int* limits,
                           int part, int parts) {
  for (int i = region.Rank() - 1; i >= 0; --i) {
    Axis& axis = region.axes[i];
    if (axis.limit < 0 || limits[axis.limit] >= axis.size) continue;
    const int size = std::max(limits[axis.limit], 0);
    if (i < region.OutputRank()) {
      Region beyond = region;
      Skip(beyond, i, size);
      beyond.term_rank = 1;
      beyond.axes[beyond.OutputRank()] = Axis{/*size=*/0};
      MultiplyPart(beyond, x, part, parts);
    }
    axis.size = size;
  }
  MultiplyPart(region, x, part, parts);
}

}  // namespace
