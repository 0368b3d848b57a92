// Shares a large kernel with the cores that are idle, such as those whose devices have
// finished their clients. A core counts as idle unless it is inside a kernel.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace {

std::atomic<int> idle_cores{0};

// Calls `run(part, parts)` for each of at most `most` parts. The caller takes parts
// too, and waits only for those that have begun, so a busy pool cannot make it hang.
template <typename Run>
void InParts(xla::ffi::ThreadPool& pool, int most, const Run& run) {
  const int parts = std::min(most, idle_cores--);
  if (parts <= 1) {
    run(0, 1);
    ++idle_cores;
    return;
  }
  struct Progress {
    std::atomic<int> begun{0}, ended{0};
  };
  const auto progress = std::make_shared<Progress>();
  const auto work = [progress, parts, run = &run] {
    for (int i; (i = progress->begun++) < parts; ++progress->ended) (*run)(i, parts);
  };
  for (int i = 1; i < parts; ++i) {
    pool.Schedule([work] {
      if (idle_cores-- > 0) work();
      ++idle_cores;
    });
  }
  work();
  while (progress->ended < parts) std::this_thread::yield();
  ++idle_cores;
}

}  // namespace
