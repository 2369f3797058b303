#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/lib/cpu/row_math.h"
#include "kernels/lib/cpu/tiled_gemm.h"
#include "kernels/ops/trimul/pipeline.h"
#include "kernelserve/convert.h"

namespace kernelserve::trimul {
namespace {

constexpr int64_t kTile = TiledGemm::kTile;
using Buffer = std::array<float, kTile>;
using row_math::Row;

float LoadOr(const Array& array, int64_t index, float if_absent) {
  if (array.data == nullptr) return if_absent;
  return static_cast<float>(LoadElement(array.data, array.dtype, index));
}

// Up to kTile elements of an array as f32: where they lie, if they can be, or else in `buffer`.
const float* FloatsAt(const Array& array, int64_t first, size_t count, Buffer& buffer) {
  if (array.dtype == DType::kF32) return static_cast<const float*>(array.data) + first;
  row_math::Load(array.data, array.dtype, first, Row(buffer.data(), count));
  return buffer.data();
}

// values += the array's elements from `first`, if it is there. At most kTile of them.
void AddFrom(const Array& array, int64_t first, Row values) {
  if (array.data == nullptr) return;
  Buffer buffer;
  row_math::Add(values, FloatsAt(array, first, values.size(), buffer));
}

void NormalizeRow(const Norm& norm, Row z) {
  row_math::Affine(z, static_cast<float>(1 / std::sqrt(row_math::Center(z) + norm.eps)));
  for (int64_t first = 0; first < norm.width; first += kTile) {
    const Row part = z.subspan(first, std::min(kTile, norm.width - first));
    Buffer buffer;
    row_math::MultiplyBy(part, FloatsAt(norm.weight, first, part.size(), buffer));
    AddFrom(norm.bias, first, part);
  }
}

// At most kTile columns, side by side, so that memory is read along its rows.
void NormalizeColumns(const NormalizeStep& step, int64_t first, int64_t count) {
  const Norm& norm = step.norm;
  const auto channel = [&](int64_t c) { return Row(step.sums + c * step.stride + first, count); };
  const auto width = static_cast<float>(norm.width);
  Buffer mean = {};
  Buffer scale = {};
  for (int64_t c = 0; c < norm.width; ++c)
    row_math::Add(Row(mean.data(), count), channel(c).data());
  for (float& value : mean) value /= width;
  for (int64_t c = 0; c < norm.width; ++c) {
    row_math::Add(channel(c), mean.data(), -1);
    row_math::AddSquares(Row(scale.data(), count), channel(c).data());
  }
  for (float& value : scale) value = 1 / std::sqrt(value / width + norm.eps);
  for (int64_t c = 0; c < norm.width; ++c) {
    row_math::MultiplyBy(channel(c), scale.data());
    row_math::Affine(channel(c), LoadOr(norm.weight, c, 1), LoadOr(norm.bias, c, 0));
    if (step.gate != nullptr) row_math::MultiplyBy(channel(c), step.gate + c * step.count + first);
  }
}

void FinishRow(const GemmStep& step, int64_t batch, int64_t row, int64_t first, Row values) {
  if (step.row_bias.data != nullptr) row_math::Affine(values, 1, LoadOr(step.row_bias, row, 0));
  AddFrom(step.column_bias, first, values);
  if (step.sigmoid) row_math::Sigmoid(values);
  if (step.gate != nullptr) row_math::MultiplyBy(values, step.gate + row * step.n + first);
  if (step.column_scale != nullptr) row_math::MultiplyBy(values, step.column_scale + first);
  const int64_t index = step.RowStart(batch, row) + first;
  AddFrom(step.residual, index, values);
  row_math::Store(values, step.out, step.out_dtype, index);
}

GemmOperand GemmOperandOf(const Operand& operand, int64_t batch) {
  return DenseOperand(operand.array.data, operand.array.dtype, operand.Start(batch, 0),
                      operand.line, operand.depth);
}

class CpuSteps {
 public:
  CpuSteps(void* scratch, int64_t scratch_bytes)
      : scratch_(scratch), scratch_bytes_(scratch_bytes) {}

  void Run(const GatherStep& step) const {
    const int64_t d = step.norm.width;
    ParallelRanges(step.count, CeilDiv(1 << 14, d), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t pair = step.pairs[i] = step.window.Pair(step.first + i);
        step.masks[i] = LoadOr(step.mask, pair, 1);
        const Row z(step.z + i * d, d);
        row_math::Load(step.x.data, step.x.dtype, pair * d, z);
        NormalizeRow(step.norm, z);
      }
    });
  }

  void Run(const GemmStep& step) const {
    const int64_t down = CeilDiv(step.m, kTile);
    const int64_t across = CeilDiv(step.n, kTile);
    const int64_t tiles = step.batches * down * across;
    if (tiles == 0) return;
    const TiledGemm product(step.m, step.n, step.k, tiles, scratch_bytes_);
    product.ForEachTile(tiles, scratch_, [&](int64_t tile, float* scratch) {
      const int64_t batch = tile / across / down;
      const IndexRange rows = TiledGemm::TileRange(tile / across % down, step.m);
      const IndexRange columns = TiledGemm::TileRange(tile % across, step.n);
      float* sums = product.Accumulate(GemmOperandOf(step.a, batch), rows,
                                       GemmOperandOf(step.b, batch), columns, scratch);
      for (int64_t i = 0; i < rows.count; ++i) {
        FinishRow(step, batch, rows.first + i, columns.first,
                  Row(sums + i * columns.count, columns.count));
      }
    });
  }

  void Run(const NormalizeStep& step) const {
    ParallelRanges(step.count, kTile,
                   [&](int64_t begin, int64_t end) { NormalizeColumns(step, begin, end - begin); });
  }

 private:
  void* scratch_;
  int64_t scratch_bytes_;
};

// Enough for the largest tile of any of the products.
int64_t ScratchBytes(const Params& p, int64_t limit) {
  const int64_t side = std::max({p.batch * p.n * p.n, p.d, p.h});
  const TiledGemm largest(side, side, std::max({p.n, p.d, p.h}), ThreadCount(), limit);
  return RoundUp(largest.workspace_bytes(), kAlignment);
}

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device, const PlanOptions& options) {
  constexpr int64_t kChunk = 16384;  // Tiles for 64 threads; the same always, as the bits must be.
  constexpr double kStepSeconds = 5e-5;
  constexpr double kProductSeconds = 1e-6;  // The least for one channel of one batch.
  const Params p = ParamsOf(problem);
  const int64_t scratch_bytes = ScratchBytes(p, options.workspace_limit / 4);
  KS_ASSIGN_OR_RETURN(const Pipeline pipeline,
                      Pipeline::Make(problem, options.workspace_limit - scratch_bytes, kChunk));
  const Cost cost = pipeline.cost();
  return Plan{
      .workspace_bytes = pipeline.workspace_bytes() + scratch_bytes,
      .estimated_seconds =
          EstimateSeconds(cost, device, 0.3) + kStepSeconds * pipeline.step_count() +
          kProductSeconds * static_cast<double>(p.batch) * static_cast<double>(p.h),
      .launch = OnCpuStream([=](const LaunchArgs& args) {
        const CpuSteps steps(args.workspace_at<void>(pipeline.workspace_bytes()), scratch_bytes);
        pipeline.Run(args, steps);
      }),
  };
}

const bool kRegistered =
    RegisterCpuKernel("trimul", "f32 throughout, with OpenBLAS's products.", PlanCpu);

}  // namespace
}  // namespace kernelserve::trimul
