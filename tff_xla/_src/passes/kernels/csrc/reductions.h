// Sums and maxima of contiguous rows, as softmax and the normalisations need them.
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

// Reduces each lane of `a`, times `b` if there is one. Halving keeps a long sum exact.
template <typename Op>
Vector ReduceLanes(const float* a, const float* b, long size) {
  if (size > 16 * kLanes) {
    const long half = size / (2 * kLanes) * kLanes;
    return Op::Of(ReduceLanes<Op>(a, b, half),
                  ReduceLanes<Op>(a + half, b ? b + half : b, size - half));
  }
  const Vector identity = Broadcast(Op::kIdentity);
  Vector total = identity;
  long i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    total = Op::Of(total, b ? Load(a + i) * Load(b + i) : Load(a + i));
  }
  if (i == size) return total;
  const Lanes tail(size - i);
  const Vector x = b ? tail.Load(a + i) * tail.Load(b + i) : tail.Load(a + i);
  return Op::Of(total, LaneNumbers() < int(size - i) ? x : identity);
}

template <typename Op>
void ReduceRows(const float* a, const float* b, long rows, long size, float* out) {
  for (long first = 0; first < rows; first += kLanes) {
    const int count = std::min<long>(kLanes, rows - first);
    Vector totals[kLanes] = {};
    for (int i = 0; i < count; ++i) {
      const long start = (first + i) * size;
      totals[i] = ReduceLanes<Op>(a + start, b ? b + start : b, size);
    }
    Transpose(totals);
    UNROLLED for (int half = kLanes / 2; half; half /= 2) {
      UNROLLED for (int i = 0; i < half; ++i) totals[i] =
          Op::Of(totals[i], totals[i + half]);
    }
    Lanes(count).Store(out + first, totals[0]);
  }
}

}  // namespace
