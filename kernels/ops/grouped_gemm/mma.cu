#include "kernels/ops/grouped_gemm/mma.cuh"

namespace kernelserve::grouped_gemm {
namespace {

struct MmaFactors {
  const void* x;
  const void* w;

  template <typename P>
  __device__ auto X(const Params& params, int64_t first_row, int64_t rows) const {
    return typename P::LoaderA(x, first_row * params.k, params.k, rows, params.k);
  }

  template <typename P>
  __device__ auto W(const Params& params, int64_t group, int64_t first_column) const {
    return typename P::template LoaderB<>(w, (group * params.n + first_column) * params.k, params.k,
                                          params.n - first_column, params.k);
  }
};

template <typename Isa>
Result<Plan> PlanMma(const Problem& problem, const DeviceInfo& device, const PlanOptions& options) {
  const Params params = ParamsOf(problem);
  if (params.dtype == DType::kF32) return Decline("it needs f16 or bf16 input");
  KS_RETURN_IF_ERROR(CheckMmaSizes(params));
  KS_ASSIGN_OR_RETURN(const int sms, UsableSms(params, device));
  const auto factors_of = [](const LaunchArgs& args) {
    return MmaFactors{args.inputs[kX], args.inputs[kW]};
  };
  return mma::ChooseShape(options, [&]<typename Shape>() {
    return gpu::Dispatch16Bit(params.dtype, [&]<typename T>() {
      return PlanOnMatrixUnits<mma::BlockGemm<Isa, T, Shape>, MmaFactors>(
          problem, params, kSplitSizes, sms, factors_of, device);
    });
  });
}

const bool kMmaRegistered = mma::Register(
    {.op = "grouped_gemm", .doc = "Pipelined f16 and bf16 products.", .configs = mma::ShapeNames()},
    []<typename Isa>(Isa /*isa*/) { return &PlanMma<Isa>; });

}  // namespace
}  // namespace kernelserve::grouped_gemm
