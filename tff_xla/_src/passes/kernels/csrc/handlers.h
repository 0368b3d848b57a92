// The kernels as XLA calls them. This file is compiled once for each instruction set.
//
// Any HLO module can name a kernel, so each checks its `plan` against its buffers. A
// plan is a list of integers, in the order of the fields of the structs that read it.
#pragma once

#include <cstdlib>
#include <optional>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "buffers.h"
#include "loops.h"
#include "pools.h"
#include "products.h"
#include "random_bits.h"
#include "sorts.h"
#include "sparse.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Plan = ffi::Span<const int32_t>;

ffi::Error Misfit() {
  return ffi::Error::InvalidArgument(
      "A tff_xla kernel's plan does not fit its operands.");
}

Gating GatingOf(int code) { return code == kTimesZero ? kTimesZero : kZero; }

// Reads the operands that only some calls have.
class Extras {
 public:
  explicit Extras(ffi::RemainingArgs args) : args_(args) {}
  bool ok = true;

  // Returns the next one, which must have `size` elements, or null if `size` is 0.
  template <ffi::DataType kType = ffi::F32>
  const ffi::NativeType<kType>* Next(size_t size) {
    if (!size) return nullptr;
    const auto buffer = args_.get<ffi::AnyBuffer>(next_++);
    ok = ok && buffer && buffer->element_type() == kType &&
         buffer->element_count() == size;
    return ok ? static_cast<ffi::NativeType<kType>*>(buffer->untyped_data()) : nullptr;
  }

 private:
  ffi::RemainingArgs args_;
  size_t next_ = 0;
};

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

ffi::Error Product(ffi::ThreadPool pool, ffi::AnyBuffer a, ffi::AnyBuffer b,
                   ffi::RemainingArgs rest, ffi::Result<Floats> out, Plan plan) {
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
  InParts(pool, header.most_parts, [&](int part, int parts) {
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
ffi::Error SparseProduct(ffi::ThreadPool pool, ffi::AnyBuffer a, ffi::AnyBuffer b,
                         ffi::RemainingArgs rest, ffi::Result<Floats> out, Plan plan) {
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
  InParts(pool, read.header.most_parts,
          [&](int part, int parts) { gradient(c, operands, part, parts); });
  return ffi::Error::Success();
}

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
ffi::Error EachImage(ffi::ThreadPool& threads, const PoolPlan& plan, Run run) {
  const Pool& pool = plan.pool;
  InParts(threads, plan.parts, [&](long part, int parts) {
    const long end = (part + 1) * pool.images / parts;
    for (long i = part * pool.images / parts; i < end; ++i) {
      run(i * pool.ImageSize(), i * pool.PooledSize());
    }
  });
  return ffi::Error::Success();
}

ffi::Error Pooled(ffi::ThreadPool threads, Floats x, ffi::Result<Floats> out,
                  Plan plan) {
  const auto read = ReadPool(plan, x.element_count(), out->element_count());
  if (!read) return Misfit();
  return EachImage(threads, *read, [&](long image, long pooled) {
    MaxPool(read->pool, x.typed_data() + image, out->typed_data() + pooled);
  });
}

ffi::Error PoolGradient(ffi::ThreadPool threads, Floats g, Floats x,
                        ffi::RemainingArgs rest, ffi::Result<Floats> out, Plan plan) {
  const size_t size = x.element_count();
  const auto read = ReadPool(plan, size, g.element_count());
  if (!read || out->element_count() != size) return Misfit();
  Extras extras(rest);
  const float* gate = extras.Next(read->gating ? size : 0);
  if (!extras.ok) return Misfit();
  return EachImage(threads, *read, [&](long image, long pooled) {
    MaxPoolGradient(read->pool, x.typed_data() + image, g.typed_data() + pooled,
                    gate ? gate + image : nullptr, GatingOf(read->gating),
                    out->typed_data() + image);
  });
}

ffi::Error FusedLoop(ffi::ThreadPool threads, ffi::RemainingArgs args,
                     ffi::RemainingRets results, Plan plan) {
  loops::Loop loop;
  if (!loop.Read(args, results, plan)) return Misfit();
  loop.Run(threads);
  return ffi::Error::Success();
}

// Draws as many bits for each key. The plan has the most parts.
ffi::Error Drawn(ffi::ThreadPool threads, ffi::Buffer<ffi::U32> keys,
                 ffi::Result<ffi::Buffer<ffi::U32>> out, Plan plan) {
  const long count = keys.element_count() / 2, size = out->element_count();
  if (plan.size() != 1 || !count || size % count) return Misfit();
  const long each = size / count;
  InParts(threads, plan[0], [&](long part, int parts) {
    for (long i = 0; i < count; ++i) {
      RandomBits(keys.typed_data() + 2 * i, part * each / parts,
                 (part + 1) * each / parts, out->typed_data() + i * each);
    }
  });
  return ffi::Error::Success();
}

// The plan has the size of the sorted axis, and the product of those after it.
ffi::Error Sorted(ffi::ThreadPool threads, Floats x, ffi::Result<Floats> out,
                  Plan plan) {
  const long total = x.element_count();
  if (plan.size() != 2 || plan[0] < 1 || plan[1] < 1) return Misfit();
  const long size = plan[0], inner = plan[1], columns = total / size;
  if (total % (size * inner) || out->element_count() != x.element_count()) {
    return Misfit();
  }
  InParts(threads, std::min(columns / kSorted, total >> 17), [&](long part, int parts) {
    SortColumns(x.typed_data(), size, inner, part * columns / parts,
                (part + 1) * columns / parts, out->typed_data());
  });
  return ffi::Error::Success();
}

// Cuts an array of any type along its first axis.
ffi::Error Split(ffi::AnyBuffer whole, ffi::RemainingRets parts) {
  size_t done = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    auto part = parts.get<ffi::AnyBuffer>(i);
    if (!part || (*part)->size_bytes() > whole.size_bytes() - done) return Misfit();
    std::copy_n(static_cast<char*>(whole.untyped_data()) + done, (*part)->size_bytes(),
                static_cast<char*>((*part)->untyped_data()));
    done += (*part)->size_bytes();
  }
  return ffi::Error::Success();
}

auto ProductBinding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Arg<ffi::AnyBuffer>()
      .Arg<ffi::AnyBuffer>()
      .RemainingArgs()
      .Ret<Floats>()
      .Attr<Plan>("plan");
}

// The plan says whether to write zeros.
ffi::Error Buffers(ffi::RemainingRets buffers, Plan plan) {
  for (size_t i = 0; i < buffers.size(); ++i) {
    auto buffer = buffers.get<ffi::AnyBuffer>(i);
    if (!buffer || plan.size() != 1) return Misfit();
    PrepareBuffer((*buffer)->untyped_data(), (*buffer)->size_bytes(), plan[0]);
  }
  return ffi::Error::Success();
}

// Copies a number, so that the loop that reads it comes afterwards.
ffi::Error HugePages(ffi::BufferR0<ffi::S32> x, ffi::ResultBufferR0<ffi::S32> out,
                     ffi::Result<Floats> marker) {
  PreferHugePagesAround(marker->typed_data());
  *out->typed_data() = *x.typed_data();
  return ffi::Error::Success();
}

auto Binding() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats>(); }

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(tff_xla_product, Product, ProductBinding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(tff_xla_sparse_product, SparseProduct, ProductBinding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(tff_xla_max_pool, Pooled,
                              Binding().Ret<Floats>().Attr<Plan>("plan"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    tff_xla_max_pool_gradient, PoolGradient,
    Binding().Arg<Floats>().RemainingArgs().Ret<Floats>().Attr<Plan>("plan"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(tff_xla_loop, FusedLoop,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<Plan>("plan"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(tff_xla_random_bits, Drawn,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::Buffer<ffi::U32>>()
                                  .Ret<ffi::Buffer<ffi::U32>>()
                                  .Attr<Plan>("plan"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(tff_xla_sort, Sorted,
                              Binding().Ret<Floats>().Attr<Plan>("plan"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(tff_xla_split, Split,
                              ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(tff_xla_buffers, Buffers,
                              ffi::Ffi::Bind().RemainingRets().Attr<Plan>("plan"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(tff_xla_huge_pages, HugePages,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR0<ffi::S32>>()
                                  .Ret<ffi::BufferR0<ffi::S32>>()
                                  .Ret<Floats>());

extern "C" void tff_xla_set_cores(int count) { cores = count; }

// The checksum of the sources, which tells a library that is older than they are.
extern "C" unsigned tff_xla_sources() { return TFF_XLA_SOURCES; }

// Counts the instruction sets that this processor has: portable, AVX2 and AVX-512.
extern "C" int tff_xla_instruction_sets() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return __builtin_cpu_supports("avx512f") ? 3 : 2;
  }
#endif
  return 1;
}

extern "C" int tff_xla_has_bfloat16() {
#ifdef __x86_64__
  unsigned flags, unused;  // Compilers before GCC 10 do not know its name.
  return __get_cpuid_count(7, 1, &flags, &unused, &unused, &unused) && flags >> 5 & 1;
#else
  return 0;
#endif
}

#pragma GCC visibility pop
