// Computes a sum of products in blocks that stay in the caches, after Goto and van de
// Geijn, "Anatomy of high-performance matrix multiplication" (2008). A block of `a`
// stays in the second cache while it meets each panel of `b`, which stays in the first.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "blocking.h"
#include "packing.h"
#include "regions.h"
#include "tiles.h"

namespace {

// A panel that starts inside a line shares that line with the one before it, which has
// already fetched it.
constexpr int kPrefetchLead = kLine - 1;

struct Operands {
  const float *a, *b = nullptr;
  float* out;
  Epilogue epilogue;
  int bias_size;
  bool in_order;
  const Bfloat16* short_b = nullptr;  // In place of `b`.
};

// A thread's own. The system gives it memory only for the parts that are used.
struct alignas(64) Scratch {
  float packed_a[PackedRow(kBlockRows)], packed_b[kPackedFloats];
  float partial[kPartialSums], set_aside[kPartialSums];
  int a_rows[kBlockRows + kLanes], out_rows[kBlockRows + kLanes];
  int packed_rows[kBlockRows];
  int terms[2 * kTermTable];                      // As the tiles read them.
  int a_terms[kTermTable], b_terms[kTermTable];   // Before packing.
  bool is_packed[kPackedFloats / kPanelColumns];  // For each of the `Places`.

  Scratch() {
    for (int m = 0; m < kBlockRows; ++m) packed_rows[m] = PackedRow(m);
  }
};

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

// Computes one block of a region's columns, those after the first `skipped`.
inline void Multiply(Region& region, const Operands& x, const Blocking& how,
                     int skipped, Scratch& scratch) {
  const Axis& column = region.axes[0];
  const Group batch = region.Batch(), rows = region.Rows(), terms = region.Terms();
  const int members = batch.Size(), height = rows.Size(), depth = terms.Size();
  if (!column.size || !height) return;
  const int vectors = CeilDivide(column.size, kLanes);
  const int panels = CeilDivide(vectors, kMostVectors);
  const int narrowest = vectors / panels, wider = vectors % panels;
  const int row_step = Evenly(height, how.most_rows, kRowUnit);
  const int term_step = Evenly(depth, how.most_terms, kLine);
  const bool pack_a = how.pack_a && !column.a, keep = how.kept.count && depth;
  int* const places = scratch.terms + kTermTable;
  int* const a_terms = pack_a ? scratch.a_terms : scratch.terms;
  int* const b_terms = how.pack_b ? scratch.b_terms : places;
  for (int k = 0; pack_a && k < term_step; ++k) scratch.terms[k] = k * kLanes;
  for (int k = 0; how.pack_b && !keep && k < term_step; ++k) {
    places[k] = k * kPanelColumns;
  }
  const int first_place =
      keep ? how.kept.At(region.b - skipped * column.b - how.kept.first) : 0;
  // Terms have no stride in the result, so that field can hold their places' stride.
  for (int i = region.OutputRank(); keep && i < region.Rank(); ++i) {
    const bool in_run = how.kept.run > 1 && i + 1 == region.Rank();
    region.axes[i].out = kPanelColumns * (in_run ? 1 : how.kept.At(region.axes[i].b));
  }
  int listed_rows = -1, listed_terms = -1;  // The next block is often the same.
  Panel p;
  p.a_rows = pack_a ? scratch.packed_rows : scratch.a_rows;
  p.out_rows = scratch.out_rows, p.term_offsets = scratch.terms, p.next_terms = b_terms;
  p.in_order = x.in_order, p.whole_vectors = how.pack_b;

  // Multiplies `count` listed rows by the listed terms, which start at `k`.
  const auto block = [&](const float* a, int b, int out, int count, int k) {
    bool pack_b = how.pack_b && !keep;
    for (int i = 0; keep && i < p.terms; ++i) {
      const int place = first_place + unsigned(places[i]) / kPanelColumns;
      pack_b |= !std::exchange(scratch.is_packed[place], true);
    }
    if (pack_a) PackRows(a, scratch.a_rows, count, a_terms, p.terms, scratch.packed_a);
    const bool prefetch_b = how.prefetch_b && depth && pack_b == how.pack_b;
    const long next_block =
        prefetch_b ? terms.Offset(p.last ? 0 : k + term_step, &Axis::b) - b_terms[0]
                   : 0;
    const Epilogue epilogue = x.epilogue.At(out, out % x.bias_size);
    for (int i = 0; i < panels; ++i) {
      const int n = (i * narrowest + std::min(i, wider)) * kLanes;
      p.columns = std::min((narrowest + (i < wider)) * kLanes, column.size - n);
      p.a = pack_a ? scratch.packed_a : a + n * column.a;
      p.out = x.out + out + n;
      p.epilogue = epilogue.At(n, n);
      const int place = depth ? i * row_step * kPanelColumns : 0;
      p.partial = scratch.partial + place;
      Regroup(k, term_step, p.last, count * kPanelColumns, p.partial,
              scratch.set_aside + place);
      const int start = b + n * column.b;
      float* const packed =
          scratch.packed_b + (i * how.kept.count + first_place) * kPanelColumns;
      if (pack_b && x.short_b) {
        PackPanel(x.short_b + start, b_terms, p.terms, column.b, p.columns, packed,
                  places);
      } else if (pack_b) {
        PackPanel(x.b + start, b_terms, p.terms, column.b, p.columns, packed, places);
      }
      p.b = how.pack_b ? packed : x.b + start;
      const long next_panel = i + 1 < panels ? n + p.columns : next_block;
      p.next_b = prefetch_b ? x.b + b + next_panel + kPrefetchLead : nullptr;
      MultiplyPanel(p, count, column.a != 0);
    }
  };

  for (int member = 0; member < members; ++member) {
    const float* const a = x.a + region.a + batch.Offset(member, &Axis::a);
    const int b = region.b + batch.Offset(member, &Axis::b);
    const int out = region.out + batch.Offset(member, &Axis::out);
    for (int m = 0; m < height; m += row_step) {
      const int count = std::min(row_step, height - m);
      if (std::exchange(listed_rows, m) != m) {
        rows.List(m, count, &Axis::a, scratch.a_rows);
        rows.List(m, count, &Axis::out, scratch.out_rows);
      }
      for (int k = 0; k == 0 || k < depth; k += term_step) {
        p.terms = std::min(term_step, depth - k);
        p.first = k == 0, p.last = k + p.terms == depth;
        p.out_ahead = p.last ? how.out_ahead : -1;
        if (std::exchange(listed_terms, k) != k) {
          terms.List(k, p.terms, &Axis::a, a_terms);
          terms.List(k, p.terms, &Axis::b, b_terms);
          if (keep) terms.List(k, p.terms, &Axis::out, places);
        }
        block(a, b, out, count, k);
      }
    }
  }
}

// Applies the run-time sizes. Beyond them the results are sums of no terms.
inline void AddWithin(Region region, const int* limits, std::vector<Region>& regions) {
  for (int i = region.Rank() - 1; i >= 0; --i) {
    Axis& axis = region.axes[i];
    if (axis.limit < 0 || limits[axis.limit] >= axis.size) continue;
    const int size = std::max(limits[axis.limit], 0);
    if (i < region.OutputRank()) {
      Region& beyond = regions.emplace_back(region);
      beyond.Narrow(i, size, axis.size);
      beyond.term_rank = 1;
      beyond.axes[beyond.OutputRank()] = Axis{/*size=*/0};
    }
    axis.size = size;
  }
  regions.push_back(region);
}

// Narrows a region to one of several parts of its longest axis, the columns aside.
inline void KeepPart(Region& region, int part, int parts) {
  int longest = 0, most = 0;
  for (int i = 1; i < region.OutputRank(); ++i) {
    const int pieces = region.axes[i].size / (i > region.batch_rank ? 6 : 1);
    if (pieces >= most) longest = i, most = pieces;
  }
  const int size = region.axes[longest].size;
  const int share = longest ? CeilDivide(size, parts) : size;
  region.Narrow(longest, part * share, share);
}

// Computes one of several parts of the regions. No sum is split, so the parts' number
// does not change any bit.
inline void MultiplyPart(const std::vector<Region>& regions, const Operands& x,
                         const Blocking& how, int part, int parts) {
  static thread_local const std::unique_ptr<Scratch> scratch(new Scratch);
  const int column_parts = how.by_columns ? parts : 1;
  const int share = CeilDivide(how.width, column_parts * kPanelColumns) * kPanelColumns;
  const int first = how.by_columns ? part * share : 0;
  const int end = std::min(first + share, how.width);
  const int step = Evenly(share, how.most_columns, kPanelColumns);
  for (int n = first; n < end; n += step) {
    std::fill_n(scratch->is_packed, how.kept.count, false);
    for (Region region : regions) {
      if (parts > column_parts) KeepPart(region, part, parts);
      region.Narrow(0, n, std::min(step, end - n));
      Multiply(region, x, how, n, *scratch);
    }
  }
}

}  // namespace
