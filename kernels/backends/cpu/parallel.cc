#include "kernels/backends/cpu/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <list>
#include <mutex>
#include <thread>

#include "kernels/core/arith.h"

namespace kernelserve {
namespace {

struct Loop {
  int64_t tasks;
  const std::function<void(int64_t, int)>* body;
  std::atomic<int64_t> next = 0;
  int helpers = 0;  // Pool threads inside Work; guarded by the pool's mutex.

  void Work(int worker) {
    for (int64_t task = next++; task < tasks; task = next++) (*body)(task, worker);
  }
};

// The caller works on its own loop as worker 0, so a loop ends even when the pool is busy.
class Pool {
 public:
  Pool() {
    for (int worker = 1; worker < ThreadCount(); ++worker) {
      std::thread([this, worker] { Help(worker); }).detach();
    }
  }

  void Run(Loop& loop) {
    std::unique_lock lock(mutex_);
    open_.push_back(&loop);
    lock.unlock();
    opened_.notify_all();
    loop.Work(0);
    lock.lock();
    open_.remove(&loop);
    left_.wait(lock, [&] { return loop.helpers == 0; });
  }

 private:
  [[noreturn]] void Help(int worker) {
    std::unique_lock lock(mutex_);
    while (true) {
      opened_.wait(lock, [this] { return !open_.empty(); });
      Loop* loop = open_.front();
      ++loop->helpers;
      lock.unlock();
      loop->Work(worker);
      lock.lock();
      open_.remove(loop);
      if (--loop->helpers == 0) left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable opened_;
  std::condition_variable left_;
  std::list<Loop*> open_;
};

int CountThreads() {
  constexpr int64_t kMaxThreads = 256;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing here changes the environment.
  const char* setting = std::getenv("KERNELSERVE_CPU_THREADS");
  int64_t threads = setting == nullptr ? 0 : std::strtol(setting, nullptr, 10);
  if (cpu_set_t cpus; threads <= 0 && sched_getaffinity(0, sizeof(cpus), &cpus) == 0) {
    threads = CPU_COUNT(&cpus);
  }
  return static_cast<int>(std::clamp<int64_t>(threads, 1, kMaxThreads));
}

}  // namespace

int ThreadCount() {
  static const int count = CountThreads();
  return count;
}

void ParallelFor(int64_t tasks, const std::function<void(int64_t, int)>& body) {
  Loop loop = {.tasks = tasks, .body = &body};
  if (tasks <= 1) {
    loop.Work(0);
    return;
  }
  static auto* const pool = new Pool;  // Never destroyed: its threads live as long as the process.
  pool->Run(loop);
}

void ParallelRanges(int64_t count, int64_t grain,
                    const std::function<void(int64_t, int64_t)>& body) {
  ParallelFor(CeilDiv(count, grain), [&](int64_t task, int /*worker*/) {
    body(task * grain, std::min(count, (task + 1) * grain));
  });
}

}  // namespace kernelserve
