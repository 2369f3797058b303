#include "kernels/backends/cpu/cpu_device.h"

#include <sys/utsname.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <fstream>
#include <future>
#include <mutex>
#include <thread>

#include "kernels/backends/borrow_stream.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/core/host_memory.h"
#include "kernels/core/registry.h"
#include "kernelserve/convert.h"

namespace kernelserve {
namespace {

using Clock = std::chrono::steady_clock;
using Mark = std::shared_future<Clock::time_point>;

class CpuEvent final : public Event {
 public:
  Result<bool> Done() override {
    const Mark latest = mark();
    return !latest.valid() || latest.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

  Status Wait() override {
    if (const Mark latest = mark(); latest.valid()) latest.wait();
    return {};
  }

  Result<double> MicrosSince(const Event& start) override {
    const Mark from = static_cast<const CpuEvent&>(start).mark();
    const Mark to = mark();
    if (!from.valid() || !to.valid()) return Internal("an event was timed but never recorded");
    return std::chrono::duration<double, std::micro>(to.get() - from.get()).count();
  }

  Mark mark() const {
    const std::scoped_lock lock(mutex_);
    return mark_;
  }

  void set_mark(Mark mark) {
    const std::scoped_lock lock(mutex_);
    mark_ = std::move(mark);
  }

 private:
  mutable std::mutex mutex_;
  Mark mark_;
};

// It does each piece of work at once, on the calling thread.
class ImmediateStream : public CpuStream {
 public:
  void Enqueue(std::function<void()> work) override { work(); }

  Status CopyToDevice(void* device, const void* host, int64_t bytes) override {
    return CopyOnDevice(device, host, bytes);
  }

  Status CopyToHost(void* host, const void* device, int64_t bytes) override {
    return CopyOnDevice(host, device, bytes);
  }

  Status CopyOnDevice(void* to, const void* from, int64_t bytes) override {
    if (bytes > 0) Enqueue([=] { std::memcpy(to, from, bytes); });
    return {};
  }

  Status FillBytes(void* device, uint8_t value, int64_t bytes) override {
    if (bytes > 0) Enqueue([=] { std::memset(device, value, bytes); });
    return {};
  }

  Status FillRandom(void* device, DType dtype, int64_t elements, const RandomFill& fill) override {
    Enqueue([=] {
      ParallelRanges(elements, 1 << 16, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) StoreElement(device, dtype, i, RandomValue(fill, i));
      });
    });
    return {};
  }

  Status Record(Event& event) override {
    static_cast<CpuEvent&>(event).set_mark(EnqueueMark());
    return {};
  }

  Status WaitFor(Event& event) override {
    const Mark mark = static_cast<CpuEvent&>(event).mark();
    if (mark.valid()) Enqueue([mark] { mark.wait(); });
    return {};
  }

  Status Synchronize() override {
    EnqueueMark().wait();
    return {};
  }

  void* native() override { return static_cast<CpuStream*>(this); }

 private:
  Mark EnqueueMark() {
    auto reached = std::make_shared<std::promise<Clock::time_point>>();
    Mark mark = reached->get_future().share();
    Enqueue([reached] { reached->set_value(Clock::now()); });
    return mark;
  }
};

class ThreadStream final : public ImmediateStream {
 public:
  ThreadStream() : thread_([this](const std::stop_token& stop) { Drain(stop); }) {}

  void Enqueue(std::function<void()> work) override {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(work));
    wake_.notify_one();
  }

 private:
  // Finishes what is queued even after a stop request.
  void Drain(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (wake_.wait(lock, stop, [this] { return !queue_.empty(); })) {
      std::function<void()> work = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      work();
      work = nullptr;
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<std::function<void()>> queue_;
  std::jthread thread_;  // Last, so that it ends before the rest goes.
};

// What follows "key ... :" in a file such as /proc/cpuinfo; empty if there is no such line.
std::string ProcValue(const char* path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const size_t value = line.find_first_not_of(" \t:", key.size());
    if (line.starts_with(key) && value != std::string::npos) return line.substr(value);
  }
  return {};
}

// The machine's memory, or the container's limit where that is lower.
int64_t TotalMemory() {
  const int64_t physical = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (int64_t limit = 0; std::ifstream(path) >> limit) return std::min(limit, physical);
  }
  return physical;
}

DeviceInfo DescribeHost() {
  utsname system = {};
  uname(&system);
  const std::string model = ProcValue("/proc/cpuinfo", "model name");
  const int threads = ThreadCount();
  return {.backend = Backend::kCpu,
          .id = "cpu",
          .name = model.empty() ? "CPU" : model,
          .arch = system.machine,
          .processors = threads,
          .memory_bytes = TotalMemory(),
          .cache_bytes = std::max<int64_t>(sysconf(_SC_LEVEL3_CACHE_SIZE), 1 << 20),
          .f32_flops_per_second = 6e10 * threads,  // An AVX2 core near 2 GHz.
          .bytes_per_second = 1e10};
}

class CpuDevice final : public StreamBorrower {
 public:
  const DeviceInfo& info() const override { return info_; }

  Result<int64_t> FreeBytes() override {
    int64_t kib = 0;
    std::istringstream(ProcValue("/proc/meminfo", "MemAvailable")) >> kib;
    return kib > 0 ? std::min(kib * 1024, info_.memory_bytes) : info_.memory_bytes;
  }

  Result<Memory> Allocate(int64_t bytes) override {
    Memory memory = AllocateHostMemory(bytes);
    if (!memory) return ResourceExhausted("cannot allocate ", bytes, " bytes on the host");
    return memory;
  }

  Result<Memory> AllocatePinned(int64_t bytes) override { return Allocate(bytes); }

  Result<std::unique_ptr<Stream>> CreateStream() override {
    return std::make_unique<ThreadStream>();
  }

  std::unique_ptr<Stream> Borrow(void* /*native*/) override {
    return std::make_unique<ImmediateStream>();
  }

  Result<std::unique_ptr<Event>> CreateEvent() override { return std::make_unique<CpuEvent>(); }

 private:
  DeviceInfo info_ = DescribeHost();
};

}  // namespace

std::unique_ptr<Device> MakeCpuDevice() { return std::make_unique<CpuDevice>(); }

LaunchFn OnCpuStream(std::function<void(const LaunchArgs&)> body) {
  // Shared, because the plan may be gone before the stream gets to the work.
  return [shared =
              std::make_shared<const decltype(body)>(std::move(body))](const LaunchArgs& args) {
    static_cast<CpuStream*>(args.stream->native())->Enqueue([shared, args] { (*shared)(args); });
    return Status();
  };
}

bool RegisterCpuKernel(const std::string& op, std::string doc, decltype(Kernel::plan) plan) {
  return RegisterKernel(
      {.op = op, .name = op + ".cpu", .doc = std::move(doc), .plan = std::move(plan)});
}

void ReportError(ErrorWord* word, uint32_t code, int64_t position, int64_t value) {
  if (uint32_t clean = 0; std::atomic_ref(word->code).compare_exchange_strong(clean, code)) {
    word->position = position;
    word->value = value;
  }
}

}  // namespace kernelserve
