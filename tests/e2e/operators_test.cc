// Operators through the client library: alone, in several steps, in a stream and as a benchmark.
#include <iostream>
#include <thread>

#include "tests/e2e/fixture.h"

namespace kernelserve::test {
namespace {

using enum DType;
using Operators = EndToEnd;

// The lines say what ran, for whoever reads the log of a run on a GPU.
void Show(const RunResult& result) {
  std::cout << "  " << result.kernel() << " on " << result.device << ": " << result.output().spec()
            << " in " << result.timing.kernel_us << " us\n";
  EXPECT_GT(result.steps[0].kernel_us, 0);
  EXPECT_GT(result.steps[0].tflops, 0);
  EXPECT_GT(result.steps[0].gbps, 0);
}

TEST_F(Operators, Gemm) {
  for (const DType dtype : {kF32, kF16, kBF16}) {
    Show(RunChecked({.op = "gemm",
                     .inputs = {{"a", Normal(dtype, {128, 64})}, {"b", Normal(dtype, {256, 64})}},
                     .attrs = {{"trans_b", true}}}));
  }
  Show(RunChecked({.op = "gemm",
                   .inputs = {{"a", Normal(kBF16, {3, 17, 33})},
                              {"b", Normal(kBF16, {33, 19})},
                              {"c", Normal(kBF16, {19})}},
                   .attrs = {{"alpha", 0.5}, {"activation", "gelu"}}}));
}

TEST_F(Operators, GroupedGemm) {
  Show(RunChecked({.op = "grouped_gemm",
                   .inputs = {{"x", Normal(kBF16, {200, 64})},
                              {"w", Normal(kBF16, {5, 128, 64})},
                              {"split_sizes", Ints({0, 130, 0, 69, 1})}}}));
}

TEST_F(Operators, Attention) {
  Show(RunChecked({.op = "attention",
                   .inputs = {{"q", Normal(kBF16, {2, 70, 4, 64})},
                              {"k", Normal(kBF16, {2, 90, 2, 64})},
                              {"v", Normal(kBF16, {2, 90, 2, 64})}},
                   .attrs = {{"causal", true}},
                   .outputs = {client::kDefaultOutputs, "lse"}}));
  Show(RunChecked({.op = "attention",
                   .inputs = {{"q", Normal(kF32, {1, 2, 9, 24})},
                              {"k", Normal(kF32, {1, 2, 5, 24})},
                              {"v", Normal(kF32, {1, 2, 5, 8})},
                              {"mask", Ints({1, 0, 1, 1, 0})}},
                   .attrs = {{"layout", "bhsd"}}}));
}

TEST_F(Operators, TriMul) {
  Step step = TriMul(kF32, 16, 128, 128);
  Show(RunChecked(step));
  step.attrs = {{"direction", "incoming"}, {"gate", "after_projection"}};
  Show(RunChecked(step));
}

TEST_F(Operators, AddAndEmptyTensors) {
  Show(RunChecked(Add(Normal(kF16, {33, 7}), Normal(kF16, {7}))));
  EXPECT_EQ(RunChecked(Add(Floats({0, 3}, {}), Floats({}, {1}))).output().spec().shape,
            (Shape{0, 3}));
  const RunResult zeros =
      RunChecked({.op = "gemm", .inputs = {{"a", Floats({1, 0}, {})}, {"b", Floats({0, 2}, {})}}});
  EXPECT_THAT(zeros.output().ToFloats(), ElementsAre(0, 0));
}

TEST_F(Operators, RunsTheKernelThatIsNamed) {
  Step step = {.op = "gemm",
               .inputs = {{"a", Normal(kBF16, {128, 128})}, {"b", Normal(kBF16, {128, 128})}}};
  step.kernel = on_gpu() ? "portable" : "cpu";
  EXPECT_EQ(RunChecked(step).kernel(), "gemm." + step.kernel);
  if (Must(client().GetServerInfo()).device.arch == "sm_90") {
    step.kernel = "gemm.sm90";
    EXPECT_EQ(RunChecked(step).kernel(), "gemm.sm90");
  }
  step.kernel = on_gpu() ? "cpu" : "sm90";
  EXPECT_TRUE(IsInvalid(client().Run(step), {step.kernel}));
}

TEST_F(Operators, ChainsStepsAndReturnsOnlyWhatIsAsked) {
  const Tensor x = Floats({2, 2}, {1, 2, 3, 4});
  std::vector<Step> steps = {{.op = "gemm", .inputs = {{"a", x}, {"b", x}}},
                             Add(FromStep{0}, x),
                             Add(FromStep{1, "out"}, FromStep{0}),
                             Add(FromStep{2}, Floats({}, {0.5}))};
  steps[1].keep = true;
  steps[2].outputs = {"out"};
  const RunResult result = Must(client().Run(steps));
  ASSERT_EQ(result.steps.size(), 4);
  EXPECT_EQ(result.steps[0].outputs.size() + result.steps[0].kept.size(), 0);
  EXPECT_THAT(Must(client().Get(result.steps[1].kept.at("out"))).ToFloats(),
              ElementsAre(8, 12, 18, 26));
  EXPECT_THAT(result.steps[2].outputs.at("out").ToFloats(), ElementsAre(15, 22, 33, 48));
  EXPECT_THAT(result.output().ToFloats(), ElementsAre(15.5, 22.5, 33.5, 48.5));
  double kernel_us = 0;
  for (const client::StepResult& step : result.steps) {
    EXPECT_TRUE(IsKernelOf(step.op, device(), step.kernel));
    kernel_us += step.kernel_us;
  }
  EXPECT_NEAR(result.timing.kernel_us, kernel_us, 1e-3 * kernel_us);
}

Step Append(const client::Input& cache, const client::Input& other_cache, int64_t slot) {
  const Tensor token = Floats({1, 1, 2}, {1, 2});
  return {.op = "kv_append",
          .inputs = {{"k", token},
                     {"v", token},
                     {"k_cache", cache},
                     {"v_cache", other_cache},
                     {"slots", Ints({slot})}}};
}

TEST_F(Operators, ChangesResidentTensorsInPlace) {
  const ResidentTensor keys = Must(client().Zeros({kF32, {1, 3, 1, 2}}));
  const ResidentTensor values = Must(client().Zeros({kF32, {1, 3, 1, 2}}));
  ASSERT_TRUE(IsOk(client().Run(Append(keys, values, 1))));
  // The step after the failed one has no effect.
  EXPECT_TRUE(
      IsInvalid(client().Run({Append(keys, values, 3), Append(keys, values, 0)}), {"slots"}));
  EXPECT_THAT(Must(client().Get(keys)).ToFloats(), ElementsAre(0, 0, 1, 2, 0, 0));
  // A host tensor is refused alike whether it would go inline or in chunks.
  for (const int64_t pages : {1, 300'000}) {
    const Step step = Append(Normal(kF32, {pages, 3, 1, 2}), Normal(kF32, {pages, 3, 1, 2}), 0);
    EXPECT_TRUE(IsInvalid(client().Run(step), {"_cache", "resident"}));
  }
}

TEST_F(Operators, AttendsToWhatTheSameRequestAppended) {
  const ResidentTensor keys = Must(client().Zeros({kF32, {1, 3, 1, 2}}));
  const ResidentTensor values = Must(client().Zeros({kF32, {1, 3, 1, 2}}));
  // A zero query weighs the two valid slots alike: the empty one, and the new token.
  const Step attend = {
      .op = "attention",
      .inputs = {
          {"q", Floats({1, 1, 1, 2}, {0, 0})}, {"k", keys}, {"v", values}, {"kv_lens", Ints({2})}}};
  const RunResult result = Must(client().Run({Append(keys, values, 1), attend}));
  EXPECT_THAT(result.output().ToFloats(), ElementsAre(0.5, 1));
  EXPECT_TRUE(IsKernelOf("attention", device(), result.steps.back().kernel));
}

TEST_F(Operators, StreamAnswersInOrderAndOutlivesAnError) {
  client::RunStream stream = Must(client().OpenRunStream());
  // 40 MB each way, all sent before any is received: more than the connection buffers.
  const Tensor zeros = Floats({50'000}, std::vector<float>(50'000));
  for (int i = 0; i < 200; ++i) {
    Step step = Add(zeros, Floats({}, {static_cast<float>(i)}));
    if (i == 7) step.op = "nonesuch";
    ASSERT_TRUE(IsOk(stream.Send(step)));
  }
  for (int i = 0; i < 200; ++i) {
    const Result<RunResult> result = stream.Receive();
    if (i == 7) {
      EXPECT_TRUE(IsInvalid(result, {"nonesuch"}));
    } else {
      EXPECT_EQ(Must(result).output().ToFloats().back(), i);
    }
  }
  EXPECT_TRUE(Fails(stream.Receive(), StatusCode::kFailedPrecondition));
  stream.Cancel();
  const Status sent = stream.Send(Add(zeros, zeros));
  EXPECT_TRUE(Fails(sent.ok() ? stream.Receive().status() : sent, StatusCode::kCancelled));
}

TEST_F(Operators, StreamMovesLargeTensorsAndReleasesThoseNotReceived) {
  client::RunStream stream = Must(client().OpenRunStream());
  const Step step = Add(Normal(kF32, {1500, 1000}), Floats({}, {1}));
  for (int i = 0; i < 3; ++i) ASSERT_TRUE(IsOk(stream.Send(step)));
  EXPECT_TRUE(MatchesReference(step, Must(stream.Receive()).steps[0].outputs, 16));
}

TEST_F(Operators, OneClientServesManyThreads) {
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (int id = 0; id < 8; ++id) {
    threads.emplace_back([this, id] {
      const Tensor x = Normal(kF32, {id % 2 == 0 ? 100 : 2'200'000});
      for (int round = 0; round < (id % 2 == 0 ? 100 : 4); ++round) {
        const Result<RunResult> result = client().Run(Add(x, Floats({}, {0})));
        ASSERT_TRUE(IsOk(result));
        ASSERT_TRUE(SameTensor(result->output(), x));
      }
    });
  }
}

TEST_F(Operators, BenchmarkGivesRawSamples) {
  const ResidentTensor weights = Must(client().Put(Normal(kBF16, {2, 32, 64})));
  const client::BenchmarkResult result =
      Must(client().Benchmark({.op = "grouped_gemm",
                               .inputs = {{"x", client::RandomTensor{{kBF16, {48, 64}}}},
                                          {"w", weights},
                                          {"split_sizes", Ints({40, 8})}},
                               .samples = 5}));
  EXPECT_TRUE(IsKernelOf("grouped_gemm", device(), result.kernel));
  EXPECT_EQ(result.flops, 2 * 48 * 32 * 64);
  std::vector<double> samples = result.samples_us;
  ASSERT_EQ(samples.size(), 5);
  std::ranges::sort(samples);
  EXPECT_GT(samples[0], 0);
  EXPECT_EQ(result.median_us, samples[2]);
}

TEST_F(Operators, AreListedWithTheirSchemasAndKernels) {
  std::vector<std::string> names;
  for (const client::OpSchema& op : Must(client().ListOps())) {
    names.push_back(op.name);
    ASSERT_FALSE(op.kernels.empty()) << op.name;
    for (const auto& kernel : op.kernels) EXPECT_TRUE(IsKernelOf(op.name, device(), kernel.name));
  }
  EXPECT_THAT(names, testing::IsSupersetOf({"add", "attention", "gemm", "grouped_gemm", "trimul"}));
  const client::OpSchema attention = Must(client().GetOp("attention"));
  EXPECT_THAT(attention.inputs.at(0).dtypes, testing::UnorderedElementsAre(kF32, kF16, kBF16));
  EXPECT_TRUE(attention.outputs.at(1).on_request);
  EXPECT_EQ(attention.attrs.at(0).default_value, AttrValue("bshd"));
  EXPECT_TRUE(IsOk(client().CheckHealth()));
}

}  // namespace
}  // namespace kernelserve::test
