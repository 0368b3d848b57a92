// `exp` and `tanh`, to within three units in the last place.
//
// Each step is taken for several vectors in turn, since it must wait for the step
// before.
#pragma once

#include "vectors.h"

namespace {

constexpr int kInTurn = 4;
#define IN_TURN UNROLLED for (int i = 0; i < kInTurn; ++i)

// Replaces `x` by `m`, where `exp(x)` is `2**n * (1 + m)` for a whole `n`.
inline __attribute__((always_inline)) void SplitExp(Vector* x, Integers* n) {
  const Vector shift = Broadcast(0x1.8p23f);  // A sum with it rounds to a whole number.
  Vector y[kInTurn];
  IN_TURN y[i] = MultiplyAdd(x[i], Broadcast(1.44269504f), shift);
  IN_TURN n[i] = Integers(y[i]) - Integers(shift), y[i] -= shift;
  // The logarithm of 2 is in two parts. The first has few bits, so its product is
  // exact.
  IN_TURN x[i] = MultiplyAdd(y[i], Broadcast(-0x1.62e4p-1f), x[i]);
  IN_TURN x[i] = MultiplyAdd(y[i], Broadcast(-1.42860682e-6f), x[i]);
  IN_TURN y[i] = Broadcast(1.f / 5040);  // Taylor's series, from its term in `x**2` on.
  UNROLLED for (float factorial : {720.f, 120.f, 24.f, 6.f, 2.f}) {
    IN_TURN y[i] = MultiplyAdd(y[i], x[i], Broadcast(1 / factorial));
  }
  IN_TURN x[i] = MultiplyAdd(y[i], x[i] * x[i], x[i]);
}

inline Vector PowerOfTwo(Integers n) { return Vector((n + 127) << 23); }

inline __attribute__((always_inline)) void Exp(Vector* strip) {
  // Beyond these, the result is 0 or infinite. A NaN passes both.
  const Vector low = Broadcast(-105), high = Broadcast(89);
  Vector x[kInTurn];
  Integers n[kInTurn];
  IN_TURN x[i] = low > strip[i] ? low : high < strip[i] ? high : strip[i];
  SplitExp(x, n);
  IN_TURN strip[i] =
      (1 + x[i]) * PowerOfTwo(n[i] >> 1) * PowerOfTwo(n[i] - (n[i] >> 1));
}

inline __attribute__((always_inline)) void Tanh(Vector* strip) {
  const Vector high = Broadcast(20);
  Vector x[kInTurn];
  Integers n[kInTurn];
  IN_TURN x[i] = 2 * Vector(Integers(strip[i]) & INT32_MAX);
  IN_TURN x[i] = high < x[i] ? high : x[i];
  SplitExp(x, n);
  IN_TURN x[i] = MultiplyAdd(PowerOfTwo(n[i]), x[i], PowerOfTwo(n[i]) - 1);
  IN_TURN x[i] /= x[i] + 2;
  IN_TURN strip[i] = Vector(Integers(x[i]) | (Integers(strip[i]) & INT32_MIN));
}

#undef IN_TURN

}  // namespace
