#include "server/metrics/nvml.h"

#include <absl/cleanup/cleanup.h>
#include <dlfcn.h>

#include <cstdint>

namespace kernelserve::metrics {
namespace {

// The little of NVML's interface that is used, so that building needs no CUDA toolkit.
using Card = struct OpaqueCard*;

struct Utilization {
  unsigned gpu_percent;
  unsigned memory_percent;
};

struct MemoryInfo {
  uint64_t total;
  uint64_t free;
  uint64_t used;
};

constexpr int kSuccess = 0;
constexpr int kDieSensor = 0;

}  // namespace

class GpuSensors::Nvml {
 public:
  // Never closed: the library may leave threads behind.
  explicit Nvml(const std::string& uuid)
      : library_(dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL)),
        started_(library_ != nullptr && Call("nvmlInit_v2")) {
    if (started_ && !Call("nvmlDeviceGetHandleByUUID", uuid.c_str(), &card_)) card_ = nullptr;
  }
  Nvml(const Nvml&) = delete;
  Nvml& operator=(const Nvml&) = delete;
  ~Nvml() {
    if (started_) Call("nvmlShutdown");
  }

  GpuReadings Read() const {
    GpuReadings readings;
    if (card_ == nullptr) return readings;
    if (Utilization busy = {}; Call("nvmlDeviceGetUtilizationRates", card_, &busy)) {
      readings.utilization = busy.gpu_percent / 100.0;
    }
    if (MemoryInfo memory = {}; Call("nvmlDeviceGetMemoryInfo", card_, &memory)) {
      readings.used_bytes = memory.used;
      readings.size_bytes = memory.total;
    }
    if (unsigned milliwatts = 0; Call("nvmlDeviceGetPowerUsage", card_, &milliwatts)) {
      readings.watts = milliwatts / 1000.0;
    }
    if (unsigned milliwatts = 0; Call("nvmlDeviceGetEnforcedPowerLimit", card_, &milliwatts)) {
      readings.limit_watts = milliwatts / 1000.0;
    }
    if (unsigned celsius = 0; Call("nvmlDeviceGetTemperature", card_, kDieSensor, &celsius)) {
      readings.celsius = celsius;
    }
    return readings;
  }

 private:
  // False if it fails, or if this driver has no such function.
  template <typename... Arguments>
  bool Call(const char* name, Arguments... arguments) const {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library_, name));
    return function != nullptr && function(arguments...) == kSuccess;
  }

  void* const library_;
  const bool started_;
  Card card_ = nullptr;
};

GpuSensors::GpuSensors(std::string uuid) : uuid_(std::move(uuid)) {}

GpuSensors::~GpuSensors() = default;

GpuReadings GpuSensors::Read() {
  if (uuid_.empty()) return {};
  // A sick driver can hold a call for ever. That costs one scrape, and later ones go without the
  // sensors.
  {
    const absl::MutexLock lock(&mutex_);
    if (!mutex_.AwaitWithTimeout(absl::Condition(&idle_), absl::Seconds(1))) return {};
    idle_ = false;
  }
  const absl::Cleanup done = [this] {
    const absl::MutexLock lock(&mutex_);
    idle_ = true;
  };
  if (!nvml_) nvml_ = std::make_unique<Nvml>(uuid_);
  return nvml_->Read();
}

}  // namespace kernelserve::metrics
