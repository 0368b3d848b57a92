// Runs a list of elementwise operations on one strip of elements after another.
//
// The latest result stays in registers, as `x`. An instruction's other operands, `a` and
// `b`, are in memory. A strip is long enough to hide the cost of choosing each operation,
// and so short that reading, arithmetic and writing overlap.
#pragma once

#include <cmath>

#include "exponentials.h"
#include "vectors.h"

namespace {

constexpr int kStripVectors = 8, kStrip = kStripVectors * kLanes;

// As `Op` in `instructions.py`. A truth value has all of its bits set, or none.
enum Op {
  kLoad, kStore, kProduct, kAddProduct, kAdd, kSubtract, kSubtractFrom, kMultiply,
  kDivide, kDivideInto, kMaximum, kMinimum, kLess, kGreater, kAtMost, kAtLeast, kEqual,
  kSameBits, kAnd, kOr, kXor, kIf, kElse, kThen, kSqrt, kExp, kTanh, kOps
};

struct Instruction {
  int op, a, b;
};

// Where an operand is. If `mask` is 0, each strip has the same place.
struct Slot {
  float* first;
  long mask;
};

inline Vector Sqrt(Vector x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#elif defined(__SSE__)
  return __builtin_ia32_sqrtps(x);
#elif defined(__aarch64__)
  return vsqrtq_f32(x);
#else
  for (int i = 0; i < kLanes; ++i) x[i] = std::sqrt(x[i]);
  return x;
#endif
}

// As IEEE 754 has them: a NaN is the result, and -0 is less than 0. The two choices
// differ only for such operands.
inline Vector Greater(Vector x, Vector y) {
  return Vector((Integers(x > y ? x : y) & Integers(y > x ? y : x)) | (x != x) | (y != y));
}

inline Vector Lesser(Vector x, Vector y) {
  return Vector(Integers(x < y ? x : y) | Integers(y < x ? y : x));
}

inline Vector Choose(Vector truth, Vector no, Vector yes) {
  return Integers(truth) < 0 ? yes : no;
}

#define EACH_VECTOR(result)                                  \
  UNROLLED for (int i = 0; i < kStripVectors; ++i) {         \
    const auto a = [&] { return Load(at_a + i * kLanes); };  \
    const auto b = [&] { return Load(at(step->b) + i * kLanes); }; \
    const Vector x = latest[i];                              \
    latest[i] = Vector(result);                              \
  }                                                          \
  break

// Runs the instructions on the strips from element `begin` up to `end`.
void RunStrips(const Instruction* first, const Instruction* last, const Slot* slots,
               long begin, long end) {
  Vector latest[kStripVectors] = {};
  for (long start = begin; start < end; start += kStrip) {
    const auto at = [&](int slot) {
      return slots[slot].first + (start & slots[slot].mask);
    };
    for (const Instruction* step = first; step != last; ++step) {
      float* const at_a = at(step->a);
      switch (step->op) {
        case kLoad: EACH_VECTOR(a());
        case kStore: EACH_VECTOR((Store(at_a + i * kLanes, x), x));
        case kProduct: EACH_VECTOR(a() * b());
        case kAddProduct: EACH_VECTOR(x + a() * b());
        case kAdd: EACH_VECTOR(x + a());
        case kSubtract: EACH_VECTOR(x - a());
        case kSubtractFrom: EACH_VECTOR(a() - x);
        case kMultiply: EACH_VECTOR(x * a());
        case kDivide: EACH_VECTOR(x / a());
        case kDivideInto: EACH_VECTOR(a() / x);
        case kMaximum: EACH_VECTOR(Greater(x, a()));
        case kMinimum: EACH_VECTOR(Lesser(x, a()));
        case kLess: EACH_VECTOR(x < a());
        case kGreater: EACH_VECTOR(x > a());
        case kAtMost: EACH_VECTOR(x <= a());
        case kAtLeast: EACH_VECTOR(x >= a());
        case kEqual: EACH_VECTOR(x == a());
        case kSameBits: EACH_VECTOR(Integers(x) == Integers(a()));
        case kAnd: EACH_VECTOR(Integers(x) & Integers(a()));
        case kOr: EACH_VECTOR(Integers(x) | Integers(a()));
        case kXor: EACH_VECTOR(Integers(x) ^ Integers(a()));
        case kIf: EACH_VECTOR(Choose(x, a(), b()));
        case kElse: EACH_VECTOR(Choose(a(), x, b()));
        case kThen: EACH_VECTOR(Choose(a(), b(), x));
        case kSqrt: EACH_VECTOR(Sqrt(x));
        case kExp: EACH_VECTOR(Exp(x));
        case kTanh: EACH_VECTOR(Tanh(x));
        default: __builtin_unreachable();
      }
    }
  }
}

#undef EACH_VECTOR

}  // namespace
