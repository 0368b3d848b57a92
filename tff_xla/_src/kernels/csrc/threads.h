// Shares the parts of a kernel with the threads of XLA's pool.
#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace {

// Calls `run(part)` for each part. The caller takes parts too, and waits only for those
// that have begun, so a busy pool cannot make it hang.
template <typename Run>
void InParts(xla::ffi::ThreadPool& pool, int parts, const Run& run) {
  if (parts <= 1) return run(0);
  struct Progress {
    std::atomic<int> begun{0}, ended{0};
  };
  const auto progress = std::make_shared<Progress>();
  const auto work = [progress, parts, run = &run] {
    for (int part; (part = progress->begun++) < parts; ++progress->ended) (*run)(part);
  };
  for (int i = 1; i < parts; ++i) pool.Schedule([work] { work(); });
  work();
  while (progress->ended < parts) std::this_thread::yield();
}

}  // namespace
