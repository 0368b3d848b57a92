// A sum of products over strided axes. `kernels/regions.py` says what the axes mean.
#pragma once

#include <algorithm>

#include "vectors.h"

namespace {

constexpr int kMostAxes = 16;

struct Axis {
  int size, a, b, out;  // The last three are strides.
  int limit;            // Which run-time size cuts it short, or -1.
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

  Axis Inner() const { return rank ? axes[rank - 1] : Axis{1}; }

  int Offset(int index, int Axis::* stride) const {
    int offset = 0;
    for (int i = rank - 1; i >= 0 && index; index /= axes[i--].size) {
      offset += index % axes[i].size * axes[i].*stride;
    }
    return offset;
  }

  // Lists the offsets of `count` indices. It may write `kLanes` more.
  void List(int first, int count, int Axis::* stride, int* offsets) const {
    if (!count) return;
    const Axis inner = Inner(), outer = rank > 1 ? axes[rank - 2] : Axis{1};
    const int along = inner.*stride, across = outer.*stride;
    const Integers lanes = LaneNumbers() * along;
    const Integers step = Integers{} + kLanes * along;
    int skipped = first % inner.size, turns = 0, start = 0;
    for (int done = 0, run; done < count; done += run, skipped = 0, --turns) {
      start += across;
      if (!turns) {  // Dividing is slow, so it is done only when a third axis moves.
        start = Offset(first + done - skipped, stride);
        turns = outer.size - (first + done) / inner.size % outer.size;
      }
      run = std::min(count - done, inner.size - skipped);
      Integers some = start + skipped * along + lanes;
      for (int i = 0; i < run; i += kLanes, some += step) {
        std::memcpy(offsets + done + i, &some, sizeof some);
      }
    }
  }
};

// Its axes are the column's, then the batch's, the rows' and the terms'.
struct Region {
  int a, b, out;  // Where its first elements are.
  int batch_rank, row_rank, term_rank;
  Axis axes[kMostAxes];

  int OutputRank() const { return 1 + batch_rank + row_rank; }
  int Rank() const { return OutputRank() + term_rank; }
  Group Batch() const { return {axes + 1, batch_rank}; }
  Group Rows() const { return {axes + 1 + batch_rank, row_rank}; }
  Group Terms() const { return {axes + OutputRank(), term_rank}; }

  // Leaves `count` steps of an axis, from step `first` on.
  void Narrow(int index, int first, int count) {
    Axis& axis = axes[index];
    axis.size = std::clamp(axis.size - first, 0, count);
    if (axis.size) a += first * axis.a, b += first * axis.b, out += first * axis.out;
  }
};

}  // namespace
