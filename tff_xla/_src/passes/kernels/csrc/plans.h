// What the handlers of all kernels share.
//
// Any HLO module can name a kernel, so each checks its `plan` against its buffers. A
// plan is a list of integers, in the order of the fields of the structs that read it.
#pragma once

#include "vectors.h"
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

}  // namespace
