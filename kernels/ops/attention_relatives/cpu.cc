// The sweeps on the CPU: a task converts its tiles to f32, and OpenBLAS multiplies them.
#include <algorithm>
#include <array>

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
    if (task_.idle()) return;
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
    MultiplySides(own_.scored, other_.scored, p_.base.head_dim, terms_);
    if (paired) MultiplySides(own_.paired, other_.paired, p_.base.value_dim, paired_);
    for (int i = 0; i < own_.count; ++i) {
      float* terms = terms_ + i * kTile;
      const float* products = paired ? paired_ + i * kTile : nullptr;
      for (int j = 0; j < other_.count; ++j) {
        const Line& query = task_.owns_keys() ? other_.line[j] : own_.line[i];
        const Line& key = task_.owns_keys() ? own_.line[i] : other_.line[j];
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

void ComputeDelta(const Params& p, const void* out, int64_t queries) {
  ParallelRanges(queries, 256, [&](int64_t begin, int64_t end) {
    std::array<float, attention::kMaxHeadDim> left;
    std::array<float, attention::kMaxHeadDim> right;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t offset = OutOffsetOf(p.base, i);
      ToFloats(out, p.base.dtype, offset, p.base.value_dim, left.data());
      ToFloats(p.d_out, p.base.dtype, offset, p.base.value_dim, right.data());
      double sum = 0;
      for (int c = 0; c < p.base.value_dim; ++c) sum += double{left[c]} * right[c];
      p.delta[i] = static_cast<float>(sum);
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
  if (schedule.has_given_out()) ComputeDelta(p, schedule.GivenOut(args), schedule.queries());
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
