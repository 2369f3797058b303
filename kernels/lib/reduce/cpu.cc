// The inner loops of the CPU's reductions.
#include "kernels/lib/reduce/cpu.h"

#include "kernels/lib/cpu/vector_math.h"

namespace kernelserve::reduction {
namespace {

using Totals = std::array<double, kColumns>;

// Combines term(value, column) down each column.
template <typename Op, typename Term>
void FoldColumns(const ColumnBlock& block, Totals& totals, const Term& term) {
  const auto [values, height, width] = block;
  if (width > 1) {
    totals.fill(Op::kIdentity);
    for (int64_t i = 0; i < height; ++i) {
      for (int64_t j = 0; j < width; ++j) {
        totals[j] = Op::Combine(totals[j], double{term(values[i * width + j], j)});
      }
    }
    return;
  }
  // A lone column is dealt out to lanes, whose number and order are the same on every CPU.
  constexpr int64_t kLanes = 32;
  std::array<double, kLanes> lanes;  // NOLINT(*-member-init): filled next.
  lanes.fill(Op::kIdentity);
  const auto deal = [&](const float* from, int64_t count) {
#pragma GCC unroll 1
    for (int64_t j = 0; j < count; ++j) lanes[j] = Op::Combine(lanes[j], double{term(from[j], 0)});
  };
  const int64_t whole = height / kLanes * kLanes;
  for (int64_t i = 0; i < whole; i += kLanes) deal(values + i, kLanes);
  deal(values + whole, height - whole);
  for (int64_t half = kLanes / 2; half > 0; half /= 2) {
    for (int64_t j = 0; j < half; ++j) lanes[j] = Op::Combine(lanes[j], lanes[j + half]);
  }
  totals[0] = lanes[0];
}

// The totals of Scalar<Op>.
template <typename Op>
void FoldColumns(const ColumnBlock& block, Totals& totals) {
  FoldColumns<Op>(block, totals, [](double x, int64_t /*column*/) { return Op::Term(x); });
}

template <typename Op>
void MergeScalars(const ColumnBlock& block, Scalar<Op, double>* states) {
  Totals totals;
  FoldColumns<Op>(block, totals);
  for (int64_t j = 0; j < block.width; ++j) states[j].Merge({totals[j]});
}

template <typename Formula>
void ApplyToRun(const CoefficientArrays arrays, const RowRun run, float* __restrict values) {
  if (run.contiguous) {
    const Coefficients of_row = arrays[run.first_result];
    for (int64_t i = 0; i < run.count; ++i) values[i] = Formula::Of(values[i], of_row);
    return;
  }
  for (int64_t i = 0; i < run.count; ++i) {
    values[i] = Formula::Of(values[i], arrays[run.first_result + i]);
  }
}

}  // namespace

KS_WIDE void MergeColumns(const ColumnBlock& block, Scalar<Sum, double>* states) {
  MergeScalars(block, states);
}

KS_WIDE void MergeColumns(const ColumnBlock& block, Scalar<SumOfSquares, double>* states) {
  MergeScalars(block, states);
}

KS_WIDE void MergeColumns(const ColumnBlock& block, Scalar<Max, double>* states) {
  MergeScalars(block, states);
}

KS_WIDE void MergeColumns(const ColumnBlock& block, WelfordOf<double>* states) {
  const auto count = static_cast<double>(block.height);
  Totals means;
  Totals m2;
  FoldColumns<Sum>(block, means);
  for (int64_t j = 0; j < block.width; ++j) means[j] /= count;
  FoldColumns<Sum>(block, m2, [&](double x, int64_t j) { return (x - means[j]) * (x - means[j]); });
  for (int64_t j = 0; j < block.width; ++j) states[j].Merge({means[j], m2[j], count});
}

KS_WIDE void MergeColumns(const ColumnBlock& block, OnlineSoftmaxOf<double>* states) {
  Totals maxima;
  Totals sums;
  std::array<float, kColumns> shifts;  // NOLINT(*-member-init): filled before its use.
  FoldColumns<Max>(block, maxima);
  for (int64_t j = 0; j < block.width; ++j) shifts[j] = static_cast<float>(ExpShift(maxima[j]));
  FoldColumns<Sum>(block, sums, [&](float x, int64_t j) { return expf(x - shifts[j]); });
  for (int64_t j = 0; j < block.width; ++j) states[j].Merge({maxima[j], sums[j]});
}

KS_WIDE void ApplyFormula(Affine /*formula*/, const CoefficientArrays& arrays, const RowRun& run,
                          float* values) {
  ApplyToRun<Affine>(arrays, run, values);
}

KS_WIDE void ApplyFormula(Probability /*formula*/, const CoefficientArrays& arrays,
                          const RowRun& run, float* values) {
  ApplyToRun<Probability>(arrays, run, values);
}

}  // namespace kernelserve::reduction
