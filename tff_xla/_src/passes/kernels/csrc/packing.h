// Copies blocks of the factors into the order in which tiles read them. In place, rows
// that lie far apart would compete for a few sets of the cache.
#pragma once

#include <algorithm>

#include "tiles.h"

namespace {

inline Vector Load(const Bfloat16* from) { return Lanes(kLanes).Load(from); }

// Copies b[terms[k] + n * stride] to packed[places[k] + n], and fills the last vector.
template <typename Element>
void PackPanel(const Element* b, const int* terms, int count, long stride, int columns,
               float* packed, const int* places) {
  if (stride == 1 && columns == kPanelColumns) {
    for (int k = 0; k < count; ++k) {
      const Element* const from = b + terms[k];
      float* const to = packed + places[k];
      if (sizeof(Element) == 2) __builtin_prefetch(from + 2 * kPanelColumns);
      UNROLLED for (int n = 0; n < kPanelColumns; n += kLanes)
          Store(to + n, Load(from + n));
    }
    return;
  }
  if (stride == 1) {
    for (int n = 0; n < columns; n += kLanes) {
      const Lanes lanes(std::min(kLanes, columns - n));
      for (int k = 0; k < count; ++k)
        Store(packed + places[k] + n, lanes.Load(b + terms[k] + n));
    }
    return;
  }
  // Terms that lie side by side are loaded together, and then transposed.
  uint8_t runs[kMostTerms];
  for (int k = 0, run; k < count; runs[k] = run, k += run) {
    run = 1;
    if (k + kLanes <= count && AreAdjacent(terms + k)) run = kLanes;
    while (run < kLanes && k + run < count && terms[k + run] == terms[k] + run) ++run;
  }
  for (int n = 0; n < columns; n += kLanes) {
    const int width = std::min(kLanes, columns - n);
    for (int k = 0; k < count; k += runs[k]) {
      const Element* from = b + terms[k] + n * stride;
      const int run = runs[k];
      if (run == 1) {
        float* const to = packed + places[k] + n;
        Store(to, Vector{});
        for (int i = 0; i < width; ++i) to[i] = Lanes(1).Load(from + i * stride)[0];
        continue;
      }
      Vector block[kLanes];
      UNROLLED for (int i = 0; i < kLanes; ++i) {
        block[i] = run == kLanes ? Load(from) : Lanes(run).Load(from);
        __builtin_prefetch(from + kLanes * stride, 0, 2);
        from += i + 1 < width ? stride : 0;
      }
      Transpose(block);
      UNROLLED for (int i = 0; i < kLanes; ++i) {
        if (i < run) Store(packed + places[k + i] + n, block[i]);
      }
    }
  }
}

// In a packed block of `a`, each vector of rows has all its terms together. The extra
// line keeps these vectors in different sets of the cache.
constexpr int PackedRow(int m) {
  return m / kLanes * (kMostTerms * kLanes + kLine) + m % kLanes;
}

// Copies a[rows[m] + terms[k]] to packed[PackedRow(m) + k * kLanes].
inline void PackRows(const float* a, const int* rows, int height, const int* terms,
                     int count, float* packed) {
  for (int m = 0, run; m < height; m += run) {
    // Rows that lie side by side are copied as vectors, a term at a time.
    for (run = 0; m + run + kLanes <= height; run += kLanes) {
      if (rows[m + run] != rows[m] + run || !AreAdjacent(rows + m + run)) break;
    }
    float* const to = packed + PackedRow(m);
    for (int k = 0; run && k < count; ++k) {
      const float* from = a + rows[m] + terms[k];
      float* at = to + k * kLanes;
      for (int i = 0; i < run; i += kLanes, at += PackedRow(kLanes))
        Store(at, Load(from + i));
    }
    if (run) continue;
    run = std::min(kLanes, height - m);
    for (int k = 0; k < count; ++k) {
      for (int i = 0; i < run; ++i) to[k * kLanes + i] = a[rows[m + i] + terms[k]];
    }
  }
}

}  // namespace
