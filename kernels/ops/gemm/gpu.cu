#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/simt/tile_choice.cuh"
#include "kernels/lib/simt/tile_loaders.cuh"
#include "kernels/ops/gemm/epilogue.cuh"
#include "kernels/ops/gemm/op.h"

namespace kernelserve::gemm {
namespace {

// One tile's place in the output, and its inputs.
struct TileTask {
  int64_t batch;
  int64_t row;
  int64_t column;
  int64_t a_first;
  int64_t b_first;
  EpilogueOffsets offsets;
};

template <typename Tile>
__device__ TileTask TaskOf(const Params& params, const Pointers& pointers, int64_t tile) {
  const int64_t across = CeilDiv(params.n, Tile::kColumns);
  const int64_t down = CeilDiv(params.m, Tile::kRows);
  const int64_t batch = tile / across / down;
  const int64_t row = tile / across % down * Tile::kRows;
  const int64_t column = tile % across * Tile::kColumns;
  return {batch,
          row,
          column,
          params.BatchOffset(params.a, batch) + row * params.a.row,
          params.BatchOffset(params.b, batch) + column * params.b.column,
          OffsetsOf(params, pointers, batch)};
}

template <typename Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksPerProcessor)
    GemmKernel(const Params params, const Pointers pointers, int64_t tiles) {
  __shared__ gpu::TileStorage<Tile> storage;
  __shared__ TileTask task;  // The accumulators leave no registers for it.
  if (blockIdx.x == 0) CheckCIndex(params, pointers);
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    if (threadIdx.x == 0) task = TaskOf<Tile>(params, pointers, tile);
    __syncthreads();
    const gpu::DenseLoader a(pointers.a, params.dtype, task.a_first, params.a.row, params.a.column,
                             params.m - task.row, params.k);
    const gpu::DenseLoader b(pointers.b, params.dtype, task.b_first, params.b.column, params.b.row,
                             params.n - task.column, params.k);
    gpu::MultiplyTile(storage, a, b, params.k, [&](int i, int j, gpu::Quad quad) {
      const int64_t row = task.row + i;
      const int64_t column = task.column + j;
      const int64_t left = params.n - column;
      if (row >= params.m || left <= 0) return;
#pragma unroll
      for (int v = 0; v < 4; ++v) {
        float& value = quad.values[v];
        if (v < left) value = Finish(params, pointers, task.offsets, row, column + v, value);
      }
      gpu::StoreQuad(pointers.out, params.out_dtype,
                     (task.batch * params.m + row) * params.n + column, left, quad);
    });
  }
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& options) {
  if (problem.has_input(kBScale)) return quantized::PlanStreaming(QuantizedOf(problem), device);
  const Params params = FoldBatchIntoRows(ParamsOf(problem));
  return gpu::ChooseTile(options, [&]<typename Tile>() {
    const int64_t tiles =
        params.batch * CeilDiv(params.m, Tile::kRows) * CeilDiv(params.n, Tile::kColumns);
    return Plan{
        .estimated_seconds = gpu::TileSeconds<Tile>(tiles, params.k, device.processors, device),
        .launch =
            [=](const LaunchArgs& args) {
              return gpu::Launch(GemmKernel<Tile>, {gpu::BlocksFor(tiles), Tile::kThreads},
                                 args.stream, params, PointersOf(args), tiles);
            },
    };
  });
}

const bool kRegistered = gpu::RegisterPortableKernel(
    "gemm", "Register-tiled f32 arithmetic, for any GPU and any problem.", PlanPortable,
    gpu::TileNames());

const bool kDequantizingRegistered = quantized::RegisterDequantizing("gemm", kBScale, QuantizedOf);

}  // namespace
}  // namespace kernelserve::gemm
