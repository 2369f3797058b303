#include "kernels/lib/cpu/row_math.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "kernels/lib/cpu/vector_exp.h"

namespace kernelserve::row_math {
namespace {

using ::testing::ElementsAre;
using ::testing::IsNan;

// Long enough for the widest vectors, with a remainder.
constexpr int kLength = 8003;

TEST(RowMathTest, ExpIsWithinTwoUnitsInTheLastPlace) {
  const auto exponent = [](int i) { return -79.9F * static_cast<float>(i) / kLength; };
  std::vector<float> row(kLength);
  for (int i = 0; i < kLength; ++i) row[i] = exponent(i);
  const float sum = ExpAndSum(row, 0);
  double exact_sum = 0;
  for (int i = 0; i < kLength; ++i) {
    const double exact = std::exp(double{exponent(i)});
    ASSERT_NEAR(row[i], exact, std::ldexp(2, std::ilogb(exact) - 23)) << exponent(i);
    exact_sum += exact;
  }
  EXPECT_NEAR(sum, exact_sum, 1e-5 * exact_sum);
}

TEST(RowMathTest, TheFullExpReachesSubnormalsAndOverflows) {
  for (int i = 0; i < kLength; ++i) {
    const float x = -110 + 198.72F * static_cast<float>(i) / (kLength - 1);
    const double exact = std::exp(double{x});
    const double unit = std::ldexp(1, std::max(std::ilogb(exact), -126) - 23);
    ASSERT_NEAR(vector_math::Exp(x), exact, 1.25 * unit) << x;
  }
  for (const float x : {88.73F, 3e38F, INFINITY}) EXPECT_EQ(vector_math::Exp(x), INFINITY);
  for (const float x : {-3e38F, -INFINITY}) EXPECT_EQ(vector_math::Exp(x), 0);
  EXPECT_THAT(vector_math::Exp(NAN), IsNan());
}

TEST(RowMathTest, ExtremesSaturateAndNaNStays) {
  std::vector<float> row = {-INFINITY, -3e38F, -200, 0, NAN};
  EXPECT_EQ(Max(row, -INFINITY), 0);
  EXPECT_THAT(ExpAndSum(row, 0), IsNan());
  EXPECT_THAT(row, ElementsAre(0, 0, 0, 1, IsNan()));
  row = {-INFINITY, -200, 0, 200, INFINITY, NAN};
  Sigmoid(row);
  EXPECT_THAT(row, ElementsAre(0, 0, 0.5, 1, 1, IsNan()));
}

}  // namespace
}  // namespace kernelserve::row_math
