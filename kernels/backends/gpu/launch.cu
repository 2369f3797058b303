#include <limits>

#include "kernels/backends/gpu/vendor.h"
#include "kernels/backends/kernel_name.h"

namespace kernelserve::gpu {

Status Check(Error error, std::string_view what) {
  if (error == KS_GPU(Success)) return {};
  (void)KS_GPU(GetLastError)();  // Or an error that can be survived would meet the next caller.
  const StatusCode code = error == KS_GPU(ErrorMemoryAllocation) ? StatusCode::kResourceExhausted
                                                                 : StatusCode::kInternal;
  return {code, StrCat(what, ": ", KS_GPU(GetErrorString)(error))};
}

Status LaunchUntyped(const void* kernel, const Grid& grid, Stream* stream, void** arguments) {
  if (grid.blocks == 0) return {};
  if (grid.blocks > std::numeric_limits<int32_t>::max()) {
    return ResourceExhausted("the problem needs ", grid.blocks, " blocks; a launch has 2^31-1");
  }
  KS_RETURN_IF_ERROR(LaunchNative(kernel, grid, Native(stream), arguments));
  if (!stream->on_launch) return {};
  return stream->on_launch(ShortKernelName(KernelSymbol(kernel, Native(stream))));
}

}  // namespace kernelserve::gpu
