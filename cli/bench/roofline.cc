#include "cli/bench/roofline.h"

#include <algorithm>

namespace kernelserve::cli {
namespace {

using client::BenchmarkRequest;
using client::BenchmarkResult;

// A kernel may beat the ones that were measured, but the hardware has no factor of two to spare.
constexpr double kHeadroom = 2;

// The best rate over growing sizes, until a run is long enough to hide its launch.
Result<double> BestRate(const client::Client& client, int64_t least, int64_t most, int64_t growth,
                        double BenchmarkResult::* work,
                        const std::function<BenchmarkRequest(int64_t size)>& make) {
  constexpr double kLongEnoughMicros = 5e3;
  double best = 0;
  for (int64_t size = least; size <= most; size *= growth) {
    BenchmarkRequest request = make(size);
    request.warmups = 1;
    request.samples = 5;
    const Result<BenchmarkResult> result = client.Benchmark(request);
    if (best > 0 && result.status().code() == StatusCode::kResourceExhausted) break;
    KS_RETURN_IF_ERROR(result.status().WithContext("measuring the roofline (see --no-roofline)"));
    const double fastest = std::ranges::min(result->samples_us);
    best = std::max(best, 1e6 * (*result).*work / fastest);
    if (fastest > kLongEnoughMicros) break;
  }
  return best;
}

Result<double> FlopRate(const client::Client& client, DType dtype) {
  return BestRate(client, 256, 8192, 2, &BenchmarkResult::flops, [dtype](int64_t n) {
    const client::RandomTensor matrix = {{dtype, {n, n}}};
    return BenchmarkRequest{"gemm", {{"a", matrix}, {"b", matrix}}};
  });
}

// Arithmetic can hold a CPU's `add` back, and a GPU's `copy` is not always its fastest.
Result<double> ByteRate(const client::Client& client) {
  const auto rate = [&](const char* op, const std::vector<std::string>& inputs) {
    return BestRate(client, 1 << 20, 1 << 26, 8, &BenchmarkResult::bytes, [&](int64_t n) {
      const client::RandomTensor vector = {{DType::kF32, {n}}, client::Distribution::kUniform};
      BenchmarkRequest request = {op};
      for (const std::string& name : inputs) request.inputs.emplace(name, vector);
      return request;
    });
  };
  KS_ASSIGN_OR_RETURN(const double adding, rate("add", {"a", "b"}));
  KS_ASSIGN_OR_RETURN(const double copying, rate("copy", {"x"}));
  return std::max(adding, copying);
}

double Limit(const Peak& peak) { return peak.per_second * (peak.stated ? 1 : kHeadroom); }

}  // namespace

Result<Roofline> Roofline::Measure(const client::Client& client, double tflops, double gbps) {
  const Peak flops = {tflops * 1e12, tflops > 0};
  Roofline roofline = {flops, flops, {gbps * 1e9, gbps > 0}};
  if (!flops.stated) {
    KS_ASSIGN_OR_RETURN(roofline.f32_flops.per_second, FlopRate(client, DType::kF32));
    KS_ASSIGN_OR_RETURN(roofline.bf16_flops.per_second, FlopRate(client, DType::kBF16));
  }
  if (!roofline.bytes.stated) {
    KS_ASSIGN_OR_RETURN(roofline.bytes.per_second, ByteRate(client));
  }
  return roofline;
}

RooflineShare Roofline::Judge(const BenchmarkResult& result, DType dtype, bool warm_cache) const {
  const Peak& flops = dtype == DType::kF32 ? f32_flops : bf16_flops;
  const double compute = result.flops / flops.per_second;
  const double memory = result.bytes / bytes.per_second;
  // An f32 operator may multiply in 16 bits, and 8 bits are twice as fast again.
  const double most_flops = std::max(Limit(f32_flops), Limit(bf16_flops)) *
                            (dtype == DType::kE4M3 && !flops.stated ? 2 : 1);
  const double floor =
      std::max(result.flops / most_flops, warm_cache ? 0 : result.bytes / Limit(bytes));
  return {1e6 * std::max(compute, memory), 1e6 * floor, compute > memory};
}

}  // namespace kernelserve::cli
