#include <cuda_runtime.h>

#include "kernels.h"

namespace {

constexpr int kThreads = 256;

__global__ void Add(const float* __restrict__ a, const float* __restrict__ b,
                    float* __restrict__ out, float alpha, int64_t elements, int64_t block_size) {
  const int64_t begin = blockIdx.x * block_size;
#pragma unroll 4
  for (int64_t i = begin + threadIdx.x; i < begin + block_size; i += kThreads) {
    if (i < elements) out[i] = a[i] + alpha * b[i];
  }
}

}  // namespace

int AddOnCuda(const KsCall* call, const KsLaunch* launch) {
  const int64_t elements = call->outputs[0]->elements;
  const int64_t block_size = BlockSize(launch->config);
  const auto blocks = static_cast<unsigned>((elements + block_size - 1) / block_size);
  Add<<<blocks, kThreads, 0, static_cast<cudaStream_t>(launch->stream)>>>(
      static_cast<const float*>(call->inputs[0]->data),
      static_cast<const float*>(call->inputs[1]->data), static_cast<float*>(call->outputs[0]->data),
      static_cast<float>(call->attrs[0]->float_value), elements, block_size);
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? KS_OK : KsFail(call, "%s", cudaGetErrorString(error));
}
