#include "kernels/lib/grouped/mma_gemm.cuh"
#include "kernels/ops/grouped_gemm/op.h"

namespace kernelserve::grouped_gemm {
namespace {

struct MmaOperands {
  const void* x;
  const void* w;

  template <typename Gemm>
  __device__ auto X(const Params& params, int64_t first_row, int64_t rows) const {
    return typename Gemm::LoaderA(x, first_row * params.k, params.k, rows, params.k);
  }

  template <typename Gemm>
  __device__ auto W(const Params& params, int64_t group, int64_t first_column) const {
    return typename Gemm::template LoaderB<>(w, (group * params.n + first_column) * params.k,
                                             params.k, params.n - first_column, params.k);
  }
};

template <typename Isa>
Result<Plan> PlanMma(const Problem& problem, const DeviceInfo& device, const PlanOptions& options) {
  KS_RETURN_IF_ERROR(quantized::DeclineIfGiven(problem, kWScale));
  const Params params = ParamsOf(problem);
  if (params.dtype == DType::kF32) return Decline("it needs f16 or bf16 input");
  KS_RETURN_IF_ERROR(grouped::CheckMmaSizes(params));
  KS_ASSIGN_OR_RETURN(const int sms, grouped::UsableSms(params, device));
  const auto operands_of = [](const LaunchArgs& args) {
    return MmaOperands{args.inputs[kX], args.inputs[kW]};
  };
  return mma::ChooseShape(options, [&]<typename Shape>() {
    return gpu::Dispatch16Bit(params.dtype, [&]<typename T>() {
      return grouped::PlanOnMatrixUnits<mma::BlockGemm<Isa, T, Shape>, MmaOperands>(
          problem, params, kSplitSizes, sms, operands_of, device);
    });
  });
}

const bool kMmaRegistered = mma::Register(
    {.op = "grouped_gemm", .doc = "Pipelined f16 and bf16 GEMMs.", .configs = mma::ShapeNames()},
    []<typename Isa>(Isa /*isa*/) { return &PlanMma<Isa>; });

}  // namespace
}  // namespace kernelserve::grouped_gemm
