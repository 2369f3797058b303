// The sweeps on the CPU: a task converts its tiles to f32, and OpenBLAS multiplies them.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <ranges>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/core/registry.h"
#include "kernels/lib/cpu/blas.h"
#include "kernels/lib/cpu/host_elements.h"
#include "kernels/ops/attention/mxfp8.h"
#include "kernels/ops/attention_relatives/pair.h"

namespace kernelserve::relatives {
namespace {

constexpr int kTile = 128;
static_assert(kTile % mxfp8::kBlock == 0);

int64_t ScratchFloats(const attention::Params& p) {
  return int64_t{kTile} *
         (2 * (p.head_dim + p.value_dim) + std::max(p.head_dim, p.value_dim) + 2 * kTile);
}

// Rounds blocks of 32 along one axis of a matrix.
void RoundBlocks(float* data, int lines, int line_stride, int length, int stride) {
  for (int line = 0; line < lines; ++line) {
    for (int first = 0; first < length; first += mxfp8::kBlock) {
      RoundToMxfp8(data + line * line_stride + first * stride,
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

// One side's lines, with their vectors as rows of f32 matrices.
struct Lines {
  std::array<Line, kTile> line;
  int count = 0;
  float* scored = nullptr;
  float* paired = nullptr;
};

class Worker {
 public:
  Worker(const Params& p, const Tasks& tasks, int64_t index, float* scratch)
      : p_(p), sweep_(tasks.sweep), channels_(tasks.channels), task_(p, tasks, index) {
    const auto take = [&](int width) { return std::exchange(scratch, scratch + kTile * width); };
    for (Lines* side : {&own_, &other_}) {
      side->scored = take(p.base.head_dim);
      side->paired = take(p.base.value_dim);
    }
    terms_ = take(kTile);
    paired_ = take(kTile);
    sums_ = scratch;
  }

  void Run(void* result) {
    const auto writes = [&](int i) { return task_.Writes(i); };
    if (std::ranges::none_of(std::views::iota(0, task_.lines()), writes)) return;
    std::fill_n(sums_, task_.lines() * channels_, 0.0F);
    int64_t loaded = kAbsent;  // The sequence for which the task's own lines were loaded.
    task_.ForEachTile([&](const Visibility& seen, Range rows, Range keys) {
      const bool by_keys = task_.owns_keys();
      if (std::exchange(loaded, seen.sequence.index) != seen.sequence.index) {
        Load(own_, by_keys, seen, by_keys ? keys : rows);
      }
      Load(other_, !by_keys, seen, by_keys ? rows : keys);
      AddTile(seen);
    });
    for (int i = 0; i < task_.lines(); ++i) {
      if (!writes(i)) continue;
      if (sweep_ == Sweep::kStatistics) {
        softmax_[i].Store(p_, task_.ResultOffset(i));
      } else {
        FromFloats(sums_ + i * channels_, channels_, result, p_.base.dtype, task_.ResultOffset(i));
      }
    }
  }

 private:
  void Load(Lines& lines, bool keys, const Visibility& seen, Range range) const {
    const auto [dim, value_dim] = std::pair(p_.base.head_dim, p_.base.value_dim);
    const Side side = SideOf(p_, keys);
    const bool paired = NeedsPairedProduct(p_, sweep_) || (&lines == &other_ && SumsValues(sweep_));
    lines.count = static_cast<int>(range.size());
    for (int i = 0; i < lines.count; ++i) {
      const Line line = keys ? task_.KeyLine(seen, range, i) : task_.QueryLine(seen, range, i);
      lines.line[i] = line;
      ToFloats(side.scored, p_.base.dtype, line.scored, dim, lines.scored + i * dim);
      if (!paired) continue;
      ToFloats(side.paired, p_.base.dtype, line.paired, value_dim, lines.paired + i * value_dim);
    }
    if (!p_.mxfp8) return;
    RoundBlocks(lines.scored, lines.count, dim, dim, 1);
    if (paired) RoundBlocks(lines.paired, value_dim, 1, lines.count, value_dim);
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

  void AddTile(const Visibility& seen) {
    const bool paired = NeedsPairedProduct(p_, sweep_);
    const auto [dim, value_dim] = std::pair(p_.base.head_dim, p_.base.value_dim);
    const float large_score = LargestSafeScore(p_.base.dtype) / 2;
    MultiplySides(own_.scored, other_.scored, dim, terms_);
    if (paired) MultiplySides(own_.paired, other_.paired, value_dim, paired_);
    for (int i = 0; i < own_.count; ++i) {
      float* terms = terms_ + i * kTile;
      float* products = paired ? paired_ + i * kTile : nullptr;
      for (int j = 0; j < other_.count; ++j) {
        const Line& query = task_.owns_keys() ? other_.line[j] : own_.line[i];
        const Line& key = task_.owns_keys() ? own_.line[i] : other_.line[j];
        // OpenBLAS may round a product differently in each sweep, which a large score cannot bear.
        if (query.statistic != kAbsent && std::abs(terms[j] * p_.base.scale) > large_score) {
          terms[j] = Dot(own_.scored + i * dim, other_.scored + j * dim, dim);
          if (paired) {
            products[j] =
                Dot(own_.paired + i * value_dim, other_.paired + j * value_dim, value_dim);
          }
        }
        terms[j] = PairTerm<HostElements>(p_, sweep_, seen, query, key, terms[j],
                                          paired ? products[j] : 0);
      }
      if (sweep_ == Sweep::kStatistics) softmax_[i].Add(terms, products, other_.count, 1);
    }
    if (sweep_ == Sweep::kStatistics) return;
    if (p_.mxfp8) RoundBlocks(terms_, own_.count, kTile, other_.count, 1);
    Multiply({.m = own_.count,
              .n = channels_,
              .k = other_.count,
              .a = {terms_, kTile},
              .b = {SumsValues(sweep_) ? other_.paired : other_.scored, channels_},
              .out = sums_,
              .out_stride = channels_,
              .accumulate = true});
  }

  const Params& p_;
  Sweep sweep_;
  int channels_;
  Task task_;
  Lines own_;
  Lines other_;
  float* terms_;
  float* paired_;
  float* sums_;
  std::array<RunningSoftmax, kTile> softmax_;
};

// The statistics that the given lse and out imply.
void TakeGivenStatistics(const Params& p, int64_t queries) {
  ParallelRanges(queries, 256, [&](int64_t begin, int64_t end) {
    std::array<float, attention::kMaxHeadDim> left;
    std::array<float, attention::kMaxHeadDim> right;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t offset = OutOffsetOf(p.base, i);
      ToFloats(p.given_out, p.base.dtype, offset, p.base.value_dim, left.data());
      ToFloats(p.d_out, p.base.dtype, offset, p.base.value_dim, right.data());
      p.statistics[i] = {p.given_lse[i], 1, Dot(left.data(), right.data(), p.base.value_dim)};
    }
  });
}

void Run(const Schedule& schedule, const LaunchArgs& args) {
  const Params p = schedule.Bind(args);
  const auto report = [&](uint32_t code, int64_t position, int64_t value) {
    ReportError(args.error, code, position, value);
  };
  CheckIndices(p.base, {}, report);
  CheckTargets(p, {}, report);
  if (args.error->code != 0) return;
  FillPadding(p.base, schedule.ResultsOf(args), {});
  if (schedule.has_given_out()) TakeGivenStatistics(p, schedule.queries());
  auto* const scratch = args.workspace_at<float>(schedule.workspace_bytes());
  for (const Sweep sweep : schedule.sweeps()) {
    const Tasks tasks(p, sweep, kTile, attention::kMaxHeadDim);
    ParallelFor(tasks.Count(p), [&](int64_t index, int worker) {
      Worker(p, tasks, index, scratch + worker * ScratchFloats(p.base))
          .Run(schedule.ResultOf(sweep, args));
    });
  }
}

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& /*options*/) {
  const Schedule schedule(problem);
  const attention::Params& p = schedule.params().base;
  // With few rows to a tile, converting the keys takes longer than the products.
  const auto rows = static_cast<double>(Clamp(p.max_queries, 1, 32));
  return Plan{
      .workspace_bytes =
          schedule.workspace_bytes() + ThreadCount() * ScratchFloats(p) * int64_t{sizeof(float)},
      .estimated_seconds =
          EstimateSeconds(schedule.WorstCaseCost(attention::kMaxHeadDim), device, 0.12 * rows / 32),
      .launch = OnCpuStream([schedule](const LaunchArgs& args) { Run(schedule, args); }),
  };
}

const bool kRegistered = std::ranges::all_of(kOperators, [](const std::string& op) {
  return RegisterKernel({.op = op,
                         .name = op + ".cpu",
                         .doc = "Threaded sweeps over tiles, with OpenBLAS products in f32.",
                         .plan = PlanCpu});
});

}  // namespace
}  // namespace kernelserve::relatives

namespace kernelserve::attention {

Result<Plan> PlanMxfp8OnCpu(const Problem& problem, const DeviceInfo& device) {
  return relatives::PlanCpu(problem, device, {});
}

}  // namespace kernelserve::attention
