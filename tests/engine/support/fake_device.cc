#include "tests/engine/support/fake_device.h"

#include <cstring>

#include "kernels/backends/cpu/cpu_device.h"

namespace kernelserve::testing {
namespace {

class FakeEvent final : public Event {
 public:
  FakeEvent(const FakeDevice& device, std::unique_ptr<Event> real)
      : device_(device), real_(std::move(real)) {}

  static Event& Real(const Event& event) { return *static_cast<const FakeEvent&>(event).real_; }

  Result<bool> Done() override {
    KS_RETURN_IF_ERROR(device_.Check());
    return real_->Done();
  }
  Status Wait() override {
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
  const FakeDevice& device_;
  std::unique_ptr<Event> real_;
};

class FakeStream final : public Stream {
 public:
  FakeStream(const FakeDevice& device, std::unique_ptr<Stream> real)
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
  void* native() override { return real_->native(); }

 private:
  Status Checked(const Status& real) const { return real.ok() ? device_.Check() : real; }

  const FakeDevice& device_;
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
