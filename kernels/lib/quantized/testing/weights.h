// Quantised weights for cases, and their values for references.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "kernels/harness/fills.h"
#include "kernels/harness/reference_tools.h"

namespace kernelserve::quantized {

// Replaces a case's floating input `name` by "fp8" or "mxfp4" weights of about `magnitude`.
inline void QuantizeInput(Case& test, const std::string& name, std::string_view format,
                          float magnitude = 1) {
  CaseInput& weights = InputOf(test, name);
  const uint64_t seed = test.inputs.size();
  Shape blocks = weights.spec.shape;
  if (format == "fp8") {
    weights = {name, {DType::kE4M3, blocks}, Random({.scale = 90, .seed = seed})};
    for (int64_t& size : std::span(blocks).last(2)) size = CeilDiv(size, 128);
    const auto scales = [=, draw = Integers(seed, 30, 170)](int64_t index) {
      return draw(index) * magnitude / 9000;
    };
    test.inputs.push_back({name + "_scale", {DType::kF32, blocks}, scales});
    return;
  }
  blocks.back() /= 32;
  weights = {name, {DType::kU8, blocks}, Integers(seed, 0, 255)};
  weights.spec.shape.push_back(16);
  const int usual = 126 + std::ilogb(magnitude);
  test.inputs.push_back(
      {name + "_scale", {DType::kU8, blocks}, Integers(seed + 1, usual - 2, usual + 1)});
}

// A row of one matrix of the weights in input `input`. The plain computation dequantises first.
inline std::vector<double> DequantizeRow(const ReferenceRequest& request, int input, int scale,
                                         int64_t matrix, int64_t row) {
  const TensorSpec& spec = request.problem.input(input);
  const TensorSpec& scales = request.problem.input(scale);
  const auto byte = [&](int of, int64_t index) {
    return static_cast<const uint8_t*>(request.inputs[of])[index];
  };
  const bool fp8 = scales.dtype == DType::kF32;
  const int64_t k = scales.dim(-1) * (fp8 ? 128 : 32);
  const int64_t first = (matrix * spec.dim(fp8 ? -2 : -3) + row) * k;
  const Rounding round(request);
  std::vector<double> values(k);
  for (int64_t l = 0; l < k; ++l) {
    if (fp8) {
      const int64_t block = (matrix * scales.dim(-2) + row / 128) * scales.dim(-1) + l / 128;
      values[l] = E4M3ToFloat(byte(input, first + l)) * request.Load(scale, block);
    } else {
      const int code = byte(input, (first + l) / 2) >> (l % 2 * 4);
      const int exponent = code >> 1 & 3;
      const double magnitude =
          std::ldexp((exponent > 0 ? 2 : 0) + (code & 1), std::max(exponent, 1) - 2);
      const int power = byte(scale, (first + l) / 32);
      values[l] =
          power == 0xff ? kNaN : std::ldexp((code & 8) != 0 ? -magnitude : magnitude, power - 127);
    }
    values[l] = round.Stored(values[l]);
  }
  return values;
}

// The activations as they meet the weights whose scales are input `scale`. The quantiser is defined
// in f32, since a division's last bit can decide an element.
inline std::vector<double> AsMultiplied(const ReferenceRequest& request, int scale,
                                        std::vector<double> x) {
  const Problem& problem = request.problem;
  if (problem.GetString("precision") != "fp8" || !problem.has_input(scale) ||
      problem.input(scale).dtype != DType::kF32) {
    return x;
  }
  for (size_t first = 0; first < x.size(); first += 128) {
    const std::span<double> block = std::span(x).subspan(first, 128);
    float largest = 1e-30F;
    for (const double value : block)
      largest = std::fmax(largest, std::fabs(static_cast<float>(value)));
    const float step = largest / 448;
    for (double& value : block) {
      value =
          Rounding(request).Stored(RoundTo(DType::kE4M3, static_cast<float>(value) / step) * step);
    }
  }
  return x;
}

}  // namespace kernelserve::quantized
