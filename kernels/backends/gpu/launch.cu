#include <array>
#include <limits>

#include "kernels/backends/gpu/launch.cuh"

namespace kernelserve::gpu {

Status Check(Error error, std::string_view what) {
  if (error == KS_GPU(Success)) return {};
  (void)KS_GPU(GetLastError)();  // Or an error that can be survived would meet the next caller.
  const StatusCode code = error == KS_GPU(ErrorMemoryAllocation) ? StatusCode::kResourceExhausted
                                                                 : StatusCode::kInternal;
  return {code, StrCat(what, ": ", KS_GPU(GetErrorString)(error))};
}

Status LaunchUntyped(const void* kernel, const Grid& grid, Stream* stream, void** arguments) {
  constexpr int kDefaultSharedBytes = 48 << 10;
  if (grid.blocks == 0) return {};
  if (grid.blocks > std::numeric_limits<int32_t>::max()) {
    return ResourceExhausted("the problem needs ", grid.blocks, " blocks; a launch has 2^31-1");
  }
  std::array<cudaLaunchAttribute, 2> attributes = {};
  cudaLaunchConfig_t config = {.gridDim = dim3(grid.blocks),
                               .blockDim = dim3(grid.threads),
                               .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                               .stream = Native(stream),
                               .attrs = attributes.data(),
                               .numAttrs = 0};
  if (grid.cluster > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  if (grid.early_start) {
    cudaLaunchAttribute& early = attributes[config.numAttrs++];
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.shared_bytes > kDefaultSharedBytes) {
    // The limit belongs to the kernel, not the launch: a kernel that asks for this much must
    // always ask for the same, or concurrent launches would undo each other's setting.
    KS_RETURN_IF_ERROR(
        Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                   grid.shared_bytes),
              "reserving shared memory"));
  }
  return Check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace kernelserve::gpu
