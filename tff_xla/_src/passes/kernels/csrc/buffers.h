// Prepares large buffers, which the system often has just mapped.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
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

// Asks for them for all of the mapping that `address` is in. `pages.py` says why.
void PreferHugePagesAround(const void* address) {
  // glibc reuses smaller blocks, and so does not map them anew in each round.
  constexpr unsigned long kSmallest = 32 << 20;
  std::FILE* const maps = std::fopen("/proc/self/maps", "re");
  if (!maps) return;
  const auto at = reinterpret_cast<uintptr_t>(address);
  unsigned long start = 0, end = 0;
  while (end <= at && std::fscanf(maps, "%lx-%lx%*[^\n]", &start, &end) == 2) {
  }
  std::fclose(maps);
  if (start <= at && at < end && end - start >= kSmallest) {
    PrepareBuffer(reinterpret_cast<void*>(start), end - start, /*cleared=*/false);
  }
}

}  // namespace
