// The emulator itself, the GPU runtime's source on it, and every operator's GPU kernels on it.
#include <dlfcn.h>
#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <cstring>
#include <set>

#include "kernels/backends/emulator/models.h"
#include "kernels/backends/gpu_uuid.h"
#include "kernels/backends/kernel_name.h"
#include "kernels/backends/open_device.h"
#include "kernels/harness/host_call.h"
#include "kernels/harness/run_call.h"
#include "kernels/harness/selftest.h"
#include "tests/backends/probes/probes.h"

namespace kernelserve {
namespace {

using ::testing::Contains;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsNan;

// An index into emulator::kModels.
class Emulator : public ::testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    Result<std::unique_ptr<Device>> opened = OpenDevice(model().id);
    ASSERT_TRUE(opened.ok()) << opened.status();
    device = *std::move(opened);
    stream = *device->CreateStream();
  }

  static const emulator::Model& model() { return emulator::kModels.at(GetParam()); }

  Status Run(Probe probe) {
    void* library = dlopen("libkernelserve_emulator.so", RTLD_NOW | RTLD_NOLOAD);
    Status status;
    reinterpret_cast<RunProbeFn*>(dlsym(library, kRunProbeSymbol))(probe, stream.get(), out.data(),
                                                                   &status);
    return status;
  }

  std::unique_ptr<Device> device;
  std::unique_ptr<Stream> stream;
  alignas(16) std::array<float, kProbeBlocks * kProbeThreads> out = {};
};

INSTANTIATE_TEST_SUITE_P(Models, Emulator, ::testing::Range<int>(0, emulator::kModels.size()));

TEST_P(Emulator, RunsBarriersAndShuffles) {
  ASSERT_TRUE(Run(Probe::kNeighbour).ok());
  for (size_t i = 0; i < out.size(); ++i) EXPECT_EQ(out[i], (i % kProbeThreads) ^ 64);
  ASSERT_TRUE(Run(Probe::kGroupSum).ok());
  for (size_t i = 0; i < out.size(); ++i) EXPECT_EQ(out[i], i % kProbeThreads / 32 * 1024 + 496);
  ASSERT_TRUE(Run(Probe::kWaveWidth).ok());
  EXPECT_THAT(out, Each(model().wave_width));
}

TEST_P(Emulator, ShowsRacesAndUnwrittenSharedMemoryAsNaN) {
  ASSERT_TRUE(Run(Probe::kNeighbourWithoutBarrier).ok());
  EXPECT_EQ(std::isnan(out.front()), !model().reversed);
  EXPECT_EQ(std::isnan(out.back()), model().reversed);
  ASSERT_TRUE(Run(Probe::kUnwrittenShared).ok());
  EXPECT_THAT(out, Each(IsNan()));
}

TEST_P(Emulator, NamesFaultsAndGoesOn) {
  EXPECT_THAT(Run(Probe::kDynamicOverrun).message(), HasSubstr("past its dynamic shared memory"));
  EXPECT_THAT(Run(Probe::kMisalignedVector).message(), HasSubstr("misaligned address at"));
  EXPECT_THAT(Run(Probe::kDivergentShuffle).message(), HasSubstr("while others shuffle"));
  EXPECT_TRUE(Run(Probe::kNeighbour).ok());
}

using GpuRuntime = Emulator;
INSTANTIATE_TEST_SUITE_P(Emulated, GpuRuntime, ::testing::Values(0));

TEST_P(GpuRuntime, ReportsEachLaunchByName) {
  std::vector<std::string> names;
  stream->on_launch = [&](std::string_view name) {
    names.emplace_back(name);
    return names.size() < 2 ? Status() : Aborted("enough");
  };
  EXPECT_TRUE(Run(Probe::kWaveWidth).ok());
  EXPECT_EQ(stream->FillRandom(out.data(), DType::kF32, 4, {}).code(), StatusCode::kAborted);
  EXPECT_THAT(names, ElementsAre("ProbeKernel", "FillRandomKernel"));
}

TEST_P(GpuRuntime, GathersSmallCopiesOfAnySizeAndAlignmentIntoFewLaunches) {
  constexpr int64_t kSlot = 1 << 17;
  std::vector<uint8_t> from(kSlot);
  for (size_t i = 0; i < from.size(); ++i) from[i] = 1 + (i % 251);
  std::vector<uint8_t> to(18 * kSlot, 0xFF);
  std::vector<uint8_t> expected = to;
  std::vector<SmallCopy> copies;
  for (const int64_t bytes : {0, 1, 24, 4096, 70'001, 100'000}) {
    for (const int64_t skew : {0, 1, 4}) {
      const int64_t at = (std::ssize(copies) * kSlot) + skew;
      const bool zeros = skew == 4;
      copies.push_back({&to[at], zeros ? nullptr : from.data(), bytes});
      for (int64_t i = 0; i < bytes; ++i) expected[at + i] = zeros ? 0 : from[i];
    }
  }
  int launches = 0;
  stream->on_launch = [&](std::string_view /*name*/) {
    ++launches;
    return Status();
  };
  ASSERT_TRUE(stream->CopySmall(copies).ok());
  EXPECT_TRUE(to == expected);
  EXPECT_EQ(launches, 2);
}

TEST_P(GpuRuntime, PinsUntilTheResultDies) {
  Result<Memory> pinned = device->Pin(out.data(), sizeof(out));
  ASSERT_TRUE(pinned.ok()) << pinned.status();
  EXPECT_FALSE(device->Pin(out.data(), sizeof(out)).ok());
  pinned->reset();
  EXPECT_TRUE(device->Pin(out.data(), sizeof(out)).ok());
  EXPECT_TRUE(device->Pin(out.data(), 0).ok());
}

TEST_P(GpuRuntime, SharesOneMappingAmongTheUsersOfAHandle) {
  std::string handle(64, '\0');
  EXPECT_EQ(device->OpenIpcHandle(handle).status().code(), StatusCode::kInvalidArgument);
  EXPECT_THAT(device->OpenIpcHandle("short").status().message(),
              HasSubstr("has 5 bytes; expected 64"));
  const Memory theirs = *device->Allocate(1000);
  const void* address = theirs.get();
  std::memcpy(handle.data(), static_cast<const void*>(&address), sizeof(address));
  EXPECT_THAT((*OpenDevice(emulator::kModels[1].id))->OpenIpcHandle(handle).status().message(),
              HasSubstr("another GPU"));
  // The second round could not open a handle that the first had left open.
  for (int round = 0; round < 2; ++round) {
    Result<ForeignMemory> first = device->OpenIpcHandle(handle);
    const Result<ForeignMemory> second = device->OpenIpcHandle(handle);
    ASSERT_TRUE(first.ok() && second.ok()) << first.status() << second.status();
    first->memory.reset();
    EXPECT_EQ(second->memory.get(), address);
    EXPECT_EQ(second->bytes, 1000);
  }
}

TEST(GpuNames, AreAsUsersKnowThem) {
  std::array<std::byte, 16> bytes = {};
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::byte>(0xf0 - 15 * i);
  EXPECT_EQ(GpuUuid(bytes), "GPU-f0e1d2c3-b4a5-9687-7869-5a4b3c2d1e0f");
  // void a::(anonymous namespace)::Run<a::T<8>>(int)
  EXPECT_EQ(ShortKernelName("_ZN1a12_GLOBAL__N_13RunINS_1TILi8EEEEEvi"), "Run");
  EXPECT_EQ(ShortKernelName("plain"), "plain");
}

TEST(Auto, NeverChoosesTheEmulator) {
  ASSERT_TRUE(OpenDevice(emulator::kModels[0].id).ok());
  EXPECT_NE((*OpenDevice("auto"))->info().backend, emulator::kBackend);
}

std::vector<std::string> OperatorNames() {
  std::vector<std::string> names;
  for (const OpSuite& suite : Suites()) names.push_back(suite.op);
  return names;
}

class Emulated : public ::testing::TestWithParam<std::string> {};

INSTANTIATE_TEST_SUITE_P(All, Emulated, ::testing::ValuesIn(OperatorNames()),
                         [](const auto& info) { return info.param; });

// An even spread of the cases that are quick to emulate; `half` picks one of two that share few.
// `kernelserve selftest` runs them all.
OpSuite QuickSample(const std::string& op, size_t half) {
  constexpr size_t kMostCases = 32;
  OpSuite suite = **FindSuite(op);
  std::vector<Case> quick;
  for (Case& test : suite.cases()) {
    const Result<Problem> problem = MakeProblem(**Registry::Global().FindOp(op), test);
    if (test.tier != Tier::kSmall || !problem.ok()) continue;
    if (problem->cost.flops <= 2e7 && problem->cost.bytes <= 5e5) quick.push_back(std::move(test));
  }
  // The step is odd, so that it does not keep to one of the dtypes that cases alternate between.
  const size_t step = quick.size() / (2 * kMostCases) | 1;
  std::vector<Case> sample;
  std::set<std::vector<std::string>> named;
  for (size_t i = 0; i < quick.size(); ++i) {
    // A kernel that takes few problems could otherwise fall between the steps.
    const bool first_to_name = named.insert(quick[i].must_run).second;
    if (first_to_name || i % (2 * step) == half * step) sample.push_back(quick[i]);
  }
  suite.cases = [sample] { return sample; };
  return suite;
}

// These two have both widths and both orders between them.
TEST_P(Emulated, PassesItsQuickCases) {
  size_t half = 0;
  for (const char* name : {"emulator:wave32", "emulator:wave64-reversed"}) {
    const Result<std::unique_ptr<Device>> device = OpenDevice(name);
    ASSERT_TRUE(device.ok()) << device.status();
    const std::vector<const Kernel*> kernels =
        Registry::Global().Kernels(GetParam(), (*device)->info());
    if (kernels.empty()) GTEST_SKIP() << "the emulator has no device code of this operator";
    const OpSuite suite = QuickSample(GetParam(), half++);
    const Result<SelftestResult> result = RunSuites(**device, {&suite, 1}, {});
    ASSERT_TRUE(result.ok()) << result.status();
    std::set<std::string> passed;
    for (const CaseOutcome& outcome : result->outcomes) {
      EXPECT_NE(outcome.kind, CaseOutcome::Kind::kFailed) << name << ": " << outcome;
      if (outcome.kind == CaseOutcome::Kind::kPassed) passed.insert(outcome.kernel);
    }
    for (const Kernel* kernel : kernels) EXPECT_THAT(passed, Contains(kernel->name)) << name;
  }
}

void ExpectOnlyPasses(const Result<SelftestResult>& result, size_t at_least) {
  ASSERT_TRUE(result.ok()) << result.status();
  EXPECT_GE(result->outcomes.size(), at_least);
  for (const CaseOutcome& outcome : result->outcomes) {
    EXPECT_EQ(outcome.kind, CaseOutcome::Kind::kPassed) << outcome;
  }
}

// These options have device code of their own inside one kernel, which a sample could miss.
TEST(EmulatedOptions, PassTheirCases) {
  const std::array suites = {**FindSuite("gemm"), **FindSuite("attention"),
                             **FindSuite("attention_backward")};
  const Result<SelftestResult> result = RunSuites(
      **OpenDevice("emulator:wave64-reversed"), suites,
      {.kernels = {"portable", "dequantize"},
       .cases = {"fp8_rows_bf16_5", "fp8_activations_bf16", "mxfp4_rows_bf16_1", "mxfp4_residual",
                 "sinks_token", "latent_dense_bf16", "d_mask_tiles_q", "d_mask_packed"}});
  ExpectOnlyPasses(result, 15);
}

TEST(EmulatedLatentAttention, PassesWithItsKeysSplitInEitherWidthAndTile) {
  const OpSuite suite = **FindSuite("attention");
  for (const char* name : {"emulator:wave32", "emulator:wave64-reversed"}) {
    const Result<SelftestResult> result =
        RunSuites(**OpenDevice(name), {&suite, 1},
                  {.kernels = {"sm80_latent:few_rows", "sm80_latent:many_rows",
                               "mfma_latent:few_rows", "mfma_latent:many_rows"},
                   .cases = {"latent_split"}});
    SCOPED_TRACE(name);
    ASSERT_NO_FATAL_FAILURE(ExpectOnlyPasses(result, 8));
    EXPECT_EQ(result->outcomes.size(), 8);
  }
}

TEST(EmulatedAttention, PassesWithABiasWithBlocksOfAMaskAndOnMixedBatches) {
  const OpSuite suite = **FindSuite("attention");
  const auto expect_passes = [&](const char* device, const char* kernel,
                                 const std::vector<std::string>& cases, size_t least) {
    ExpectOnlyPasses(
        RunSuites(**OpenDevice(device), {&suite, 1}, {.kernels = {kernel}, .cases = cases}), least);
  };
  expect_passes("emulator:wave32-reversed", "sm80_masked",
                {"bias_runs_bf16", "bias_shared", "bias_own", "bias_of_", "bias_packed", "bias_nan",
                 "bias_finite", "mask_blocks", "heads_of_32"},
                21);
  expect_passes("emulator:wave32-reversed", "mixed", {"mixed_"}, 5);
  expect_passes("emulator:wave64-reversed", "portable",
                {"bias_runs_bf16", "bias_packed", "mask_blocks_group"}, 3);
}

// A kernel that multiplied these values by their probabilities of 0 would give NaN.
TEST(HiddenBlocks, AreSkipped) {
  constexpr int64_t kKeys = 320;
  const auto shown = [](int64_t key) { return key >= 128 && key < 192; };
  const TensorSpec keys = {DType::kF16, {1, kKeys, 1, 8}};
  for (const DType dtype : {DType::kBool, DType::kF32}) {
    const double hides = dtype == DType::kBool ? 0 : -INFINITY;
    const HostTensors inputs = MakeInputs(
        {.inputs = {{"q", {DType::kF16, {1, 3, 2, 8}}},
                    {"k", keys},
                    {"v", keys, [&](int64_t i) { return shown(i / 8) ? 3 : NAN; }},
                    {"mask", {dtype, {kKeys}}, [&](int64_t i) { return shown(i) ? 1 : hides; }}}});
    const HostCall call = *MakeCall("attention", ViewsOf(inputs));
    for (const auto& [device, kernel] : {std::pair{"cpu", "cpu"},
                                         {"emulator:wave64", "portable"},
                                         {"emulator:wave32", "sm80_masked"}}) {
      const Result<CallResults> ran = RunCall(**OpenDevice(device), call, kernel);
      ASSERT_TRUE(ran.ok()) << ran.status();
      std::array<float, 48> out = {};
      ToFloats(ran->results.at("out").data(), DType::kF16, 0, out.size(), out.data());
      EXPECT_THAT(out, Each(::testing::FloatNear(3, 0.01F))) << kernel;
    }
  }
}

TEST(EmulatedMxfp8Attention, PassesOnTheMatrixUnitsInEitherWidth) {
  const OpSuite suite = **FindSuite("attention");
  for (const char* name : {"emulator:wave32", "emulator:wave64-reversed"}) {
    const Result<SelftestResult> result =
        RunSuites(**OpenDevice(name), {&suite, 1},
                  {.kernels = {"sm80_mxfp8", "mfma_mxfp8"}, .cases = {"mxfp8"}});
    ASSERT_TRUE(result.ok()) << result.status();
    int passed = 0;
    for (const CaseOutcome& outcome : result->outcomes) {
      EXPECT_NE(outcome.kind, CaseOutcome::Kind::kFailed) << name << ": " << outcome;
      passed += static_cast<int>(outcome.kind == CaseOutcome::Kind::kPassed);
    }
    EXPECT_GE(passed, 13) << name;
  }
}

TEST(EmulatedMoe, PassesForFewTokensInEitherWidth) {
  const OpSuite suite = **FindSuite("moe");
  for (const char* name : {"emulator:wave32", "emulator:wave64-reversed"}) {
    const Result<SelftestResult> result =
        RunSuites(**OpenDevice(name), {&suite, 1}, {.kernels = {"gemv"}, .cases = {"few_tokens"}});
    SCOPED_TRACE(name);
    ExpectOnlyPasses(result, 7);
  }
}

TEST(EmulatedMatrixGradients, PassInEachWidthAndUnderStrongDecay) {
  const std::array suites = {**FindSuite("gdpa_backward"), **FindSuite("kda_backward")};
  const Result<SelftestResult> result =
      RunSuites(**OpenDevice("emulator:wave32-reversed"), suites,
                {.kernels = {"sm80"},
                 .cases = {"steps_", "wide_keys", "fast_decay_bf16", "resets_bf16", "zero_beta",
                           "nan", "head_by_head_bf16"}});
  ExpectOnlyPasses(result, 12);
}

TEST(EmulatedSplitProducts, KeepTheRangeAndTheBitsOfF32) {
  const std::array suites = {**FindSuite("grouped_gemm"), **FindSuite("trimul"),
                             **FindSuite("attention")};
  const Result<SelftestResult> result =
      RunSuites(**OpenDevice("emulator:wave32"), suites,
                {.kernels = {"attention.sm80_split", "grouped_gemm.sm80_split:128x96",
                             "trimul.sm80_split:128x64"},
                 .cases = {"bf16_terms"}});
  ExpectOnlyPasses(result, 22);
}

// The tile that small cases would not choose, with several tiles each way, turns of every stage,
// and b in both layouts.
TEST(EmulatedGemm, PassesOnEveryTileOfTheMatrixKernels) {
  OpSuite suite = **FindSuite("gemm");
  suite.cases = [] {
    return std::vector<Case>{
        {.name = "nn",
         .inputs = {{"a", {DType::kF16, {130, 168}}}, {"b", {DType::kF16, {168, 264}}}}},
        {.name = "nt",
         .inputs = {{"a", {DType::kBF16, {130, 168}}}, {"b", {DType::kBF16, {259, 168}}}},
         .attrs = {{"trans_b", true}}}};
  };
  for (const emulator::Model& model : emulator::kModels) {
    const Result<SelftestResult> result = RunSuites(
        **OpenDevice(model.id), {&suite, 1}, {.kernels = {"sm80", "mfma"}, .all_configs = true});
    ASSERT_TRUE(result.ok()) << result.status();
    EXPECT_EQ(result->outcomes.size(), 6);
    for (const CaseOutcome& outcome : result->outcomes) {
      EXPECT_EQ(outcome.kind, CaseOutcome::Kind::kPassed) << model.id << ": " << outcome;
    }
  }
}

// Planning needs no card.
TEST(MatrixKernels, AreChosenOnTheCardsThatTheyAreFor) {
  const Case test = {.inputs = {{"x", {DType::kBF16, {512, 512}}},
                                {"w", {DType::kBF16, {2, 512, 512}}},
                                {"split_sizes", {DType::kI32, {2}}}}};
  const Problem problem = *MakeProblem(**Registry::Global().FindOp("grouped_gemm"), test);
  const auto choice = [&](Backend backend, const char* arch, std::string_view wanted = {}) {
    const DeviceInfo card = {.backend = backend,
                             .arch = arch,
                             .processors = 100,
                             .f32_flops_per_second = 1e13,
                             .bytes_per_second = 1e12};
    const Result<PlannedKernel> planned = Registry::Global().Select(problem, card, wanted);
    return planned.ok() ? planned->kernel->name : planned.status().message();
  };
  for (const char* backend : {"cuda", "hip"}) {
    const std::string why = OpenDevice(backend).status().message();
    if (why.starts_with("this build has no")) GTEST_SKIP() << why;
  }
  EXPECT_EQ(choice(Backend::kCuda, "sm_75"), "grouped_gemm.portable");
  for (const char* arch : {"sm_80", "sm_86", "sm_89", "sm_100", "sm_120"}) {
    EXPECT_EQ(choice(Backend::kCuda, arch), "grouped_gemm.sm80") << arch;
  }
  EXPECT_NE(choice(Backend::kCuda, "sm_90"), "grouped_gemm.sm80");
  EXPECT_EQ(choice(Backend::kCuda, "sm_90", "sm80"), "grouped_gemm.sm80");
  EXPECT_EQ(choice(Backend::kHip, "gfx942"), "grouped_gemm.mfma");
  EXPECT_EQ(choice(Backend::kHip, "gfx1100"), "grouped_gemm.portable");
}

}  // namespace
}  // namespace kernelserve
