#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/lib/grouped/cpu_gemm.h"
#include "kernels/ops/grouped_gemm/op.h"

namespace kernelserve::grouped_gemm {
namespace {

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device, const PlanOptions& options) {
  if (problem.has_input(kWScale)) {
    return quantized::PlanOnCpu(QuantizedOf(problem), problem.cost, device, options);
  }
  const Params params = ParamsOf(problem);
  const grouped::CpuOperands operands = {
      .split_sizes = kSplitSizes,
      .x =
          [=](const LaunchArgs& args) {
            return DenseOperand(args.inputs[kX], params.dtype, 0, params.k, 1);
          },
      .w =
          [=](const LaunchArgs& args, int64_t group) {
            return DenseOperand(args.inputs[kW], params.dtype, group * params.n * params.k,
                                params.k, 1);
          },
  };
  return grouped::PlanOnCpu(params, operands, problem.cost, device, options);
}

const bool kRegistered = RegisterCpuKernel(
    "grouped_gemm", "OpenBLAS or oneDNN on tiles, one per thread. It ignores num_sms.", PlanCpu);

}  // namespace

}  // namespace kernelserve::grouped_gemm
