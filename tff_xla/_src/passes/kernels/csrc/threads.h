// Shares a large kernel with the cores that are idle, such as those whose devices have
// finished their clients. XLA's own pool cannot serve: its threads run the devices, and
// one that has finished sleeps in a collective. So a few threads of ours stand in.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

std::atomic<int> cores{0};

// Marks its thread as busy while it lives. If kernels ran side by side, then several
// devices are at work, and the mark outlasts it for the time of XLA's code in between.
class Busy {
 public:
  Busy() : before_(Own().load(std::memory_order_relaxed)), others_(inside_++) {
    Own().store(Clock::time_point::max(), std::memory_order_relaxed);
  }

  ~Busy() {
    const bool alone = !--inside_ && !others_;
    Own().store(alone ? before_ : Clock::now() + kBetweenKernels,
                std::memory_order_relaxed);
  }

  static int Threads() {
    const auto now = Clock::now();
    const auto is_busy = [now](const Mark& mark) { return mark.until.load() > now; };
    return std::count_if(marks_, marks_ + std::min<unsigned>(threads_, kMarks),
                         is_busy);
  }

 private:
  static constexpr std::chrono::milliseconds kBetweenKernels{25};
  static constexpr unsigned kMarks = 1024;  // Further threads share them.
  struct alignas(64) Mark {
    std::atomic<Clock::time_point> until;
  };

  static std::atomic<Clock::time_point>& Own() {
    static thread_local Mark& own = marks_[threads_++ % kMarks];
    return own.until;
  }

  static inline Mark marks_[kMarks]{};
  static inline std::atomic<unsigned> threads_{0}, inside_{0};
  const Clock::time_point before_;
  const int others_;
};

// Threads that take parts of kernels. They start when first needed, and never end.
class Helpers {
 public:
  static Helpers& Get() {
    static Helpers* const helpers = new Helpers;  // They would outlive its destructor.
    // A forked child has none of the threads, and would wait for them to wake.
    static const int renewed =
        pthread_atfork(nullptr, nullptr, [] { new (helpers) Helpers; });
    return *helpers;
  }

  void Share(int most, const std::function<void(int, int)>& run) {
    const int idle = cores - Busy::Threads();
    if (idle <= 0) return run(0, 1);
    std::unique_lock lock(mutex_);
    const int helpers = std::clamp(idle - promised_, 0, most - 1);
    Job job{run, 1 + helpers};
    std::fegetenv(&job.environment);
    promised_ += helpers, open_parts_ += job.parts;
    jobs_.push_back(&job);
    Start();
    for (int i = 0; i < helpers; ++i) opened_.notify_one();
    // It waits only for parts that have begun, so a helper that is late costs nothing.
    while (job.begun < job.parts) RunPart(job, lock);
    Await(ended_, lock, [&] { return job.ended == job.parts; });
    promised_ -= helpers;
  }

 private:
  struct Job {
    const std::function<void(int, int)>& run;
    const int parts;
    int begun = 0;
    std::atomic<int> ended{0};
    std::fenv_t environment;  // XLA's threads flush subnormal numbers to zero.
  };
  using Lock = std::unique_lock<std::mutex>;

  void Start() {
    try {
      for (; threads_ < promised_; ++threads_) std::thread([this] { Help(); }).detach();
    } catch (const std::system_error&) {  // The caller then runs the parts itself.
    }
  }

  void Help() {
    for (Lock lock(mutex_);;) {
      Await(opened_, lock, [this] { return open_parts_ > 0; });
      std::fesetenv(&jobs_.front()->environment);
      RunPart(*jobs_.front(), lock);
    }
  }

  void RunPart(Job& job, Lock& lock) {
    const int part = job.begun++;
    --open_parts_;
    if (job.begun == job.parts)
      jobs_.erase(std::find(jobs_.begin(), jobs_.end(), &job));
    lock.unlock();
    job.run(part, job.parts);
    lock.lock();
    if (++job.ended == job.parts) ended_.notify_all();
  }

  // Polls for a moment before it sleeps, since waking takes as long as a small part.
  template <typename Ready>
  static void Await(std::condition_variable& signal, Lock& lock, Ready ready) {
    lock.unlock();
    const auto end = Clock::now() + std::chrono::microseconds(200);
    while (!ready() && Clock::now() < end) std::this_thread::yield();
    lock.lock();
    signal.wait(lock, ready);
  }

  std::mutex mutex_;
  std::condition_variable opened_, ended_;
  std::vector<Job*> jobs_;  // Those with parts that have not begun.
  std::atomic<int> open_parts_{0};
  int threads_ = 0, promised_ = 0;
};

// Calls `run(part, parts)` for each of at most `most` parts. How many there are depends
// on timing, so no result may.
template <typename Run>
void InParts(int most, const Run& run) {
  const Busy busy;
  if (most > 1) return Helpers::Get().Share(most, std::cref(run));
  run(0, 1);
}

}  // namespace
