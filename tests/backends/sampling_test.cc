// What the selftest's float64 references cannot show, on the CPU and on the GPU kernels' source:
// the distribution that sample draws from, and the low bits of i64 arithmetic.
#include <gmock/gmock.h>

#include <cmath>
#include <cstring>
#include <map>

#include "kernels/backends/open_device.h"
#include "kernels/harness/fills.h"
#include "kernels/harness/run_call.h"

namespace kernelserve {
namespace {

using enum DType;
using ::testing::ElementsAre;

class IntegerResults : public ::testing::TestWithParam<std::string> {
 protected:
  std::vector<int64_t> Run(const std::string& op, const NamedViews& inputs,
                           const Attrs& attrs = {}) {
    const Result<CallResults> ran = RunCall(*device_, *MakeCall(op, inputs, attrs));
    EXPECT_TRUE(ran.ok()) << ran.status();
    if (!ran.ok()) return {};
    EXPECT_EQ(ran->kernel, op + (GetParam() == "cpu" ? ".cpu" : ".portable"));
    const HostTensor& out = ran->results.at("out");
    std::vector<int64_t> values(out.spec().elements());
    std::memcpy(values.data(), out.data(), out.spec().bytes());
    return values;
  }

  std::vector<int64_t> Sample(const std::vector<CaseInput>& inputs, const Attrs& attrs = {}) {
    return Run("sample", ViewsOf(MakeInputs({.inputs = inputs})), attrs);
  }

 private:
  std::unique_ptr<Device> device_ = *OpenDevice(GetParam());
};

INSTANTIATE_TEST_SUITE_P(Devices, IntegerResults, ::testing::Values("cpu", "emulator:wave32"));

TEST_P(IntegerResults, OfSampleFollowTheFilteredSoftmax) {
  // Every other token is at -inf.
  const std::map<int64_t, double> weights = {{1, 2}, {2, 8}, {4, 1}, {5, 4}, {7, 2}, {8, 3}};
  struct Setting {
    int64_t length;
    Attrs attrs;
    std::map<int64_t, double> kept;
    double
        limit;  // Chi-square passes this once in 1,000, with one degree less than there are tokens.
  };
  const std::vector<Setting> settings = {
      {9, {}, weights, 20.52},
      {9, {{"top_k", 4}}, {{1, 2}, {2, 8}, {5, 4}, {7, 2}, {8, 3}}, 18.47},
      {1030, {{"top_p", 0.8}}, {{1, 2}, {2, 8}, {5, 4}, {8, 3}}, 16.27},
      // 80 of the 89 that top-k keeps reach 0.85, where 80 of all 98 would not.
      {1030, {{"temperature", 0.5}, {"top_k", 3}, {"top_p", 0.85}}, {{2, 64}, {5, 16}}, 10.83}};
  const int64_t rows = GetParam() == "cpu" ? 2000 : 300;
  constexpr int kOffsets = 2;
  for (const auto& [length, attrs, kept, limit] : settings) {
    // The tokens straddle the end of a long row's first part.
    const int64_t first = length - 9;
    const Fill logits = [&weights, first, size = length](int64_t i) {
      const auto found = weights.find(i % size - first);
      return found == weights.end() ? -kInf : std::log(found->second);
    };
    std::map<int64_t, double> counts;
    for (int offset = 0; offset < kOffsets; ++offset) {
      for (const int64_t token : Sample({{"logits", {kF32, {rows, length}}, logits},
                                         {"seed", {kI64, {}}, Constant(1)},
                                         {"offset", {kI32, {}}, Constant(offset)}},
                                        attrs)) {
        ++counts[token - first];
      }
    }
    double total = 0;
    for (const auto& [token, weight] : kept) total += weight;
    double chi_square = 0;
    for (const auto& [token, weight] : kept) {
      const double expected = static_cast<double>(rows * kOffsets) * weight / total;
      chi_square += std::pow(counts[token] - expected, 2) / expected;
    }
    EXPECT_EQ(counts.size(), kept.size()) << limit;
    EXPECT_LT(chi_square, limit);
  }
}

TEST_P(IntegerResults, OfSampleWithASeedForEachRowIgnoreTheRowsPlace) {
  const auto draw = [&](const std::vector<double>& seeds) {
    return Sample({{"logits", {kF32, {std::ssize(seeds), 1000}}, Constant(0)},
                   {"seed", {kI64, {std::ssize(seeds)}}, Values(seeds)}});
  };
  const int64_t five = draw({5}).at(0);
  const int64_t six = draw({6}).at(0);
  EXPECT_NE(five, six);
  EXPECT_THAT(draw({6, 5, 6}), ElementsAre(six, five, six));
}

TEST_P(IntegerResults, OfArithmeticKeepAll64Bits) {
  constexpr int64_t kBig = (int64_t{1} << 60) + 1;
  const std::vector<int64_t> a = {kBig, INT64_MAX, INT64_MIN};
  const std::vector<int64_t> b = {-2, 2, -1};
  const NamedViews inputs = {{"a", {{kI64, {3}}, a.data()}}, {"b", {{kI64, {3}}, b.data()}}};
  EXPECT_THAT(Run("add", inputs), ElementsAre(kBig - 2, INT64_MIN + 1, INT64_MAX));
  EXPECT_THAT(Run("sub", inputs), ElementsAre(kBig + 2, INT64_MAX - 2, INT64_MIN + 1));
  EXPECT_THAT(Run("mul", inputs), ElementsAre(-2 * kBig, -2, INT64_MIN));
  EXPECT_THAT(Run("floor_div", inputs), ElementsAre(-kBig / 2 - 1, INT64_MAX / 2, INT64_MIN));
  EXPECT_THAT(Run("remainder", inputs), ElementsAre(-1, 1, 0));
  EXPECT_THAT(Run("maximum", inputs), ElementsAre(kBig, INT64_MAX, -1));
}

}  // namespace
}  // namespace kernelserve
