// Sorts many columns side by side, each in a lane, by a network of minima and maxima.
// The network is Batcher's merge exchange: Knuth, TAOCP volume 3, algorithm 5.2.2M.
#pragma once

#include <algorithm>
#include <vector>

#include "vectors.h"

namespace {

constexpr int kSortedVectors = 4, kSorted = kSortedVectors * kLanes;

// One row of `kSorted` columns, as integers that have the order of their floats.
struct SortKeys {
  Integers parts[kSortedVectors];
};

// Maps the bits of floats to such integers, and back.
inline Integers Ordered(Integers bits) { return bits ^ (bits >> 31 & INT32_MAX); }

void MergeExchange(SortKeys* rows, long size) {
  long top = 1;
  while (2 * top < size) top *= 2;
  for (long p = top; p; p /= 2) {
    for (long q = top, r = 0, d = p; d; d = q - p, q /= 2, r = p) {
      for (long i = r; i + d < size; i += (i + 1) & (p - 1) ? 1 : p + 1) {
        Integers *low = rows[i].parts, *high = rows[i + d].parts;
        UNROLLED for (int j = 0; j < kSortedVectors; ++j) {
          const Integers a = low[j], b = high[j];
          low[j] = a < b ? a : b;
          high[j] = a < b ? b : a;
        }
      }
    }
  }
}

// To JAX all zeros are equal, and so are all NaNs. Puts those of a sorted column back
// with their own bits, in their first order.
void RestoreTies(const float* x, long size, long stride, float* out) {
  long zero = 0, nan = 0;
  for (long i = 0; i < size; ++i) {
    zero += x[i * stride] < 0;
    nan += x[i * stride] == x[i * stride];
  }
  for (long i = 0; i < size; ++i) {
    const float value = x[i * stride];
    if (value == 0 || value != value) {
      out[(value == 0 ? zero++ : nan++) * stride] = value;
    }
  }
}

// Sorts an array of the shape (any, size, inner) along its second axis, NaNs last.
// Does the columns from `first` up to `end`, counted over the other two axes.
void SortColumns(const float* x, long size, long inner, long first, long end,
                 float* out) {
  const Integers nan = Integers(Broadcast(std::numeric_limits<float>::quiet_NaN()));
  std::vector<SortKeys> rows(size);
  for (; first < end; first += kSorted) {
    const int count = std::min<long>(kSorted, end - first);
    long starts[kSorted];
    for (long j = 0, outer = first / inner, at = first % inner; j < count; ++j) {
      starts[j] = outer * size * inner + at;
      if (++at == inner) at = 0, ++outer;
    }
    const bool adjacent = count == kSorted && first % inner + kSorted <= inner;
    SortKeys changed = {};
    float row[kSorted] = {};
    for (long i = 0; i < size; ++i) {
      const float* from = adjacent ? x + starts[0] + i * inner : row;
      for (int j = 0; !adjacent && j < count; ++j) row[j] = x[starts[j] + i * inner];
      UNROLLED for (int j = 0; j < kSortedVectors; ++j) {
        const Vector value = Load(from + j * kLanes);
        const Integers bits = value == value ? Integers(value) & (value != 0) : nan;
        changed.parts[j] |= bits ^ Integers(value);
        rows[i].parts[j] = Ordered(bits);
      }
    }
    MergeExchange(rows.data(), size);
    for (long i = 0; i < size; ++i) {
      float* to = adjacent ? out + starts[0] + i * inner : row;
      UNROLLED for (int j = 0; j < kSortedVectors; ++j) {
        Store(to + j * kLanes, Vector(Ordered(rows[i].parts[j])));
      }
      for (int j = 0; !adjacent && j < count; ++j) out[starts[j] + i * inner] = row[j];
    }
    for (int j = 0; j < count; ++j) {
      if (changed.parts[j / kLanes][j % kLanes]) {
        RestoreTies(x + starts[j], size, inner, out + starts[j]);
      }
    }
  }
}

}  // namespace
