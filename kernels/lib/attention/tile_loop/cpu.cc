// The passes on the CPU: a task converts its tiles to f32, and OpenBLAS multiplies them.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <ranges>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/lib/attention/tile_loop/mask_tasks.h"
#include "kernels/lib/attention/tile_loop/plan.h"
#include "kernels/lib/attention/tile_loop/scores.h"
#include "kernels/lib/cpu/blas.h"
#include "kernels/lib/cpu/host_elements.h"

namespace kernelserve::attention::tile_loop {
namespace {

constexpr int kTile = 128;
static_assert(kTile % mxfp8::kBlock == 0);

int64_t ScratchFloats(const Params& p) {
  return int64_t{kTile} *
         (2 * (p.head_dim + p.value_dim) + std::max({p.head_dim, p.value_dim, kTile}) + 2 * kTile);
}

// Rounds blocks of 32 along one axis of a matrix.
void RoundBlocks(float* data, int tokens, int token_stride, int length, int stride) {
  for (int token = 0; token < tokens; ++token) {
    for (int first = 0; first < length; first += mxfp8::kBlock) {
      RoundToMxfp8(data + token * token_stride + first * stride,
                   std::min(mxfp8::kBlock, length - first), stride);
    }
  }
}

// In an order that depends on nothing but the length.
float Dot(const float* a, const float* b, int length) {
  constexpr int kChains = 8;
  std::array<double, kChains> sums = {};
  int i = 0;
  for (; i + kChains <= length; i += kChains) {
    for (int j = 0; j < kChains; ++j) sums[j] += double{a[i + j]} * b[i + j];
  }
  for (; i < length; ++i) sums[0] += double{a[i]} * b[i];
  return static_cast<float>(std::accumulate(sums.begin(), sums.end(), 0.0));
}

// One side's tokens, with their vectors as rows of f32 matrices.
struct Tokens {
  std::array<Token, kTile> token;
  int count = 0;
  float* qk = nullptr;
  float* ov = nullptr;
};

// What every pass does with a pair of tiles.
template <typename TaskType>
class ScoreWorker {
 protected:
  ScoreWorker(const VariantParams& p, Pass pass, const TaskType& task, float* scratch)
      : p_(p), pass_(pass), task_(task) {
    const auto take = [&](int width) { return std::exchange(scratch, scratch + kTile * width); };
    for (Tokens* side : {&own_, &other_}) {
      side->qk = take(p.base.head_dim);
      side->ov = take(p.base.value_dim);
    }
    terms_ = take(kTile);
    dp_ = take(kTile);
    accum_ = scratch;
  }

  void Load(Tokens& tokens, bool keys, const Visibility& seen, Range range) const {
    const auto [dim, value_dim] = std::pair(p_.base.head_dim, p_.base.value_dim);
    const Side side = SideOf(p_, keys);
    const bool needs_ov = NeedsDp(p_, pass_) || (&tokens == &other_ && SumsValues(pass_));
    tokens.count = static_cast<int>(range.size());
    for (int i = 0; i < tokens.count; ++i) {
      const Token token = keys ? task_.KeyToken(seen, range, i) : task_.QueryToken(seen, range, i);
      tokens.token[i] = token;
      ToFloats(side.qk, p_.base.dtype, token.qk, dim, tokens.qk + i * dim);
      if (!needs_ov) continue;
      ToFloats(side.ov, p_.base.dtype, token.ov, value_dim, tokens.ov + i * value_dim);
    }
    if (!p_.mxfp8) return;
    RoundBlocks(tokens.qk, tokens.count, dim, dim, 1);
    if (needs_ov) RoundBlocks(tokens.ov, value_dim, 1, tokens.count, value_dim);
  }

  void MultiplySides(const float* own, const float* other, int depth, float* out) const {
    Multiply({.m = own_.count,
              .n = other_.count,
              .k = depth,
              .a = {own, depth},
              .b = {other, depth, true},
              .out = out,
              .out_stride = kTile});
  }

  // Leaves each loaded pair's ScoreTerm in terms_.
  void ComputeTerms(const Visibility& seen) {
    const bool needs_dp = NeedsDp(p_, pass_);
    const auto [dim, value_dim] = std::pair(p_.base.head_dim, p_.base.value_dim);
    const float large_score = LargestSafeScore(p_.base.dtype) / 2;
    MultiplySides(own_.qk, other_.qk, dim, terms_);
    if (needs_dp) MultiplySides(own_.ov, other_.ov, value_dim, dp_);
    for (int i = 0; i < own_.count; ++i) {
      float* terms = terms_ + i * kTile;
      float* dp = needs_dp ? dp_ + i * kTile : nullptr;
      for (int j = 0; j < other_.count; ++j) {
        const Token& query = task_.owns_keys() ? other_.token[j] : own_.token[i];
        const Token& key = task_.owns_keys() ? own_.token[i] : other_.token[j];
        // OpenBLAS may round a product differently in each pass, which a large score cannot bear.
        if (query.statistic != kAbsent && std::abs(terms[j] * p_.base.scale) > large_score) {
          terms[j] = Dot(own_.qk + i * dim, other_.qk + j * dim, dim);
          if (needs_dp) {
            dp[j] = Dot(own_.ov + i * value_dim, other_.ov + j * value_dim, value_dim);
          }
        }
        terms[j] =
            ScoreTerm<HostElements>(p_, pass_, seen, query, key, terms[j], needs_dp ? dp[j] : 0);
      }
    }
  }

  const VariantParams& p_;
  Pass pass_;
  TaskType task_;
  Tokens own_;
  Tokens other_;
  float* terms_;
  float* dp_;
  float* accum_;
};

class Worker : ScoreWorker<Task> {
 public:
  Worker(const VariantParams& p, const Tasks& tasks, int64_t index, float* scratch)
      : ScoreWorker(p, tasks.pass, Task(p, tasks, index), scratch), channels_(tasks.channels) {}

  void Run(void* result) {
    const auto writes = [&](int i) { return task_.Writes(i); };
    if (std::ranges::none_of(std::views::iota(0, task_.tokens()), writes)) return;
    std::fill_n(accum_, task_.tokens() * channels_, 0.0F);
    int64_t loaded = kAbsent;  // The sequence for which the task's own tokens were loaded.
    task_.ForEachTile([&](const Visibility& seen, Range rows, Range keys) {
      const bool by_keys = task_.owns_keys();
      if (std::exchange(loaded, seen.sequence.index) != seen.sequence.index) {
        Load(own_, by_keys, seen, by_keys ? keys : rows);
      }
      Load(other_, !by_keys, seen, by_keys ? rows : keys);
      ComputeTerms(seen);
      pass_ == Pass::kStatistics ? AddToSoftmax() : AddVectors();
    });
    for (int i = 0; i < task_.tokens(); ++i) {
      if (!writes(i)) continue;
      if (pass_ == Pass::kStatistics) {
        softmax_[i].Store(p_, task_.ResultOffset(i));
      } else {
        FromFloats(accum_ + i * channels_, channels_, result, p_.base.dtype, task_.ResultOffset(i));
      }
    }
  }

 private:
  void AddToSoftmax() {
    for (int i = 0; i < own_.count; ++i) {
      softmax_[i].Add(terms_ + i * kTile, p_.backward ? dp_ + i * kTile : nullptr, other_.count, 1);
    }
  }

  void AddVectors() {
    if (p_.mxfp8) RoundBlocks(terms_, own_.count, kTile, other_.count, 1);
    Multiply({.m = own_.count,
              .n = channels_,
              .k = other_.count,
              .a = {terms_, kTile},
              .b = {SumsValues(pass_) ? other_.ov : other_.qk, channels_},
              .out = accum_,
              .out_stride = channels_,
              .accumulate = true});
  }

  int channels_;
  std::array<OnlineSoftmax, kTile> softmax_;
};

class MaskWorker : ScoreWorker<MaskTask> {
 public:
  MaskWorker(const VariantParams& p, const MaskTasks& tasks, int64_t index, float* scratch)
      : ScoreWorker(p, Pass::kMaskGradient, MaskTask(p, tasks, index), scratch) {}

  void Run(void* d_mask) {
    std::fill_n(accum_, kTile * kTile, 0.0F);
    task_.ForEachTile([&](const Visibility& seen, Range rows, Range keys) {
      Load(own_, /*keys=*/false, seen, rows);
      Load(other_, /*keys=*/true, seen, keys);
      ComputeTerms(seen);
      for (int i = 0; i < own_.count; ++i) {
        for (int j = 0; j < other_.count; ++j) accum_[i * kTile + j] += terms_[i * kTile + j];
      }
    });
    task_.Store<HostElements>(d_mask, {}, [&](int i, int j) { return accum_[i * kTile + j]; });
  }
};

// The statistics that the given lse and out imply.
void TakeGivenStatistics(const VariantParams& p, int64_t queries) {
  ParallelRanges(queries, 256, [&](int64_t begin, int64_t end) {
    std::array<float, kMaxHeadDim> left;
    std::array<float, kMaxHeadDim> right;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t offset = OutOffsetOf(p.base, i);
      ToFloats(p.given_out, p.base.dtype, offset, p.base.value_dim, left.data());
      ToFloats(p.d_out, p.base.dtype, offset, p.base.value_dim, right.data());
      p.statistics[i] = {p.given_lse[i], 1, Dot(left.data(), right.data(), p.base.value_dim)};
    }
  });
}

// The workers' scratch memory follows the statistics in the workspace.
int64_t ScratchOffset(const VariantParams& p) {
  constexpr int64_t kCacheLine = 64;
  return RoundUp(CountStatistics(p) * int64_t{sizeof(RowStatistics)}, kCacheLine);
}

void Run(const Variant& variant, const LaunchArgs& args) {
  VariantParams p = variant.Bind(args);
  p.statistics = args.workspace_at<RowStatistics>(0);
  const Results results = variant.ResultsOf(args);
  CheckIndices(p.base, {}, *args.error);
  CheckTargets(p, {}, *args.error);
  if (args.error->code != 0) return;
  FillPadding(p.base, results, {});
  if (variant.has_given_out()) TakeGivenStatistics(p, CountStatistics(p));
  auto* const scratch = args.workspace_at<float>(ScratchOffset(variant.params));
  for (const Pass pass : PassesOf(p)) {
    const Tasks tasks(p, pass, kTile, kMaxHeadDim);
    ParallelFor(tasks.Count(p), [&](int64_t index, int worker) {
      Worker(p, tasks, index, scratch + worker * ScratchFloats(p.base))
          .Run(ResultOf(pass, results));
    });
  }
  const MaskTasks mask(variant, kTile);
  ParallelFor(mask.Count(), [&](int64_t index, int worker) {
    MaskWorker(p, mask, index, scratch + worker * ScratchFloats(p.base)).Run(args.outputs[kDMask]);
  });
}

}  // namespace

Result<Plan> PlanOnCpu(const Variant& variant, const DeviceInfo& device, const PlanOptions&) {
  const Params& p = variant.params.base;
  // With few rows to a tile, converting the keys takes longer than the products.
  const auto rows = static_cast<double>(Clamp(p.max_queries, 1, 32));
  return Plan{
      .workspace_bytes =
          ScratchOffset(variant.params) + ThreadCount() * ScratchFloats(p) * int64_t{sizeof(float)},
      .estimated_seconds = EstimateSeconds(WorstCaseCost(variant, kMaxHeadDim, device.processors),
                                           device, 0.12 * rows / 32),
      .launch = OnCpuStream([variant](const LaunchArgs& args) { Run(variant, args); }),
  };
}

}  // namespace kernelserve::attention::tile_loop
