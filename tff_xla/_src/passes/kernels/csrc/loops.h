// One loop over arrays, with several elementwise results, sums and maxima.
//
// It takes a block of the last two axes at a time: a few rows, or a part of one.
// Operands that are broadcast or strided are first laid out in buffers,
// `instructions.h` runs on the block, and what is to be reduced is then taken from its
// buffer.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "instructions.h"
#include "reductions.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace {
namespace loops {

namespace ffi = xla::ffi;

constexpr int kMostAxes = 8, kMostArrays = 48, kMostSlots = 256;  // As in `loops.py`.
constexpr long kBlock = 1536, kBuffer = kBlock + kStrip + 16;
constexpr long kLongestChain = 64;  // A sum of more blocks is kept in doubles.

enum Kind { kInput, kElements, kSum, kMax };

// A plan has this, the sizes of the axes, and a `Layout` with its strides for each
// input and output. The constants' bits and the instructions follow. Slots are numbered
// in the same order, and the temporary ones come last.
struct Header {
  int most_parts, rank, inputs, outputs, constants, temporaries;
};

struct Layout {
  int kind, offset;
  int overwrites;  // The input that may have this output's buffer, or -1.
};

struct Array {
  Layout layout;
  int strides[kMostAxes];
  int group_stride;  // See `JoinShortRows`.
  ffi::DataType type;
  void* data;
  long size;
  double* totals;

  bool IsReduced() const { return layout.kind >= kSum; }
};

inline float AsFloat(float x) { return x; }
inline float AsFloat(int32_t bits) { return Vector(Integers{bits})[0]; }
inline float AsFloat(Bfloat16 x) { return AsFloat(int32_t(uint32_t(x) << 16)); }
inline float AsFloat(uint8_t truth) { return AsFloat(-int32_t(truth != 0)); }

template <typename T>
Vector Widened(const T* from) {
  if constexpr (sizeof(T) == 4) {
    return Load(reinterpret_cast<const float*>(from));
  } else if constexpr (sizeof(T) == 2) {
    return Lanes(kLanes).Load(from);
  } else {
    Integers x;
#if defined(__AVX512F__)
    x = Integers(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)from)));
#elif defined(__AVX2__)
    x = Integers(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from)));
#else
    UNROLLED for (int i = 0; i < kLanes; ++i) x[i] = from[i];
#endif
    return Vector(x != 0);
  }
}

// Copies the bits, as arithmetic would not. It may write up to a vector beyond the end.
inline void Fill(float* to, long size, float x) {
  int32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  for (long i = 0; i < size; i += kLanes) Store(to + i, Vector(Integers{} + bits));
}

template <typename T>
void LayOut(const T* from, long rows, long columns, long down, long across, float* to) {
  for (long row = 0; row < rows; ++row, from += down, to += columns) {
    if (!across) {
      Fill(to, columns, AsFloat(*from));
      continue;
    }
    long i = 0;
    for (; across == 1 && i + kLanes <= columns; i += kLanes) {
      Store(to + i, Widened(from + i));
    }
    for (; i < columns; ++i) to[i] = AsFloat(from[i * across]);
  }
}

class Loop {
 public:
  // Tells whether the plan fits the buffers.
  bool Read(ffi::RemainingArgs args, ffi::RemainingRets results,
            ffi::Span<const int32_t> plan) {
    constexpr long kHeader = sizeof(Header) / 4, kLayout = sizeof(Layout) / 4;
    if (plan.size() < kHeader) return false;
    std::memcpy(&header_, plan.begin(), sizeof header_);
    const auto [parts, rank, inputs, outputs, constants, temporaries] = header_;
    for (int count : {inputs, outputs, constants, temporaries}) {
      if (count < 0 || count > kMostSlots) return false;
    }
    count_ = inputs + outputs, slots_ = count_ + constants + temporaries;
    const long code =
        plan.size() - (kHeader + rank + count_ * (kLayout + rank) + constants);
    if (rank < 2 || rank > kMostAxes || count_ > kMostArrays || slots_ > kMostSlots ||
        code < 3 || code % 3) {
      return false;
    }
    std::copy_n(plan.begin() + kHeader, rank, sizes_);
    double size = 1;
    for (int axis = 0; axis < rank; ++axis) size *= std::max(sizes_[axis], 0);
    if (size < 1 || size > INT32_MAX) return false;
    const int* next = plan.begin() + kHeader + rank;
    for (int i = 0; i < count_; ++i, next += kLayout + rank) {
      Array& array = arrays_[i];
      std::memcpy(&array.layout, next, sizeof(Layout));
      std::copy_n(next + kLayout, rank, array.strides), array.totals = nullptr;
      if (i < inputs) {
        const auto buffer = args.get<ffi::AnyBuffer>(i);
        if (!buffer || !ReadInput(array, *buffer)) return false;
      } else {
        auto buffer = results.get<ffi::AnyBuffer>(i - inputs);
        if (!buffer || !ReadOutput(array, **buffer)) return false;
      }
    }
    constants_ = next;
    first_ = reinterpret_cast<const Instruction*>(next + constants);
    const Instruction* last = first_ + code / 3;
    return last[-1].op == kEnd && std::all_of(first_, last, [&](const Instruction& x) {
             const bool known = x.op >= 0 && x.op <= kEnd;
             const int least = x.op == kStore ? header_.inputs : 0;
             return known && x.a >= least && x.a < slots_ && x.b >= 0 && x.b < slots_;
           });
  }

  void Run() {
    JoinShortRows();
    CutIntoBlocks();
    std::vector<std::vector<float>> copies;
    std::vector<std::vector<double>> totals;
    long together = 1;  // So many blocks in a row may add to one result.
    for (int i = header_.inputs; i < count_; ++i) {
      Array& out = arrays_[i];
      // XLA may give one buffer to equal operands, of which the plan overwrites only
      // one.
      for (int j = 0; j < header_.inputs; ++j) {
        if (arrays_[j].data != out.data || j == out.layout.overwrites) continue;
        const float* floats = static_cast<float*>(out.data);
        arrays_[j].data = copies.emplace_back(floats, floats + out.size).data();
      }
      if (!out.IsReduced()) continue;
      long chain = 1, blocks = 1;
      for (int axis = header_.rank - 1; axis >= 0; --axis) {
        blocks *= blocks_[axis];
        if (out.strides[axis] || blocks_[axis] == 1) continue;
        chain *= blocks_[axis], together = std::max(together, blocks);
      }
      const bool sums = out.layout.kind == kSum;
      std::fill_n(static_cast<float*>(out.data), out.size, sums ? 0 : kLeast);
      if (sums && chain > kLongestChain)
        out.totals = totals.emplace_back(out.size).data();
    }
    const long units =
        std::accumulate(blocks_, blocks_ + header_.rank, 1L, std::multiplies()) /
        together;
    InParts(std::min<long>(header_.most_parts, units), [&](long part, int parts) {
      RunBlocks(part * units / parts * together, (part + 1) * units / parts * together);
    });
    for (int i = header_.inputs; i < count_; ++i) {
      const Array& out = arrays_[i];
      if (out.totals) std::copy_n(out.totals, out.size, static_cast<float*>(out.data));
    }
  }

 private:
  static void Describe(Array& array, const ffi::AnyBuffer& buffer) {
    array.type = buffer.element_type(), array.data = buffer.untyped_data();
    array.size = buffer.element_count();
  }

  bool ReadInput(Array& array, const ffi::AnyBuffer& buffer) const {
    Describe(array, buffer);
    double low = array.layout.offset, high = low;
    for (int axis = 0; axis < header_.rank; ++axis) {
      const double reach = (sizes_[axis] - 1.0) * array.strides[axis];
      (reach < 0 ? low : high) += reach;
    }
    const auto type = array.type;
    return array.layout.kind == kInput && low >= 0 && high < array.size &&
           (type == ffi::F32 || type == ffi::S32 || type == ffi::BF16 ||
            type == ffi::PRED);
  }

  // An output is row-major, without the axes that it reduces.
  bool ReadOutput(Array& array, const ffi::AnyBuffer& buffer) const {
    Describe(array, buffer);
    long size = 1;
    for (int axis = header_.rank - 1; axis >= 0; --axis) {
      if (!array.strides[axis] && (array.IsReduced() || sizes_[axis] == 1)) continue;
      if (array.strides[axis] != size) return false;
      size *= sizes_[axis];
    }
    const Layout& layout = array.layout;
    return layout.kind >= kElements && layout.kind <= kMax && !layout.offset &&
           array.type == ffi::F32 && array.size == size;
  }

  // In a group norm, the last two axes hold only one pixel, which is too small a block.
  // They become one row of `groups_` parts, if each output takes it as one.
  void JoinShortRows() {
    const int down = header_.rank - 2, across = down + 1;
    const auto is_even = [&](const Array& x) {
      return x.strides[down] == long{x.strides[across]} * sizes_[across];
    };
    if (!down || long{sizes_[down]} * sizes_[across] > kBlock / 2) return;
    if (!std::all_of(arrays_ + header_.inputs, arrays_ + count_, is_even)) return;
    groups_ = sizes_[down], sizes_[down] *= sizes_[across], --header_.rank;
    for (Array* x = arrays_; x < arrays_ + count_; ++x) {
      x->group_stride = std::exchange(x->strides[down], x->strides[across]);
    }
  }

  // Tells whether a row's groups follow each other as its columns do.
  bool IsOneGroup(const Array& x) const {
    const int across = header_.rank - 1;
    const long width = sizes_[across] / groups_;
    return groups_ == 1 || x.group_stride == x.strides[across] * width;
  }

  // Prefers a number of rows that makes whole strips.
  void CutIntoBlocks() {
    const int down = header_.rank - 2, across = down + 1;
    std::fill_n(steps_, down, 1);
    steps_[across] = std::min<long>(sizes_[across], kBlock);
    const long fit = kBlock / steps_[across];
    const long unit = kStrip / std::gcd<long>(kStrip, steps_[across]);
    steps_[down] = std::min<long>(sizes_[down], fit < unit ? fit : fit / unit * unit);
    for (int axis = 0; axis < header_.rank; ++axis) {
      blocks_[axis] = (sizes_[axis] + steps_[axis] - 1) / steps_[axis];
    }
  }

  void RunBlocks(long begin, long end) const {
    static thread_local std::vector<float> memory;
    const size_t needed = (count_ + 1) * kBuffer + (slots_ - count_) * kStrip + 16;
    if (memory.size() < needed) memory.resize(needed);
    float* const spare = memory.data() + -uintptr_t(memory.data()) % 64 / 4;
    const auto buffer = [spare](int i) { return spare + (1 + i) * kBuffer; };
    Slot slots[kMostSlots];
    for (int i = count_; i < slots_; ++i) {
      slots[i] = {buffer(count_) + (i - count_) * kStrip, 0};
      if (i - count_ < header_.constants) {
        Fill(slots[i].first, kStrip, AsFloat(constants_[i - count_]));
      }
    }
    const int down = header_.rank - 2, across = down + 1;
    long index[kMostAxes], offsets[kMostArrays], laid_out[kMostArrays];
    for (long axis = across, rest = begin; axis >= 0; rest /= blocks_[axis--]) {
      index[axis] = rest % blocks_[axis] * steps_[axis];
    }
    std::fill_n(offsets, count_, -1);
    for (long block = begin; block < end; ++block) {
      const long rows = std::min(steps_[down], sizes_[down] - index[down]);
      const long columns = std::min(steps_[across], sizes_[across] - index[across]);
      const long size = rows * columns, whole = size / kStrip * kStrip;
      for (int i = 0; i < count_; ++i) {
        const Array& array = arrays_[i];
        long offset = array.layout.offset;
        for (int axis = 0; axis <= across; ++axis)
          offset += index[axis] * array.strides[axis];
        const bool is_new = std::exchange(offsets[i], offset) != offset;
        if (array.IsReduced()) {
          slots[i] = {buffer(i), -1};
        } else if (array.layout.kind == kElements ||
                   (array.type == ffi::F32 && array.strides[across] == 1 &&
                    IsOneGroup(array) &&
                    (rows == 1 || array.strides[down] == columns))) {
          slots[i] = {static_cast<float*>(array.data) + offset, -1}, laid_out[i] = 0;
        } else if (is_new || laid_out[i] != size) {
          slots[i] = LaidOut(array, offset, rows, columns, buffer(i)),
          laid_out[i] = size;
        }
      }
      const float* streams[kMostArrays + 1];
      int stream = 0;
      for (int i = 0; i < count_; ++i) {
        if (slots[i].first != buffer(i)) streams[stream++] = slots[i].first;
      }
      streams[stream] = nullptr;
      RunStrips(first_, slots, streams, 0, whole);
      if (whole < size) RunTail(slots, buffer(0), whole, size - whole);
      for (int i = header_.inputs; i < count_; ++i) {
        const Array& out = arrays_[i];
        if (!out.IsReduced()) continue;
        (this->*(out.layout.kind == kSum ? &Loop::Fold<Sum> : &Loop::Fold<Greatest>))(
            out, offsets[i], buffer(i), rows, columns, spare);
      }
      for (int axis = across; axis >= 0; index[axis--] = 0) {
        if ((index[axis] += steps_[axis]) < sizes_[axis]) break;
      }
    }
  }

  Slot LaidOut(const Array& x, long offset, long rows, long columns, float* to) const {
    const long down = x.strides[header_.rank - 2], across = x.strides[header_.rank - 1];
    const bool uniform = !across && (rows == 1 || !down) && IsOneGroup(x);
    const auto lay_out = [&](const auto* from) {
      if (uniform) return LayOut(from + offset, 1, kStrip, 0, 0, to);
      if (IsOneGroup(x)) return LayOut(from + offset, rows, columns, down, across, to);
      for (long row = 0; row < rows; ++row) {
        LayOut(from + offset + row * down, groups_, columns / groups_, x.group_stride,
               across, to + row * columns);
      }
    };
    if (x.type == ffi::PRED) {
      lay_out(static_cast<uint8_t*>(x.data));
    } else if (x.type == ffi::BF16) {
      lay_out(static_cast<Bfloat16*>(x.data));
    } else if (x.type == ffi::S32) {
      lay_out(static_cast<int32_t*>(x.data));
    } else {
      lay_out(static_cast<float*>(x.data));
    }
    return {to, uniform ? 0 : -1};
  }

  // A whole strip would reach beyond the arrays, so the last elements go through
  // buffers.
  void RunTail(Slot* slots, float* buffers, long start, long size) const {
    float* places[kMostArrays];
    for (int i = 0; i < count_; ++i) {
      float* const own = buffers + i * kBuffer;
      places[i] = std::exchange(slots[i].first, own);
      if (i < header_.inputs && places[i] != own) {
        std::copy_n(places[i] + start, size, own + start);
      }
    }
    const float* const none = nullptr;
    RunStrips(first_, slots, &none, start, start + kStrip);
    for (int i = header_.inputs; i < count_; ++i) {
      if (places[i] == slots[i].first) continue;
      std::copy_n(slots[i].first + start, size, places[i] + start);
    }
  }

  // Adds a block to a sum or a maximum.
  template <typename Op>
  void Fold(const Array& out, long offset, const float* x, long rows, long columns,
            float* spare) const {
    if (!out.strides[header_.rank - 1]) {
      if (!out.strides[header_.rank - 2]) columns *= std::exchange(rows, 1);
      ReduceRows<Op>(x, rows, std::exchange(columns, 1), spare), x = spare;
    } else if (!out.strides[header_.rank - 2] && rows > 1) {
      ReduceColumns<Op>(x, std::exchange(rows, 1), columns, spare), x = spare;
    }
    if (out.totals) return Accumulate(x, rows * columns, out.totals + offset);
    Accumulate<Op>(x, rows * columns, static_cast<float*>(out.data) + offset);
  }

  Header header_;
  int count_, slots_, sizes_[kMostAxes], groups_ = 1;
  const int* constants_;
  const Instruction* first_;
  Array arrays_[kMostArrays];
  long steps_[kMostAxes], blocks_[kMostAxes];  // A block's sizes, and their numbers.
};

}  // namespace loops
}  // namespace
