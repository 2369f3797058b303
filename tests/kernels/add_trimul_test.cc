// What the selftest's cases leave open about add and trimul: values worked out on paper, which
// tie the references to the contract, and shapes that nobody chose.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/harness/fills.h"
#include "kernels/harness/rng.h"
#include "kernels/harness/run_call.h"
#include "kernels/ops/elementwise/broadcast.h"
#include "kernels/ops/trimul/pipeline.h"
#include "kernels/ops/trimul/testing/case_builder.h"
#include "tests/kernels/devices.h"

namespace kernelserve {
namespace {

using enum DType;
using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::Pointwise;

class AddAndTrimul : public OnDevice {
 protected:
  // The kernel's values, once the reference has agreed with them.
  std::vector<double> Compute(const std::string& op, const Case& test) {
    const HostTensors inputs = MakeInputs(test);
    const HostCall call = *MakeCall(op, ViewsOf(inputs), test.attrs);
    const CallResults ran = *RunCall(device(), call);
    EXPECT_EQ(ran.kernel, op + (GetParam() == "cpu" ? ".cpu" : ".portable"));
    EXPECT_EQ(CheckResults(call, ViewsOf(ran.results)).message(), "");
    const HostTensor& out = ran.results.at("out");
    std::vector<double> values(out.spec().elements());
    for (int i = 0; i < std::ssize(values); ++i) values[i] = LoadElement(out.data(), kF32, i);
    return values;
  }

  void ExpectRandomCasesPass(const char* op, int count, Case (*make)(Rng&)) {
    Rng rng(count);
    std::vector<Case> cases;
    for (int i = 0; i < count; ++i) {
      cases.push_back(make(rng));
      cases.back().name += StrCat("_", i);
    }
    OpSuite suite = **FindSuite(op);
    suite.cases = [&] { return cases; };
    ExpectSuitePasses(suite);
  }
};

INSTANTIATE_TEST_SUITE_P(On, AddAndTrimul, ::testing::Values("cpu", "gpu"), ParameterAsName);

TEST_P(AddAndTrimul, AddBroadcastsBothWays) {
  const Case test = {
      .inputs = {{"a", {kF32, {2, 1}}, Values({10, 20})}, {"b", {kF32, {3}}, Values({1, 2, 3})}}};
  EXPECT_THAT(Compute("add", test), ElementsAre(11, 12, 13, 21, 22, 23));
}

TEST_P(AddAndTrimul, AddTakesRandomShapes) {
  ExpectRandomCasesPass("add", 300, [](Rng& rng) {
    const DType dtype = rng.FloatDType();
    Shape out(rng.Between(0, 5));
    for (int64_t& size : out) size = rng.Between(rng.OneIn(20) ? 0 : 1, 5);
    if (!out.empty()) out.back() = rng.Size(70);
    Case test;
    for (const char* name : {"a", "b"}) {
      Shape shape(out.begin() + (rng.OneIn(3) ? rng.Between(0, std::ssize(out)) : 0), out.end());
      for (int64_t& size : shape) size = rng.OneIn(4) ? 1 : size;
      test.inputs.push_back({name, {dtype, shape}});
      test.name += StrCat(name, test.inputs.back().spec);
    }
    if (rng.OneIn(4)) test.attrs["out_dtype"] = StrCat(rng.FloatDType());
    return test;
  });
}

// With N = D = H = 2, z is (1,-1) or (-1,1) by the sign of x[0] - x[1], and every gate is 1/2.
// The projections give a = (z[0] + 2, 0) and b = (z[0] + 3, 0), so t = (s, 0) for a sum s. An eps
// of 1 makes the normalised t[0] equal to s / sqrt(s^2 + 4), and to_out copies it to out[0].
TEST_P(AddAndTrimul, TrimulFollowsItsFormulas) {
  using namespace trimul;       // NOLINT(google-build-using-namespace): for the inputs' names.
  constexpr double kFar = 1e6;  // Beside which eps is nothing.
  Recipe recipe = {.n = 2, .d = 2, .h = 2, .mask = kF32, .biases = true, .exact = true};
  recipe.attrs["eps"] = 1.0;
  for (int input = 0; input < kInputCount; ++input) {
    recipe.fills[static_cast<Input>(input)] = Constant(0);
  }
  recipe.fills[kX] = Values({kFar, 0, 0, kFar, kFar, 0, kFar, 0});
  recipe.fills[kMask] = Values({1, 1, 0.5, 1});
  recipe.fills[kNormWeight] = recipe.fills[kToOutNormWeight] = Constant(1);
  recipe.fills[kLeftProjWeight] = recipe.fills[kRightProjWeight] = Values({2, 0, 0, 0});
  recipe.fills[kLeftProjBias] = Values({4, 0});
  recipe.fills[kRightProjBias] = Values({6, 0});
  recipe.fills[kToOutWeight] = Values({1, 0, 0, 0});
  recipe.fills[kToOutBias] = Values({0, 8});
  const auto expect = [&](const std::vector<double>& sums, double second_channel) {
    std::vector<double> out;
    for (const double s : sums) out.insert(out.end(), {s / std::hypot(s, 2) / 2, second_channel});
    EXPECT_THAT(Compute("trimul", MakeCase(recipe)), Pointwise(DoubleNear(1e-6), out));
  };
  // Masked, a is [[3,1],[1.5,3]] and b is [[4,2],[2,4]].
  expect({14, 10, 12, 15}, 8);  // a * b^T
  recipe.incoming = true;
  expect({15, 12, 10, 14}, 8);  // a^T * b
  recipe.gate_after = true;
  expect({15, 12, 10, 14}, 4);  // Now the gate halves to_out's bias too.
}

TEST_P(AddAndTrimul, TrimulTakesRandomShapes) {
  ExpectRandomCasesPass("trimul", 120, [](Rng& rng) {
    // Fewer than 8 channels can have so small a variance that f32 itself misses the tolerance.
    const auto width = [&] { return rng.OneIn(5) ? 64 : 8 + rng.Size(40); };
    trimul::Recipe recipe = {.name = "random",
                             .n = rng.Size(20),
                             .d = width(),
                             .h = width(),
                             .batch = rng.Between(1, 3),
                             .dtype = rng.FloatDType(),
                             .incoming = rng.OneIn(2),
                             .gate_after = rng.OneIn(2),
                             .biases = rng.OneIn(2),
                             .residual = rng.OneIn(2),
                             .exact = !rng.OneIn(3),
                             .weight_dtype = rng.FloatDType()};
    if (rng.OneIn(2)) recipe.mask = rng.Pick({kBool, kU8, kI32, kI64, kF32, kF16, kBF16});
    Case test = trimul::MakeCase(recipe);
    if (recipe.exact && rng.OneIn(2)) test.workspace_limit = rng.Between(500, 900) * 1024;
    return test;
  });
}

Problem TrimulProblem(const trimul::Recipe& recipe) {
  return *MakeProblem(**Registry::Global().FindOp("trimul"), trimul::MakeCase(recipe));
}

TEST(TrimulPipeline, KeepsToAnyLimitThatHoldsAFewLines) {
  Rng rng(2);
  for (int i = 0; i < 500; ++i) {
    const trimul::Recipe r = {.n = rng.Between(1, 5000),
                              .d = rng.Between(1, 800),
                              .h = rng.Between(1, 400),
                              .batch = rng.Between(1, 40),
                              .gate_after = rng.OneIn(2)};
    const int64_t limit = (16 * (r.n * r.h + r.d) + 4096) << rng.Between(0, 14);
    EXPECT_LE(trimul::Pipeline::Make(TrimulProblem(r), limit, 1 << 17)->workspace_bytes(), limit)
        << trimul::MakeCase(r).name;
  }
}

TEST(TrimulPipeline, StaysInProportionWithoutALimit) {
  const Problem problem = TrimulProblem({.n = 4096, .d = 8, .h = 512});
  const auto pipeline = trimul::Pipeline::Make(problem, PlanOptions().workspace_limit, 1 << 17);
  EXPECT_LE(pipeline->workspace_bytes(), 4 * problem.cost.bytes);
  EXPECT_GT(pipeline->cost().flops, problem.cost.flops);
}

// Their FLOPs are few, but each channel of each batch is a call to BLAS.
TEST(TrimulEstimate, CountsManyTinyProducts) {
  const Problem problem = TrimulProblem({.n = 1, .d = 1, .h = 1 << 14, .batch = 1 << 14});
  const auto planned = Registry::Global().Select(problem, MakeCpuDevice()->info(), "", 1 << 30);
  EXPECT_GT(planned->plan.estimated_seconds, 100);
}

TEST(BroadcastLayoutTest, MergesAxesThatBroadcastAlike) {
  const auto layout = [](const Shape& a, const Shape& b) {
    return elementwise::BroadcastLayoutOf(
        *MakeProblem(**Registry::Global().FindOp("add"), {{"a", {kF32, a}}, {"b", {kF32, b}}}, {}));
  };
  EXPECT_TRUE(layout({2, 3, 4}, {1, 2, 3, 4}).same_shape());
  EXPECT_FALSE(layout({2, 3, 4}, {}).same_shape());
  EXPECT_EQ(layout({2, 3, 4}, {}).rank, 1);
  EXPECT_EQ(layout({5, 2, 3, 4}, {3, 4}).rank, 2);
  EXPECT_EQ(layout({5, 2, 3, 4}, {3, 4}).axes[0].size, 12);
}

}  // namespace
}  // namespace kernelserve
