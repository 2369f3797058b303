// CUDA loads each kernel at its first launch. That waits for running kernels, and adds up to a few
// milliseconds to the launch's time. Its own switch for eager loading would load all of cuBLASLt
// too.
#include <cstdlib>
#include <vector>

#include "kernels/backends/cuda/architectures.h"
#include "kernels/backends/gpu/vendor.h"

namespace kernelserve::gpu {
namespace {

// Filled while the library loads, and only read afterwards.
std::vector<const void*>& AllKernels() {
  static std::vector<const void*> kernels;
  return kernels;
}

}  // namespace

// The runtime cannot list its kernels, but the compiler announces each one through this call. The
// linker's --wrap sends it here.
// NOLINTBEGIN(readability-identifier-naming): the linker chooses these names.
extern "C" void __real___cudaRegisterFunction(void**, const char*, char*, const char*, int, uint3*,
                                              uint3*, dim3*, dim3*, int*);

extern "C" void __wrap___cudaRegisterFunction(void** module, const char* kernel, char* symbol,
                                              const char* name, int thread_limit, uint3* thread,
                                              uint3* block, dim3* block_size, dim3* grid_size,
                                              int* warp_size) {
  AllKernels().push_back(kernel);
  __real___cudaRegisterFunction(module, kernel, symbol, name, thread_limit, thread, block,
                                block_size, grid_size, warp_size);
}
// NOLINTEND(readability-identifier-naming)

// Does nothing if the user has set CUDA_MODULE_LOADING, or if the build has only PTX for the card:
// the driver would then have to compile every kernel before the first could run.
void PreloadKernels(const DeviceInfo& device) {
  if (std::getenv("CUDA_MODULE_LOADING") || !HasMachineCode(KS_CUDA_ARCHITECTURES, device.arch))
    return;
  for (const void* kernel : AllKernels()) {
    // Asking about a kernel loads it. One that is built for another card fails, and is never used.
    cudaFuncAttributes attributes;
    if (cudaFuncGetAttributes(&attributes, kernel) != cudaSuccess) (void)cudaGetLastError();
  }
}

}  // namespace kernelserve::gpu
