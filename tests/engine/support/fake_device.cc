#include "tests/engine/support/fake_device.h"

#include <cstring>
#include <utility>

#include "kernels/backends/cpu/cpu_device.h"

namespace kernelserve::testing {
namespace {

class FakeEvent final : public Event {
 public:
  FakeEvent(FakeDevice& device, std::unique_ptr<Event> real)
      : device_(device), real_(std::move(real)) {}

  static Event& Real(const Event& event) { return *static_cast<const FakeEvent&>(event).real_; }

  Result<bool> Done() override {
    KS_RETURN_IF_ERROR(device_.Check());
    return real_->Done();
  }
  Status Wait() override {
    ++device_.waits;
    KS_RETURN_IF_ERROR(real_->Wait());
    return device_.Check();
  }
  Result<double> MicrosSince(const Event& start) override {
    KS_RETURN_IF_ERROR(device_.Check());
    if (simulated_micros == 0) return real_->MicrosSince(Real(start));
    return static_cast<double>(simulated_micros -
                               static_cast<const FakeEvent&>(start).simulated_micros);
  }

  int64_t simulated_micros = 0;

 private:
  FakeDevice& device_;
  std::unique_ptr<Event> real_;
};

using Launches = std::vector<std::function<void()>>;

// As on a GPU, its launches keep the arguments that they were captured with.
class FakeGraph final : public Graph {
 public:
  explicit FakeGraph(Launches launches) : launches_(std::move(launches)) {}

  Status Launch(Stream& stream) override {
    for (const auto& launch : launches_) static_cast<CpuStream*>(stream.native())->Enqueue(launch);
    return {};
  }

 private:
  const Launches launches_;
};

class FakeStream final : public CpuStream {
 public:
  FakeStream(FakeDevice& device, std::unique_ptr<Stream> real)
      : device_(device), real_(std::move(real)) {}

  Status CopyToDevice(void* device, const void* host, int64_t bytes) override {
    return Checked(real_->CopyToDevice(device, host, bytes));
  }
  Status CopyToHost(void* host, const void* device, int64_t bytes) override {
    return Checked(real_->CopyToHost(host, device, bytes));
  }
  Status CopyOnDevice(void* to, const void* from, int64_t bytes) override {
    return Checked(real_->CopyOnDevice(to, from, bytes));
  }
  Status FillBytes(void* device, uint8_t value, int64_t bytes) override {
    return Checked(real_->FillBytes(device, value, bytes));
  }
  Status FillRandom(void* device, DType dtype, int64_t elements, const RandomFill& fill) override {
    return Checked(real_->FillRandom(device, dtype, elements, fill));
  }
  Status Record(Event& event) override {
    static_cast<FakeEvent&>(event).simulated_micros = device_.simulated_micros;
    return Checked(real_->Record(FakeEvent::Real(event)));
  }
  Status WaitFor(Event& event) override { return Checked(real_->WaitFor(FakeEvent::Real(event))); }
  Status Synchronize() override { return Checked(real_->Synchronize()); }
  void* native() override { return static_cast<CpuStream*>(this); }

  void Enqueue(std::function<void()> work) override {
    ++device_.launches;
    if (capturing_) return captured_.push_back(std::move(work));
    static_cast<CpuStream*>(real_->native())->Enqueue(std::move(work));
  }

  Result<std::unique_ptr<Graph>> Capture(const std::function<Status()>& enqueue) override {
    if (!device_.has_graphs) return std::unique_ptr<Graph>();
    capturing_ = true;
    const Status status = enqueue();
    capturing_ = false;
    auto graph = std::make_unique<FakeGraph>(std::exchange(captured_, {}));
    KS_RETURN_IF_ERROR(device_.fails_captures ? Internal("the capture was invalidated") : status);
    return graph;
  }

 private:
  // A graph may hold only kernels: a copy or an event between two would keep them from overlapping.
  Status Checked(const Status& real) const {
    if (capturing_) return Internal("a graph got more than kernels");
    return real.ok() ? device_.Check() : real;
  }

  bool capturing_ = false;
  Launches captured_;
  FakeDevice& device_;
  std::unique_ptr<Stream> real_;
};

}  // namespace

FakeDevice::FakeDevice() : cpu_(MakeCpuDevice()), info_(cpu_->info()) {
  info_.memory_bytes = capacity_bytes;
  info_.cache_bytes = 1 << 16;
}

Result<Memory> FakeDevice::Allocate(int64_t bytes) {
  KS_RETURN_IF_ERROR(Check());
  if (allocated_bytes + bytes > capacity_bytes) return ResourceExhausted("the device is full");
  KS_ASSIGN_OR_RETURN(Memory real, AllocatePinned(bytes));
  peak_bytes = std::max(peak_bytes.load(), allocated_bytes += bytes);
  return Memory(real.release(), [this, bytes, free = real.get_deleter()](void* data) {
    allocated_bytes -= bytes;
    free(data);
  });
}

Result<Memory> FakeDevice::AllocatePinned(int64_t bytes) {
  ++creations;
  KS_ASSIGN_OR_RETURN(Memory memory, cpu_->Allocate(bytes));
  std::memset(memory.get(), kStaleByte, bytes);
  return memory;
}

Result<Memory> FakeDevice::Pin(void* host, int64_t /*bytes*/) { return Attach(host); }

Result<ForeignMemory> FakeDevice::OpenIpcHandle(std::string_view handle) {
  for (size_t i = 0; i < exported_.size(); ++i) {
    if (handle == StrCat("handle ", i)) {
      return ForeignMemory{Attach(exported_[i].data()), std::ssize(exported_[i])};
    }
  }
  return InvalidArgument("the handle names no allocation");
}

std::string FakeDevice::Export(std::span<std::byte> memory) {
  exported_.push_back(memory);
  return StrCat("handle ", exported_.size() - 1);
}

Memory FakeDevice::Attach(void* data) {
  ++attachments;
  return {data, [this](void*) { --attachments; }};
}

Result<std::unique_ptr<Stream>> FakeDevice::CreateStream() {
  ++creations;
  return std::make_unique<FakeStream>(*this, *cpu_->CreateStream());
}

Result<std::unique_ptr<Event>> FakeDevice::CreateEvent() {
  ++creations;
  return std::make_unique<FakeEvent>(*this, *cpu_->CreateEvent());
}

}  // namespace kernelserve::testing
