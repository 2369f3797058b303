#include "kernels/lib/gpu/pack.cuh"
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/ops/gated_product/op.h"

namespace kernelserve::gated_product {
namespace {

constexpr int kThreads = 128;

// Each thread takes one pack of a row.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    GatedProductKernel(const Params p, const void* x, const void* up, void* out) {
  constexpr DType kDType = gpu::kDTypeOf<T>;
  gpu::PdlLaunchDependents();
  const int64_t row_packs = CeilDiv(p.n, gpu::kPack);
  const int64_t row = gpu::GlobalThread() / row_packs;
  const int64_t column = (gpu::GlobalThread() - row * row_packs) * gpu::kPack;
  const int64_t first = p.GateIndex(row, column);
  const int count = gpu::PackCount(p.n - column);
  gpu::PdlWait();
  if (row >= p.rows) return;
  const gpu::PackBits gate_bits = gpu::FetchPack(x, kDType, first, count);
  const gpu::Pack ups = gpu::LoadPack(up, kDType, first + p.up_offset, count);
  gpu::Pack pack = gpu::DecodePack(gate_bits, kDType);
  const auto apply = [&](Gate gate) {
#pragma unroll
    for (int i = 0; i < gpu::kPack; ++i)
      pack.values[i] = Gated(gate, pack.values[i], ups.values[i]);
  };
  // With one branch for the whole pack, the arithmetic of its values overlaps.
  if (p.gate == Gate::kSilu) apply(Gate::kSilu);
  if (p.gate == Gate::kGelu) apply(Gate::kGelu);
  if (p.gate == Gate::kGeluTanh) apply(Gate::kGeluTanh);
  gpu::StorePack(out, kDType, row * p.n + column, count, pack);
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& /*options*/) {
  const Params p = ParamsOf(problem);
  const gpu::Grid grid = {.blocks = CeilDiv(p.rows * CeilDiv(p.n, gpu::kPack), kThreads),
                          .threads = kThreads,
                          .pdl = gpu::SupportsPdl(device)};
  const auto kernel =
      gpu::DispatchFloat(p.dtype, [&]<typename T>() { return &GatedProductKernel<T>; });
  return Plan{.estimated_seconds = EstimateSeconds(problem.cost, device, 0.01),
              .launch = [=](const LaunchArgs& args) {
                return gpu::Launch(kernel, grid, args.stream, p, args.inputs[kX], args.inputs[p.up],
                                   args.outputs[0]);
              }};
}

const bool kRegistered = gpu::RegisterPortableKernel(
    "gated_product", "16-byte loads and stores wherever rows are aligned, for any GPU.",
    PlanPortable);

}  // namespace
}  // namespace kernelserve::gated_product
