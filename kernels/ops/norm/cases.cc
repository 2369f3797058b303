#include "kernels/lib/reduce/testing/cases.h"

#include "kernels/lib/reduce/testing/reference.h"
#include "kernels/ops/norm/op.h"

namespace kernelserve::reduction::norm {
namespace {

using enum DType;
using MeanAndVariance = ReferenceRows::Pair;

ReferenceRows RowsOf(const ReferenceRequest& request) {
  const Problem& problem = request.problem;
  if (problem.op->name == "batch_norm") return ReferenceRows::Channels(request);
  const int64_t rank = problem.input(kX).rank();
  int64_t first = rank - (problem.has_input(kWeight) ? problem.input(kWeight).rank() : 1);
  if (problem.has_attr("axis")) first = (problem.GetInt("axis") + rank) % rank;
  return {request, first, rank - 1};
}

std::vector<double> Reference(const ReferenceRequest& request) {
  const Problem& problem = request.problem;
  const ReferenceRows rows = RowsOf(request);
  const Rounding r(request);
  const auto given = [&](int input) {
    return input < std::ssize(problem.inputs) && problem.has_input(input) &&
           problem.op->inputs[input].name != "residual";
  };
  const bool inference =
      problem.has_attr("training") ? !problem.GetBool("training") : given(kRunningMean);
  const auto length = static_cast<double>(rows.length());
  const auto moments = [&](int64_t row) -> MeanAndVariance {
    if (inference) return {request.Load(kRunningMean, row), request.Load(kRunningVar, row)};
    const double mean = problem.op->name == "rms_norm"
                            ? 0
                            : r.F32(rows.Sum(row, [](double x) { return x; }) / length);
    return {mean,
            r.F32(rows.Sum(row, [&](double x) { return std::pow(r.F32(x - mean), 2); }) / length)};
  };
  const auto rstd = [&](double variance) {
    return r.F32(1 / r.F32(std::sqrt(r.F32(variance + problem.GetFloat("eps")))));
  };

  if (request.result == "out") {
    return rows.Map(moments, [&](int64_t i, MeanAndVariance of_row) {
      const double y = r.F32(r.F32(rows.Element(i) - of_row.first) * rstd(of_row.second));
      const double weight = given(kWeight) ? request.Load(kWeight, rows.Along(i)) : 1;
      return r.F32(y * weight) + (given(kBias) ? request.Load(kBias, rows.Along(i)) : 0);
    });
  }
  if (request.result == "sum") {
    return ComputeElements(request, [&](int64_t i) { return rows.Element(i); });
  }
  return ComputeElements(request, [&](int64_t row) {
    const auto [mean, variance] = moments(row);
    if (request.result == "mean") return mean;
    if (request.result == "rstd") return rstd(variance);
    const bool of_mean = request.result == "new_running_mean";
    const double old = request.Load(of_mean ? kRunningMean : kRunningVar, row);
    if (inference || length == 0) return old;
    const double momentum = problem.GetFloat("momentum");
    return r.F32(r.F32(1 - momentum) * old) +
           r.F32(momentum * (of_mean ? mean : variance * length / (length - 1)));
  });
}

void Complete(const std::string& op, Case& test) {
  const auto [dtype, shape] = test.inputs[kX].spec;
  if (op == "batch_norm") {
    test.attrs.insert({"training", true});
    for (const char* input : {"weight", "bias", "running_mean", "running_var"}) {
      test.inputs.push_back({input, {kF32, {shape[1]}}});
    }
    test.inputs.back().fill = Random({Distribution::kUniform, 2, 0.1F});
    test.outputs = {"new_running_mean", "new_running_var"};
  } else {
    const Shape along(shape.begin() + 1, shape.end());
    test.inputs.push_back({"weight", {dtype, along}});
    if (op == "rms_norm") return;
    test.inputs.push_back({"bias", {kF32, along}});
  }
  // Away from zero, a mean of few values does not pass or fail by the luck of rounding.
  test.inputs[kX].fill = Pooled({.offset = 3});
  test.outputs.insert(test.outputs.end(), {"mean", "rstd"});
}

void AddResidualCases(CaseList& cases) {
  const auto add = [&](const char* name, DType dtype, const Shape& shape,
                       bool sum = true) -> Case& {
    Case& test = cases.Add(StrCat("residual", name), dtype, shape);
    test.inputs.push_back({"residual", {dtype, shape}});
    if (sum) test.outputs.emplace_back("sum");
    return test;
  };
  for (const DType dtype : FloatDTypes()) {
    add("", dtype, {19, 37});
    add("", dtype, {5, 576});
  }
  for (const Shape& shape : {Shape{3, 2048}, {2, 16'424}, {0, 8}}) {
    add("", kBF16, shape);
    add("_no_sum", kF16, shape, false);
  }
  add("", kBF16, {2051, 4096}).tier = Tier::kMedium;
  Case& bad = add("_of_a_row", kF32, {3, 8});
  bad.inputs.back().spec.shape = {8};
  bad.error = "input 'residual' is f32[8]; expected shape";
  cases.Add("sum_of_nothing", kF32, {3, 8}).outputs.emplace_back("sum");
}

void AddRowCases(CaseList& cases) {
  const auto set_affine = [](Case& test, DType dtype) {
    for (CaseInput& input : std::span(test.inputs).subspan(kWeight)) input.spec.dtype = dtype;
  };
  set_affine(cases.Add("bf16_affine", kBF16, {7, 777}), kBF16);
  set_affine(cases.Add("f16_affine", kBF16, {7, 328}), kF16);
  set_affine(cases.Add("split_rows_f16_affine", kBF16, {2, 16'424}), kF16);
  cases.Add("from_axis", kBF16, {3, 5, 7}, {{"axis", -2}}).inputs.resize(1);
  AddResidualCases(cases);

  cases.AddHeldRows();
  cases.AddHeld("far_from_zero", kF32, {2, 16'500}).inputs[kX].fill = Random({.offset = 3000});
  cases.AddHeld("f32_weight", kF16, {2, 16'388}).inputs[kWeight].spec.dtype = kF32;
  set_affine(cases.AddHeld("bf16_affine", kBF16, {2, 40'008}), kBF16);
}

void AddChannelCases(CaseList& cases) {
  cases.Add("inference", kBF16, {3, 5, 7, 7}, {{"training", false}});
  cases.Add("inference", kF16, {3, 5, 88}, {{"training", false}});
  cases.Add("inference", kF16, {2, 3, 27, 27}, {{"training", false}});
  cases.Add("training", kF32, {2, 3, 27, 27});
  cases.Add("inference", kF32, {33, 20}).attrs = {};
  cases.Add("one_image", kF16, {1, 5, 64}, {{"momentum", 0.5}});
  cases.Add("one_sample", kF32, {1, 5}).error = "expected more than one value in each channel";
  Case& missing = cases.Add("no_statistics", kF32, {3, 8}, {{"training", false}});
  missing.inputs.resize(1);
  missing.error = "input 'running_mean' is missing";

  cases.AddHeld("channels", kBF16, {37, 3, 264});
  cases.AddHeld("one_block", kF32, {32, 2, 128});
  cases.AddHeld("special", kF32, {16, 3, 259}).inputs[kX].fill =
      Except(Random({.offset = 3}), {{2 * 259 - 1, kNaN}});
  cases.AddHeld("ragged_channels", kF16, {19, 3, 23, 23});
  cases.AddHeld("overflowing_channels", kF32, {131, 2, 17, 19});
  cases.AddHeld("far_from_zero", kF32, {20, 2, 300}).inputs[kX].fill = Random({.offset = 3000});
  cases.AddHeld("waves", kBF16, {16, 540, 784}, Tier::kMedium).repeats = 20;
  cases.AddHeld("overflowing", kF32, {480, 9, 1031}, Tier::kMedium);
}

std::vector<Case> Cases(const std::string& op) {
  CaseList cases(op, [&](Case& test) { Complete(op, test); });
  cases.AddShapes();
  // Whether a mean of infinities is Inf or NaN depends on the order of the sum.
  cases.AddSpecialValues(/*infinities=*/op == "rms_norm");
  cases.Add("bare", kF32, {9, 6, 40}, {{"eps", 0.5}}).inputs.resize(1);
  // Summing squares before taking out the mean would lose every digit here.
  for (const Shape& shape : {Shape{8, 600}, {3, 4, 50}}) {
    cases.Add("far_from_zero", kF32, shape).inputs[kX].fill = Random({.offset = 3000});
  }
  cases.Add("constant", kF16, {3, 64}).inputs[kX].fill = Constant(0);
  Case& bad = cases.Add("bad_weight", kF32, {3, 8});
  bad.inputs[kWeight].spec.shape = {7};
  bad.error = "input 'weight' is f32[7]; expected shape";
  cases.Add("bad_eps", kF32, {3, 8}, {{"eps", -1.0}}).error = "attribute 'eps' is -1";
  (op == "batch_norm" ? AddChannelCases : AddRowCases)(cases);
  return cases.Take();
}

bool Register(const std::string& op) {
  return RegisterSuite({.op = op, .cases = [op] { return Cases(op); }, .reference = Reference});
}

const bool kRegistered = Register("layer_norm") && Register("rms_norm") && Register("batch_norm");

}  // namespace
}  // namespace kernelserve::reduction::norm
