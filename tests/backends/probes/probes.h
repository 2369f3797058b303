// Small kernels, most with a deliberate mistake, that show what the emulator catches.
#pragma once

#include <cstdint>

#include "kernels/core/device.h"

namespace kernelserve {

enum class Probe : uint8_t {
  kNeighbour,  // Thread t writes t to shared memory, and gives what thread t ^ 64 wrote.
  kNeighbourWithoutBarrier,
  kUnwrittenShared,  // Gives shared memory before it writes any: static plus dynamic.
  kDynamicOverrun,
  kMisalignedVector,
  kDivergentShuffle,
  kGroupSum,  // Of the threads' numbers, over groups of 32.
  kWaveWidth,
};

inline constexpr int kProbeBlocks = 3;
inline constexpr int kProbeThreads = 128;

// The emulator's library exports this. `out` has a value for each thread of the grid.
using RunProbeFn = void(Probe probe, Stream* stream, float* out, Status* status);
inline constexpr const char* kRunProbeSymbol = "KernelserveRunProbe";

}  // namespace kernelserve
