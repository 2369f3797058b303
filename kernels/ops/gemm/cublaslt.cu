#include <algorithm>
#include <limits>

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/core/registry.h"
#include "kernels/lib/simt/tile_loaders.cuh"
#include "kernels/ops/gemm/cublaslt.h"
#include "kernels/ops/gemm/epilogue.cuh"
#include "kernels/ops/gemm/op.h"

namespace kernelserve::gemm {
namespace {

// The epilogue as a pass of its own over f32 sums, which may lie in the output.
__global__ void FinishKernel(const Params params, const Pointers pointers, const float* accum) {
  if (blockIdx.x == 0) CheckCIndex(params, pointers);
  const int64_t across = CeilDiv(params.n, 4);
  const int64_t quads = params.batch * params.m * across;
  for (int64_t i = gpu::GlobalThread(); i < quads; i += gpu::GridThreads()) {
    const int64_t flat_row = i / across;
    const int64_t batch = flat_row / params.m;
    const int64_t column = i % across * 4;
    const int64_t index = flat_row * params.n + column;
    const int64_t left = params.n - column;
    const EpilogueOffsets offsets = OffsetsOf(params, pointers, batch);
    gpu::Quad quad = {};
#pragma unroll
    for (int v = 0; v < 4; ++v) {
      if (v >= left) continue;
      quad.values[v] =
          Finish(params, pointers, offsets, flat_row % params.m, column + v, accum[index + v]);
    }
    gpu::StoreQuad(pointers.out, params.out_dtype, index, left, quad);
  }
}

LtProblem BareGemm(const Params& params, int64_t workspace_limit) {
  return {.batch = params.batch,
          .m = params.m,
          .n = params.n,
          .k = params.k,
          .a_batch_stride = params.a.batch[0],
          .b_batch_stride = params.b.batch[0],
          .dtype = params.dtype,
          .trans_a = params.trans_a,
          .trans_b = params.trans_b,
          .allow_tf32 = params.allow_tf32,
          .workspace_limit = LtWorkspaceWithin(workspace_limit)};
}

Result<Plan> PlanFused(const Params& params, LtAddend addend, const DeviceInfo& device,
                       const PlanOptions& options) {
  LtProblem problem = BareGemm(params, options.workspace_limit);
  problem.addend = addend;
  problem.c_batch_stride = params.c.batch[0];
  problem.out_dtype = params.out_dtype;
  KS_ASSIGN_OR_RETURN(const LtPlan lt, PlanLt(problem, device));
  return Plan{
      .workspace_bytes = lt.workspace_bytes,
      .launch =
          [=](const LaunchArgs& args) {
            return lt.launch({args.inputs[kA], args.inputs[kB], args.inputs[kC], args.outputs[0],
                              args.workspace, params.alpha, params.beta},
                             args.stream);
          },
  };
}

Result<Plan> PlanTwoPasses(const Params& params, const DeviceInfo& device,
                           const PlanOptions& options) {
  const int64_t rows = params.batch * params.m;
  const bool in_place = params.out_dtype == DType::kF32;
  BufferLayout layout;
  const int64_t accum_at = layout.Add(in_place ? 0 : rows * params.n * SizeOf(DType::kF32));
  KS_ASSIGN_OR_RETURN(const LtPlan lt,
                      PlanLt(BareGemm(params, options.workspace_limit - layout.bytes()), device));
  const int64_t lt_at = layout.Add(lt.workspace_bytes);
  return Plan{
      .workspace_bytes = layout.bytes(),
      .launch = [=](const LaunchArgs& args) -> Status {
        float* accum =
            in_place ? static_cast<float*>(args.outputs[0]) : args.workspace_at<float>(accum_at);
        KS_RETURN_IF_ERROR(lt.launch(
            {args.inputs[kA], args.inputs[kB], nullptr, accum, args.workspace_at<void>(lt_at)},
            args.stream));
        return gpu::Launch(FinishKernel, gpu::StridingGrid(rows * CeilDiv(params.n, 4)),
                           args.stream, params, PointersOf(args), accum);
      },
  };
}

Result<Plan> PlanPasses(const Params& params, const DeviceInfo& device,
                        const PlanOptions& options) {
  if (const std::optional<LtAddend> addend = FusedAddend(params)) {
    if (Result<Plan> fused = PlanFused(params, *addend, device, options); fused.ok()) return fused;
  }
  return PlanTwoPasses(params, device, options);
}

Result<Plan> PlanCublasLt(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& options) {
  KS_RETURN_IF_ERROR(quantized::DeclineIfGiven(problem, kBScale));
  const Params params = FoldBatchIntoRows(ParamsOf(problem));
  if (params.empty() || params.k == 0) return Decline("it needs sizes above 0");
  if (std::max({params.batch, params.m, params.n, params.k}) > std::numeric_limits<int>::max()) {
    return Decline("it needs sizes below 2^31");
  }
  if (params.batch_rank > 1) return Decline("it needs evenly spaced batches");
  KS_ASSIGN_OR_RETURN(Plan plan, PlanPasses(params, device, options));
  // The rates are those of unaligned sizes and older cards, and a tiny matrix costs a whole tile.
  const auto padded = [](int64_t size) { return static_cast<double>(RoundUp(size, 32)); };
  const Cost cost = {2 * padded(params.m) * padded(params.n) * padded(params.k) * params.batch,
                     problem.cost.bytes};
  // Few tiles leave processors idle, even where the library splits K a few ways.
  const double tiles = padded(params.m) * padded(params.n) * params.batch / (32 * 32);
  const double busy = std::min(4 * tiles / device.processors, 1.0);
  plan.estimated_seconds =
      EstimateSeconds(cost, device, busy * (params.dtype == DType::kF32 ? 0.6 : 2));
  return plan;
}

const bool kRegistered = RegisterKernel({
    .op = "gemm",
    .name = "gemm.cublaslt",
    .doc = "NVIDIA's cuBLASLt, if installed. An epilogue that it lacks runs as a second pass.",
    .backend = Backend::kCuda,
    .priority = kVendorPriority,
    .plan = PlanCublasLt,
});

}  // namespace

std::optional<LtAddend> FusedAddend(const Params& params) {
  if (params.activation != Activation::kNone || params.has_y || params.has_c_index ||
      params.alpha == 0 || (params.out_dtype != params.dtype && params.out_dtype != DType::kF32)) {
    return std::nullopt;
  }
  if (!params.has_c) return LtAddend::kNone;
  if (params.c_dtype != params.out_dtype || params.c.column != 1) return std::nullopt;
  if (params.c.row == params.n) return LtAddend::kMatrix;
  const bool is_bias = params.c.row == 0 && params.c.batch[0] == 0 && params.beta == 1;
  if (is_bias && params.out_dtype == params.dtype) return LtAddend::kBias;
  return std::nullopt;
}

}  // namespace kernelserve::gemm
