#include "kernels/lib/reduce/testing/cases.h"

#include "kernels/lib/reduce/testing/reference.h"

namespace kernelserve::reduction::reduce {
namespace {

using enum DType;

std::vector<double> Reference(const ReferenceRequest& request) {
  const std::string& op = request.problem.op->name;
  const auto rows = ReferenceRows::AlongAxis(request);
  return ComputeElements(request, [&](int64_t row) {
    if (op == "max") return rows.Max(row);
    const double sum = rows.Sum(row, [](double x) { return x; });
    return op == "sum" ? sum : sum / static_cast<double>(rows.length());
  });
}

std::vector<Case> Cases(const std::string& op) {
  CaseList cases(op, [&](Case& test) {
    test.attrs.insert({"axis", 1});
    if (op != "max") test.inputs[0].fill = Integers(1, -8, 8);
  });
  cases.AddShapes(op == "max" ? "expected at least one element" : "");
  cases.AddSpecialValues(/*infinities=*/true);
  cases.AddAxisOptions();
  // Rows start at every offset within a pack, and each has its one value at an end.
  cases.Add("ragged_ends", kBF16, {16, 515}).inputs[0].fill = [](int64_t i) {
    const int64_t row = i / 515;
    return i % 515 == (row < 8 ? 0 : 514) ? static_cast<double>(row + 1) : 0;
  };
  cases.Add("keepdim", kF16, {3, 5, 7}, {{"keepdim", true}});
  cases.Add("fractions", kF32, {200, 50}).inputs[0].fill = nullptr;
  cases.Add("everything", kF32, {70, 1001}).attrs = {};
  cases.Add("everything_keepdim", kF32, {7, 9}).attrs = {{"keepdim", true}};
  Case& long_splits = cases.Add("everything", kBF16, {4099, 8200});
  long_splits.attrs = {{"out_dtype", "f32"}};
  long_splits.tier = Tier::kMedium;
  return cases.Take();
}

bool Register(const std::string& op) {
  return RegisterSuite({.op = op, .cases = [op] { return Cases(op); }, .reference = Reference});
}

const bool kRegistered = Register("sum") && Register("mean") && Register("max");

}  // namespace
}  // namespace kernelserve::reduction::reduce
