// Prepares large buffers, which the system often has just mapped.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace {

// Asks for huge pages, as NumPy does: a fault for each small page takes several times
// as long as writing it. Then writes zeros, if `cleared`.
void PrepareBuffer(void* data, size_t size, bool cleared) {
#ifdef MADV_HUGEPAGE
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t skipped = -reinterpret_cast<uintptr_t>(data) % page;
  if (size >= (4 << 20)) {
    madvise(static_cast<char*>(data) + skipped, (size - skipped) / page * page,
            MADV_HUGEPAGE);
  }
#endif
  if (cleared && size) std::memset(data, 0, size);
}

}  // namespace
