// Requests whose results are known to the bit on every device, since all their sums are of small
// integers.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "bench/transport/bench.h"

namespace kernelserve::bench {

struct Case {
  std::vector<client::Step> steps;
  Tensor expected;  // The last step's output.
};

// Bytes that differ everywhere, so that a misplaced or stale chunk shows.
void FillWithNoise(std::span<std::byte> bytes, uint64_t seed);
Result<Tensor> Noise(int64_t bytes, uint64_t seed);
std::span<std::byte> BytesOf(const Tensor& tensor);

// DATA_LOSS, which no call gives, when they differ.
Status Compare(std::span<const std::byte> actual, std::span<const std::byte> expected);
Status Compare(const Tensor& actual, const Tensor& expected);
Status Check(const Result<client::RunResult>& result, const Case& run);

// Sums, products with weights, products followed by sums, grouped products and attention, in
// turn. None changes or names a resident tensor.
std::vector<Case> ReadOnlyCases(int count);

// An f32 array of about that many bytes, [rows,64], times the identity.
Case ArrayProduct(int64_t bytes);

// `steps` products in a chain, each of bf16 [8,64] by [64,64], on resident tensors.
Result<Case> SmallGemms(const Client& client, int steps);

// Requests that are well encoded, and that the server must refuse with `code`.
struct BadCase {
  client::Step step;
  StatusCode code = StatusCode::kInvalidArgument;
};
std::vector<BadCase> BadCases();

}  // namespace kernelserve::bench
