#include "kernels/lib/reduce/testing/cases.h"

#include "kernels/lib/reduce/testing/reference.h"
#include "kernels/ops/loss/op.h"

namespace kernelserve::reduction::loss {
namespace {

using enum DType;

// The sum of `count` terms, each of which reads `size` values. Runs of them are added in parallel:
// over the large cases one running sum takes minutes, and in f32 it stops growing.
double Total(const Rounding& r, int64_t count, int64_t size,
             const std::function<double(int64_t)>& term) {
  const int64_t run = CeilDiv(int64_t{1} << 20, std::max<int64_t>(size, 1));
  std::vector<double> sums(CeilDiv(count, run));
  ParallelFor(std::ssize(sums), [&](int64_t i, int /*worker*/) {
    double sum = 0;
    for (int64_t j = i * run; j < std::min(count, (i + 1) * run); ++j) sum = r.F32(sum + term(j));
    sums[i] = sum;
  });
  double total = 0;
  for (const double sum : sums) total = r.F32(total + sum);
  return total;
}

std::vector<double> MseReference(const ReferenceRequest& request) {
  const Rounding r(request);
  const std::string& reduction = request.problem.GetString("reduction");
  const int64_t count = request.problem.input(kX).elements();
  const double divisor = reduction == "mean" ? static_cast<double>(count) : 1;
  const auto error = [&](int64_t i) {
    return r.F32(request.Load(kX, i) - request.Load(kTarget, i));
  };
  if (request.result == "grad") {
    return ComputeElements(request, [&](int64_t i) { return error(i) * r.F32(2 / divisor); });
  }
  const auto square = [&](int64_t i) { return std::pow(error(i), 2); };
  if (reduction == "none") return ComputeElements(request, square);
  return {Total(r, count, 1, [&](int64_t i) { return r.F32(square(i)); }) / divisor};
}

std::vector<double> CrossEntropyReference(const ReferenceRequest& request) {
  const Problem& problem = request.problem;
  const Rounding r(request);
  const int64_t class_axis = std::min(1, problem.input(kX).rank() - 1);
  const ReferenceRows rows(request, class_axis, class_axis);
  const std::string& reduction = problem.GetString("reduction");
  const auto target = [&](int64_t row) { return static_cast<int64_t>(request.Load(kTarget, row)); };
  const auto ignored = [&](int64_t row) { return target(row) == problem.GetInt("ignore_index"); };
  double divisor = reduction == "mean" ? 0 : 1;
  for (int64_t row = 0; reduction == "mean" && row < rows.count(); ++row)
    divisor += ignored(row) ? 0 : 1;
  if (request.result == "grad") {
    return rows.Map([&](int64_t row) { return rows.MaxAndSum(row); },
                    [&](int64_t i, auto max_and_sum) {
                      if (ignored(rows.RowOf(i))) return 0.0;
                      const double hit = rows.Along(i) == target(rows.RowOf(i)) ? 1 : 0;
                      return r.F32(rows.Probability(i, max_and_sum) - hit) * r.F32(1 / divisor);
                    });
  }
  const auto loss = [&](int64_t row) {
    if (ignored(row)) return 0.0;
    const auto [max, sum] = rows.MaxAndSum(row);
    return r.F32(r.F32(std::log(sum)) - r.F32(rows.At(row, target(row)) - max));
  };
  if (reduction == "none") return ComputeElements(request, loss);
  return {Total(r, rows.count(), rows.length(), loss) / divisor};
}

void AddLossOptions(CaseList& cases) {
  for (const char* reduction : {"sum", "none"}) {
    cases.Add(reduction, kF32, {33, 10}, {{"reduction", reduction}}).inputs[kX].fill = nullptr;
  }
  cases.Add("loss_alone", kBF16, {33, 10}, {{"out_dtype", "f32"}}).outputs = {};
  Case& mismatch = cases.Add("mismatch", kF32, {3, 8});
  mismatch.inputs[kTarget].spec.shape = {8};
  mismatch.error = "input 'target' is";
}

std::vector<Case> MseCases() {
  CaseList cases("mse_loss", [](Case& test) {
    test.inputs[kX].fill = Integers(1, -8, 8);
    test.inputs.push_back({"target", test.inputs[kX].spec, Integers(2, -2, 2)});
    test.outputs = {"grad"};
  });
  cases.AddShapes();
  cases.AddSpecialValues(/*infinities=*/true);
  AddLossOptions(cases);
  return cases.Take();
}

std::vector<Case> CrossEntropyCases() {
  CaseList cases("cross_entropy", [](Case& test) {
    Shape samples = test.inputs[kX].spec.shape;
    const Fill classes = Integers(2, 0, std::max<int64_t>(samples[1], 1) - 1);
    samples.erase(samples.begin() + 1);
    test.inputs[kX].name = "logits";
    test.inputs.push_back({"target", {kI64, samples}, Except(classes, {{1, -100}})});
    test.outputs = {"grad"};
  });
  cases.AddShapes("expected one of the 0 classes");
  cases.AddSpecialValues(/*infinities=*/true, {{"reduction", "none"}});
  AddLossOptions(cases);
  Case& one = cases.Add("one_sample", kF32, {1, 10});
  one.inputs[kX].spec.shape = {10};
  one.inputs[kTarget].spec = {kI32, {}};
  cases.Add("all_ignored", kF32, {4, 10}, {{"ignore_index", 3}}).inputs[kTarget].fill = Constant(3);
  for (const double id : {-1.0, 10.0, 0x1p32}) {
    Case& bad = cases.Add(StrCat("class_", static_cast<int64_t>(id)), kF32, {300, 10});
    bad.inputs[kTarget].fill = Except(Constant(0), {{277, id}});
    bad.error = StrCat("holds ", static_cast<int64_t>(id), " at position 277");
  }
  return cases.Take();
}

const bool kRegistered =
    RegisterSuite({.op = "mse_loss", .cases = MseCases, .reference = MseReference}) &&
    RegisterSuite(
        {.op = "cross_entropy", .cases = CrossEntropyCases, .reference = CrossEntropyReference});

}  // namespace
}  // namespace kernelserve::reduction::loss
