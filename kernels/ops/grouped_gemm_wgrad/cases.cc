#include <numeric>

#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"
#include "kernels/ops/grouped_gemm_wgrad/op.h"

namespace kernelserve::wgrad {
namespace {

using enum DType;
using Sizes = std::vector<double>;

std::vector<double> Reference(const ReferenceRequest& request) {
  const TensorSpec& out = request.problem.output(0);
  const int64_t n = out.dim(1);
  const int64_t k = out.dim(2);
  std::vector<int64_t> starts = {0};
  for (int64_t expert = 0; expert < out.dim(0); ++expert) {
    starts.push_back(starts.back() + static_cast<int64_t>(request.Load(kSplitSizes, expert)));
  }
  const Rounding round(request);
  return ComputeElements(request, [&](int64_t index) {
    const int64_t expert = index / k / n;
    double sum = 0;
    for (int64_t row = starts[expert]; row < starts[expert + 1]; ++row) {
      sum = round.F32(sum + request.Load(kDOut, row * n + index / k % n) *
                                request.Load(kX, row * k + index % k));
    }
    return sum;
  });
}

std::vector<Case> Cases() {
  std::vector<Case> cases;
  const auto add = [&](const char* name, DType dtype, const Sizes& sizes, int64_t n, int64_t k,
                       int64_t rows = -1) -> Case& {
    if (rows < 0) rows = static_cast<int64_t>(std::accumulate(sizes.begin(), sizes.end(), 0.0));
    return AddCase(cases, name,
                   {{"x", {dtype, {rows, k}}},
                    {"d_out", {dtype, {rows, n}}},
                    {"split_sizes", {kI32, {std::ssize(sizes)}}, Values(sizes)}});
  };
  for (const DType dtype : {kF32, kF16, kBF16}) add("odd", dtype, {33, 5, 70}, 67, 45);
  add("several_tiles", kBF16, {3, 18}, 264, 136).inputs[kSplitSizes].spec.dtype = kI64;
  add("long_expert", kF16, {1100, 2}, 8, 24);
  add("one_column", kBF16, {9, 20}, 1, 24);
  add("one_channel", kBF16, {9, 20}, 24, 1);
  add("empty_experts", kBF16, {0, 5, 0, 0, 30, 0}, 40, 24);
  add("all_empty", kF32, {0, 0}, 40, 24);
  add("no_experts", kF32, {}, 40, 24);
  add("no_columns", kF32, {3, 4}, 0, 24);
  add("no_depth", kF32, {3, 4}, 40, 0);
  add("to_f32", kBF16, {20, 0, 31}, 40, 24).attrs = {{"out_dtype", "f32"}};
  add("nan_neighbour", kBF16, {5, 9, 6}, 24, 40).inputs[kX].fill =
      Except(Integers(1, -3, 3), {{5 * 40, kNaN}, {13 * 40 + 1, kInf}});
  // x and d_out have more rows than the experts take, and those hold NaN.
  const auto pad = [](Case& test, int64_t used_rows) {
    if (test.inputs[kX].spec.dtype != kF32) test.must_run = {"grouped_gemm_wgrad.sm90"};
    for (const Input input : {kX, kDOut}) {
      CaseInput& padded = test.inputs[input];
      padded.fill = NaNFrom(used_rows * padded.spec.dim(1), Random({.seed = input}));
    }
  };
  for (const DType dtype : {kF32, kF16, kBF16}) {
    pad(add("padding", dtype, {33, 0, 70, 0}, 136, 72, 200), 103);
  }
  pad(add("padding_odd", kBF16, {20, 5}, 67, 45, 26), 25);
  pad(add("padding_only", kBF16, {0, 0}, 40, 24, 37), 0);

  add("negative_size", kBF16, {20, -4, 16}, 40, 24).error = "holds -4 at position 1";
  add("wrong_sum", kBF16, {32, 32}, 40, 24, 32).error = "sums to 64; expected at most 32";
  add("sizes_without_rows", kBF16, {0, 1}, 40, 24, 0).error = "holds 1 at position 1";
  Case& mismatch = add("other_rows", kBF16, {4}, 8, 8);
  mismatch.inputs[kDOut].spec.shape[0] = 5;
  mismatch.error = "expected shape [T,N] = [4,8]";

  add("waves", kBF16, {3001, 0, 1, 127, 129, 2048}, 1032, 776).tier = Tier::kMedium;
  add("many_experts", kF32, Sizes(66000, 2), 9, 5).tier = Tier::kMedium;
  Case& repeated = add("repeats", kF16, Sizes(40, 17), 520, 264);
  repeated.tier = Tier::kMedium;
  repeated.repeats = 500;
  add("vast_out", kBF16, Sizes(520, 2), 2048, 2048).tier = Tier::kLarge;
  add("vast_x", kF16, Sizes(1050, 1000), 8, 2056).tier = Tier::kLarge;
  return cases;
}

const bool kRegistered =
    RegisterSuite({.op = "grouped_gemm_wgrad", .cases = Cases, .reference = Reference});

}  // namespace
}  // namespace kernelserve::wgrad
