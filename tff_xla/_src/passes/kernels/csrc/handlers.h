// The kernels as XLA calls them. This file is compiled once for each instruction set.
#pragma once

#include <algorithm>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "buffers.h"
#include "loops.h"
#include "philox.h"
#include "plans.h"
#include "pool_handlers.h"
#include "product_handlers.h"
#include "random_bits.h"
#include "sorts.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace {

ffi::Error FusedLoop(ffi::RemainingArgs args, ffi::RemainingRets results, Plan plan) {
  loops::Loop loop;
  if (!loop.Read(args, results, plan)) return Misfit();
  loop.Run();
  return ffi::Error::Success();
}

// Draws as many bits for each key. The plan has the most parts.
ffi::Error Drawn(ffi::Buffer<ffi::U32> keys, ffi::Result<ffi::Buffer<ffi::U32>> out,
                 Plan plan) {
  const long count = keys.element_count() / 2, size = out->element_count();
  if (plan.size() != 1 || !count || size % count) return Misfit();
  const long each = size / count;
  InParts(plan[0], [&](long part, int parts) {
    for (long i = 0; i < count; ++i) {
      RandomBits(keys.typed_data() + 2 * i, part * each / parts,
                 (part + 1) * each / parts, out->typed_data() + i * each);
    }
  });
  return ffi::Error::Success();
}

// The plan has the kind of sample, and the most parts.
ffi::Error Sampled(ffi::Buffer<ffi::U32> stream, ffi::Result<ffi::AnyBuffer> out,
                   Plan plan) {
  const long size = out->element_count(), groups = (size + 3) / 4;
  if (plan.size() != 2 || plan[0] < 0 || plan[0] >= philox::kKinds) return Misfit();
  if (stream.element_count() != 6 || out->size_bytes() != 4 * size) return Misfit();
  InParts(plan[1], [&](long part, int parts) {
    philox::Fill(philox::Kind(plan[0]), stream.typed_data(), part * groups / parts,
                 (part + 1) * groups / parts, size, out->untyped_data());
  });
  return ffi::Error::Success();
}

// The plan has the size of the sorted axis, and the product of those after it.
ffi::Error Sorted(Floats x, ffi::Result<Floats> out, Plan plan) {
  const long total = x.element_count();
  if (plan.size() != 2 || plan[0] < 1 || plan[1] < 1) return Misfit();
  const long size = plan[0], inner = plan[1], columns = total / size;
  if (total % (size * inner) || out->element_count() != x.element_count()) {
    return Misfit();
  }
  InParts(std::min(columns / kSorted, total >> 17), [&](long part, int parts) {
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

auto ProductBinding() {
  return ffi::Ffi::Bind()
      .Arg<ffi::AnyBuffer>()
      .Arg<ffi::AnyBuffer>()
      .RemainingArgs()
      .Ret<Floats>()
      .Attr<Plan>("plan");
}

auto Binding() { return ffi::Ffi::Bind().Arg<Floats>(); }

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
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<Plan>("plan"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(tff_xla_random_bits, Drawn,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::Buffer<ffi::U32>>()
                                  .Ret<ffi::Buffer<ffi::U32>>()
                                  .Attr<Plan>("plan"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(tff_xla_philox, Sampled,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::Buffer<ffi::U32>>()
                                  .Ret<ffi::AnyBuffer>()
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
