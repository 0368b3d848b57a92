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

// out[out_rows[m] + n] = sum over k of a[a_rows[m] + a_terms[k]] * b[b_terms[k] + n]
struct Panel {
  const float *a, *b;
  float* out;
  const int *a_rows, *out_rows;
  const int* term_offsets;  // `a_terms`, and from `kMostTerms` on `b_terms`.
  int terms, columns;
  long b_ahead, addend_ahead;  // How far on the next panel's are, to prefetch them.
  // A long sum takes several calls, and lies in `partial` between them.
  float* partial;
  bool first, last, in_order;
  Epilogue epilogue;
};

constexpr int kLine = 16;  // Floats in a cache line.
constexpr int kMostTerms = 128;
constexpr int kMostVectors = kRegisters == 32 ? 4 : 2;
constexpr int kPanelColumns = kMostVectors * kLanes;

#define EACH_SUM \
  UNROLLED for (int r = 0; r < R; ++r) UNROLLED for (int v = 0; v < V; ++v)

// With `kDepthwise`, each column has its own `a`: a[a_rows[m] + a_terms[k] + n].
template <int R, int V, bool kDepthwise>
void Tile(const Panel& p, int m, long b_ahead) {
  const Lanes tail(p.columns - (V - 1) * kLanes);
  const auto load = [tail](const float* row, int v) {
    return v + 1 < V ? Load(row + v * kLanes) : tail.Load(row + v * kLanes);
  };
  float* const partial = p.partial + m * kPanelColumns;
  Vector sums[R][V];
  EACH_SUM sums[r][v] = Vector{};
  if (!p.first && p.in_order) {
    EACH_SUM sums[r][v] = Load(partial + r * kPanelColumns + v * kLanes);
  }
  const float* a[R];
  UNROLLED for (int r = 0; r < R; ++r) a[r] = p.a + p.a_rows[m + r];
  if (p.addend_ahead) {
    const float* next = p.epilogue.addend + p.addend_ahead;
    EACH_SUM __builtin_prefetch(next + p.out_rows[m + r] + v * kLanes);
  }
  // One pointer serves both tables, which leaves more registers for the rows.
  const int* const end = p.term_offsets + p.terms;
  const auto add = [&](const int* term) __attribute__((always_inline)) {
    Vector b[V];
    UNROLLED for (int v = 0; v < V; ++v) b[v] = load(p.b + term[kMostTerms], v);
    EACH_SUM {
      const Vector x = kDepthwise ? load(a[r] + *term, v) : Broadcast(a[r][*term]);
      sums[r][v] = MultiplyAdd(x, b[v], sums[r][v]);
    }
  };
  if (V == kMostVectors && b_ahead) {
    for (const int* term = p.term_offsets; term != end; add(term++)) {
      __builtin_prefetch(p.b + term[kMostTerms] + b_ahead);
      __builtin_prefetch(p.b + term[kMostTerms] + b_ahead + kLine);
    }
  } else {
    for (const int* term = p.term_offsets; term != end;) add(term++);
  }
  if (!p.first && !p.in_order) {
    EACH_SUM sums[r][v] += Load(partial + r * kPanelColumns + v * kLanes);
  }
  if (!p.last) {
    EACH_SUM Store(partial + r * kPanelColumns + v * kLanes, sums[r][v]);
    return;
  }
  const Epilogue e = p.epilogue;
  long at[R];
  UNROLLED for (int r = 0; r < R; ++r) at[r] = p.out_rows[m + r];
  if (e.scale != 1) EACH_SUM sums[r][v] *= e.scale;
  if (e.bias) EACH_SUM sums[r][v] += load(e.bias, v);
  if (e.addend) EACH_SUM sums[r][v] += load(e.addend + at[r], v);
  if (e.relu) EACH_SUM sums[r][v] = sums[r][v] <= 0 ? Vector{} : sums[r][v];  // Keeps NaN.
  if (e.gate) EACH_SUM sums[r][v] = Gated(sums[r][v], load(e.gate + at[r], v), e.gating);
  float* const out = p.out;
  EACH_SUM {
    if (v + 1 < V) Store(out + at[r] + v * kLanes, sums[r][v]);
    if (v + 1 == V) tail.Store(out + at[r] + v * kLanes, sums[r][v]);
  }
}

#undef EACH_SUM

// The rows are shared out evenly, since a tile with few of them waits for its own sums.
template <int V, bool kDepthwise, int... R>
void Tiles(const Panel& p, int rows, std::integer_sequence<int, R...>) {
  static constexpr void (*kTiles[])(const Panel&, int,
                                    long) = {Tile<R + 1, V, kDepthwise>...};
  const int tiles = (rows + sizeof...(R) - 1) / sizeof...(R);
  const int least = rows / tiles, larger = rows % tiles;
  for (int i = 0, m = 0; i < tiles; ++i) {
    const int height = least + (i < larger);
    kTiles[height - 1](p, m, p.b_ahead ? p.b_ahead + i % 2 * 2 * kLine : 0);
    m += height;
  }
}

template <int V = kMostVectors>
void MultiplyPanel(const Panel& p, int rows, bool depthwise) {
  if constexpr (V > 1) {
    if (p.columns <= (V - 1) * kLanes) return MultiplyPanel<V - 1>(p, rows, depthwise);
  }
  if (depthwise) return Tiles<V, true>(p, rows, std::make_integer_sequence<int, 2>());
  constexpr int kRows = V == 1 ? 8 : 6;
  Tiles<V, false>(p, rows, std::make_integer_sequence<int, kRows>());
}

// Copies b[terms[k] + n * stride] to packed[k * kPanelColumns + n].
template <typename Element>
void Pack(const Element* b, const int* terms, int count, long stride, int columns,
          float* packed) {
  if (stride == 1) {
    for (int k = 0; k < count; ++k) {
      for (int n = 0; n < columns; n += kLanes) {
        __builtin_prefetch(b + terms[k] + n + 2 * kPanelColumns);
        const Lanes lanes(std::min(kLanes, columns - n));
        Store(packed + k * kPanelColumns + n, lanes.Load(b + terms[k] + n));
      }
    }
    return;
  }
  // Terms that lie side by side are loaded together, and then transposed.
  uint8_t runs[kMostTerms];
  for (int k = 0, run; k < count; runs[k] = run, k += run) {
    for (run = 1; run < kLanes && k + run < count && terms[k + run] == terms[k] + run;)
      ++run;
  }
  for (int n = 0; n < columns; n += kLanes) {
    const int width = std::min(kLanes, columns - n);
    for (int k = 0; k < count; k += runs[k]) {
      const Element* from = b + terms[k] + n * stride;
      float* to = packed + k * kPanelColumns + n;
      if (runs[k] == 1) {
        for (int i = 0; i < width; ++i) to[i] = Lanes(1).Load(from + i * stride)[0];
        continue;
      }
      const Lanes run(runs[k]);
      Vector block[kLanes];
      UNROLLED for (int i = 0; i < kLanes; ++i) {
        block[i] = run.Load(from);
        __builtin_prefetch(from + kLanes * stride, 0, 2);
        from += i + 1 < width ? stride : 0;
      }
      Transpose(block);
      // The rows beyond the run are overwritten next, or are spare.
      UNROLLED for (int i = 0; i < kLanes; ++i) Store(to + i * kPanelColumns, block[i]);
    }
  }
}

}  // namespace
