// attention.cpu: an online softmax over blocks of keys, so memory does not grow with Sq * Sk.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/lib/attention/check.h"
#include "kernels/lib/attention/tile_loop/plan.h"
#include "kernels/lib/cpu/bf16_product.h"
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
// Hidden keys are skipped this many at a time, so that the products have few shapes.
constexpr int64_t kSkippedKeys = 64;

QueryTiling TilingOf(const Params& p) { return {kTileRows, p.group}; }

int64_t ScratchFloats(const Params& p) {
  return (kTileRows + kBlockKeys) * (p.head_dim + p.value_dim) + (kTileRows + 1) * kScoreStride;
}

// The elements of a mask or a bias for the keys from `first_key` on, in the row at `mask_row`.
void LoadMask(const Mask& mask, int64_t mask_row, int64_t first_key, row_math::Row elements) {
  if (mask.key_stride == 0) {
    std::ranges::fill(elements, HostElements::Load(mask.data, mask.dtype, mask_row));
  } else {
    row_math::Load(mask.data, mask.dtype, mask_row + first_key, elements);
  }
}

void MaskScores(const Mask& mask, int64_t mask_row, int64_t first_key, row_math::Row scores) {
  if (scores.empty()) return;
  std::array<float, kBlockKeys> buffer;  // NOLINT(*-member-init): filled before its use.
  LoadMask(mask, mask_row, first_key, {buffer.data(), scores.size()});
  if (mask.additive) {
    row_math::Add(scores, buffer.data());
  } else {
    row_math::FillWhereZero(scores, buffer.data(), kHidden);
  }
}

// Computes one tile of rows against one KV head. Its products take floats, or the bits of bf16.
template <typename Element>
class Tile {
 public:
  Tile(const Params& p, const Bias& bias, QueryTiling::Tile tile, int64_t kv_head, float* scratch)
      : p_(p),
        bias_(bias),
        sequence_(ResolveSequence(p, tile.sequence)),
        kv_head_(kv_head),
        first_row_(tile.first_row),
        rows_(std::min(kTileRows, sequence_.queries * p.group - tile.first_row)),
        q_(reinterpret_cast<Element*>(scratch)),
        k_(q_ + kTileRows * p.head_dim),
        v_(k_ + kBlockKeys * p.head_dim),
        out_(scratch + kTileRows * p.head_dim + kBlockKeys * (p.head_dim + p.value_dim)),
        scores_(out_ + kTileRows * p.value_dim + kScoreStride) {}

  void Run() {
    if (rows_ <= 0) return;
    LoadQueries();
    const Range keys = VisibleKeys(p_, sequence_, Query(0), Query(rows_ - 1));
    for (int64_t first = keys.begin; first < keys.end; first += kBlockKeys) {
      const Range block = WithoutHiddenEnds({first, std::min(first + kBlockKeys, keys.end)});
      if (block.size() > 0) AddBlock(block);
    }
    for (int64_t row = 0; row < rows_; ++row) StoreRow(row);
  }

 private:
  static constexpr bool kBf16 = std::is_same_v<Element, uint16_t>;

  int64_t Query(int64_t row) const { return (first_row_ + row) / p_.group; }
  int64_t Head(int64_t row) const { return kv_head_ * p_.group + (first_row_ + row) % p_.group; }
  int64_t Offset(const Strides& strides, int64_t row) const {
    return sequence_.QueryOffset(strides, Query(row), Head(row));
  }

  void LoadRow(const void* tensor, int64_t first, int dim, Element* to) const {
    if constexpr (kBf16) {
      std::memcpy(to, static_cast<const Element*>(tensor) + first, dim * sizeof(Element));
    } else {
      row_math::Load(tensor, p_.dtype, first, row_math::Row(to, dim));
    }
  }

  void LoadQueries() {
    for (int64_t row = 0; row < rows_; ++row) {
      LoadRow(p_.q, Offset(p_.q_strides, row), p_.head_dim, q_ + row * p_.head_dim);
    }
    std::fill_n(out_, rows_ * p_.value_dim, 0.0F);
    row_max_.fill(kHidden);
  }

  int64_t MaskRow(int64_t row) const { return p_.mask.Row(sequence_.index, Head(row), Query(row)); }

  // Whether the mask hides these keys from every row. A finite bias hides nothing.
  bool Hides(Range keys) const {
    std::array<float, kSkippedKeys> buffer = {};
    const row_math::Row elements(buffer.data(), keys.size());
    const float hidden = p_.mask.additive ? kHidden : 0;
    int64_t checked = -1;
    // Backwards, as the last row of a causal mask shows most.
    for (int64_t row = rows_ - 1; row >= 0; --row) {
      const int64_t mask_row = MaskRow(row);
      if (std::exchange(checked, mask_row) == mask_row) continue;
      LoadMask(p_.mask, mask_row, keys.begin, elements);
      if (std::ranges::count(elements, hidden) != keys.size()) return false;
    }
    return true;
  }

  Range WithoutHiddenEnds(Range block) const {
    while (p_.mask.present && block.size() > 0) {
      const int64_t last = block.begin + (block.size() - 1) / kSkippedKeys * kSkippedKeys;
      if (!Hides({last, block.end})) break;
      block.end = last;
    }
    while (p_.mask.present && block.size() > kSkippedKeys &&
           Hides({block.begin, block.begin + kSkippedKeys})) {
      block.begin += kSkippedKeys;
    }
    return block;
  }

  // Some keys or values as rows: where they lie, if they can be, or else in `buffer`.
  MatrixViewOf<Element> Gather(const void* tensor, const Strides& strides, int dim, Range block,
                               Element* buffer) const {
    const auto offset = [&](int64_t j) {
      return LocateKey(p_, sequence_, block.begin + j).Offset(strides, kv_head_);
    };
    if ((kBf16 || p_.dtype == DType::kF32) && !p_.paged()) {
      return {static_cast<const Element*>(tensor) + offset(0), strides.token};
    }
    for (int64_t j = 0; j < block.size(); ++j) LoadRow(tensor, offset(j), dim, buffer + j * dim);
    return {buffer, dim};
  }

  static void MultiplyBlock(const MatrixProductOf<Element>& product, TinyValuesOfA tiny) {
    if constexpr (kBf16) {
      MultiplyBf16(product, tiny);
    } else {
      Multiply(product);
    }
  }

  // The probabilities of a block, as a factor. In bf16 each row takes the place of the scores of
  // the row above, which are still in the cache.
  MatrixViewOf<Element> Softmax(Range block) {
    for (int64_t row = 0; row < rows_; ++row) {
      SoftmaxRow(row, block);
      float* const scores = scores_ + row * kScoreStride;
      if (kBf16) FromFloats(scores, block.size(), scores - kScoreStride, DType::kBF16, 0);
    }
    return {reinterpret_cast<const Element*>(kBf16 ? scores_ - kScoreStride : scores_),
            kBf16 ? 2 * kScoreStride : kScoreStride};
  }

  void AddBlock(Range block) {
    MatrixViewOf<Element> keys = Gather(p_.k, p_.k_strides, p_.head_dim, block, k_);
    keys.transposed = true;
    MultiplyBlock({.m = rows_,
                   .n = block.size(),
                   .k = p_.head_dim,
                   .a = {q_, p_.head_dim},
                   .b = keys,
                   .out = scores_,
                   .out_stride = kScoreStride},
                  TinyValuesOfA::kMatter);
    // Beside a row's greatest probability, which is 1, tiny ones change nothing.
    MultiplyBlock({.m = rows_,
                   .n = p_.value_dim,
                   .k = block.size(),
                   .a = Softmax(block),
                   .b = Gather(p_.v, p_.v_strides, p_.value_dim, block, v_),
                   .out = out_,
                   .out_stride = p_.value_dim,
                   .accumulate = true},
                  TinyValuesOfA::kNegligible);
  }

  // Scales, caps and masks the products of one row with the keys from `first_key` on.
  void ScaleAndMask(int64_t row, int64_t first_key, std::span<float> scores) const {
    row_math::Affine(scores, p_.scale);
    if (p_.softcap > 0) row_math::SoftCap(scores, p_.softcap);
    if (bias_.elements.present) {
      MaskScores(bias_.elements, bias_.Row(sequence_.index, Head(row), Query(row)), first_key,
                 scores);
    }
    if (p_.mask.present) MaskScores(p_.mask, MaskRow(row), first_key, scores);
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
  const Bias& bias_;
  Sequence sequence_;
  int64_t kv_head_;
  int64_t first_row_;
  int64_t rows_;
  Element* q_;
  Element* k_;
  Element* v_;
  float* out_;
  float* scores_;
  std::array<float, kTileRows> row_max_ = {};
  std::array<double, kTileRows> row_sum_ = {};
};

bool PrefersBf16(const Params& p, QueryTiling::Tile tile) {
  if (p.dtype != DType::kBF16) return false;
  const Sequence sequence = ResolveSequence(p, tile.sequence);
  return Bf16IsFaster(std::min(kTileRows, sequence.queries * p.group - tile.first_row),
                      std::min(kBlockKeys, sequence.keys), std::min(p.head_dim, p.value_dim));
}

void Run(const Params& p, const Bias& bias, float* scratch) {
  CheckIndices(p, {}, *p.error);
  FillPadding(p, ForwardResults(p), {});
  const QueryTiling tiling = TilingOf(p);
  const int64_t tiles = tiling.Count(p);
  ParallelFor(tiles * p.kv_heads, [&](int64_t task, int worker) {
    // Backwards, as the last tile of a causal sequence takes longest.
    const QueryTiling::Tile tile = tiling.Locate(p, tiles - 1 - task % tiles);
    float* const own = scratch + worker * ScratchFloats(p);
    if (PrefersBf16(p, tile)) {
      Tile<uint16_t>(p, bias, tile, task / tiles, own).Run();
    } else {
      Tile<float>(p, bias, tile, task / tiles, own).Run();
    }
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
      .launch = OnCpuStream([p, bias = BiasOf(problem, p)](const LaunchArgs& args) {
        Run(Bind(p, args), Bind(bias, args), args.workspace_at<float>(0));
      }),
      .follows_strides = ViewsAreWholeRows(problem),
  };
}

const bool kRegistered = RegisterCpuKernel(
    "attention",
    "Threaded online softmax over blocks of keys, with products by OpenBLAS or oneDNN.", PlanCpu);

}  // namespace
}  // namespace kernelserve::attention
