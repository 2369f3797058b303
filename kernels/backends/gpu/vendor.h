// What differs between runtimes by more than a name. cuda/, hip/ and emulator/ each define these.
#pragma once

#include <cstdint>
#include <string>

#include "kernels/backends/gpu/launch.cuh"

namespace kernelserve::gpu {

// NOT_FOUND for no driver, or no such card.
Status CheckPresent(int index);
Result<DeviceInfo> Describe(int index);
// Loads this library's kernels on `device`, which must be the current one.
void PreloadKernels(const DeviceInfo& device);

// The grid is not empty, and has fewer than 2^31 blocks.
Status LaunchNative(const void* kernel, const Grid& grid, NativeStream stream, void** arguments);
// Mangled; empty if the runtime does not know it.
std::string KernelSymbol(const void* kernel, NativeStream stream);

// From an address in device memory to the end of its allocation.
Result<int64_t> BytesFrom(void* device);
// The index of the card that holds it; -1 if the runtime does not say.
int CardOf(void* device);

}  // namespace kernelserve::gpu
