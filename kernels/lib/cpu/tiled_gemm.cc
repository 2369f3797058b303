#include "kernels/lib/cpu/tiled_gemm.h"

#include <atomic>

#include "kernels/backends/cpu/parallel.h"
#include "kernels/core/arith.h"
#include "kernels/lib/cpu/row_math.h"

namespace kernelserve {
namespace {

constexpr int64_t kDepth = 512;

// Aligned, so that OpenBLAS sees the same alignment whichever thread takes a tile.
int64_t BufferFloats(int64_t rows, int64_t columns) {
  return RoundUp(std::max<int64_t>(rows * columns, 1), kAlignment / int64_t{sizeof(float)});
}

}  // namespace

GemmOperand DenseOperand(const void* data, DType dtype, int64_t offset, int64_t line_stride,
                         int64_t depth_stride) {
  return [=](IndexRange lines, IndexRange depth, float* buffer) -> MatrixView {
    const int64_t first = offset + lines.first * line_stride + depth.first * depth_stride;
    const bool transposed = depth_stride != 1;
    const int64_t stride = transposed ? depth_stride : line_stride;
    if (dtype == DType::kF32) return {static_cast<const float*>(data) + first, stride, transposed};
    const int64_t runs = transposed ? depth.count : lines.count;
    const int64_t length = transposed ? lines.count : depth.count;
    for (int64_t run = 0; run < runs; ++run) {
      row_math::Load(data, dtype, first + run * stride,
                     row_math::Row(buffer + run * length, length));
    }
    return {buffer, length, transposed};
  };
}

TiledGemm::TiledGemm(int64_t m, int64_t n, int64_t k, int64_t max_tiles, int64_t workspace_limit)
    : k_(k),
      a_floats_(BufferFloats(std::min(m, kTile), std::min(k, kDepth))),
      b_floats_(BufferFloats(std::min(n, kTile), std::min(k, kDepth))),
      accum_floats_(BufferFloats(std::min(m, kTile), std::min(n, kTile))),
      workers_(std::clamp<int64_t>(
          std::min(max_tiles, workspace_limit / (worker_floats() * int64_t{sizeof(float)})), 1,
          ThreadCount())) {}

double TiledGemm::EstimateSeconds(const Cost& cost, const DeviceInfo& device) const {
  const double busy_share = static_cast<double>(workers_) / ThreadCount();
  return kernelserve::EstimateSeconds(cost, device, 0.3) / busy_share;
}

void TiledGemm::ForEachTile(int64_t tiles, void* workspace,
                            const std::function<void(int64_t, float*)>& body) const {
  std::atomic<int64_t> next = 0;
  ParallelFor(std::min(workers_, tiles), [&](int64_t slot, int /*worker*/) {
    float* scratch = static_cast<float*>(workspace) + slot * worker_floats();
    for (int64_t tile = next++; tile < tiles; tile = next++) body(tile, scratch);
  });
}

float* TiledGemm::Accumulate(const GemmOperand& a, IndexRange rows, const GemmOperand& b,
                             IndexRange columns, float* scratch) const {
  float* accum = scratch + a_floats_ + b_floats_;
  if (k_ == 0) std::fill_n(accum, rows.count * columns.count, 0.0F);
  for (int64_t first = 0; first < k_; first += kDepth) {
    const IndexRange depth = {first, std::min(kDepth, k_ - first)};
    MatrixView right = b(columns, depth, scratch + a_floats_);
    right.transposed = !right.transposed;
    Multiply({.m = rows.count,
              .n = columns.count,
              .k = depth.count,
              .a = a(rows, depth, scratch),
              .b = right,
              .out = accum,
              .out_stride = columns.count,
              .accumulate = first > 0});
  }
  return accum;
}

}  // namespace kernelserve
