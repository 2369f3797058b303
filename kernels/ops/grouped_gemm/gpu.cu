#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/grouped/simt_gemm.cuh"
#include "kernels/ops/grouped_gemm/op.h"

namespace kernelserve::grouped_gemm {
namespace {

struct DenseOperands {
  const void* x;
  const void* w;

  __device__ bool Needed() const { return true; }

  __device__ float Finish(float value, int64_t /*row*/, int64_t /*group*/,
                          int64_t /*column*/) const {
    return value;
  }

  __device__ gpu::DenseLoader X(const Params& params, int64_t first_row, int64_t rows) const {
    return {x, params.dtype, first_row * params.k, params.k, 1, rows, params.k};
  }

  __device__ gpu::DenseLoader W(const Params& params, int64_t group, int64_t first_column) const {
    const int64_t first = (group * params.n + first_column) * params.k;
    return {w, params.dtype, first, params.k, 1, params.n - first_column, params.k};
  }
};

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& options) {
  if (problem.has_input(kWScale)) return quantized::PlanStreaming(QuantizedOf(problem), device);
  const auto operands_of = [](const LaunchArgs& args) {
    return DenseOperands{args.inputs[kX], args.inputs[kW]};
  };
  return grouped::PlanOnGpu<DenseOperands>(ParamsOf(problem), kSplitSizes, operands_of, device,
                                           options);
}

const bool kRegistered = gpu::RegisterPortableKernel(
    "grouped_gemm", "Register-tiled f32 arithmetic, for any GPU and any problem.", PlanPortable,
    gpu::TileNames());

const bool kDequantizingRegistered =
    quantized::RegisterDequantizing("grouped_gemm", kWScale, QuantizedOf);

}  // namespace
}  // namespace kernelserve::grouped_gemm
