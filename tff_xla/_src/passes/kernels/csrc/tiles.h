// The innermost loops of a product: a few rows by a few vectors, summed in registers.
#pragma once

#include <algorithm>

#include "vectors.h"

namespace {

// What becomes of each sum, in this order. A null pointer leaves its step out.
struct Epilogue {
  float scale = 1;
  const float* bias = nullptr;    // One for each column.
  const float* addend = nullptr;  // Laid out like the result, which it may be.
  bool relu = false;
  const float* gate = nullptr;  // Laid out like the result.
  Gating gating = kZero;

  Epilogue At(int offset, int column) const {
    return {scale, bias ? bias + column : nullptr, addend ? addend + offset : nullptr,
            relu,  gate ? gate + offset : nullptr, gating};
  }
};

constexpr int kLine = 16;  // Floats in a cache line.
constexpr int kMostVectors = kRegisters == 32 ? 4 : 2;
constexpr int kPanelColumns = kMostVectors * kLanes;
// A panel of `b` has this many rows, and stays in the first cache.
constexpr int kMostTerms = kPanelColumns > 16 ? 128 : 256;
constexpr int kFewColumns = std::min(6, kLanes - 1);
constexpr int kTermTable = kMostTerms + kLanes;  // Listing writes whole vectors.

// out[out_rows[m] + n] = sum over k of a[a_rows[m] + a_terms[k]] * b[b_terms[k] + n]
struct Panel {
  const float *a, *b;
  float* out;
  const int *a_rows, *out_rows;
  const int* term_offsets;  // `a_terms`, and from `kTermTable` on `b_terms`.
  int terms, columns;
  bool whole_vectors;  // Whether `b` may be read to the end of its last vector.
  // Unless it is null, the first tile prefetches a panel from each
  // next_b[next_terms[k]].
  const float* next_b;
  const int* next_terms;
  // Unless it is negative, each tile prefetches its results, this many columns on.
  int out_ahead;
  // A long sum takes several calls, and lies in `partial` between them.
  float* partial;
  bool first, last, in_order;
  Epilogue epilogue;
};

// Tells whether `kLanes` offsets count up by one.
inline bool AreAdjacent(const int* offsets) {
  int differs = 0;
  UNROLLED for (int i = 1; i < kLanes; ++i) differs |= offsets[i] - offsets[0] - i;
  return !differs;
}

#define EACH_SUM \
  UNROLLED for (int r = 0; r < R; ++r) UNROLLED for (int v = 0; v < V; ++v)
#define INLINED __attribute__((always_inline))

template <int V, typename Tail>
INLINED inline Vector LoadOf(const float* row, int v, Tail tail) {
  return v + 1 < V ? Load(row + v * kLanes) : tail.Load(row + v * kLanes);
}

template <int R, int V, typename Tail>
INLINED inline void Finish(Vector (&sums)[R][V], const Panel& p, int m, Tail tail) {
  const auto load = [tail](const float* row, int v) { return LoadOf<V>(row, v, tail); };
  const Epilogue& e = p.epilogue;
  long at[R];
  UNROLLED for (int r = 0; r < R; ++r) at[r] = p.out_rows[m + r];
  if (e.scale != 1) EACH_SUM sums[r][v] *= e.scale;
  if (e.bias) EACH_SUM sums[r][v] += load(e.bias, v);
  if (e.addend) EACH_SUM sums[r][v] += load(e.addend + at[r], v);
  // This ReLU keeps a NaN.
  if (e.relu) EACH_SUM sums[r][v] = sums[r][v] <= 0 ? Vector{} : sums[r][v];
  if (e.gate) {
    EACH_SUM sums[r][v] = Gated(sums[r][v], load(e.gate + at[r], v), e.gating);
  }
  float* const out = p.out;
  EACH_SUM {
    if (v + 1 < V) Store(out + at[r] + v * kLanes, sums[r][v]);
    if (v + 1 == V) tail.Store(out + at[r] + v * kLanes, sums[r][v]);
  }
}

// With `kDepthwise`, each column has its own `a`: a[a_rows[m] + a_terms[k] + n].
template <int R, int V, bool kDepthwise, typename Tail>
INLINED inline void Tile(const Panel& p, int m, Tail tail) {
  float* const partial = p.partial + m * kPanelColumns;
  Vector sums[R][V];
  EACH_SUM sums[r][v] = Vector{};
  if (!p.first && p.in_order) {
    EACH_SUM sums[r][v] = Load(partial + r * kPanelColumns + v * kLanes);
  }
  const float* a[R];
  UNROLLED for (int r = 0; r < R; ++r) a[r] = p.a + p.a_rows[m + r];
  if (p.out_ahead >= 0) {
    const auto prefetch = [&](const float* x) INLINED {
      EACH_SUM
        if (v * kLanes % kLine == 0) {
          __builtin_prefetch(x + p.out_ahead + p.out_rows[m + r] + v * kLanes);
        }
    };
    prefetch(p.out);
    if (p.epilogue.addend && p.epilogue.addend != p.out) prefetch(p.epilogue.addend);
    if (p.epilogue.gate) prefetch(p.epilogue.gate);
  }
  // One pointer serves both tables, which leaves more registers for the rows.
  const int* const end = p.term_offsets + p.terms;
  const float* const panel = p.b;
  const auto add = [&](const int* term, auto lanes) INLINED {
    Vector b[V];
    UNROLLED for (int v = 0; v < V; ++v) b[v] =
        LoadOf<V>(panel + term[kTermTable], v, lanes);
    EACH_SUM {
      const Vector x =
          kDepthwise ? LoadOf<V>(a[r] + *term, v, tail) : Broadcast(a[r][*term]);
      sums[r][v] = MultiplyAdd(x, b[v], sums[r][v]);
    }
  };
  if (V == kMostVectors && !m && p.next_b) {
    const float* const next = p.next_b;
    const int* ahead = p.next_terms;
    for (const int* term = p.term_offsets; term != end; add(term++, tail), ++ahead) {
      UNROLLED for (int n = 0; n < kPanelColumns; n += kLine) {
        __builtin_prefetch(next + *ahead + n);
      }
    }
  } else if (std::is_same_v<Tail, AllLanes> || p.whole_vectors) {
    for (const int* term = p.term_offsets; term != end;) add(term++, AllLanes());
  } else {
    for (const int* term = p.term_offsets; term != end;) add(term++, tail);
  }
  if (!p.first && !p.in_order) {
    EACH_SUM sums[r][v] += Load(partial + r * kPanelColumns + v * kLanes);
  }
  if (p.last) return Finish(sums, p, m, tail);
  EACH_SUM Store(partial + r * kPanelColumns + v * kLanes, sums[r][v]);
}

#undef EACH_SUM

// With few columns, as in a first layer on gray images, lanes would be idle and loads
// the limit. So this tile's two vectors run along adjacent rows. It needs a whole sum
// and `whole_vectors`, and gives the same bits as the other tiles.
inline void TransposedTile(const Panel& p, int m) {
  Vector sums[2][kFewColumns] = {};
  const float* const a[] = {p.a + p.a_rows[m], p.a + p.a_rows[m + kLanes]};
  const float* const panel = p.b;
  const int* const end = p.term_offsets + p.terms;
  for (const int* term = p.term_offsets; term != end; ++term) {
    const Vector x[] = {Load(a[0] + *term), Load(a[1] + *term)};
    UNROLLED for (int n = 0; n < kFewColumns; ++n) {
      const Vector b = Broadcast((panel + term[kTermTable])[n]);
      UNROLLED for (int v = 0; v < 2; ++v) sums[v][n] =
          MultiplyAdd(x[v], b, sums[v][n]);
    }
  }
  UNROLLED for (int v = 0; v < 2; ++v) {
    Vector square[kLanes] = {}, rows[kLanes][1];
    UNROLLED for (int n = 0; n < kFewColumns; ++n) square[n] = sums[v][n];
    Transpose(square);
    UNROLLED for (int r = 0; r < kLanes; ++r) rows[r][0] = square[r];
    Finish(rows, p, m + v * kLanes, Lanes(p.columns));
  }
}

// Computes `count` tiles of `R` rows, from row `m` on.
template <int R, int V, bool kDepthwise>
void Tiles(const Panel& p, int m, int count) {
  const auto run = [&](auto tail) INLINED {
    for (int i = 0; i < count; ++i, m += R) {
      Tile<R, V, kDepthwise>(p, m, tail);
    }
  };
  p.columns == V* kLanes ? run(AllLanes()) : run(Lanes(p.columns - (V - 1) * kLanes));
}

#undef INLINED

// The rows are shared out evenly, since a tile with few of them waits for its own sums.
template <int V, bool kDepthwise, int... R>
void Rows(const Panel& p, int m, int rows, std::integer_sequence<int, R...>) {
  static constexpr void (*kTiles[])(const Panel&, int,
                                    int) = {Tiles<R + 1, V, kDepthwise>...};
  const int tiles = (rows + sizeof...(R) - 1) / sizeof...(R);
  const int least = rows / tiles, larger = rows % tiles;
  if (larger) kTiles[least](p, m, larger);
  kTiles[least - 1](p, m + larger * (least + 1), tiles - larger);
}

template <int V = kMostVectors>
void MultiplyPanel(const Panel& p, int rows, bool depthwise) {
  if constexpr (V > 1) {
    if (p.columns <= (V - 1) * kLanes) return MultiplyPanel<V - 1>(p, rows, depthwise);
  }
  if (depthwise) return Rows<V, true>(p, 0, rows, std::make_integer_sequence<int, 2>());
  constexpr int kRows = V == 1 ? 8 : 6;
  int m = 0;
  if (p.columns <= kFewColumns && p.whole_vectors && p.first && p.last) {
    for (; m + 2 * kLanes <= rows; m += 2 * kLanes) {
      if (!AreAdjacent(p.a_rows + m) || !AreAdjacent(p.a_rows + m + kLanes)) break;
      TransposedTile(p, m);
    }
  }
  if (m < rows)
    Rows<V, false>(p, m, rows - m, std::make_integer_sequence<int, kRows>());
}

}  // namespace
