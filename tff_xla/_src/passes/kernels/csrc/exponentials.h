// `exp` and `tanh` of a vector, to within three units in the last place.
#pragma once

#include "vectors.h"

namespace {

// Returns the whole `n` and the `m` for which `exp(x)` is `2**n * (1 + m)`.
inline __attribute__((always_inline)) std::pair<Integers, Vector> Reduce(Vector x) {
  const Vector shift = Broadcast(0x1.8p23f);  // A sum with it rounds to a whole number.
  const Vector shifted = MultiplyAdd(x, Broadcast(1.44269504f), shift);
  const Vector n = shifted - shift;
  // The logarithm of 2 is in two parts. The first has few bits, so its product is exact.
  Vector r = MultiplyAdd(n, Broadcast(-0x1.62e4p-1f), x);
  r = MultiplyAdd(n, Broadcast(-1.42860682e-6f), r);
  Vector series = Broadcast(1.f / 5040);  // Taylor's, from its term in `r**2` on.
  UNROLLED for (float factorial : {720.f, 120.f, 24.f, 6.f, 2.f}) {
    series = MultiplyAdd(series, r, Broadcast(1 / factorial));
  }
  return {(Integers(shifted) & 0x7fffff) - 0x400000, MultiplyAdd(series, r * r, r)};
}

inline Vector PowerOfTwo(Integers n) { return Vector((n + 127) << 23); }

inline __attribute__((always_inline)) Vector Exp(Vector x) {
  // Beyond these, the result is 0 or infinite. A NaN passes both.
  const Vector low = Broadcast(-105), high = Broadcast(89);
  x = low > x ? low : x;
  const auto [n, m] = Reduce(high < x ? high : x);
  return (1 + m) * PowerOfTwo(n >> 1) * PowerOfTwo(n - (n >> 1));
}

inline __attribute__((always_inline)) Vector Tanh(Vector x) {
  const Integers sign = Integers(x) & INT32_MIN;
  const Vector size = Vector(Integers(x) ^ sign), high = Broadcast(10);
  const auto [n, m] = Reduce(2 * (high < size ? high : size));
  const Vector expm1 = MultiplyAdd(PowerOfTwo(n), m, PowerOfTwo(n) - 1);
  return Vector(Integers(expm1 / (expm1 + 2)) | sign);
}

}  // namespace
