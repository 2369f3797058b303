// The jobs on the CPU. Sums are taken in float64, in pieces that do not depend on the threads.
#include <algorithm>
#include <array>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/core/registry.h"
#include "kernels/lib/cpu/host_elements.h"
#include "kernels/ops/reduction/statistic.h"

namespace kernelserve::reduction {
namespace {

using Total = PartialOf<double>;

constexpr int64_t kRun = 2048;
// Lines that are not dense are gathered side by side, this many at a time.
constexpr int64_t kColumns = 64;
constexpr int64_t kGrain = 1 << 16;  // The elements of a task.
using Run = std::array<float, kRun>;

int64_t Columns(const Job& job) { return std::clamp<int64_t>(job.view.inner, 1, kColumns); }
int64_t PieceLength(const Job& job) { return kGrain / Columns(job); }
int64_t Pieces(const Job& job) {
  return job.gathers() ? std::max<int64_t>(CeilDiv(job.view.length, PieceLength(job)), 1) : 0;
}
int64_t PartialsPerGroup(const Job& job) { return job.lines_per_group() * Pieces(job); }

void LoadRun(const Job& job, int64_t first, int64_t count, float* values) {
  ToFloats(job.x.data, job.x.dtype, first, count, values);
  if (!job.subtracted.present()) return;
  Run other;
  ToFloats(job.subtracted.data, job.subtracted.dtype, first, count, other.data());
  for (int64_t i = 0; i < count; ++i) values[i] -= other[i];
}

Total Summarize(Statistic statistic, const float* values, int64_t count, int64_t stride) {
  const auto fold = [&](double start, auto step) {
    for (int64_t i = 0; i < count; ++i) start = step(start, double{values[i * stride]});
    return start;
  };
  Total total = {0, 0, static_cast<double>(count)};
  double& center = total.center;
  if (TakesMax(statistic)) {
    center = fold(kLowest, [](double max, double x) { return Larger(max, x); });
  } else if (statistic == Statistic::kSquares) {
    center = fold(0, [](double sum, double x) { return sum + x * x; });
  } else {
    center = fold(0, [](double sum, double x) { return sum + x; });
  }
  if (statistic == Statistic::kMoments) {
    center /= total.count;
    total.spread = fold(0, [&](double sum, double x) { return sum + (x - center) * (x - center); });
  } else if (statistic == Statistic::kSoftmax) {
    total.spread = fold(0, [shift = ExpShift(center)](double sum, double x) {
      return sum + std::exp(static_cast<float>(x - shift));
    });
  }
  return total;
}

void PublishTotal(const Job& job, int64_t group, const Total& total) {
  Publish<HostElements>(job, group,
                        {static_cast<float>(total.center), static_cast<float>(total.spread),
                         static_cast<float>(total.count)});
}

// One piece of up to kColumns neighbouring lines.
void GatherPiece(const Job& job, int64_t task, Total* partials) {
  const auto [outer, length, inner] = job.view;
  const int64_t bands = CeilDiv(inner, kColumns);
  const int64_t column = task % bands * kColumns;
  const int64_t piece = task / bands % Pieces(job);
  const int64_t slab = task / bands / Pieces(job);
  const int64_t columns = std::min(kColumns, inner - column);
  const int64_t end = std::min(length, (piece + 1) * PieceLength(job));
  std::array<Total, kColumns> totals;
  std::fill_n(totals.begin(), columns, Total{Neutral(job.statistic), 0, 0});
  Run values;
  for (int64_t row = piece * PieceLength(job); row < end; row += kRun / columns) {
    const int64_t rows = std::min(kRun / columns, end - row);
    const int64_t first = (slab * length + row) * inner + column;
    if (columns == inner) LoadRun(job, first, rows * columns, values.data());
    for (int64_t i = 0; columns < inner && i < rows; ++i) {
      LoadRun(job, first + i * inner, columns, &values[i * columns]);
    }
    for (int64_t i = 0; i < columns; ++i) {
      totals[i] =
          Combine(job.statistic, totals[i], Summarize(job.statistic, &values[i], rows, columns));
    }
  }
  for (int64_t i = 0; i < columns; ++i) {
    const int64_t line = slab * inner + column + i;
    if (PartialsPerGroup(job) == 1) {
      PublishTotal(job, line, totals[i]);
    } else {
      partials[PartialIndex(job, line, Pieces(job), piece)] = totals[i];
    }
  }
}

void Gather(const Job& job, Total* partials) {
  const int64_t tasks = job.view.outer * Pieces(job) * CeilDiv(job.view.inner, kColumns);
  const int64_t task_elements = std::clamp<int64_t>(job.view.length * Columns(job), 16, kGrain);
  ParallelRanges(tasks, kGrain / task_elements, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) GatherPiece(job, task, partials);
  });
  const int64_t each = PartialsPerGroup(job);
  if (each == 1) return;
  ParallelRanges(job.groups, kRun / (each + 1) + 1, [&](int64_t begin, int64_t end) {
    for (int64_t group = begin; group < end; ++group) {
      Total total = {Neutral(job.statistic), 0, 0};
      for (int64_t i = 0; i < each; ++i)
        total = Combine(job.statistic, total, partials[group * each + i]);
      PublishTotal(job, group, total);
    }
  });
}

// Elements that are neighbours along the last axis of the view that is longer than 1.
void MapRun(const Job& job, int64_t first, int64_t count) {
  const auto [outer, length, inner] = job.view;
  const int64_t position = first / inner % length;
  const int64_t group = (first / inner / length * inner + first % inner) % job.groups;
  const int64_t group_step = inner == 1 ? 0 : 1;
  const float gain = 1 / Divisor(job);
  Run values;
  LoadRun(job, first, count, values.data());
  for (int64_t i = 0; i < count; ++i) {
    const int64_t its = group + i * group_step;
    Norm norm = {.scale = gain};
    if (job.shifts.present()) {
      norm = {job.shifts.floats()[its], job.scales.floats()[its], job.offsets.floats()[its]};
    }
    values[i] = Mapped(job.formula, values[i], norm);
    if (!job.target.present()) continue;
    values[i] = LossGradient(job, values[i], position + i * (1 - group_step),
                             LoadIndex(job.target.data, job.target.dtype, its), gain);
  }
  Run factors;
  if (job.weight.present() && !job.affine_by_group) {
    ToFloats(job.weight.data, job.weight.dtype, position, count, factors.data());
    for (int64_t i = 0; i < count; ++i) values[i] *= factors[i];
  }
  if (job.bias.present() && !job.affine_by_group) {
    ToFloats(job.bias.data, job.bias.dtype, position, count, factors.data());
    for (int64_t i = 0; i < count; ++i) values[i] += factors[i];
  }
  FromFloats(values.data(), count, job.mapped.data, job.mapped.dtype, first);
}

void RunJob(const Job& job, Total* partials, ErrorWord* error) {
  if (job.target.present() && job.gathers()) {
    const ErrorWord bad = job.classes.FindBad(job.target.data);
    if (bad.code != 0) ReportError(error, bad.code, bad.position, bad.value);
  }
  if (job.statistic != Statistic::kNone) Gather(job, partials);
  if (!job.mapped.present()) return;
  const int64_t width = job.view.inner == 1 ? job.view.length : job.view.inner;
  ParallelRanges(job.elements(), kGrain, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t count = std::min({kRun, end - begin, width - begin % width});
      MapRun(job, begin, count);
      begin += count;
    }
  });
}

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& /*options*/) {
  constexpr double kElementSeconds = 1e-8;  // For each job, on one thread.
  constexpr double kLineSeconds = 1e-7;
  Jobs plan = JobsOf(problem);
  int64_t partials = 0;
  double seconds = 0;
  for (const Job& job : plan.jobs) {
    if (PartialsPerGroup(job) > 1) partials = std::max(partials, job.lines() * Pieces(job));
    seconds += kElementSeconds * static_cast<double>(job.elements()) +
               kLineSeconds * static_cast<double>(job.lines() + job.groups);
  }
  const int64_t partials_at = plan.workspace.Add(partials * int64_t{sizeof(Total)});
  return Plan{
      .workspace_bytes = plan.workspace.bytes(),
      .estimated_seconds = EstimateSeconds(problem.cost, device, 1) + seconds / device.processors,
      .launch = OnCpuStream([jobs = plan.jobs, partials_at](const LaunchArgs& args) {
        for (const Job& job : jobs) {
          RunJob(Bind(job, args), args.workspace_at<Total>(partials_at), args.error);
        }
      }),
  };
}

const bool kRegistered = std::ranges::all_of(kOperators, [](const std::string& op) {
  return RegisterKernel(
      {.op = op, .name = op + ".cpu", .doc = "Threaded, with sums in float64.", .plan = PlanCpu});
});

}  // namespace
}  // namespace kernelserve::reduction
