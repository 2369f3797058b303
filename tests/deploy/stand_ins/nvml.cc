// NVML for the stand-in cards: 0 reports everything, 1 only its memory, and others are unknown.
// With STAND_IN_NO_DRIVER set it does not start, and with STAND_IN_HANGS it never answers.
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace {

enum Code { kSuccess = 0, kInvalidArgument = 2, kNotSupported = 3, kNotFound = 6, kNoDriver = 9 };

struct Card {
  bool has_sensors;
};

constexpr Card kWhole = {true};
constexpr Card kPartition = {false};

Code Report(const Card* card, unsigned* out, unsigned value) {
  while (std::getenv("STAND_IN_HANGS") != nullptr) pause();
  if (!card->has_sensors) return kNotSupported;
  *out = value;
  return kSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the names are NVIDIA's.
extern "C" {

Code nvmlInit_v2() { return std::getenv("STAND_IN_NO_DRIVER") == nullptr ? kSuccess : kNoDriver; }

Code nvmlShutdown() { return kSuccess; }

Code nvmlDeviceGetHandleByUUID(const char* uuid, const Card** card) {
  if (std::strcmp(uuid, "GPU-stand-in-0") == 0) {
    *card = &kWhole;
  } else if (std::strcmp(uuid, "GPU-stand-in-1") == 0) {
    *card = &kPartition;
  } else {
    return kNotFound;
  }
  return kSuccess;
}

Code nvmlDeviceGetUtilizationRates(const Card* card, unsigned gpu_and_memory[2]) {
  gpu_and_memory[1] = 11;
  return Report(card, gpu_and_memory, 75);
}

Code nvmlDeviceGetMemoryInfo(const Card* /*card*/, uint64_t total_free_used[3]) {
  total_free_used[0] = uint64_t{80} << 30;
  total_free_used[1] = uint64_t{50} << 30;
  total_free_used[2] = uint64_t{30} << 30;
  return kSuccess;
}

Code nvmlDeviceGetPowerUsage(const Card* card, unsigned* milliwatts) {
  return Report(card, milliwatts, 350'500);
}

Code nvmlDeviceGetEnforcedPowerLimit(const Card* card, unsigned* milliwatts) {
  return Report(card, milliwatts, 700'000);
}

Code nvmlDeviceGetTemperature(const Card* card, int sensor, unsigned* celsius) {
  return sensor == 0 ? Report(card, celsius, 61) : kInvalidArgument;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
