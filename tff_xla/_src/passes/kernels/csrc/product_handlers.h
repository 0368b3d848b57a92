// Checks the plan of a dense or a sparse product, and runs it.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "plans.h"
#include "products.h"
#include "sparse.h"
#include "threads.h"

namespace {

struct ProductHeader {
  int most_parts, in_order, sign, has_scale, bias_size, has_addend, relu, gating,
      limits, tiny_blocks;
};

// Takes the next region off `plan`, which holds only the axes that are used.
bool ReadRegion(const int*& plan, const int* end, Region& region) {
  constexpr int kFields = offsetof(Region, axes) / sizeof(int);
  if (end - plan < kFields) return false;
  std::memcpy(&region, plan, kFields * sizeof(int));
  for (int rank : {region.batch_rank, region.row_rank, region.term_rank}) {
    if (rank < 0 || rank >= kMostAxes) return false;
  }
  const long size = region.Rank() * sizeof(Axis) / sizeof(int);
  if (region.Rank() >= kMostAxes || end - plan < kFields + size) return false;
  std::memcpy(region.axes, plan + kFields, size * sizeof(int));
  plan += kFields + size;
  return true;
}

// The first and the last element that some regions reach in an array.
struct Reach {
  double low = INT32_MAX, high = -1;

  void Add(const Region& region, int rank, int start, int Axis::* stride) {
    double first = start, last = start;
    for (int i = 0; i < rank; ++i) {
      const Axis& axis = region.axes[i];
      if (!axis.size) return;
      (axis.*stride < 0 ? first : last) += (axis.size - 1.0) * axis.*stride;
    }
    low = std::min(low, first), high = std::max(high, last);
  }

  bool Within(size_t size) const {
    return low >= 0 && high < size && size <= INT32_MAX;
  }
};

bool IsValid(const Region& r, const ProductHeader& header) {
  const Axis& column = r.axes[0];
  double counts[3] = {1, 1, 1};
  for (int i = 0; i < r.Rank(); ++i) {
    const Axis& axis = r.axes[i];
    const int group = (i > r.batch_rank) + (i >= r.OutputRank());
    if (axis.size < 0 || axis.limit >= header.limits) return false;
    if ((counts[group] *= axis.size) > INT32_MAX / 2) return false;
    if (group == 1 && axis.b) return false;
    // The columns must not run past the bias, wherever they start.
    const bool aligned = !i || (column.size && axis.out % column.size == 0);
    if (header.bias_size && !aligned) return false;
  }
  if (header.bias_size) {
    if (!column.size || header.bias_size % column.size || r.out % column.size)
      return false;
  }
  return column.out == 1 && (column.a == 0 || column.a == 1);
}

// Returns a factor as floats that the result does not overwrite. The addend's buffer
// becomes the result's, and may also be a factor's, as in `x + x @ w`. A copy has only
// the part that is reached, since the rest may be all of a model's weights.
const float* AsFloats(const ffi::AnyBuffer& x, Reach reach, const Floats& out,
                      std::vector<float>& copy) {
  const auto* floats = static_cast<const float*>(x.untyped_data());
  const bool is_short = x.element_type() == ffi::BF16;
  if (reach.high < 0 || (!is_short && floats != out.typed_data())) return floats;
  const long low = reach.low, size = reach.high + 1 - low;
  const auto* halves = static_cast<const Bfloat16*>(x.untyped_data());
  copy.resize(size);
  for (long i = 0; i < size; i += kLanes) {
    const Lanes lanes(std::min<long>(kLanes, size - i));
    lanes.Store(&copy[i],
                is_short ? lanes.Load(halves + low + i) : lanes.Load(floats + low + i));
  }
  return copy.data() - low;
}

// What a plan's header says of a product, with the operands that it names.
struct ProductCall {
  ProductHeader header;
  Epilogue epilogue;
  int limits[kMostAxes];
};

std::optional<ProductCall> ReadCall(const ffi::AnyBuffer& a, const ffi::AnyBuffer& b,
                                    ffi::RemainingArgs rest, size_t size, Plan plan) {
  for (const auto type : {a.element_type(), b.element_type()}) {
    if (type != ffi::F32 && type != ffi::BF16) return std::nullopt;
  }
  ProductCall call;
  auto& [header, epilogue, limits] = call;
  if (plan.size() * sizeof(int) < sizeof header) return std::nullopt;
  std::memcpy(&header, plan.begin(), sizeof header);
  if (header.limits < 0 || header.limits > kMostAxes) return std::nullopt;
  Extras extras(rest);
  const float* scale = extras.Next(header.has_scale);
  epilogue = {header.sign * (scale ? *scale : 1),        extras.Next(header.bias_size),
              extras.Next(header.has_addend ? size : 0), header.relu != 0,
              extras.Next(header.gating ? size : 0),     GatingOf(header.gating)};
  for (int i = 0; i < header.limits; ++i) {
    const int* limit = extras.Next<ffi::S32>(1);
    limits[i] = limit ? *limit : 0;
  }
  return extras.ok ? std::optional(call) : std::nullopt;
}

ffi::Error Product(ffi::AnyBuffer a, ffi::AnyBuffer b, ffi::RemainingArgs rest,
                   ffi::Result<Floats> out, Plan plan) {
  const size_t size = out->element_count();
  const auto call = ReadCall(a, b, rest, size, plan);
  if (!call) return Misfit();
  const ProductHeader& header = call->header;
  const int* const limits = call->limits;
  const int* const first = plan.begin() + sizeof header / sizeof(int);
  const int* const end = plan.end();
  Reach in_a, in_b, in_out;
  std::vector<Region> regions;
  for (const int* at = first; at < end;) {
    Region region;
    if (!ReadRegion(at, end, region) || !IsValid(region, header)) return Misfit();
    in_a.Add(region, region.Rank(), region.a, &Axis::a);
    in_b.Add(region, region.Rank(), region.b, &Axis::b);
    in_out.Add(region, region.OutputRank(), region.out, &Axis::out);
    AddWithin(region, limits, regions);
  }
  const bool within = in_a.Within(a.element_count()) && in_b.Within(b.element_count());
  if (!within || !in_out.Within(size)) return Misfit();

  std::vector<float> a_copy, b_copy;
  Operands operands;
  operands.a = AsFloats(a, in_a, *out, a_copy);
  if (b.element_type() == ffi::BF16) {
    operands.short_b = static_cast<const Bfloat16*>(b.untyped_data());
  } else {
    operands.b = AsFloats(b, in_b, *out, b_copy);
  }
  operands.out = out->typed_data();
  operands.epilogue = call->epilogue;
  operands.bias_size = std::max(header.bias_size, 1);
  operands.in_order = header.in_order;
  const Blocking how = BlockingFor(regions, operands.short_b, header.tiny_blocks);
  InParts(header.most_parts, [&](int part, int parts) {
    MultiplyPart(regions, operands, how, part, parts);
  });
  return ffi::Error::Success();
}

struct SparsePlan {
  ProductHeader header;
  int of_weights;
  sparse::Convolution convolution;
};

// `b` has the zeros, and `a` has the images or the weights, whichever the result is
// not.
ffi::Error SparseProduct(ffi::AnyBuffer a, ffi::AnyBuffer b, ffi::RemainingArgs rest,
                         ffi::Result<Floats> out, Plan plan) {
  SparsePlan read;
  const auto call = ReadCall(a, b, rest, out->element_count(), plan);
  if (!call || plan.size() * sizeof(int) != sizeof read) return Misfit();
  std::memcpy(&read, plan.begin(), sizeof read);
  const sparse::Convolution& c = read.convolution;
  size_t images = out->element_count(), weights = a.element_count();
  if (read.of_weights) std::swap(images, weights);
  const int columns = read.of_weights ? c.filters : c.channels;
  if (!c.Fits(images, weights, b.element_count())) return Misfit();
  if (read.of_weights && c.strides[3] != 1) return Misfit();
  if (read.header.bias_size && read.header.bias_size != columns) return Misfit();

  const auto [low, high] = c.Reach();
  const Reach in_a = read.of_weights ? Reach{0, images - 1.0} : Reach{low, high};
  std::vector<float> a_copy, b_copy;
  const sparse::Operands operands{
      AsFloats(a, in_a, *out, a_copy),
      AsFloats(b, {0, b.element_count() - 1.0}, *out, b_copy), out->typed_data(),
      call->epilogue,
      read.header.limits ? std::clamp(call->limits[0], 0, c.images) : c.images};
  const auto gradient = !read.of_weights ? sparse::ImagesGradient
                        : c.strides[4]   ? sparse::OwnWeightsGradients
                                         : sparse::WeightsGradient;
  InParts(read.header.most_parts,
          [&](int part, int parts) { gradient(c, operands, part, parts); });
  return ffi::Error::Success();
}

}  // namespace
