// Vectors of floats, as wide as the instruction set that this file is compiled for.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define UNROLLED _Pragma("GCC unroll 16")

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vector __attribute__((vector_size(4 * kLanes)));
typedef int32_t Integers __attribute__((vector_size(4 * kLanes)));

typedef uint16_t Bfloat16;  // The upper half of a float.
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

inline Vector Load(const float* from) {
  Vector x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

inline void Store(float* to, Vector x) { std::memcpy(to, &x, sizeof x); }

inline Vector Broadcast(float x) { return x - Vector{}; }

constexpr float kLeast = -std::numeric_limits<float>::infinity();

// A NaN on either side is the result.
inline Vector Maximum(Vector a, Vector b) { return a > b ? a : a == a ? b : a; }

// What the gradient of a ReLU is where its input is not positive.
enum Gating { kZero = 1, kTimesZero = 2 };

inline Vector Gated(Vector x, Vector gate, Gating gating) {
  return gate > 0 ? x : gating == kZero ? Vector{} : x * 0;
}

inline Integers LaneNumbers() {
  Integers numbers;
  UNROLLED for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// The only place where a product is not rounded, since contraction is turned off.
inline Vector MultiplyAdd(Vector a, Vector b, Vector c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// The first 1 to `kLanes` lanes of a vector. Memory beyond them is never touched.
// AddressSanitizer does not see masked instructions, so it gets the plain form.
class Lanes {
 public:
  explicit Lanes(int count) : count_(count) {}

  Vector Load(const Bfloat16* from) const {
    Halves x = {};
    if (count_ == kLanes) {
      std::memcpy(&x, from, sizeof x);
    } else {
      Bfloat16 few[kLanes] = {};
      std::memcpy(few, from, count_ * sizeof *from);
      std::memcpy(&x, few, sizeof x);
    }
    return Vector(__builtin_convertvector(x, Integers) << 16);
  }

  void Store(int* to, Integers x) const {
    Store(reinterpret_cast<float*>(to), Vector(x));
  }

#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  Vector Load(const float* from) const { return _mm512_maskz_loadu_ps(Mask(), from); }
  void Store(float* to, Vector x) const { _mm512_mask_storeu_ps(to, Mask(), x); }

 private:
  __mmask16 Mask() const {
    return _mm512_cmplt_epi32_mask(__m512i(LaneNumbers()), _mm512_set1_epi32(count_));
  }
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
  Vector Load(const float* from) const { return _mm256_maskload_ps(from, Mask()); }
  void Store(float* to, Vector x) const {
    if (count_ == kLanes) return ::Store(to, x);  // A masked store is slow on AMD.
    _mm256_maskstore_ps(to, Mask(), x);
  }

 private:
  __m256i Mask() const { return __m256i(LaneNumbers() < count_); }
#else
  Vector Load(const float* from) const {
    if (count_ == kLanes) return ::Load(from);
    Vector x = {};
    UNROLLED for (int i = 0; i + 1 < kLanes; ++i) x[i] = i < count_ ? from[i] : 0;
    return x;
  }
  void Store(float* to, Vector x) const {
    if (count_ == kLanes) return ::Store(to, x);
    std::memcpy(to, &x, count_ * sizeof(float));
  }

 private:
#endif
  int count_;
};

struct AllLanes {
  Vector Load(const float* from) const { return ::Load(from); }
  void Store(float* to, Vector x) const { ::Store(to, x); }
};

// Takes turns between the lanes of `a` and `b`, from lane `kFirst` on.
template <int kFirst, int... kLane>
inline Vector Interleave(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Integers{kFirst + kLane / 2 + kLane % 2 * kLanes...});
#endif
}

inline __attribute__((always_inline)) void Transpose(Vector (&rows)[kLanes]) {
  constexpr int kHalf = kLanes / 2;
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>();
  UNROLLED for (int step = 0; step < __builtin_ctz(kLanes); ++step) {
    Vector mixed[kLanes];
    UNROLLED for (int i = 0; i < kHalf; ++i) {
      mixed[2 * i] = Interleave<0>(rows[i], rows[i + kHalf], kAll);
      mixed[2 * i + 1] = Interleave<kHalf>(rows[i], rows[i + kHalf], kAll);
    }
    UNROLLED for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

}  // namespace
