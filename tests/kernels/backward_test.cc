// The backward operators' references against finite differences of the forward references, and the
// memory of their kernels.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "kernels/harness/fills.h"
#include "kernels/harness/sampling.h"
#include "tests/kernels/small_calls.h"

namespace kernelserve {
namespace {

// A whole result of an operator's float64 reference.
std::vector<double> Exactly(const std::string& op, const Case& test, const std::string& result) {
  const HostTensors inputs = MakeInputs(test);
  const HostCall call = *MakeCall(op, ViewsOf(inputs), test.attrs, test.outputs);
  const std::vector<int64_t> rows =
      SampleRows(call.problem.output(call.problem.op->OutputIndex(result)), kMaxElements);
  return (*FindSuite(op))->reference({call.problem, call.inputs, Arithmetic::kExact, result, rows});
}

// A case of a backward operator, with its floating inputs in f32 and on a grid, so that f32 holds a
// step along that grid exactly.
class Differences {
 public:
  static constexpr double kStep = 0x1p-16;

  Differences(const std::string& forward, Case test)
      : forward_(**Registry::Global().FindOp(forward)),
        backward_(**Registry::Global().FindOp(forward + "_backward")),
        test_(std::move(test)) {
    std::erase_if(test_.inputs, [](const CaseInput& input) {
      return input.name == "d_sum" || input.name == "dropout";
    });
    const HostTensors given = MakeInputs(test_);
    for (CaseInput& input : test_.inputs) {
      std::vector<double>& values = values_[input.name];
      for (int64_t i = 0; i < input.spec.elements(); ++i) {
        const double value = LoadElement(given.at(input.name).data(), input.spec.dtype, i);
        values.push_back(std::round(value / kStep) * kStep);
        if (IsFloat(input.spec.dtype) && !(std::abs(value) < 128)) fits_ = false;
      }
      // These give a wholly hidden row autograd's gradient, which is not its derivative.
      if (input.name == "mask" && forward_.InputIndex("bias_proj.weight") >= 0) {
        const int64_t n = input.spec.dim(-1);
        for (int64_t i = 0; i < std::ssize(values); i += n) values[i + i / n % n] = 1;
      }
      input.fill = Values(values);
      if (IsFloat(input.spec.dtype)) input.spec.dtype = DType::kF32;
    }
  }

  bool fits() const { return fits_ && !values_.at("d_out").empty(); }

  // Returns how many inputs had a gradient.
  int Check() const {
    const bool has_flat = backward_.OutputIndex("d_weights") >= 0;
    const std::vector<double> flat = has_flat ? Gradient("d_weights") : std::vector<double>();
    auto next = flat.begin();
    int checked = 0;
    for (const InputDef& input : forward_.inputs) {
      if (!values_.contains(input.name)) continue;
      std::vector<double> gradient;
      if (input.name.find('.') != std::string::npos) {
        gradient.assign(next, next + std::ssize(values_.at(input.name)));
        next += std::ssize(gradient);
      }
      for (const std::string& output : {"d" + input.name, "d_" + input.name}) {
        if (Gives(output)) gradient = Gradient(output);
      }
      if (gradient.empty()) continue;
      CheckAlongADirection(input.name, gradient);
      ++checked;
    }
    EXPECT_TRUE(next == flat.end());
    return checked;
  }

 private:
  bool Gives(const std::string& output) const {
    const int index = backward_.OutputIndex(output);
    return index >= 0 && MakeProblem(backward_, test_)->has_output(index);
  }

  std::vector<double> Gradient(const std::string& output) const {
    return Exactly(backward_.name, test_, output);
  }

  // The sum of each output times its gradient, with one input moved.
  double Loss(const std::string& moved, const Fill& direction, double step) const {
    Case call = {.attrs = test_.attrs};
    for (CaseInput input : test_.inputs) {
      if (forward_.InputIndex(input.name) < 0) continue;
      if (input.name == moved) {
        input.fill = [&](int64_t i) { return values_.at(moved)[i] + step * direction(i); };
      }
      call.inputs.push_back(std::move(input));
    }
    double loss = 0;
    for (const OutputDef& output : forward_.outputs) {
      const auto gradient = values_.find("d_" + output.name);
      if (gradient == values_.end()) continue;
      const std::vector<double> out = Exactly(forward_.name, call, output.name);
      for (size_t i = 0; i < out.size(); ++i) loss += out[i] * gradient->second[i];
    }
    return loss;
  }

  void CheckAlongADirection(const std::string& input, const std::vector<double>& gradient) const {
    const Fill direction = Integers(gradient.size(), -2, 2);
    double slope = 0;
    double squares = 0;
    for (int64_t i = 0; i < std::ssize(gradient); ++i) {
      slope += gradient[i] * direction(i);
      squares += gradient[i] * gradient[i];
    }
    const double rise = Loss(input, direction, kStep) - Loss(input, direction, -kStep);
    EXPECT_NEAR(rise / (2 * kStep), slope, 1e-4 * std::sqrt(squares) + 1e-7)
        << input << " in " << test_.name;
  }

  const OpDef& forward_;
  const OpDef& backward_;
  Case test_;
  std::map<std::string, std::vector<double>> values_;
  bool fits_ = true;
};

class BackwardOf : public ::testing::TestWithParam<std::string> {};

INSTANTIATE_TEST_SUITE_P(All, BackwardOf,
                         ::testing::Values("transition", "trimul", "triangle_attention",
                                           "triangle_attention_core", "attention_pair_bias",
                                           "layer_norm", "rms_norm", "gdpa", "kda"),
                         [](const auto& info) { return info.param; });

TEST_P(BackwardOf, HasAReferenceThatMatchesFiniteDifferences) {
  int checked = 0;
  for (const Case& test : (*FindSuite(GetParam() + "_backward"))->cases()) {
    if (test.tier != Tier::kSmall || !test.error.empty()) continue;
    const Differences differences(GetParam(), test);
    if (differences.fits()) checked += differences.Check();
  }
  EXPECT_GT(checked, 20);
}

TEST_P(BackwardOf, TakesOneRowAtATimeWithNoWorkspaceToSpare) {
  const std::string op = GetParam() + "_backward";
  const auto cpu = MakeCpuDevice();
  for (const Case& test : (*FindSuite(op))->cases()) {
    if (test.tier != Tier::kSmall || !test.error.empty()) continue;
    const HostTensors inputs = MakeInputs(test);
    const HostCall call = *MakeCall(op, ViewsOf(inputs), test.attrs, test.outputs);
    const Result<CallResults> ran = RunCall(*cpu, call, "", 0);
    ASSERT_TRUE(ran.ok()) << test.name << ": " << ran.status();
    EXPECT_EQ(ran->kernel, op + ".cpu");
    EXPECT_EQ(CheckResults(call, ViewsOf(ran->results)).message(), "") << test.name;
  }
}

TEST(TrimulBackward, DoesNotGoPairByPairWhenItsPlanesFillTheWorkspace) {
  const TensorSpec x = {DType::kBF16, {512, 512, 128}};
  NamedSpecs inputs = {{"x", x}, {"d_out", x}};
  for (const char* name : {"norm", "to_out_norm"}) {
    inputs[StrCat(name, ".weight")] = {DType::kF32, {128}};
  }
  for (const char* name :
       {"left_proj", "right_proj", "left_gate", "right_gate", "out_gate", "to_out"}) {
    inputs[StrCat(name, ".weight")] = {DType::kF32, {128, 128}};
  }
  const int64_t planes = 5 * x.bytes();
  const Result<PlannedKernel> planned = Registry::Global().Select(
      *Make("trimul_backward", inputs), MakeCpuDevice()->info(), "", planes);
  // The slices take what is beyond the planes.
  EXPECT_GT(planned->plan.workspace_bytes, planes + planes / 32);
  EXPECT_LT(planned->plan.workspace_bytes, planes + planes / 10);
}

TEST(TriangleAttentionBackward, NeedsMemoryThatGrowsWithThePairs) {
  using enum DType;
  for (const int64_t n : {2048, 4096}) {
    const TensorSpec x = {kBF16, {n, n, 128}};
    NamedSpecs inputs = {{"x", x},
                         {"d_out", x},
                         {"norm.weight", {kF32, {128}}},
                         {"bias_proj.weight", {kF32, {4, 128}}}};
    for (const char* name : {"q_proj", "k_proj", "v_proj", "gate", "to_out"}) {
      inputs[StrCat(name, ".weight")] = {kF32, {128, 128}};
    }
    const Result<PlannedKernel> planned = Registry::Global().Select(
        *Make("triangle_attention_backward", inputs), MakeCpuDevice()->info());
    EXPECT_LT(planned->plan.workspace_bytes, 3 * x.bytes());
  }
}

}  // namespace
}  // namespace kernelserve
