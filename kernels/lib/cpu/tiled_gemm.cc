#include "kernels/lib/cpu/tiled_gemm.h"

#include <atomic>

#include "kernels/backends/cpu/parallel.h"
#include "kernels/core/arith.h"
#include "kernels/lib/cpu/bf16_product.h"
#include "kernels/lib/cpu/few_rows.h"
#include "kernels/lib/cpu/row_math.h"

namespace kernelserve {
namespace {

constexpr int64_t kDepth = 512;

// Aligned, so that OpenBLAS sees the same alignment whichever thread takes a tile.
int64_t BufferFloats(int64_t rows, int64_t columns) {
  return RoundUp(std::max<int64_t>(rows * columns, 1), kAlignment / int64_t{sizeof(float)});
}

struct DenseLines {
  // Where a block lies, with no conversion.
  template <typename Element>
  MatrixViewOf<Element> View(IndexRange lines, IndexRange depth) const {
    const int64_t first = offset + lines.first * line_stride + depth.first * depth_stride;
    const bool transposed = depth_stride != 1;
    return {static_cast<const Element*>(data) + first, transposed ? depth_stride : line_stride,
            transposed};
  }

  MatrixView operator()(IndexRange lines, IndexRange depth, float* buffer) const {
    if (dtype == DType::kF32) return View<float>(lines, depth);
    const auto [start, stride, transposed] = View<uint16_t>(lines, depth);
    const int64_t runs = transposed ? depth.count : lines.count;
    const int64_t length = transposed ? lines.count : depth.count;
    for (int64_t run = 0; run < runs; ++run) {
      row_math::Load(start, dtype, run * stride, row_math::Row(buffer + run * length, length));
    }
    return {buffer, length, transposed};
  }

  const void* data;
  DType dtype;
  int64_t offset;
  int64_t line_stride;
  int64_t depth_stride;
};

// Null unless the operand is a DenseOperand of bf16.
const DenseLines* Bf16LinesOf(const GemmOperand& operand) {
  const auto* dense = operand.target<DenseLines>();
  return dense != nullptr && dense->dtype == DType::kBF16 ? dense : nullptr;
}

}  // namespace

GemmOperand DenseOperand(const void* data, DType dtype, int64_t offset, int64_t line_stride,
                         int64_t depth_stride) {
  return DenseLines{data, dtype, offset, line_stride, depth_stride};
}

TiledGemm::TiledGemm(int64_t m, int64_t n, int64_t k, int64_t max_tiles, int64_t workspace_limit)
    : TiledGemm(k, BufferFloats(std::min(m, kTile), std::min(k, kDepth)),
                BufferFloats(std::min(n, kTile), std::min(k, kDepth)),
                BufferFloats(std::min(m, kTile), std::min(n, kTile)), max_tiles, workspace_limit) {}

TiledGemm TiledGemm::ForBf16(int64_t rows, int64_t columns, int64_t k, int64_t max_tiles,
                             int64_t workspace_limit) {
  return {k, 0, 0, BufferFloats(rows, columns), max_tiles, workspace_limit};
}

TiledGemm::TiledGemm(int64_t k, int64_t a_floats, int64_t b_floats, int64_t accum_floats,
                     int64_t max_tiles, int64_t workspace_limit)
    : k_(k),
      a_floats_(a_floats),
      b_floats_(b_floats),
      accum_floats_(accum_floats),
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
  const DenseLines* const bf16_a = Bf16LinesOf(a);
  const DenseLines* const bf16_b = Bf16LinesOf(b);
  const auto product = [&]<typename T>(IndexRange depth, MatrixViewOf<T> left,
                                       MatrixViewOf<T> right) {
    right.transposed = !right.transposed;
    return MatrixProductOf<T>{.m = rows.count,
                              .n = columns.count,
                              .k = depth.count,
                              .a = left,
                              .b = right,
                              .out = accum,
                              .out_stride = columns.count,
                              .accumulate = depth.first > 0};
  };
  const auto in_bf16 = [&](IndexRange depth) {
    return product(depth, bf16_a->View<uint16_t>(rows, depth),
                   bf16_b->View<uint16_t>(columns, depth));
  };
  const bool is_bf16 = bf16_a != nullptr && bf16_b != nullptr;
  if (is_bf16 && HasFewRows(in_bf16({0, k_}))) {
    MultiplyFewRows(in_bf16({0, k_}));
    return accum;
  }
  for (int64_t first = 0; first < k_; first += kDepth) {
    const IndexRange depth = {first, std::min(kDepth, k_ - first)};
    if (is_bf16 && (a_floats_ == 0 || Bf16IsFaster(rows.count, columns.count, depth.count))) {
      MultiplyBf16(in_bf16(depth));
    } else {
      Multiply(product(depth, a(rows, depth, scratch), b(columns, depth, scratch + a_floats_)));
    }
  }
  return accum;
}

}  // namespace kernelserve
