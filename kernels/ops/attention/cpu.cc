// attention.cpu: an online softmax over blocks of keys, so memory does not grow with Sq * Sk.
#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/lib/attention/check.h"
#include "kernels/lib/attention/tile_loop/plan.h"
#include "kernels/lib/cpu/blas.h"
#include "kernels/lib/cpu/host_elements.h"
#include "kernels/lib/cpu/row_math.h"
#include "kernels/ops/attention/sinks.h"
#include "kernelserve/convert.h"

namespace kernelserve::attention {
namespace {

// A row is one query under one head. The heads of a group share a tile, and so its keys.
constexpr int64_t kTileRows = 256;
constexpr int64_t kBlockKeys = 512;
constexpr int64_t kScoreStride = kBlockKeys + 16;  // So that rows fall in different cache sets.

QueryTiling TilingOf(const Params& p) { return {kTileRows, p.group}; }

int64_t ScratchFloats(const Params& p) {
  return (kTileRows + kBlockKeys) * (p.head_dim + p.value_dim) + kTileRows * kScoreStride;
}

// Computes one tile of rows against one KV head.
class Tile {
 public:
  Tile(const Params& p, QueryTiling::Tile tile, int64_t kv_head, float* scratch)
      : p_(p),
        sequence_(ResolveSequence(p, tile.sequence)),
        kv_head_(kv_head),
        first_row_(tile.first_row),
        rows_(std::min(kTileRows, sequence_.queries * p.group - tile.first_row)),
        q_(scratch),
        k_(q_ + kTileRows * p.head_dim),
        v_(k_ + kBlockKeys * p.head_dim),
        out_(v_ + kBlockKeys * p.value_dim),
        scores_(out_ + kTileRows * p.value_dim) {}

  void Run() {
    if (rows_ <= 0) return;
    LoadQueries();
    const Range keys = VisibleKeys(p_, sequence_, Query(0), Query(rows_ - 1));
    for (int64_t first = keys.begin; first < keys.end; first += kBlockKeys) {
      AddBlock({first, std::min(first + kBlockKeys, keys.end)});
    }
    for (int64_t row = 0; row < rows_; ++row) StoreRow(row);
  }

 private:
  int64_t Query(int64_t row) const { return (first_row_ + row) / p_.group; }
  int64_t Head(int64_t row) const { return kv_head_ * p_.group + (first_row_ + row) % p_.group; }
  int64_t Offset(const Strides& strides, int64_t row) const {
    return sequence_.QueryOffset(strides, Query(row), Head(row));
  }

  void LoadQueries() {
    for (int64_t row = 0; row < rows_; ++row) {
      row_math::Load(p_.q, p_.dtype, Offset(p_.q_strides, row),
                     row_math::Row(q_ + row * p_.head_dim, p_.head_dim));
    }
    std::fill_n(out_, rows_ * p_.value_dim, 0.0F);
    row_max_.fill(kHidden);
  }

  // Some keys or values as f32 rows: where they lie, if they can be, or else in `buffer`.
  MatrixView Gather(const void* tensor, const Strides& strides, int dim, Range block,
                    float* buffer) const {
    const auto offset = [&](int64_t j) {
      return LocateKey(p_, sequence_, block.begin + j).Offset(strides, kv_head_);
    };
    if (p_.dtype == DType::kF32 && !p_.paged()) {
      return {static_cast<const float*>(tensor) + offset(0), strides.token};
    }
    for (int64_t j = 0; j < block.size(); ++j) {
      row_math::Load(tensor, p_.dtype, offset(j), row_math::Row(buffer + j * dim, dim));
    }
    return {buffer, dim};
  }

  void AddBlock(Range block) {
    MatrixView keys = Gather(p_.k, p_.k_strides, p_.head_dim, block, k_);
    keys.transposed = true;
    Multiply({.m = rows_,
              .n = block.size(),
              .k = p_.head_dim,
              .a = {q_, p_.head_dim},
              .b = keys,
              .out = scores_,
              .out_stride = kScoreStride});
    for (int64_t row = 0; row < rows_; ++row) SoftmaxRow(row, block);
    Multiply({.m = rows_,
              .n = p_.value_dim,
              .k = block.size(),
              .a = {scores_, kScoreStride},
              .b = Gather(p_.v, p_.v_strides, p_.value_dim, block, v_),
              .out = out_,
              .out_stride = p_.value_dim,
              .accumulate = true});
  }

  // Scales, caps and masks the products of one row with the keys from `first_key` on.
  void ScaleAndMask(int64_t row, int64_t first_key, std::span<float> scores) const {
    row_math::Affine(scores, p_.scale);
    if (p_.softcap > 0) {
      for (float& score : scores) score = p_.softcap * std::tanh(score / p_.softcap);
    }
    const Mask& mask = p_.mask;
    if (!mask.present) return;
    int64_t at = mask.Row(sequence_.index, Head(row), Query(row)) + first_key * mask.key_stride;
    for (float& score : scores) {
      const double element = LoadElement(mask.data, mask.dtype, at);
      if (mask.additive) score += static_cast<float>(element);
      if (!mask.additive && element == 0) score = kHidden;
      at += mask.key_stride;
    }
  }

  // Turns a row of products into probabilities, and brings the row's accumulators to the same
  // scale.
  void SoftmaxRow(int64_t row, Range block) {
    const Range visible = VisibleKeys(p_, sequence_, Query(row));
    const int64_t begin = Clamp(visible.begin - block.begin, 0, block.size());
    const int64_t end = Clamp(visible.end - block.begin, begin, block.size());
    float* const whole = scores_ + row * kScoreStride;
    std::fill(whole, whole + begin, 0.0F);
    std::fill(whole + end, whole + block.size(), 0.0F);
    const std::span<float> scores(whole + begin, whole + end);
    ScaleAndMask(row, block.begin + begin, scores);

    const float max = row_math::Max(scores, row_max_[row]);
    const float sum = row_math::ExpAndSum(scores, SoftmaxShift(max));
    if (max != row_max_[row]) {
      const float rescale = std::exp(row_max_[row] - max);
      row_math::Affine(row_math::Row(out_ + row * p_.value_dim, p_.value_dim), rescale);
      row_sum_[row] *= rescale;
      row_max_[row] = max;
    }
    row_sum_[row] += sum;
  }

  void StoreRow(int64_t row) {
    const std::span<float> out(out_ + row * p_.value_dim, p_.value_dim);
    const double sum = row_sum_[row];
    if (sum == 0) {
      std::ranges::fill(out, 0.0F);
    } else {
      row_math::Affine(out, static_cast<float>(1 / sum));
    }
    row_math::Store(out, p_.out, p_.dtype, Offset(p_.out_strides, row));
    if (p_.lse != nullptr) {
      p_.lse[Offset(p_.lse_strides, row)] = static_cast<float>(row_max_[row] + std::log(sum));
    }
  }

  const Params& p_;
  Sequence sequence_;
  int64_t kv_head_;
  int64_t first_row_;
  int64_t rows_;
  float* q_;
  float* k_;
  float* v_;
  float* out_;
  float* scores_;
  std::array<float, kTileRows> row_max_ = {};
  std::array<double, kTileRows> row_sum_ = {};
};

void Run(const Params& p, float* scratch) {
  CheckIndices(p, {}, *p.error);
  FillPadding(p, ForwardResults(p), {});
  const QueryTiling tiling = TilingOf(p);
  const int64_t tiles = tiling.Count(p);
  ParallelFor(tiles * p.kv_heads, [&](int64_t task, int worker) {
    // Backwards, as the last tile of a causal sequence takes longest.
    const QueryTiling::Tile tile = tiling.Locate(p, tiles - 1 - task % tiles);
    Tile(p, tile, task / tiles, scratch + worker * ScratchFloats(p)).Run();
  });
}

Status ApplySinks(const SinkPass& pass, const LaunchArgs& args) {
  return OnCpuStream([pass](const LaunchArgs& /*args*/) {
    constexpr int64_t kRowsPerTask = 256;
    ParallelRanges(pass.rows, kRowsPerTask, [&](int64_t begin, int64_t end) {
      std::array<float, kMaxHeadDim> buffer = {};
      const row_math::Row values(buffer.data(), pass.width);
      for (int64_t row = begin; row < end; ++row) {
        row_math::Load(pass.out, pass.dtype, row * pass.width, values);
        row_math::Affine(values, pass.FactorOf<HostElements>(row));
        row_math::Store(values, pass.out, pass.dtype, row * pass.width);
      }
    });
  })(args);
}

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device, const PlanOptions& options) {
  if (problem.has_input(kSinks)) return PlanWithSinks(problem, device, options, ApplySinks);
  if (WantsMxfp8(problem)) return tile_loop::PlanOnCpu(Mxfp8Variant(problem), device);
  const Params p = ParamsOf(problem);
  // With few rows to a tile, converting the keys takes longer than the products.
  const auto rows = static_cast<double>(std::clamp<int64_t>(p.max_queries * p.group, 1, 32));
  return Plan{
      .workspace_bytes = ThreadCount() * ScratchFloats(p) * int64_t{sizeof(float)},
      .estimated_seconds = EstimateSeconds(WorstCaseCost(problem), device, 0.25 * rows / 32),
      .launch = OnCpuStream(
          [p](const LaunchArgs& args) { Run(Bind(p, args), args.workspace_at<float>(0)); }),
  };
}

const bool kRegistered = RegisterCpuKernel(
    "attention", "Threaded online softmax over blocks of keys, with OpenBLAS products in f32.",
    PlanCpu);

}  // namespace
}  // namespace kernelserve::attention
