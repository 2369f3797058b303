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

class GpuEvent final : public Event {
 public:
  GpuEvent(int device, KS_GPU(Event_t) event) : device_(device), event_(event) {}
  GpuEvent(const GpuEvent&) = delete;
  GpuEvent& operator=(const GpuEvent&) = delete;
  ~GpuEvent() override { (void)KS_GPU(EventDestroy)(event_); }

  Result<bool> Done() override {
    KS_RETURN_IF_ERROR(SelectDevice(device_));
    const Error error = KS_GPU(EventQuery)(event_);
    if (error == KS_GPU(ErrorNotReady)) return false;
    KS_RETURN_IF_ERROR(Check(error, "the device failed"));
    return true;
  }

  // Waking from sleep costs more than a short kernel takes, so this spins at first. After that
  // it sleeps for a small share of the time waited so far, which bounds both delay and CPU use.
  Status Wait() override {
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::milliseconds kSpin(2);
    const Clock::time_point start = Clock::now();
    while (true) {
      KS_ASSIGN_OR_RETURN(const bool done, Done());
      if (done) return {};
      const Clock::duration waited = Clock::now() - start;
      if (waited > kSpin)
        std::this_thread::sleep_for(std::min<Clock::duration>(waited / 100, kSpin));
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
  GpuStream(int device, NativeStream stream) : device_(device), stream_(stream) {}
  GpuStream(const GpuStream&) = delete;
  GpuStream& operator=(const GpuStream&) = delete;
  ~GpuStream() override { (void)KS_GPU(StreamDestroy)(stream_); }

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
};

}  // namespace

Status SelectDevice(int index) { return Check(KS_GPU(SetDevice)(index), "selecting the device"); }

Result<std::unique_ptr<Stream>> MakeStream(int device) {
  KS_RETURN_IF_ERROR(SelectDevice(device));
  NativeStream stream = nullptr;
  KS_RETURN_IF_ERROR(Check(KS_GPU(StreamCreateWithFlags)(&stream, KS_GPU(StreamNonBlocking)),
                           "creating a stream"));
  return std::make_unique<GpuStream>(device, stream);
}

Result<std::unique_ptr<Event>> MakeEvent(int device) {
  KS_RETURN_IF_ERROR(SelectDevice(device));
  KS_GPU(Event_t) event = nullptr;
  KS_RETURN_IF_ERROR(Check(KS_GPU(EventCreate)(&event), "creating an event"));
  return std::make_unique<GpuEvent>(device, event);
}

}  // namespace kernelserve::gpu
