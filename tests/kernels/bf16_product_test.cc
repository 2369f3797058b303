#include "kernels/lib/cpu/bf16_product.h"

#include <gtest/gtest.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <functional>
#include <vector>

#include "kernels/backends/module_path.h"
#include "kernels/lib/cpu/few_rows.h"
#include "kernelserve/convert.h"

namespace kernelserve {
namespace {

// Large enough for oneDNN, with remainders in every direction.
constexpr int64_t kSide = 99;
constexpr int64_t kPitch = 104;

// Small whole numbers times `scale`, whose sums are exact in any order. NaN lies between the rows.
std::vector<uint16_t> WholeNumbers(int64_t seed, float scale) {
  std::vector<uint16_t> bits(kSide * kPitch);
  for (int64_t i = 0; i < std::ssize(bits); ++i) {
    const auto value = static_cast<float>((i * seed + i / 13) % 7 - 3);
    bits[i] = FloatToBF16(i % kPitch < kSide ? value * scale : NAN);
  }
  return bits;
}

void ExpectExactProduct(
    bool trans_a, bool trans_b, float scale_a, float scale_b, int64_t rows = kSide,
    const std::function<void(const Bf16Product&)>& multiply = [](const Bf16Product& p) {
      MultiplyBf16(p);
    }) {
  const std::vector<uint16_t> a = WholeNumbers(3, scale_a);
  const std::vector<uint16_t> b = WholeNumbers(5, scale_b);
  std::vector<float> out(kSide * kPitch, NAN);
  Bf16Product product = {
      rows,       kSide, kSide, {a.data(), kPitch, trans_a}, {b.data(), kPitch, trans_b},
      out.data(), kPitch};
  multiply(product);
  product.accumulate = true;
  multiply(product);
  const auto at = [](Bf16View view, int64_t i, int64_t j) -> double {
    return BF16ToFloat(view.data[view.transposed ? j * kPitch + i : i * kPitch + j]);
  };
  for (int64_t i = 0; i < rows; i += rows == kSide ? 7 : 1) {
    for (int64_t j = 0; j < kSide; ++j) {
      double sum = 0;
      for (int64_t l = 0; l < kSide; ++l) sum += at(product.a, i, l) * at(product.b, l, j);
      ASSERT_EQ(out[i * kPitch + j], 2 * sum) << i << "," << j;
    }
    ASSERT_TRUE(std::isnan(out[i * kPitch + kSide]));
  }
  ASSERT_TRUE(rows == kSide || std::isnan(out[rows * kPitch]));
}

TEST(Bf16ProductTest, OverwritesAndAccumulatesInEveryLayout) {
  for (const bool trans_a : {false, true}) {
    for (const bool trans_b : {false, true}) ExpectExactProduct(trans_a, trans_b, 1, 1);
  }
}

TEST(Bf16ProductTest, KeepsSubnormalOperandsAndSums) {
  ExpectExactProduct(false, true, 0x1p-130F, 0x1p100F);
  ExpectExactProduct(true, false, 0x1p100F, 0x1p-130F);
  ExpectExactProduct(false, false, 0x1p-70F, 0x1p-70F);
}

TEST(Bf16ProductTest, FewRowsAreExactWithEveryRemainder) {
  for (const int64_t rows : {1, 2, 4, 5, 7, 16}) {
    ExpectExactProduct(false, true, 1, 1, rows, MultiplyFewRows);
  }
  ExpectExactProduct(false, true, 0x1p-130F, 0x1p100F, 3, MultiplyFewRows);
}

TEST(Bf16ProductTest, OneDnnRunsWhereItCanAndStartsNoThread) {
  std::string cpu;
  std::getline(std::ifstream("/proc/cpuinfo"), cpu, '\0');
  if (cpu.find(" avx512_bf16") == std::string::npos) GTEST_SKIP() << "no bf16 instructions";
  if (!std::filesystem::exists(ModulePath("onednn"))) GTEST_SKIP() << "built without oneDNN";
  const auto threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  const auto before = threads();
  constexpr int64_t kSize = 512;  // Work that oneDNN would share out.
  ASSERT_TRUE(Bf16IsFaster(kSize, kSize, kSize));
  const std::vector<uint16_t> a(kSize * kSize, FloatToBF16(0x1p-130F));
  const std::vector<uint16_t> b(kSize * kSize, FloatToBF16(0x1p100F));
  std::vector<float> out(kSize * kSize, NAN);
  MultiplyBf16({kSize, kSize, kSize, {a.data(), kSize}, {b.data(), kSize}, out.data(), kSize},
               TinyValuesOfA::kNegligible);
  EXPECT_EQ(out.back(), 0) << "only the bf16 instructions take subnormals as 0";
  EXPECT_LE(threads(), before);
}

}  // namespace
}  // namespace kernelserve
