// Checks the plan of max-pooling or of its gradient, and runs it.
#pragma once

#include <cstdlib>
#include <optional>

#include "plans.h"
#include "pools.h"
#include "threads.h"

namespace {

struct PoolPlan {
  int gating, parts;
  Pool pool;
};

std::optional<PoolPlan> ReadPool(Plan plan, size_t size, size_t pooled_size) {
  PoolPlan read;
  if (plan.size() * sizeof(int) != sizeof read) return std::nullopt;
  std::memcpy(&read, plan.begin(), sizeof read);
  const Pool& pool = read.pool;
  for (const Slide& s : {pool.down, pool.across}) {
    const double reach =
        double(s.steps) * s.stride + s.window + std::abs(double(s.border));
    if (std::min({s.size, s.steps, s.window, s.stride}) < 1) return std::nullopt;
    if (reach > INT32_MAX) return std::nullopt;
  }
  const double vectors = double(pool.images) * pool.channels;
  const bool fits = pool.images > 0 &&
                    long(pool.down.window) * pool.across.window <= kLargestWindow &&
                    vectors * pool.down.size * pool.across.size == size &&
                    vectors * pool.down.steps * pool.across.steps == pooled_size;
  return fits ? std::optional(read) : std::nullopt;
}

// Calls `run` with where each image starts, and where its pooled form does.
template <typename Run>
ffi::Error EachImage(const PoolPlan& plan, Run run) {
  const Pool& pool = plan.pool;
  InParts(plan.parts, [&](long part, int parts) {
    const long end = (part + 1) * pool.images / parts;
    for (long i = part * pool.images / parts; i < end; ++i) {
      run(i * pool.ImageSize(), i * pool.PooledSize());
    }
  });
  return ffi::Error::Success();
}

ffi::Error Pooled(Floats x, ffi::Result<Floats> out, Plan plan) {
  const auto read = ReadPool(plan, x.element_count(), out->element_count());
  if (!read) return Misfit();
  return EachImage(*read, [&](long image, long pooled) {
    MaxPool(read->pool, x.typed_data() + image, out->typed_data() + pooled);
  });
}

ffi::Error PoolGradient(Floats g, Floats x, ffi::RemainingArgs rest,
                        ffi::Result<Floats> out, Plan plan) {
  const size_t size = x.element_count();
  const auto read = ReadPool(plan, size, g.element_count());
  if (!read || out->element_count() != size) return Misfit();
  Extras extras(rest);
  const float* gate = extras.Next(read->gating ? size : 0);
  if (!extras.ok) return Misfit();
  return EachImage(*read, [&](long image, long pooled) {
    MaxPoolGradient(read->pool, x.typed_data() + image, g.typed_data() + pooled,
                    gate ? gate + image : nullptr, GatingOf(read->gating),
                    out->typed_data() + image);
  });
}

}  // namespace
