// The steps of steps.h on any GPU. BlocksOf says how many blocks a step takes, and RunBlock does
// the work of one.
#pragma once

#include <optional>

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/lib/simt/tile_loaders.cuh"
#include "kernels/ops/trimul/steps.h"

namespace kernelserve::trimul {

inline constexpr int kStepThreads = 256;
inline constexpr int kPairLanes = 32;  // The threads that share a pair.

// The pairs in a chunk: several full waves of the projections' tiles.
inline int64_t ChunkFor(const DeviceInfo& device) {
  return int64_t{8} * gpu::LargeTile::kColumns * device.processors;
}

// Steps for Pipeline::Run that go to Launcher::Launch, until one fails.
template <typename Launcher>
class LaunchedSteps : public Launcher {
 public:
  using Launcher::Launcher;

  template <typename Step>
  void Run(const Step& step) {
    if (failure_) return;
    if (const Status launched = this->Launch(step); !launched.ok()) failure_.emplace(launched);
  }

  Status status() const { return failure_.value_or(Status()); }

 private:
  std::optional<Status> failure_;
};

__device__ inline float Load(const Array& array, int64_t index) {
  return gpu::LoadFloat(array.data, array.dtype, index);
}

__device__ inline float LoadOr(const Array& array, int64_t index, float if_absent) {
  return array.data != nullptr ? Load(array, index) : if_absent;
}

__device__ inline float InverseDeviation(const Norm& norm, float squares) {
  return 1 / sqrtf(squares / static_cast<float>(norm.width) + norm.eps);
}

__device__ inline float Affine(const Norm& norm, int64_t i, float value) {
  return value * Load(norm.weight, i) + LoadOr(norm.bias, i, 0);
}

__device__ inline float GateOf(float logit) { return __frcp_rn(1 + expf(-logit)); }

KS_HOST_DEVICE inline int64_t BlocksOf(const GatherStep& step) {
  return CeilDiv(step.count * kPairLanes, kStepThreads);
}

__device__ inline void RunBlock(const GatherStep& step, int64_t block) {
  const int64_t item = (block * kStepThreads + threadIdx.x) / kPairLanes;
  const int lane = threadIdx.x % kPairLanes;
  const int64_t d = step.norm.width;
  const int64_t end = item < step.count ? d : 0;  // Idle threads still take part in the sums.
  const int64_t pair = step.window.Pair(step.first + item);
  float sum = 0;
  for (int64_t i = lane; i < end; i += kPairLanes) sum += Load(step.x, pair * d + i);
  const float mean = gpu::LaneSum<kPairLanes>(sum) / static_cast<float>(d);
  const auto centred = [&](int64_t i) { return Load(step.x, pair * d + i) - mean; };
  float squares = 0;
  for (int64_t i = lane; i < end; i += kPairLanes) squares += centred(i) * centred(i);
  const float scale = InverseDeviation(step.norm, gpu::LaneSum<kPairLanes>(squares));
  for (int64_t i = lane; i < end; i += kPairLanes) {
    step.z[item * d + i] = Affine(step.norm, i, centred(i) * scale);
  }
  if (item < step.count && lane == 0) {
    step.pairs[item] = pair;
    step.masks[item] = LoadOr(step.mask, pair, 1);
  }
}

KS_HOST_DEVICE inline int64_t BlocksOf(const NormalizeStep& step) {
  return CeilDiv(step.count, kStepThreads);
}

// A thread for each column, so that neighbours read neighbouring values.
__device__ inline void RunBlock(const NormalizeStep& step, int64_t block) {
  const int64_t column = block * kStepThreads + threadIdx.x;
  if (column >= step.count) return;
  const int64_t h = step.norm.width;
  const auto at = [&](int64_t c) -> float& { return step.sums[c * step.stride + column]; };
  float sum = 0;
  for (int64_t c = 0; c < h; ++c) sum += at(c);
  const float mean = sum / static_cast<float>(h);
  float squares = 0;
  for (int64_t c = 0; c < h; ++c) squares += (at(c) - mean) * (at(c) - mean);
  const float scale = InverseDeviation(step.norm, squares);
  for (int64_t c = 0; c < h; ++c) {
    const float gate = step.gate != nullptr ? step.gate[c * step.count + column] : 1;
    at(c) = Affine(step.norm, c, (at(c) - mean) * scale) * gate;
  }
}

__device__ inline void FinishQuad(const GemmStep& step, int64_t batch, int64_t row, int64_t column,
                                  gpu::Quad quad) {
  const int64_t left = step.n - column;
  if (row >= step.m || left <= 0) return;
  const int64_t index = step.RowStart(batch, row) + column;
  const float row_bias = LoadOr(step.row_bias, row, 0);
#pragma unroll
  for (int v = 0; v < 4; ++v) {
    if (v >= left) continue;
    float value = quad.values[v] + row_bias + LoadOr(step.column_bias, column + v, 0);
    if (step.sigmoid) value = GateOf(value);
    if (step.gate != nullptr) value *= step.gate[row * step.n + column + v];
    if (step.column_scale != nullptr) value *= step.column_scale[column + v];
    quad.values[v] = value + LoadOr(step.residual, index + v, 0);
  }
  gpu::StoreQuad(step.out, step.out_dtype, index, left, quad);
}

// One tile's place in the output, and where its factors start.
struct TilePlace {
  int64_t batch;
  int64_t row;
  int64_t column;
  int64_t a_first;
  int64_t b_first;
};

template <typename Tile>
__device__ TilePlace PlaceOf(const GemmStep& step, int64_t tile) {
  const int64_t across = CeilDiv(step.n, Tile::kColumns);
  const int64_t down = CeilDiv(step.m, Tile::kRows);
  const int64_t batch = tile / across / down;
  const int64_t row = tile / across % down * Tile::kRows;
  const int64_t column = tile % across * Tile::kColumns;
  return {batch, row, column, step.a.Start(batch, row), step.b.Start(batch, column)};
}

__device__ inline gpu::DenseLoader LoaderOf(const Operand& operand, int64_t first, int64_t lines,
                                            int64_t k) {
  return {operand.array.data, operand.array.dtype, first, operand.line, operand.depth, lines, k};
}

template <typename Tile = gpu::LargeTile>
KS_HOST_DEVICE int64_t BlocksOf(const GemmStep& step) {
  return step.batches * CeilDiv(step.m, Tile::kRows) * CeilDiv(step.n, Tile::kColumns);
}

// A block computes one tile.
template <typename Tile = gpu::LargeTile>
__device__ __forceinline__ void RunBlock(const GemmStep& step, int64_t block) {
  __shared__ gpu::TileStorage<Tile> storage;
  __shared__ TilePlace place;  // The accumulators leave no registers for it.
  if (threadIdx.x == 0) place = PlaceOf<Tile>(step, block);
  __syncthreads();
  gpu::MultiplyTile(storage, LoaderOf(step.a, place.a_first, step.m - place.row, step.k),
                    LoaderOf(step.b, place.b_first, step.n - place.column, step.k), step.k,
                    [&](int i, int j, gpu::Quad quad) {
                      FinishQuad(step, place.batch, place.row + i, place.column + j, quad);
                    });
}

}  // namespace kernelserve::trimul
