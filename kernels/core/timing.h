// How a kernel is timed: warm-ups first, then device events around each launch, with a large
// write before it so that nothing is left in the cache.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "kernels/core/device.h"

namespace kernelserve {

inline constexpr int64_t kEvictionBytes = int64_t{256} << 20;

struct TimingOptions {
  int warmups = 3;
  int samples = 20;
  // Device memory to overwrite before each sample. Null leaves the cache warm.
  void* eviction = nullptr;
  int64_t eviction_bytes = kEvictionBytes;
};

// Microseconds for each sample. `launch` enqueues on `stream`; an error from it ends the timing,
// which is also how to cancel. The stream is idle on return, whatever happened.
Result<std::vector<double>> TimeLaunches(Device& device, Stream& stream,
                                         const std::function<Status()>& launch,
                                         const TimingOptions& options);

// 0 for no samples.
double Median(std::vector<double> samples);

}  // namespace kernelserve
