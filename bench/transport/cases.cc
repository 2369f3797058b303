#include "bench/transport/cases.h"

#include <array>
#include <cstring>

#include "kernels/core/random.h"

namespace kernelserve::bench {
namespace {

using client::FromStep;
using client::Step;
using client::Weights;
using Values = std::vector<int64_t>;
using enum DType;

// Sums of 64 products of these are at most 64 in size, and bf16 holds every integer to 256.
constexpr int64_t kDepth = 64;

Values Draw(int64_t count, uint64_t seed, int64_t largest = 1) {
  Values values(count);
  for (int64_t i = 0; i < count; ++i) {
    values[i] = static_cast<int64_t>(RandomBits(seed, i) % ((2 * largest) + 1)) - largest;
  }
  return values;
}

Tensor Make(DType dtype, const Shape& shape, const Values& values) {
  return *Tensor::FromInts({dtype, shape}, values);
}

// Appends a·bᵀ, where both have rows of kDepth.
void AppendProduct(std::span<const int64_t> a, std::span<const int64_t> b, Values& product) {
  for (size_t row = 0; row < a.size(); row += kDepth) {
    for (size_t column = 0; column < b.size(); column += kDepth) {
      int64_t& sum = product.emplace_back(0);
      for (int64_t k = 0; k < kDepth; ++k) sum += a[row + k] * b[column + k];
    }
  }
}

Step Add(const client::Input& a, const client::Input& b) {
  return {.op = "add", .inputs = {{"a", a}, {"b", b}}};
}

Step Gemm(const client::Input& a, const client::Input& b) {
  return {.op = "gemm", .inputs = {{"a", a}, {"b", b}}, .attrs = {{"trans_b", true}}};
}

Step GroupedGemm(const Tensor& x, const client::Input& w, const Values& rows) {
  const Tensor split_sizes = Make(kI32, {std::ssize(rows)}, rows);
  return {.op = "grouped_gemm", .inputs = {{"x", x}, {"w", w}, {"split_sizes", split_sizes}}};
}

Case Sum(int64_t size, uint64_t seed) {
  const Shape shape = {size * size * 16};
  const Values a = Draw(shape[0], seed, 1000);
  const Values b = Draw(shape[0], seed + 1, 1000);
  Values sum(a.size());
  std::ranges::transform(a, b, sum.begin(), std::plus());
  return {{Add(Make(kF32, shape, a), Make(kF32, shape, b))}, Make(kF32, shape, sum)};
}

Case Product(int64_t rows, uint64_t seed) {
  constexpr int64_t kColumns = 32;
  const Values a = Draw(rows * kDepth, seed);
  const Values b = Draw(kColumns * kDepth, seed + 1);
  Values product;
  AppendProduct(a, b, product);
  return {{Gemm(Make(kBF16, {rows, kDepth}, a), Weights(Make(kBF16, {kColumns, kDepth}, b)))},
          Make(kBF16, {rows, kColumns}, product)};
}

Case DoubledProduct(int64_t rows, uint64_t seed) {
  Case run = Product(rows, seed);
  run.steps.push_back(Add(FromStep{0}, FromStep{0}));
  std::vector<float> doubled = run.expected.ToFloats();
  for (float& value : doubled) value *= 2;
  run.expected = *Tensor::FromFloats(run.expected.spec(), doubled);
  return run;
}

Case GroupedProduct(int64_t rows, uint64_t seed) {
  constexpr int64_t kColumns = 16;
  const Values split = {rows / 3, 0, rows - (rows / 3)};
  const Values x = Draw(rows * kDepth, seed);
  const Values w = Draw(3 * kColumns * kDepth, seed + 1);
  Values product;
  for (size_t expert = 0, first = 0; expert < split.size(); first += split[expert++]) {
    AppendProduct(std::span(x).subspan(first * kDepth, split[expert] * kDepth),
                  std::span(w).subspan(expert * kColumns * kDepth, kColumns * kDepth), product);
  }
  return {{GroupedGemm(Make(kBF16, {rows, kDepth}, x),
                       Weights(Make(kBF16, {3, kColumns, kDepth}, w)), split)},
          Make(kBF16, {rows, kColumns}, product)};
}

// Queries of zeros weigh all keys alike, so each gets the mean of the values. Those come in pairs
// around a positive integer, whose rounding to bf16 hides an inexact reciprocal.
Case Attention(int64_t queries, uint64_t seed) {
  constexpr int64_t kKeys = 32;
  Values mean = Draw(kDepth, seed, 8);
  for (int64_t& value : mean) value += 9;
  Values v = Draw(kKeys * kDepth, seed + 1, 8);
  for (size_t i = 0, half = v.size() / 2; i < half; ++i) {
    v[i + half] = mean[i % kDepth] - v[i];
    v[i] += mean[i % kDepth];
  }
  Values out;
  for (int64_t i = 0; i < queries; ++i) out.insert(out.end(), mean.begin(), mean.end());
  const Tensor values = Make(kBF16, {1, kKeys, 1, kDepth}, v);
  const Shape shape = {1, queries, 1, kDepth};
  const Tensor q = Make(kBF16, shape, Values(out.size()));
  return {{{.op = "attention", .inputs = {{"q", q}, {"k", values}, {"v", values}}}},
          Make(kBF16, shape, out)};
}

}  // namespace

void FillWithNoise(std::span<std::byte> bytes, uint64_t seed) {
  // A block of prime length lines up with no chunk. Its repeats are stamped with their place.
  constexpr size_t kBlock = 4093;
  std::array<std::byte, kBlock> block{};
  for (size_t i = 0; i < kBlock; ++i) block[i] = static_cast<std::byte>(RandomBits(seed, i));
  for (size_t offset = 0; offset < bytes.size(); offset += kBlock) {
    const uint64_t stamp = RandomBits(seed + 1, offset);
    std::memcpy(block.data(), &stamp, sizeof(stamp));
    std::memcpy(bytes.data() + offset, block.data(), std::min(kBlock, bytes.size() - offset));
  }
}

Result<Tensor> Noise(int64_t bytes, uint64_t seed) {
  KS_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate({kU8, {bytes}}));
  FillWithNoise(BytesOf(tensor), seed);
  return tensor;
}

std::span<std::byte> BytesOf(const Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.memory().get()), tensor.bytes()};
}

Status Compare(std::span<const std::byte> actual, std::span<const std::byte> expected) {
  if (actual.size() == expected.size() &&
      std::memcmp(actual.data(), expected.data(), actual.size()) == 0) {
    return {};
  }
  return {StatusCode::kDataLoss, StrCat("wrong bytes in a result of ", actual.size())};
}

Status Compare(const Tensor& actual, const Tensor& expected) {
  // A zero may have either sign.
  const bool same = actual.spec() == expected.spec() &&
                    (Compare(BytesOf(actual), BytesOf(expected)).ok() ||
                     (IsFloat(actual.spec().dtype) && actual.ToFloats() == expected.ToFloats()));
  if (same) return {};
  return {StatusCode::kDataLoss, StrCat("wrong result: ", actual.spec(), " for ", expected.spec())};
}

Status Check(const Result<client::RunResult>& result, const Case& run) {
  KS_RETURN_IF_ERROR(result.status());
  return Compare(result->output(), run.expected).WithContext(result->kernel());
}

std::vector<Case> ReadOnlyCases(int count) {
  constexpr std::array kKinds = {Sum, Product, DoubledProduct, GroupedProduct, Attention};
  std::vector<Case> cases;
  for (int i = 0; i < count; ++i) {
    const auto size = static_cast<int64_t>(1 + (RandomBits(0, i) % 48));
    cases.push_back(kKinds[i % kKinds.size()](size, 2 * i));
  }
  return cases;
}

Case ArrayProduct(int64_t bytes) {
  Values identity(kDepth * kDepth);
  for (int64_t i = 0; i < kDepth; ++i) identity[(i * kDepth) + i] = 1;
  const int64_t rows = bytes / (4 * kDepth);
  const Tensor a = Make(kF32, {rows, kDepth}, Draw(rows * kDepth, 0, 100));
  return {{Gemm(a, Make(kF32, {kDepth, kDepth}, identity))}, a};
}

Result<Case> SmallGemms(const Client& client, int steps) {
  constexpr int64_t kRows = 8;
  // Each product turns every row by one place.
  Values turn(kDepth * kDepth);
  for (int64_t i = 0; i < kDepth; ++i) turn[(i * kDepth) + ((i + 1) % kDepth)] = 1;
  Values values = Draw(kRows * kDepth, 0, 100);
  KS_ASSIGN_OR_RETURN(const auto a, client.Put(Make(kBF16, {kRows, kDepth}, values)));
  KS_ASSIGN_OR_RETURN(const auto b, client.Put(Make(kBF16, {kDepth, kDepth}, turn)));
  Case run = {{Gemm(a, b)}};
  for (uint32_t i = 1; std::cmp_less(i, steps); ++i) run.steps.push_back(Gemm(FromStep{i - 1}, b));
  for (auto row = values.begin(); row != values.end(); row += kDepth) {
    std::rotate(row, row + (steps % kDepth), row + kDepth);
  }
  run.expected = Make(kBF16, {kRows, kDepth}, values);
  return run;
}

std::vector<BadCase> BadCases() {
  const Tensor x = Make(kBF16, {4, kDepth}, Draw(4 * kDepth, 0));
  const Tensor w = Make(kBF16, {2, 8, kDepth}, Draw(16 * kDepth, 1));
  const Tensor three = Make(kBF16, {3}, {1, 2, 3});
  Step unknown_attribute = Add(x, x);
  unknown_attribute.attrs["no_such_attribute"] = true;
  // Its output would be 4 TiB.
  const Tensor empty = Make(kF32, {1 << 20, 0}, {});
  return {{{.op = "no_such_operator"}},
          {Add(x, three)},
          {Add(x, FromStep{7})},
          {unknown_attribute},
          {GroupedGemm(x, w, {3, 3})},  // Found on the device.
          {GroupedGemm(x, w, {-1, 5})},
          {Add(x, client::Preloaded{"no_such_tensor"}), StatusCode::kNotFound},
          {Gemm(empty, empty), StatusCode::kResourceExhausted}};
}

}  // namespace kernelserve::bench
