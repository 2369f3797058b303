// kda_backward.portable: backward.h in f32, without the matrix units.
#include <bit>

#include "kernels/lib/attention/device.cuh"
#include "kernels/lib/gpu/pack.cuh"
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/ops/kda/backward.h"

namespace kernelserve::kda::gradients {
namespace {

// A whole warp of any width, which stays in one sequence so that every lane joins every shuffle.
constexpr int kScanThreads = 64;
constexpr int kSumThreads = 128;

// In the sums, a thread takes one row.
struct OneRow : gpu::DeviceElements {
  static constexpr int kRows = 1;

  __device__ static void LoadRows(const void* data, DType dtype, int64_t at, int /*rows*/,
                                  float* out) {
    *out = Load(data, dtype, at);
  }
  __device__ static void StoreRows(void* data, DType dtype, int64_t at, int /*rows*/,
                                   const float* value) {
    Store(data, dtype, at, *value);
  }
};

// In a scan, `count` neighbouring lanes share the rows of some columns.
struct RowLanes : gpu::DeviceElements {
  static constexpr int kRows = gpu::kPack;
  static constexpr int kColumns = 4;
  static constexpr int kMost = kMaxKeyDim / kRows;

  int count;

  __device__ int first_row() const { return static_cast<int>(threadIdx.x) % count * kRows; }
  __device__ static constexpr int Bound(int /*rows*/) { return kRows; }

  __device__ float Sum(float value) const {
    for (int distance = count / 2; distance > 0; distance /= 2) {
      value += gpu::ShuffleXor<kMost>(value, distance);
    }
    return value;
  }

  __device__ static void LoadRows(const void* data, DType dtype, int64_t first, int rows,
                                  float* out) {
    const gpu::Pack pack = gpu::LoadPack(data, dtype, first, rows);
#pragma unroll
    for (int c = 0; c < kRows; ++c) out[c] = pack.values[c];
  }
};

__global__ void PadGradientsKernel(const Pass p) {
  attention::CheckAndPad(p.base, {});
  PadGradients(p, {gpu::GlobalThread(), gpu::GridThreads()});
}

// Even blocks go forward, and odd ones backward.
__global__ void __launch_bounds__(kScanThreads, 1) ScanKernel(const Pass p, int lanes, int slices) {
  const int64_t state = blockIdx.x / 2 / slices;
  const auto group = static_cast<int>(blockIdx.x / 2 % slices * kScanThreads + threadIdx.x) / lanes;
  Scan<RowLanes>(p, {{}, lanes}, state / p.heads, state % p.heads, group * RowLanes::kColumns)
      .Run(blockIdx.x % 2 == 1);
}

__global__ void __launch_bounds__(kSumThreads) ChunkSumsKernel(const Pass p) {
  using Sums = ChunkSums<gpu::DeviceElements>;
  const int rows = p.base.head_dim;
  for (int64_t i = gpu::GlobalThread(); i < p.slots * rows; i += gpu::GridThreads()) {
    Sums(p, i / rows).OfRows<OneRow>(static_cast<int>(i % rows));
  }
  for (int64_t i = gpu::GlobalThread(); i < p.slots * kChunk; i += gpu::GridThreads()) {
    Sums(p, i / kChunk).OfToken(static_cast<int>(i % kChunk));
  }
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& options) {
  KS_ASSIGN_OR_RETURN(const Passes passes, Passes::Make(problem, options));
  const attention::Params& base = passes.sizes();
  const auto lanes =
      static_cast<int>(std::bit_ceil<unsigned>(CeilDiv(base.head_dim, RowLanes::kRows)));
  const int slices = CeilDiv(base.value_dim, kScanThreads / lanes * RowLanes::kColumns);
  // A sequence's tokens come one after another, and a processor holds several scans.
  constexpr double kTokenSeconds = 2e-6;
  const double all = static_cast<double>(base.total_queries() + base.batch) *
                     static_cast<double>(base.q_heads) * (slices + 1) / (2 * device.processors);
  const double longest =
      static_cast<double>(passes.count()) * static_cast<double>(base.max_queries + kChunk);
  const auto launch = [=](const LaunchArgs& args) -> Status {
    KS_RETURN_IF_ERROR(LaunchPadGradients(passes.Bind(args), args.stream));
    return passes.ForEach(args, [&](const Pass& p) -> Status {
      const gpu::Grid scans = {2 * p.base.batch * p.heads * slices, kScanThreads};
      KS_RETURN_IF_ERROR(gpu::Launch(ScanKernel, scans, args.stream, p, lanes, slices));
      const int64_t sums = p.slots * std::max(p.base.head_dim, kChunk);
      return gpu::Launch(ChunkSumsKernel, gpu::StridingGrid(sums, kSumThreads), args.stream, p);
    });
  };
  return Plan{.workspace_bytes = passes.workspace_bytes(),
              .estimated_seconds = EstimateSeconds(problem.cost, device, 0.05) +
                                   kTokenSeconds * std::max(all, longest),
              .launch = launch};
}

const bool kRegistered = gpu::RegisterPortableKernel(
    "kda_backward", "Two scans in f32, and then sums over chunks of 16 tokens.", PlanPortable);

}  // namespace

Status LaunchPadGradients(const Pass& p, Stream* stream) {
  if (!p.base.has_indices()) return {};
  return gpu::Launch(PadGradientsKernel, gpu::StridingGrid(CheckAndPadThreads(p.base)), stream, p);
}

}  // namespace kernelserve::kda::gradients
