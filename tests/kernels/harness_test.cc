// The harness must catch each kind of fault. A small operator, out = x + 1, has them planted.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "kernels/backends/compare.h"
#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/harness/crash_report.h"
#include "kernels/harness/fills.h"
#include "kernels/harness/sampling.h"
#include "tests/kernels/devices.h"

namespace kernelserve {
namespace {

using Kind = CaseOutcome::Kind;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::IsSupersetOf;

constexpr int kRows = 200;
constexpr int kLength = 5;
constexpr int kElements = kRows * kLength;

struct Launch {
  float* x;
  float* out;
  float* workspace;
  float* packed;  // Holds the 1.
  ErrorWord* error;
  int number;  // From 0.
  int unwritten = -1;
};

class Harness : public ::testing::Test {
 protected:
  // The correct launch, between `before_` and `after_`.
  Plan MakePlan() {
    const auto pack = [](const LaunchArgs& args) { *static_cast<float*>(args.packed) = 1; };
    const auto launch = [this](const LaunchArgs& args) {
      Launch l = {static_cast<float*>(args.inputs[0]),
                  static_cast<float*>(args.outputs[0]),
                  args.workspace_at<float>(0),
                  static_cast<float*>(args.packed),
                  args.error,
                  launches_++};
      before_(l);
      for (int i = 0; i < kElements; ++i) {
        if (i != l.unwritten) l.out[i] = l.x[i] + *l.packed;
      }
      after_(l);
    };
    return {.workspace_bytes = 40,
            .launch = OnCpuStream(launch),
            .packing = Packing{.bytes = 4, .pack = OnCpuStream(pack)}};
  }

  Result<SelftestResult> RunAll(const SelftestOptions& options) {
    Registry registry;
    const auto infer = [](const Problem& p) { return Inferred{.outputs = {p.input(0)}}; };
    const auto describe = [](const Problem&, const ErrorWord&) { return "x is bad"; };
    EXPECT_TRUE(registry
                    .AddOp({"increment",
                            "",
                            {{"x", FloatDTypes(), "", false, x_in_place_}},
                            {{"out"}},
                            {},
                            infer,
                            describe})
                    .ok());
    kernel_.plan = [this](const Problem&, const DeviceInfo&, const PlanOptions& plan_options) {
      return plan_options.config == declined_ ? Result<Plan>(Decline("too odd")) : MakePlan();
    };
    EXPECT_TRUE(registry.AddKernel(kernel_).ok());
    const auto reference = [](const ReferenceRequest& request) {
      std::vector<double> values;
      for (const int64_t row : request.rows) {
        for (int i = 0; i < kLength; ++i) values.push_back(request.Load(0, row * kLength + i) + 1);
      }
      return values;
    };
    OpSuite suite = {"increment", [this] { return cases_; }, reference};
    suite.may_vary = [this](std::string_view kernel, std::string_view result) {
      return StrCat(kernel, " ", result) == varying_;
    };
    return RunSuites(*MakeCpuDevice(), {&suite, 1}, options, {}, registry);
  }

  CaseOutcome First() { return RunAll({.tiers = {cases_[0].tier}})->outcomes.at(0); }

  std::string Failure() {
    const CaseOutcome outcome = First();
    EXPECT_EQ(outcome.kind, Kind::kFailed);
    return outcome.message;
  }

  std::string FailureOf(const std::function<void(Launch&)>& fault) {
    after_ = fault;
    launches_ = 0;
    return Failure();
  }

  // The outputs are 2, where a rounding step of f32 is 2^-22.
  std::vector<Case> cases_ = {{"plain", {{"x", {DType::kF32, {kRows, kLength}}, Constant(1)}}}};
  Kernel kernel_ = {.op = "increment", .name = "increment.cpu", .configs = {"one", "two"}};
  std::string declined_ = "two";
  std::string varying_;
  bool x_in_place_ = false;
  std::function<void(Launch&)> before_ = [](Launch&) {};
  std::function<void(Launch&)> after_ = [](Launch&) {};
  int launches_ = 0;
};

TEST_F(Harness, PassesACorrectKernel) {
  const CaseOutcome outcome = First();
  EXPECT_EQ(outcome.kind, Kind::kPassed) << outcome;
  EXPECT_EQ(outcome.kernel, "increment.cpu");
  EXPECT_EQ(launches_, 2);
}

TEST_F(Harness, AllowsOneRoundingStepAndNoMore) {
  after_ = [](Launch& l) { l.out[7] += 0x1p-22F; };
  EXPECT_EQ(First().kind, Kind::kPassed);
  EXPECT_EQ(First().tolerance_used, 1);
  EXPECT_THAT(FailureOf([](Launch& l) { l.out[7] += 0x1p-21F; }), HasSubstr("out[1,2] is 2.0000"));
}

TEST_F(Harness, NamesTheWorstValueAndCountsTheBadOnes) {
  const auto fault = [](Launch& l) {
    l.out[3] = l.out[900] = 2.5F;
    l.out[13] = 9;
  };
  EXPECT_THAT(FailureOf(fault),
              AllOf(HasSubstr("out[2,3] is 9, expected 2"), HasSubstr("3 of 1000"),
                    HasSubstr("from out[0,3] to out[180,0]")));
}

TEST_F(Harness, WantsNaNAndInfExactlyWhereTheReferenceHasThem) {
  cases_[0].inputs[0].fill = Except(Constant(1), {{0, kNaN}, {1, kInf}});
  EXPECT_EQ(First().kind, Kind::kPassed);
  EXPECT_THAT(FailureOf([](Launch& l) { l.out[0] = 0; }), HasSubstr("out[0,0] is 0"));
  EXPECT_THAT(FailureOf([](Launch& l) { l.out[1] *= -1; }), HasSubstr("out[0,1] is -inf"));
  EXPECT_THAT(FailureOf([](Launch& l) { l.out[2] = l.out[0]; }), HasSubstr("out[0,2] is nan"));
  EXPECT_THAT(FailureOf([](Launch& l) { l.out[2] = l.out[1]; }), HasSubstr("out[0,2] is inf"));
}

TEST_F(Harness, CatchesAnUnwrittenOutputEvenWhereNaNIsRight) {
  cases_[0].inputs[0].fill = Constant(kNaN);
  before_ = [](Launch& l) { l.unwritten = 11; };
  EXPECT_THAT(Failure(), HasSubstr("out[2,1] is not written"));
}

TEST_F(Harness, CatchesStrayWrites) {
  EXPECT_THAT(FailureOf([](Launch& l) { l.out[kElements] = 0; }),
              HasSubstr("4 bytes, starting at the guard 0 bytes past the end of 'out'"));
  EXPECT_THAT(FailureOf([](Launch& l) { l.out[-2] = 0; }), HasSubstr("8 bytes before 'out'"));
  EXPECT_THAT(FailureOf([](Launch& l) { l.workspace[10] = 0; }), HasSubstr("end of the workspace"));
  EXPECT_THAT(FailureOf([](Launch& l) { l.x[4] = 0; }), HasSubstr("of input 'x'"));
  EXPECT_THAT(FailureOf([](Launch& l) { l.x[-1] = 0; }), HasSubstr("before input 'x'"));
  EXPECT_THAT(FailureOf([](Launch& l) { *l.packed = 3; }), HasSubstr("of the packed weights"));
  EXPECT_THAT(FailureOf([](Launch& l) { l.out[kElements] = l.x[kElements]; }),
              HasSubstr("past the end of 'out'"));
}

TEST_F(Harness, CatchesStrayReads) {
  EXPECT_THAT(FailureOf([](Launch& l) { l.out[0] += 0 * l.x[kElements]; }), HasSubstr("nan"));
  EXPECT_THAT(FailureOf([](Launch& l) { l.out[0] += 0 * *l.workspace; }), HasSubstr("nan"));
}

TEST_F(Harness, CatchesOneDifferentRunInHundreds) {
  cases_[0].repeats = 500;
  EXPECT_THAT(FailureOf([](Launch& l) { l.out[6] += l.number == 321 ? 0x1p-22F : 0; }),
              HasSubstr("out[1,1] differs between runs"));
}

TEST_F(Harness, LetsOnlyTheNamedResultOfTheNamedKernelVary) {
  const auto vary = [](Launch& l) { l.out[6] += l.number == 1 ? 0x1p-22F : 0; };
  for (const char* other : {"increment.cpu x", "increment.sm90 out"}) {
    varying_ = other;
    EXPECT_THAT(FailureOf(vary), HasSubstr("differs between runs"));
  }
  varying_ = "increment.cpu out";
  launches_ = 0;
  EXPECT_EQ(First().kind, Kind::kPassed);
  EXPECT_THAT(FailureOf([](Launch& l) { l.out[6] = 3; }), HasSubstr("out[1,1] is 3"));
}

TEST_F(Harness, ChecksTheLastRowOfASampledCase) {
  cases_[0].tier = Tier::kMedium;
  EXPECT_THAT(FailureOf([](Launch& l) { l.out[kElements - 1] = 0; }), HasSubstr("out[199,4]"));
}

TEST_F(Harness, ChecksAnInputThatIsChangedInPlace) {
  x_in_place_ = true;
  EXPECT_THAT(Failure(), HasSubstr("x[0,0] is 1, expected 2"));
  after_ = [](Launch& l) { std::copy_n(l.out, kElements, l.x); };
  EXPECT_EQ(First().kind, Kind::kPassed);
}

TEST_F(Harness, WantsTheExpectedErrorAndThenACleanRun) {
  EXPECT_THAT(FailureOf([](Launch& l) { ReportError(l.error, 1, 0, 0); }), HasSubstr("x is bad"));
  cases_.push_back(cases_[0]);
  cases_[0].error = "is bad";
  EXPECT_THAT(Failure(), HasSubstr("after the error, case plain failed"));
  EXPECT_THAT(FailureOf([](Launch&) {}), HasSubstr("expected INVALID_ARGUMENT with 'is bad'"));
  launches_ = 0;
  after_ = [](Launch& l) {
    if (l.number == 0) ReportError(l.error, 1, 0, 0);
  };
  EXPECT_EQ(First().kind, Kind::kPassed);
}

TEST_F(Harness, SkipsADeclineUnlessTheKernelMustRun) {
  declined_ = "";
  EXPECT_THAT(Failure(), HasSubstr("declined: too odd"));
  kernel_.priority = kTunedPriority;
  EXPECT_EQ(StrCat(First()), "skip increment.cpu plain: too odd");
  EXPECT_FALSE(RunAll({})->ok());
  cases_[0].must_run = {"increment.cpu"};
  EXPECT_THAT(Failure(), HasSubstr("declined: too odd"));
}

TEST_F(Harness, HoldsPlansToTheWorkspaceLimit) {
  cases_[0].workspace_limit = 39;
  EXPECT_THAT(Failure(), HasSubstr("wants 40 bytes of workspace"));
}

TEST_F(Harness, RunsWhatTheFiltersSelect) {
  const auto lines = [&](const SelftestOptions& options) {
    const Result<SelftestResult> result = RunAll(options);
    std::vector<std::string> all;
    for (const CaseOutcome& outcome : result->outcomes) all.push_back(StrCat(outcome));
    return all;
  };
  EXPECT_THAT(lines({.all_configs = true}), ElementsAre(HasSubstr("pass increment.cpu plain"),
                                                        HasSubstr("pass increment.cpu:one"),
                                                        HasSubstr("skip increment.cpu:two")));
  EXPECT_THAT(lines({.kernels = {"cpu:one"}, .cases = {"lai"}}), ElementsAre(HasSubstr("cpu:one")));
  EXPECT_THAT(RunAll({.ops = {"nope"}}).status().message(), HasSubstr("unknown operator"));
  EXPECT_THAT(RunAll({.kernels = {"nope"}}).status().message(), HasSubstr("are: increment.cpu"));
  EXPECT_THAT(RunAll({.cases = {"nope"}}).status().message(), HasSubstr("no case matches"));
  EXPECT_THAT(RunAll({.tiers = {Tier::kLarge}}).status().message(), HasSubstr("no case matches"));
}

TEST(Accuracy, IntegersAreExactAndOverflowIsInf) {
  const auto passes = [](DType dtype, double want, double got, Tolerance tolerance) {
    int64_t stored = 0;
    StoreElement(&stored, dtype, 0, got);
    return Judge({{"out", {dtype, {}}}, {0}, {want}, tolerance}, &stored).failure.empty();
  };
  EXPECT_TRUE(passes(DType::kI32, 5, 5, {}));
  EXPECT_FALSE(passes(DType::kI32, 5, 6, {}));
  EXPECT_TRUE(passes(DType::kF16, 7e4, kInf, {32, 0}));
  EXPECT_FALSE(passes(DType::kF16, 7e4, 65'504, {32, 0}));
  EXPECT_FALSE(passes(DType::kF16, 6e4, kInf, {32, 0}));
  EXPECT_TRUE(passes(DType::kF32, 100, 102, {1, 0.01}));
  EXPECT_FALSE(passes(DType::kF32, 100, 102.1, {1, 0.01}));
}

TEST(Accuracy, CheckResultsWantsEveryResultRight) {
  const HostTensors inputs =
      MakeInputs({.inputs = {{"a", {DType::kF32, {3}}}, {"b", {DType::kF32, {}}, Constant(0)}}});
  const NamedViews views = ViewsOf(inputs);
  const HostCall call = *MakeCall("add", views);
  const std::vector<float> zeros(3);
  EXPECT_TRUE(CheckResults(call, {{"out", views.at("a")}}).ok());
  EXPECT_THAT(CheckResults(call, {}).message(), HasSubstr("'out' is missing"));
  EXPECT_THAT(CheckResults(call, {{"out", views.at("b")}}).message(), HasSubstr("expected f32[3]"));
  EXPECT_THAT(CheckResults(call, {{"out", {views.at("a").spec, zeros.data()}}}).message(),
              HasSubstr("3 of 3"));
}

TEST(Sampling, TakesTheEndsTheTileEdgesAndTheLongOffsets) {
  const std::vector<int64_t> rows = SampleRows({DType::kF32, {70'001, 65'536}}, 64);
  EXPECT_THAT(rows, IsSupersetOf({0, 63, 64, 127, 128, 32'767, 32'768, 65'536, 69'888, 70'000}));
  EXPECT_TRUE(std::ranges::is_sorted(rows));
  EXPECT_LT(rows.size(), 80);
  EXPECT_THAT(SampleRows({DType::kF32, {3, 9}}, 64), ElementsAre(0, 1, 2));
  EXPECT_THAT(SampleRows({DType::kF32, {3, 0}}, 64), ElementsAre());
}

TEST(Report, EndsWithTheCountsOrIsOneJsonDocument) {
  SelftestOptions options = {.device = "cpu", .ops = {"add"}, .cases = {"special"}};
  std::ostringstream text;
  EXPECT_TRUE(RunSelftest(options, text)->ok());
  EXPECT_THAT(text.str(), EndsWith("\n3 passed, 0 failed, 0 skipped\n"));
  options.json = true;
  std::ostringstream json;
  EXPECT_TRUE(RunSelftest(options, json)->ok());
  const auto document = nlohmann::json::parse(json.str());
  EXPECT_EQ(document["passed"].get<int>(), 3);
  EXPECT_EQ(document["cases"][2]["kernel"].get<std::string>(), "add.cpu");
}

TEST(Report, NamesTheCaseThatWasInterrupted) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto interrupt = [] {
    const CrashReport crash_report;
    CrashReport::Set("gemm.cpu slow");
    static_cast<void>(raise(SIGTERM));
  };
  EXPECT_EXIT(interrupt(), ::testing::KilledBySignal(SIGTERM), "stopped during gemm.cpu slow");
}

TEST_F(Harness, RunsEachCaseInOneShard) {
  constexpr size_t kShards = 3;
  size_t runs = 0;
  for (size_t shard = 0; shard < kShards; ++shard) {
    const Result<SelftestResult> result = RunAll({.shard = shard, .shards = kShards});
    if (result.ok()) runs += result->outcomes.size();
  }
  EXPECT_EQ(runs, RunAll({})->outcomes.size());
}

class DeviceTools : public OnDevice {};

INSTANTIATE_TEST_SUITE_P(On, DeviceTools, ::testing::Values("cpu", "gpu"), ParameterAsName);

TEST_P(DeviceTools, CompareFindsTheFirstDifferenceAtAnyAlignment) {
  constexpr int64_t kBytes = 1 << 20;
  const Memory memory = *device().Allocate(2 * kBytes + kAlignment);
  const auto stream = *device().CreateStream();
  auto* const data = static_cast<std::byte*>(memory.get());
  auto* const slot = reinterpret_cast<Difference*>(data + 2 * kBytes);
  for (const int64_t start : {0, 3}) {
    for (const std::byte* original : {data + kBytes + start, static_cast<std::byte*>(nullptr)}) {
      Difference found = {};
      ASSERT_TRUE(stream->FillBytes(data, 7, 2 * kBytes).ok() &&
                  stream->FillBytes(slot, 0, sizeof(found)).ok() &&
                  stream->FillBytes(data + 70'001, 8, 20).ok() &&
                  stream->FillBytes(data + kBytes - 2, 8, 2).ok() &&
                  Compare(device().info().backend, *stream,
                          {data + start, kBytes - start - 1, original, 7, slot})
                      .ok() &&
                  stream->CopyToHost(&found, slot, sizeof(found)).ok() &&
                  stream->Synchronize().ok());
      EXPECT_EQ(found.bytes, 21);
      EXPECT_EQ(found.first(), 70'001 - start);
    }
  }
}

}  // namespace
}  // namespace kernelserve
