// Kernels for `add` that break a real GPU: one writes where there is no memory, and one never ends.
#include <cuda_runtime.h>
#include <kernelserve/plugin.h>

namespace {

__global__ void WriteTo(volatile int* nowhere) { *nowhere = 1; }

__global__ void Spin(volatile int* word) {
  *word = 0;
  while (*word == 0) {
  }
}

int Launch(void (*kernel)(volatile int*), void* address, const KsCall* call,
           const KsLaunch* launch) {
  kernel<<<1, 1, 0, static_cast<cudaStream_t>(launch->stream)>>>(static_cast<int*>(address));
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? KS_OK : KsFail(call, "%s", cudaGetErrorString(error));
}

KsKernel Declare(const char* family, int (*enqueue)(const KsCall*, const KsLaunch*)) {
  return {.struct_size = sizeof(KsKernel),
          .op = "add",
          .family = family,
          .backend = KS_BACKEND_CUDA,
          .priority = KS_PRIORITY_FALLBACK,
          .enqueue = enqueue};
}

int Illegal(const KsCall* call, const KsLaunch* launch) {
  return Launch(WriteTo, nullptr, call, launch);
}

int Endless(const KsCall* call, const KsLaunch* launch) {
  return Launch(Spin, KsFindTensor(call, "out")->data, call, launch);
}

}  // namespace

const KsPlugin* KernelservePlugin() {
  static const KsKernel kernels[] = {Declare("illegal", Illegal), Declare("endless", Endless)};
  static const KsPlugin plugin = {.struct_size = sizeof(KsPlugin),
                                  .version = KS_PLUGIN_VERSION,
                                  .kernels = kernels,
                                  .kernel_count = KS_COUNT(kernels)};
  return &plugin;
}
