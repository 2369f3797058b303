#include <algorithm>
#include <chrono>
#include <thread>

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/backends/gpu/gpu_stream.h"
#include "kernels/backends/gpu/launch.cuh"

namespace kernelserve::gpu {
namespace {

__global__ void FillRandomKernel(void* data, DType dtype, int64_t elements, RandomFill fill) {
  for (int64_t i = GlobalThread(); i < elements; i += GridThreads()) {
    const float value = RandomValue(fill, i);
    switch (dtype) {
      case DType::kI32:
        static_cast<int32_t*>(data)[i] = static_cast<int32_t>(value);
        break;
      case DType::kI64:
        static_cast<int64_t*>(data)[i] = static_cast<int64_t>(value);
        break;
      case DType::kU8:
        static_cast<uint8_t*>(data)[i] = static_cast<uint8_t>(fminf(fmaxf(value, 0), 255));
        break;
      case DType::kBool:
        static_cast<uint8_t*>(data)[i] = value != 0 ? 1 : 0;
        break;
      case DType::kE4M3:
        static_cast<uint8_t*>(data)[i] = static_cast<uint8_t>(PackE4M3(value, 0));
        break;
      case DType::kE8M0:
        static_cast<uint8_t*>(data)[i] = __float_as_uint(value) >> 23;
        break;
      default:
        StoreFloat(data, dtype, i, value);
    }
  }
}

constexpr int kCopyThreads = 256;

struct CopyBatch {
  static constexpr size_t kMost = 16;

  SmallCopy copies[kMost];
  int blocks_each = 1;
};

template <typename Unit>
__device__ void CopyUnits(const SmallCopy& copy, int64_t first, int64_t stride) {
  const auto* const from = static_cast<const Unit*>(copy.from);
  for (int64_t i = first; i < copy.bytes / static_cast<int64_t>(sizeof(Unit)); i += stride) {
    static_cast<Unit*>(copy.to)[i] = from != nullptr ? from[i] : Unit();
  }
}

// It never lets the next kernel begin early, since that one may read its inputs before any wait.
__global__ void __launch_bounds__(kCopyThreads)
    CopySmallKernel(const __grid_constant__ CopyBatch batch) {
  const SmallCopy copy = batch.copies[blockIdx.x / batch.blocks_each];
  const int64_t first = (blockIdx.x % batch.blocks_each * kCopyThreads) + threadIdx.x;
  const int64_t stride = int64_t{batch.blocks_each} * kCopyThreads;
  const uintptr_t bits =
      reinterpret_cast<uintptr_t>(copy.to) | reinterpret_cast<uintptr_t>(copy.from) | copy.bytes;
  PdlWait();
  if (bits % sizeof(uint4) == 0) {
    CopyUnits<uint4>(copy, first, stride);
  } else if (bits % sizeof(uint32_t) == 0) {
    CopyUnits<uint32_t>(copy, first, stride);
  } else {
    CopyUnits<uint8_t>(copy, first, stride);
  }
}

#ifndef KS_EMULATOR
class GpuGraph final : public Graph {
 public:
  explicit GpuGraph(KS_GPU(GraphExec_t) graph) : graph_(graph) {}
  GpuGraph(const GpuGraph&) = delete;
  GpuGraph& operator=(const GpuGraph&) = delete;
  ~GpuGraph() override { Ignore(KS_GPU(GraphExecDestroy)(graph_)); }

  Status Launch(Stream& stream) override {
    return Check(KS_GPU(GraphLaunch)(graph_, Native(&stream)), "launching a graph");
  }

 private:
  KS_GPU(GraphExec_t) graph_;
};
#endif

class GpuEvent final : public Event {
 public:
  GpuEvent(int device, KS_GPU(Event_t) event) : device_(device), event_(event) {}
  GpuEvent(const GpuEvent&) = delete;
  GpuEvent& operator=(const GpuEvent&) = delete;
  ~GpuEvent() override { (void)KS_GPU(EventDestroy)(event_); }

  Result<bool> Done() override {
    KS_RETURN_IF_ERROR(SelectDevice(device_));
    const Error error = BesideCaptures([&] { return KS_GPU(EventQuery)(event_); });
    if (error == KS_GPU(ErrorNotReady)) {
      Ignore(error);  // PyTorch shares HIP's runtime, and would take it for its own launch's.
      return false;
    }
    KS_RETURN_IF_ERROR(Check(error, "the device failed"));
    return true;
  }

  // Waking from sleep costs more than a short kernel takes, so this spins at first. After that
  // it sleeps for a small share of the time waited so far, which bounds both delay and CPU use.
  Status Wait() override {
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::milliseconds kSpin(100);  // Longer than a large model's prefill.
    constexpr std::chrono::milliseconds kLongestSleep(2);
    const Clock::time_point start = Clock::now();
    while (true) {
      KS_ASSIGN_OR_RETURN(const bool done, Done());
      if (done) return {};
      const Clock::duration waited = Clock::now() - start;
      if (waited > kSpin)
        std::this_thread::sleep_for(std::min<Clock::duration>(waited / 100, kLongestSleep));
    }
  }

  Result<double> MicrosSince(const Event& start) override {
    float millis = 0;
    KS_RETURN_IF_ERROR(
        Check(KS_GPU(EventElapsedTime)(&millis, static_cast<const GpuEvent&>(start).event_, event_),
              "timing two events"));
    return millis * 1e3;
  }

  KS_GPU(Event_t) native() const { return event_; }

 private:
  int device_;
  KS_GPU(Event_t) event_;
};

class GpuStream final : public Stream {
 public:
  GpuStream(int device, NativeStream stream, bool pdl, bool is_own)
      : device_(device), stream_(stream), pdl_(pdl), is_own_(is_own) {}
  GpuStream(const GpuStream&) = delete;
  GpuStream& operator=(const GpuStream&) = delete;
  ~GpuStream() override {
    if (is_own_) (void)KS_GPU(StreamDestroy)(stream_);
  }

  Status CopyToDevice(void* device, const void* host, int64_t bytes) override {
    return Copy(device, host, bytes, KS_GPU(MemcpyHostToDevice));
  }

  Status CopyToHost(void* host, const void* device, int64_t bytes) override {
    return Copy(host, device, bytes, KS_GPU(MemcpyDeviceToHost));
  }

  Status CopyOnDevice(void* to, const void* from, int64_t bytes) override {
    return Copy(to, from, bytes, KS_GPU(MemcpyDeviceToDevice));
  }

  Status FillBytes(void* device, uint8_t value, int64_t bytes) override {
    if (bytes == 0) return {};
    return Check(KS_GPU(MemsetAsync)(device, value, bytes, Native(this)), "filling memory");
  }

  Status FillRandom(void* device, DType dtype, int64_t elements, const RandomFill& fill) override {
    return Launch(FillRandomKernel, StridingGrid(elements), this, device, dtype, elements, fill);
  }

  Status CopySmall(std::span<const SmallCopy> copies) override {
    // Enough threads that each reads the host's memory once, which is slow to answer.
    constexpr int64_t kBytesPerBlock = kCopyThreads * sizeof(uint32_t);
    constexpr int64_t kMostBlocksEach = 64;
    while (!copies.empty()) {
      const std::span some = copies.first(std::min(copies.size(), CopyBatch::kMost));
      copies = copies.subspan(some.size());
      CopyBatch batch;
      std::ranges::copy(some, batch.copies);
      const int64_t largest = std::ranges::max(some, {}, &SmallCopy::bytes).bytes;
      batch.blocks_each =
          static_cast<int>(std::min(CeilDiv(largest, kBytesPerBlock), kMostBlocksEach));
      const Grid grid = {
          .blocks = batch.blocks_each * std::ssize(some), .threads = kCopyThreads, .pdl = pdl_};
      KS_RETURN_IF_ERROR(Launch(CopySmallKernel, grid, this, batch));
    }
    return {};
  }

#ifndef KS_EMULATOR
  // In this mode other threads may go on allocating, and a call that this one must not make fails.
  Result<std::unique_ptr<Graph>> Capture(const std::function<Status()>& enqueue) override {
    KS_RETURN_IF_ERROR(
        Check(KS_GPU(StreamBeginCapture)(Native(this), KS_GPU(StreamCaptureModeThreadLocal)),
              "starting a capture"));
    Status status = enqueue();
    KS_GPU(Graph_t) recorded = nullptr;
    const Status ended = Check(KS_GPU(StreamEndCapture)(stream_, &recorded), "ending a capture");
    if (status.ok()) status = ended;
    KS_GPU(GraphExec_t) graph = nullptr;
    const Status built = status.ok() ? Check(KS_GPU(GraphInstantiateWithFlags)(&graph, recorded, 0),
                                             "building a graph")
                                     : status;
    if (recorded != nullptr) Ignore(KS_GPU(GraphDestroy)(recorded));
    KS_RETURN_IF_ERROR(built);
    return std::make_unique<GpuGraph>(graph);
  }
#endif

  Status Record(Event& event) override {
    return Check(KS_GPU(EventRecord)(static_cast<GpuEvent&>(event).native(), Native(this)),
                 "recording an event");
  }

  Status WaitFor(Event& event) override {
    return Check(KS_GPU(StreamWaitEvent)(Native(this), static_cast<GpuEvent&>(event).native(), 0),
                 "waiting for an event");
  }

  Status Synchronize() override {
    return Check(KS_GPU(StreamSynchronize)(Native(this)), "the device failed");
  }

  void* native() override {
    (void)SelectDevice(device_);  // If this fails, so does the call that wanted the stream.
    return stream_;
  }

 private:
  Status Copy(void* to, const void* from, int64_t bytes, KS_GPU(MemcpyKind) kind) {
    if (bytes == 0) return {};
    return Check(KS_GPU(MemcpyAsync)(to, from, bytes, kind, Native(this)), "copying memory");
  }

  int device_;
  NativeStream stream_;
  bool pdl_;
  bool is_own_;
};

}  // namespace

Status SelectDevice(int index) { return Check(KS_GPU(SetDevice)(index), "selecting the device"); }

Result<std::unique_ptr<Stream>> MakeStream(int device, const DeviceInfo& info) {
  KS_RETURN_IF_ERROR(SelectDevice(device));
  NativeStream stream = nullptr;
  KS_RETURN_IF_ERROR(Check(KS_GPU(StreamCreateWithFlags)(&stream, KS_GPU(StreamNonBlocking)),
                           "creating a stream"));
  return std::make_unique<GpuStream>(device, stream, SupportsPdl(info), true);
}

std::unique_ptr<Stream> BorrowStream(int device, const DeviceInfo& info, void* native) {
  return std::make_unique<GpuStream>(device, static_cast<NativeStream>(native), SupportsPdl(info),
                                     false);
}

Result<std::unique_ptr<Event>> MakeEvent(int device) {
  KS_RETURN_IF_ERROR(SelectDevice(device));
  KS_GPU(Event_t) event = nullptr;
  KS_RETURN_IF_ERROR(Check(KS_GPU(EventCreate)(&event), "creating an event"));
  return std::make_unique<GpuEvent>(device, event);
}

}  // namespace kernelserve::gpu
