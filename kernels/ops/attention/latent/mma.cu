// attention against a latent cache on the matrix units, with the keys split over the whole device.
#include "kernels/lib/mma/planning.cuh"
#include "kernels/ops/attention/latent/block.cuh"
#include "kernels/ops/attention/op.h"
#include "kernels/ops/attention/split/plan.cuh"

namespace kernelserve::attention::decode {
namespace {

// The first is bound by reading the cache. The second has as many rows as registers hold.
template <typename Isa>
using FewRows = LatentShape<Isa, 16, 4>;
template <typename Isa>
using ManyRows = LatentShape<Isa, Isa::kLanes == 64 ? 32 : 64, 2>;

constexpr const char* kFewRows = "few_rows";
constexpr const char* kManyRows = "many_rows";

// Persistent: each block takes items until none are left.
template <typename T, typename Shape>
__global__ void __launch_bounds__(Shape::kThreads)
    LatentMmaKernel(const Params p, const Schedule s, const Strides rows) {
  using Block = LatentBlock<T, Shape>;
  auto& shared = *gpu::DynamicShared<typename Block::SharedStorage>();
  for (int index = static_cast<int>(blockIdx.x); index < s.counters->total_splits * p.kv_heads;
       index = shared.next_item) {
    if (threadIdx.x == 0) shared.item = WorkItem::At(p, s, index);
    __syncthreads();
    Block(p, rows, shared).Run(s);
    if (threadIdx.x == 0) {
      shared.next_item = static_cast<int>(gridDim.x) + atomicAdd(&s.counters->taken, 1);
    }
    __syncthreads();
  }
}

template <typename Shape>
Result<Plan> PlanLatentShape(const Problem& problem, const Params& p, const DeviceInfo& device,
                             const char* config) {
  KS_RETURN_IF_ERROR(CheckCounts(problem, p, Shape::kRows));
  return gpu::Dispatch16Bit(p.dtype, [&]<typename T>() {
    constexpr int kSharedBytes = sizeof(typename LatentBlock<T, Shape>::SharedStorage);
    // Registers allow 256 threads.
    const int64_t resident =
        Clamp(device.shared_memory_bytes / kSharedBytes, 1, 256 / Shape::kThreads);
    Plan plan = PlanSplits(problem, device, Shape::kRows,
                           {resident * device.processors, Shape::kThreads, kSharedBytes},
                           LatentMmaKernel<T, Shape>, CombineSplits<T, true>);
    plan.config = config;
    return plan;
  });
}

template <typename Isa>
Result<Plan> PlanLatent(const Problem& problem, const DeviceInfo& device,
                        const PlanOptions& options) {
  const Params p = ParamsOf(problem);
  const auto fits = [](int dim, int most) { return dim > 0 && dim <= most && dim % 8 == 0; };
  if (problem.has_input(kV)) return Decline("it is for a latent cache, which has no v");
  if (problem.has_input(kSinks)) return Decline("it takes no sinks");
  if (problem.has_input(kBias)) return Decline("it takes no bias");
  if (p.dtype == DType::kF32) return Decline("it needs f16 or bf16 input");
  if (!fits(p.head_dim, kLatentWidth) || !fits(p.value_dim, kLatentValues)) {
    return Decline("it needs D and Dv that are multiples of 8, up to ", kLatentWidth, " and ",
                   kLatentValues);
  }
  if (AdjustsScores(p)) return Decline("it needs a positive scale, and no mask or softcap");
  const bool few = options.config.empty() ? RowsPerSequence(p) <= FewRows<Isa>::kRows
                                          : options.config == kFewRows;
  return few ? PlanLatentShape<FewRows<Isa>>(problem, p, device, kFewRows)
             : PlanLatentShape<ManyRows<Isa>>(problem, p, device, kManyRows);
}

const bool kLatentRegistered = mma::Register(
    {.op = "attention",
     .name = "_latent",
     .doc = "Split-KV attention to an f16 or bf16 latent cache, which is read once for k and v.",
     .configs = {kFewRows, kManyRows}},
    []<typename Isa>(Isa /*isa*/) { return &PlanLatent<Isa>; });

}  // namespace
}  // namespace kernelserve::attention::decode
