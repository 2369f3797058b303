#include "kernels/harness/accuracy.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iomanip>
#include <limits>
#include <mutex>

#include "kernels/backends/cpu/parallel.h"
#include "kernels/harness/sampling.h"

namespace kernelserve {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The gap between neighbouring values of a floating dtype, around `magnitude`.
double RoundingStep(DType dtype, double magnitude) {
  const int least_exponent = dtype == DType::kF16 ? -14 : -126;
  int fraction_bits = 23;
  if (dtype != DType::kF32) fraction_bits = dtype == DType::kF16 ? 10 : 7;
  const int exponent = magnitude > 0 ? std::ilogb(magnitude) : least_exponent;
  return std::ldexp(1.0, std::max(exponent, least_exponent) - fraction_bits);
}

// Twice the plain computation's largest error, plus one rounding step of the output.
double CommonRuleBound(DType dtype, const std::vector<double>& exact,
                       const std::vector<double>& plain) {
  double largest = 0;
  double plain_error = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    if (!std::isfinite(RoundTo(dtype, exact[i]))) continue;
    largest = std::max(largest, std::fabs(exact[i]));
    const double error = std::fabs(RoundTo(dtype, plain[i]) - exact[i]);
    if (std::isfinite(error)) plain_error = std::max(plain_error, error);
  }
  return 2 * plain_error + RoundingStep(dtype, largest);
}

std::vector<int64_t> ChooseRows(const OpSuite& suite, const Problem& problem,
                                const TensorSpec& spec, int64_t sampled_rows) {
  if (sampled_rows == kAllRows || spec.elements() == 0) return SampleRows(spec, kMaxElements);
  return suite.sample_rows ? suite.sample_rows(problem, sampled_rows)
                           : SampleRows(spec, sampled_rows);
}

Result<std::vector<double>> RunReference(const OpSuite& suite, const HostCall& call,
                                         const Expected& expected, Arithmetic arithmetic) {
  std::vector<double> values =
      suite.reference({call.problem, call.inputs, arithmetic, expected.result.name, expected.rows});
  const int64_t wanted = std::ssize(expected.rows) * RowLength(expected.result.spec);
  if (std::ssize(values) == wanted) return values;
  return Internal("the reference gave ", values.size(), " values of '", expected.result.name,
                  "'; expected ", wanted);
}

Status FillExpected(const OpSuite& suite, const HostCall& call, Expected& expected) {
  KS_ASSIGN_OR_RETURN(expected.values, RunReference(suite, call, expected, Arithmetic::kExact));
  const DType dtype = expected.result.spec.dtype;
  if (!IsFloat(dtype)) {
    for (double& value : expected.values) value = RoundTo(dtype, value);
    return {};
  }
  if (const auto own = suite.tolerance ? suite.tolerance(call.problem) : std::nullopt) {
    expected.tolerance = *own;
    return {};
  }
  KS_ASSIGN_OR_RETURN(const auto plain, RunReference(suite, call, expected, Arithmetic::kPlain));
  expected.tolerance.absolute = CommonRuleBound(dtype, expected.values, plain);
  return {};
}

double Allowed(const Tolerance& tolerance, double want) {
  return tolerance.absolute + (std::isfinite(want) ? tolerance.relative * std::fabs(want) : 0);
}

// The error as a share of what is allowed: above 1 is bad.
double Share(double got, double want, const Expected& expected) {
  if (got == want || (std::isnan(got) && std::isnan(want))) return 0;
  if (std::isnan(got) || !std::isfinite(want)) return kInfinity;
  const double allowed = Allowed(expected.tolerance, want);
  if (std::isinf(got)) {
    // Right where a value within the tolerance overflows the output's dtype.
    const double farthest = want + std::copysign(allowed, got);
    return RoundTo(expected.result.spec.dtype, farthest) == got ? 0 : kInfinity;
  }
  return allowed > 0 ? std::fabs(got - want) / allowed : kInfinity;
}

struct ErrorStats {
  int64_t bad = 0;
  int64_t first_bad = std::numeric_limits<int64_t>::max();
  int64_t last_bad = 0;
  int64_t worst = 0;
  double worst_share = 0;

  void Merge(const ErrorStats& other) {
    bad += other.bad;
    first_bad = std::min(first_bad, other.first_bad);
    last_bad = std::max(last_bad, other.last_bad);
    if (other.worst_share > worst_share ||
        (other.worst_share == worst_share && other.worst < worst)) {
      worst = other.worst;
      worst_share = other.worst_share;
    }
  }

  void Add(int64_t index, double share) {
    Merge(share > 1 ? ErrorStats{1, index, index, index, share}
                    : ErrorStats{.worst = index, .worst_share = share});
  }
};

std::string Describe(const Expected& expected, const void* rows, const ErrorStats& stats) {
  const TensorSpec& spec = expected.result.spec;
  const int64_t length = RowLength(spec);
  const auto name = [&](int64_t i) {
    return ElementName(expected.result, expected.rows[i / length] * length + i % length);
  };
  const double want = expected.values[stats.worst];
  return StrCat(name(stats.worst), " is ", std::setprecision(9),
                LoadElement(rows, spec.dtype, stats.worst), ", expected ", want, " within ",
                std::setprecision(3), Allowed(expected.tolerance, want), " (", stats.bad, " of ",
                expected.values.size(), " checked elements are bad, from ", name(stats.first_bad),
                " to ", name(stats.last_bad), ")");
}

HostTensor GatherRows(const TensorView& whole, const std::vector<int64_t>& rows) {
  const int64_t length = RowLength(whole.spec);
  const int64_t row_bytes = length * SizeOf(whole.spec.dtype);
  HostTensor gathered({whole.spec.dtype, {std::ssize(rows), length}});
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    std::memcpy(gathered.data() + i * row_bytes,
                static_cast<const std::byte*>(whole.data) + rows[i] * row_bytes, row_bytes);
  }
  return gathered;
}

}  // namespace

Result<std::vector<Expected>> ComputeExpected(const OpSuite& suite, const HostCall& call,
                                              int64_t sampled_rows) {
  std::vector<Expected> all;
  for (const ResultDef& result : ResultsOf(call.problem)) {
    all.push_back(
        {.result = result, .rows = ChooseRows(suite, call.problem, result.spec, sampled_rows)});
    if (!all.back().rows.empty()) KS_RETURN_IF_ERROR(FillExpected(suite, call, all.back()));
  }
  return all;
}

Verdict Judge(const Expected& expected, const void* rows) {
  const DType dtype = expected.result.spec.dtype;
  std::mutex mutex;
  ErrorStats total;
  ParallelRanges(std::ssize(expected.values), 1 << 16, [&](int64_t begin, int64_t end) {
    ErrorStats stats;
    for (int64_t i = begin; i < end; ++i) {
      stats.Add(i, Share(LoadElement(rows, dtype, i), expected.values[i], expected));
    }
    const std::scoped_lock lock(mutex);
    total.Merge(stats);
  });
  return {total.bad == 0 ? "" : Describe(expected, rows, total), total.worst_share};
}

Status CheckResults(const HostCall& call, const NamedViews& results, int64_t sampled_rows) {
  const std::string& op = call.problem.op->name;
  KS_ASSIGN_OR_RETURN(const OpSuite* suite, FindSuite(op));
  KS_ASSIGN_OR_RETURN(const auto all, ComputeExpected(*suite, call, sampled_rows));
  for (const Expected& expected : all) {
    const ResultDef& def = expected.result;
    const auto found = results.find(def.name);
    if (found == results.end()) return Internal(op, ": result '", def.name, "' is missing");
    const TensorView& got = found->second;
    if (got.spec != def.spec) {
      return Internal(op, ": result '", def.name, "' is ", got.spec, "; expected ", def.spec);
    }
    const Verdict verdict = Judge(expected, GatherRows(got, expected.rows).data());
    if (!verdict.failure.empty()) return Internal(op, ": ", verdict.failure);
  }
  return {};
}

}  // namespace kernelserve
