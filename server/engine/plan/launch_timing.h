// Timing a kernel with a cold cache, for benchmarks and for autotuning.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/core/registry.h"
#include "server/engine/schedule/stream_worker.h"

namespace kernelserve::engine {

// Writing this much pushes everything else out of the device's cache.
int64_t EvictionBytes(const DeviceInfo& device);
double EvictionSeconds(const DeviceInfo& device);

// Enqueues all runs together, so that the host's launch time hides behind earlier ones, waits for
// them, and appends their times. `eviction`, which may be empty, is overwritten before each.
Status TimeRuns(StreamWorker& worker, const PlannedKernel& planned, const LaunchArgs& args,
                std::span<std::byte> eviction, int64_t runs, std::vector<double>& micros);

// 0 for no samples.
double Median(std::vector<double> samples);

}  // namespace kernelserve::engine
