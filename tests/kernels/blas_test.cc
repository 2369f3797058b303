#include "kernels/lib/cpu/blas.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <array>
#include <cmath>
#include <latch>
#include <thread>
#include <vector>

#include "kernels/core/random.h"

namespace kernelserve {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

TEST(BlasTest, OverwritesNaNAndAccumulatesOnRequest) {
  const std::array<float, 6> a = {1, 2, 3, 4, 5, 6};
  std::array<float, 4> out = {NAN, NAN, NAN, NAN};
  MatrixProduct product = {2, 2, 3, {a.data(), 3}, {a.data(), 3, true}, out.data(), 2};
  Multiply(product);
  EXPECT_THAT(out, ElementsAre(14, 32, 32, 77));
  product.accumulate = true;
  Multiply(product);
  EXPECT_THAT(out, ElementsAre(28, 64, 64, 154));
}

TEST(BlasTest, MultipliesASingleRowByEitherLayout) {
  const std::array<float, 6> b = {1, 2, 3, 4, 5, 6};
  std::array<float, 2> out = {NAN, NAN};
  Multiply({1, 2, 3, {b.data(), 3}, {b.data(), 3, true}, out.data(), 2});
  EXPECT_THAT(out, ElementsAre(14, 32));
  Multiply({1, 2, 3, {b.data(), 3}, {b.data(), 2}, out.data(), 2, true});
  EXPECT_THAT(out, ElementsAre(14 + 22, 32 + 28));
}

TEST(BlasTest, AnEmptySumIsZero) {
  std::array<float, 4> out = {NAN, NAN, NAN, NAN};
  Multiply({.m = 2, .n = 2, .k = 0, .out = out.data(), .out_stride = 2});
  EXPECT_THAT(out, Each(0));
}

TEST(BlasTest, TakesStridesPast32Bits) {
  constexpr int64_t kStride = (int64_t{1} << 31) + 8;
  constexpr size_t kBytes = (kStride + 8) * sizeof(float);
  void* mapping = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) GTEST_SKIP() << "this machine cannot map 8 GiB of address space";
  auto* top = static_cast<float*>(mapping);
  float* bottom = top + kStride;
  top[0] = 1, top[1] = 2, bottom[0] = 3, bottom[1] = 4;
  const auto square = [&](bool trans_a, bool trans_b) {
    Multiply({2, 2, 2, {top, kStride, trans_a}, {top, kStride, trans_b}, top + 4, kStride});
    return std::vector{top[4], top[5], bottom[4], bottom[5]};
  };
  EXPECT_THAT(square(false, false), ElementsAre(7, 10, 15, 22));
  EXPECT_THAT(square(false, true), ElementsAre(5, 11, 11, 25));
  EXPECT_THAT(square(true, false), ElementsAre(10, 14, 14, 20));
  EXPECT_THAT(square(true, true), ElementsAre(7, 15, 10, 22));
  munmap(mapping, kBytes);
}

TEST(BlasTest, MoreCallersThanOpenBlasHasBuffersGetTheSameBits) {
  constexpr int kCallers = 300;
  constexpr int64_t kSize = 160;
  std::vector<float> a(kSize * kSize);
  for (int64_t i = 0; i < std::ssize(a); ++i) a[i] = RandomValue({}, i);
  std::vector<std::vector<float>> outs(kCallers, a);
  {
    std::latch start(kCallers);
    std::vector<std::jthread> callers;
    callers.reserve(kCallers);
    for (std::vector<float>& out : outs) {
      callers.emplace_back([&a, &start, data = out.data()] {
        start.arrive_and_wait();
        Multiply({kSize, kSize, kSize, {a.data(), kSize}, {a.data(), kSize}, data, kSize});
      });
    }
  }
  EXPECT_FALSE(outs[0] == a);
  for (const std::vector<float>& out : outs) ASSERT_TRUE(out == outs[0]);
}

}  // namespace
}  // namespace kernelserve
