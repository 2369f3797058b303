// kernels/core and the CPU device.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <cmath>
#include <future>
#include <limits>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/backends/open_device.h"
#include "kernels/core/attr_coercion.h"
#include "kernels/core/registry.h"
#include "kernels/core/shape_checks.h"
#include "kernelserve/convert.h"

namespace kernelserve {
namespace {

using enum DType;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Between two neighbouring finite codes, each half goes to the nearer and a tie to the even one.
template <typename Code>
void ExpectNearestEven(float (*decode)(Code), Code (*encode)(float), int largest_finite) {
  for (int code = 0; code < largest_finite; ++code) {
    const float low = decode(static_cast<Code>(code));
    const float tie = low + (decode(static_cast<Code>(code + 1)) - low) / 2;
    ASSERT_EQ(encode(low), code);
    ASSERT_EQ(encode(std::nextafter(tie, 0.0F)), code);
    ASSERT_EQ(encode(tie), code + code % 2);
    ASSERT_EQ(encode(std::nextafter(tie, kInfinity)), code + 1);
  }
}

TEST(Convert, EveryBF16PatternSurvivesARoundTrip) {
  for (int bits = 0; bits < 65'536; ++bits) {
    ASSERT_EQ(FloatToBF16(BF16ToFloat(static_cast<uint16_t>(bits))), bits);
  }
  EXPECT_TRUE(std::isnan(BF16ToFloat(FloatToBF16(std::bit_cast<float>(0x7f800001U)))));
  EXPECT_EQ(RoundTo(kBF16, std::numeric_limits<float>::max()), kInfinity);
}

TEST(Convert, EveryF16PatternHasItsValue) {
  for (int bits = 0; bits < 65'536; ++bits) {
    const int exponent = bits >> 10 & 31;
    const int fraction = bits & 1023;
    const float value = F16ToFloat(static_cast<uint16_t>(bits));
    if (exponent == 31 && fraction != 0) {
      ASSERT_TRUE(std::isnan(value) && std::isnan(F16ToFloat(FloatToF16(value))));
      continue;
    }
    const double magnitude =
        exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
    ASSERT_EQ(value, (bits >> 15 == 0 ? 1 : -1) * (exponent == 31 ? kInfinity : magnitude));
    ASSERT_EQ(FloatToF16(value), bits);
  }
  EXPECT_EQ(RoundTo(kF16, 65'519), 65'504);
  EXPECT_EQ(RoundTo(kF16, 65'520), kInfinity);
}

TEST(Convert, NarrowingRoundsToNearestEven) {
  ExpectNearestEven(BF16ToFloat, FloatToBF16, 0x7f7f);
  ExpectNearestEven(F16ToFloat, FloatToF16, 0x7bff);
  ExpectNearestEven(E4M3ToFloat, FloatToE4M3, 0x7e);
}

TEST(Convert, EightBitFloatsHaveTheirLimits) {
  EXPECT_EQ(E4M3ToFloat(1), 0x1p-9F);
  EXPECT_EQ(RoundTo(kE4M3, -1e9), -448);
  EXPECT_TRUE(std::isnan(E4M3ToFloat(0x7f)) && std::isnan(E4M3ToFloat(0xff)));
  EXPECT_EQ(E8M0ToFloat(0), 0x1p-127F);
  EXPECT_EQ(E8M0ToFloat(127), 1);
  EXPECT_TRUE(std::isnan(E8M0ToFloat(0xff)));
}

TEST(Convert, IntegersTruncateAndSaturate) {
  EXPECT_EQ(RoundTo(kI32, -2.9), -2);
  EXPECT_EQ(RoundTo(kI32, 1e10), 2'147'483'647);
  EXPECT_EQ(RoundTo(kI64, -1e30), -0x1p63);
  EXPECT_EQ(RoundTo(kI32, std::nan("")), 0);
  EXPECT_EQ(RoundTo(kU8, -1), 0);
  EXPECT_EQ(RoundTo(kU8, 300), 255);
  EXPECT_EQ(RoundTo(kBool, 0.25), 1);
}

TEST(DTypes, TakeOtherLibrariesSpellings) {
  for (const DType dtype : kAllDTypes) EXPECT_EQ(*ParseDType(DTypeName(dtype)), dtype);
  for (const char* name : {"bfloat16", "BF16", "torch.bfloat16", "ml_dtypes.bfloat16"}) {
    EXPECT_EQ(*ParseDType(name), kBF16) << name;
  }
  for (const char* name : {"half", "torch.float16", "F16", "np.float16"}) {
    EXPECT_EQ(*ParseDType(name), kF16) << name;
  }
  for (const char* name : {"", "torch.", "float64", "f32 "}) {
    EXPECT_THAT(ParseDType(name).status().message(), HasSubstr("unknown dtype")) << name;
  }
}

TEST(Tensors, RefuseSizesThatCouldOverflow) {
  const auto refusal = [](const Shape& shape) { return TensorSpec{kF32, shape}.Validate(); };
  constexpr int64_t kHalf = int64_t{1} << 22;
  EXPECT_TRUE(refusal({kHalf, kHalf}).ok());
  EXPECT_THAT(refusal({kHalf, kHalf + 1}).message(), HasSubstr("overflows"));
  EXPECT_THAT(refusal({0, kHalf << 10, kHalf << 10}).message(), HasSubstr("overflows"));
  EXPECT_THAT(refusal({-1, -1}).message(), HasSubstr("negative"));
  EXPECT_THAT(refusal(Shape(kMaxRank + 1, 1)).message(), HasSubstr("rank 9"));
  EXPECT_FALSE((TensorSpec{static_cast<DType>(0), {}}.Validate().ok()));
}

TEST(Tensors, BroadcastAsInNumPy) {
  EXPECT_EQ(BroadcastShapes(Shape{3, 1}, Shape{2, 1, 0}), (Shape{2, 3, 0}));
  EXPECT_EQ(BroadcastShapes(Shape{2}, Shape{0}), std::nullopt);
  EXPECT_THAT(BroadcastStrides(Shape{3, 1, 5}, Shape{2, 3, 4, 5}), ElementsAre(0, 5, 0, 1));
}

TEST(Messages, QuoteEscapesAndCuts) {
  EXPECT_EQ(Quote("a'\n\xff"), R"('a\'\x0a\xff')");
  EXPECT_LT(Quote(std::string(1 << 20, 'a')).size(), 300);
}

TEST(Attributes, AreCoercedOnlyWhereNothingIsLost) {
  using enum AttrType;
  const auto coerce = [](AttrType type, const AttrValue& value) {
    const Result<AttrValue> result = CoerceAttr({"n", type}, value);
    return result.ok() ? std::optional(*result) : std::nullopt;
  };
  EXPECT_EQ(coerce(kInt, 2.0), AttrValue(int64_t{2}));
  EXPECT_EQ(coerce(kInt, "-3"), AttrValue(int64_t{-3}));
  EXPECT_EQ(coerce(kFloat, int64_t{1}), AttrValue(1.0));
  EXPECT_EQ(coerce(kFloat, "+5e-1"), AttrValue(0.5));
  EXPECT_EQ(coerce(AttrType::kBool, "True"), AttrValue(true));
  EXPECT_EQ(coerce(AttrType::kBool, int64_t{0}), AttrValue(false));
  EXPECT_EQ(coerce(kDType, "torch.half"), AttrValue("f16"));
  for (const AttrValue& lossy :
       std::vector<AttrValue>{2.5, 1e300, "3x", "", "99999999999999999999"}) {
    EXPECT_EQ(coerce(kInt, lossy), std::nullopt) << AttrToString(lossy);
  }
  EXPECT_EQ(coerce(kFloat, "nan"), std::nullopt);
  EXPECT_EQ(coerce(AttrType::kBool, int64_t{2}), std::nullopt);
  EXPECT_EQ(coerce(kString, 1.0), std::nullopt);
  EXPECT_EQ(CoerceAttr({"mode", kString, "a", "", {"a", "b"}}, "c").status().message(),
            "attribute 'mode' is 'c'; expected one of a, b");
}

class Selection : public ::testing::Test {
 protected:
  Selection() {
    const auto infer = [](const Problem& p) { return Inferred{{p.input(0), p.input(0)}}; };
    EXPECT_TRUE(registry_
                    .AddOp({"copy",
                            "",
                            {{"x", {kF32}}},
                            {{"out"}, {"extra", "", true}},
                            {{"n", AttrType::kInt, int64_t{4}}},
                            infer})
                    .ok());
  }

  // A negative workspace stands for a kernel that declines.
  Status Add(Kernel kernel, int64_t workspace = 0) {
    kernel.op = "copy";
    kernel.plan = [=](const Problem&, const DeviceInfo&, const PlanOptions& o) -> Result<Plan> {
      if (workspace < 0) return Decline("not today");
      return Plan{.config = o.config, .workspace_bytes = workspace};
    };
    return registry_.AddKernel(kernel);
  }

  Result<Problem> Make(const NamedSpecs& inputs, const Attrs& attrs = {},
                       const std::vector<std::string>& outputs = {}) {
    return MakeProblem(**registry_.FindOp("copy"), inputs, attrs, outputs);
  }

  // The chosen kernel's name and configuration, or the error's message.
  std::string Select(std::string_view wanted = {}, int64_t limit = 1000) {
    const auto chosen = registry_.Select(*Make(x_), {.id = "cpu", .arch = "ours"}, wanted, limit);
    return chosen.ok() ? chosen->kernel->name + chosen->plan.config : chosen.status().message();
  }

  const NamedSpecs x_ = {{"x", {kF32, {2}}}};

 private:
  Registry registry_;
};

TEST_F(Selection, ValidatesACallAgainstTheSchema) {
  EXPECT_EQ(Make(x_)->ToString(), "copy x=f32[2] n=4");
  EXPECT_EQ(Make(x_, {{"n", "5"}}, {"extra"})->ToString(), "copy x=f32[2] n=5 +extra");
  EXPECT_EQ(Make(x_)->cost.bytes, 16);
  EXPECT_EQ(Make({}).status().message(), "copy: input 'x' is missing");
  EXPECT_THAT(Make({{"y", {}}}).status().message(), HasSubstr("unknown input 'y'"));
  EXPECT_THAT(Make({{"x", {kF16}}}).status().message(), HasSubstr("has dtype f16"));
  EXPECT_THAT(Make(x_, {{"m", true}}).status().message(), HasSubstr("its attributes are: n"));
  EXPECT_THAT(Make(x_, {}, {"lse"}).status().message(), HasSubstr("unknown output 'lse'"));
}

TEST_F(Selection, TakesTheBestKernelOfTheDeviceThatAcceptsAndFits) {
  ASSERT_TRUE(Add({.name = "copy.gpu", .backend = Backend::kCuda, .priority = 9}).ok());
  ASSERT_TRUE(Add({.name = "copy.foreign", .arch = "theirs", .priority = 8}).ok());
  ASSERT_TRUE(Add({.name = "copy.picky", .priority = 7}, -1).ok());
  EXPECT_EQ(Select(), "copy: no kernel on cpu takes this problem; copy.picky: not today");
  ASSERT_TRUE(Add({.name = "copy.lean", .priority = 1}, 10).ok());
  ASSERT_TRUE(Add({.name = "copy.fast", .arch = "ours", .priority = 2}, 100).ok());
  EXPECT_EQ(Select(), "copy.fast");
  EXPECT_EQ(Select({}, 99), "copy.lean");
  EXPECT_EQ(Select({}, 1), "copy.lean");
  const auto best_here = [](const Problem&, const DeviceInfo&) { return 3; };
  ASSERT_TRUE(Add({.name = "copy.special", .priority_for = best_here}).ok());
  EXPECT_EQ(Select(), "copy.special");
  EXPECT_EQ(Add({.name = "copy.lean"}).code(), StatusCode::kAlreadyExists);
}

TEST_F(Selection, TakesANamedKernelOrSaysWhyNot) {
  ASSERT_TRUE(Add({.name = "copy.picky", .priority = 7}, -1).ok());
  ASSERT_TRUE(Add({.name = "copy.plain", .configs = {"A", "B"}}).ok());
  EXPECT_EQ(Select("plain"), "copy.plain");
  EXPECT_EQ(Select("copy.plain:B"), "copy.plainB");
  EXPECT_THAT(Select("plain:C"), HasSubstr("it has: A, B"));
  EXPECT_THAT(Select("picky"), HasSubstr("declines this problem: not today"));
  EXPECT_THAT(Select("sm90"), AllOf(HasSubstr("no kernel 'sm90'"), HasSubstr("copy.plain")));
}

TEST(CpuDevice, StreamsRunInOrderAndWaitForEvents) {
  const auto device = MakeCpuDevice();
  const auto start = *device->CreateEvent();
  const auto filled = *device->CreateEvent();
  const Memory memory = *device->Allocate(1);
  uint8_t read = 0;
  std::promise<void> release;
  const auto writer = *device->CreateStream();
  const auto reader = *device->CreateStream();
  EXPECT_EQ(reinterpret_cast<uintptr_t>(memory.get()) % kAlignment, 0);
  EXPECT_TRUE(*filled->Done());

  EXPECT_TRUE(writer->Record(*start).ok());
  static_cast<CpuStream*>(writer->native())->Enqueue([&] { release.get_future().wait(); });
  EXPECT_TRUE(writer->FillBytes(memory.get(), 1, 1).ok() &&
              writer->FillBytes(memory.get(), 2, 1).ok() && writer->Record(*filled).ok());
  EXPECT_TRUE(reader->WaitFor(*filled).ok() && reader->CopyToHost(&read, memory.get(), 1).ok());
  EXPECT_FALSE(*filled->Done());
  release.set_value();
  EXPECT_TRUE(reader->Synchronize().ok());
  EXPECT_EQ(read, 2);
  EXPECT_TRUE(*filled->Done());
  EXPECT_GE(*filled->MicrosSince(*start), 0);
}

TEST(CpuDevice, NestedLoopsRunEachTaskOnce) {
  std::vector<std::atomic<int>> runs(40'000);
  ParallelFor(40, [&](int64_t outer, int /*worker*/) {
    ParallelRanges(1000, 7, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) ++runs[outer * 1000 + i];
    });
  });
  EXPECT_TRUE(std::ranges::all_of(runs, [](const std::atomic<int>& count) { return count == 1; }));
}

TEST(CpuDevice, OpensByName) {
  EXPECT_EQ((*OpenDevice("cpu"))->info().backend, Backend::kCpu);
  for (const char* name : {"", "gpu", "cuda:", "cuda:-1", "cuda:0x", "cpu:0"}) {
    EXPECT_THAT(OpenDevice(name).status().message(), HasSubstr("unknown device")) << name;
  }
}

}  // namespace
}  // namespace kernelserve
