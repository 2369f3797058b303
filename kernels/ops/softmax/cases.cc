#include "kernels/lib/reduce/testing/cases.h"

#include "kernels/lib/reduce/testing/reference.h"

namespace kernelserve::reduction::softmax {
namespace {

using enum DType;

std::vector<double> Reference(const ReferenceRequest& request) {
  const auto rows = ReferenceRows::AlongAxis(request);
  return rows.Map([&](int64_t row) { return rows.MaxAndSum(row); },
                  [&](int64_t i, auto max_and_sum) { return rows.Probability(i, max_and_sum); });
}

std::vector<Case> Cases() {
  CaseList cases("softmax", [](Case& test) { test.attrs.insert({"axis", 1}); });
  cases.AddShapes();
  cases.AddSpecialValues(/*infinities=*/true);
  cases.AddAxisOptions();
  cases.Add("large_values", kF32, {3, 50}).inputs[0].fill = Random({.scale = 30, .offset = 1e4});
  cases.Add("all_hidden", kF32, {2, 50}).inputs[0].fill = Constant(-kInf);
  cases.Add("split_rows_to_f32", kBF16, {2, 16'424}, {{"out_dtype", "f32"}});

  cases.AddHeldRows();
  cases.AddHeld("large_values", kBF16, {2, 16'392}).inputs[0].fill =
      Random({.scale = 30, .offset = 1e3});
  cases.AddHeld("all_hidden", kF16, {2, 16'389}).inputs[0].fill = Constant(-kInf);
  cases.AddHeld("columns", kBF16, {2, 301, 72});
  cases.AddHeld("narrow_columns", kF32, {2, 1100, 4});
  cases.AddHeld("column_waves", kBF16, {3, 260, 6008}, Tier::kMedium);
  cases.AddHeld("overflowing_columns", kF32, {1, 4900, 20});
  cases.AddHeld("overflowing", kBF16, {2, 30'001, 168}, Tier::kMedium);
  // Column 3 is all -Inf, and column 4 starts so.
  const Fill hidden = [usual = Random({})](int64_t i) {
    return i % 16 == 3 || (i % 16 == 4 && i < 8000) ? -kInf : usual(i);
  };
  cases.AddHeld("special_columns", kF16, {1, 600, 16}).inputs[0].fill =
      Except(hidden, {{1605, kNaN}, {3209, kInf}});
  return cases.Take();
}

const bool kRegistered = RegisterSuite({.op = "softmax", .cases = Cases, .reference = Reference});

}  // namespace
}  // namespace kernelserve::reduction::softmax
