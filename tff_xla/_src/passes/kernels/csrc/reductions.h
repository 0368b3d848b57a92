// Sums and maxima of the rows or of the columns of a small matrix.
#pragma once

#include <algorithm>

#include "vectors.h"

namespace {

struct Sum {
  static constexpr float kIdentity = 0;
  static Vector Of(Vector a, Vector b) { return a + b; }
};

struct Greatest {
  static constexpr float kIdentity = kLeast;
  static Vector Of(Vector a, Vector b) { return Maximum(a, b); }
};

// Reduces `count` vectors, `stride` apart, in four chains that do not wait for each
// other.
template <typename Op>
inline Vector ReduceVectors(const float* x, long count, long stride) {
  Vector totals[4];
  UNROLLED for (Vector& total : totals) total = Broadcast(Op::kIdentity);
  for (; count >= 4; count -= 4) {
    UNROLLED for (Vector& total : totals) total = Op::Of(total, Load(x)), x += stride;
  }
  for (; count; --count, x += stride) totals[0] = Op::Of(totals[0], Load(x));
  return Op::Of(Op::Of(totals[0], totals[1]), Op::Of(totals[2], totals[3]));
}

// These two may read and write up to a vector beyond the ends of `x` and `out`.
template <typename Op>
void ReduceRows(const float* x, long rows, long size, float* out) {
  const long whole = size / kLanes;
  const Integers in_tail = LaneNumbers() < int(size % kLanes);
  for (long first = 0; first < rows; first += kLanes) {
    Vector totals[kLanes] = {};
    for (int i = 0; i < std::min<long>(kLanes, rows - first); ++i, x += size) {
      const Vector tail = in_tail ? Load(x + whole * kLanes) : Broadcast(Op::kIdentity);
      totals[i] = Op::Of(ReduceVectors<Op>(x, whole, kLanes), tail);
    }
    Transpose(totals);
    UNROLLED for (int half = kLanes / 2; half; half /= 2) {
      UNROLLED for (int i = 0; i < half; ++i) totals[i] =
          Op::Of(totals[i], totals[i + half]);
    }
    Store(out + first, totals[0]);
  }
}

template <typename Op>
void ReduceColumns(const float* x, long rows, long size, float* out) {
  for (long i = 0; i < size; i += kLanes) {
    Store(out + i, ReduceVectors<Op>(x + i, rows, size));
  }
}

template <typename Op>
void Accumulate(const float* x, long size, float* totals) {
  long i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    Store(totals + i, Op::Of(Load(totals + i), Load(x + i)));
  }
  for (; i < size; ++i) totals[i] = Op::Of(Broadcast(totals[i]), Broadcast(x[i]))[0];
}

inline void Accumulate(const float* x, long size, double* totals) {
  typedef double Doubles
      __attribute__((vector_size(8 * kLanes), aligned(8), may_alias));
  long i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    *reinterpret_cast<Doubles*>(totals + i) +=
        __builtin_convertvector(Load(x + i), Doubles);
  }
  for (; i < size; ++i) totals[i] += x[i];
}

}  // namespace
