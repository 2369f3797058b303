#include "kernels/ops/gemm/reference.h"

#include <bit>
#include <cmath>
#include <numbers>

#include "kernels/lib/quantized/testing/weights.h"
#include "kernels/ops/gemm/op.h"

namespace kernelserve::gemm {
namespace {

// The flat index that `position` selects in `shape`, with both aligned at their last axes.
int64_t BroadcastIndex(std::span<const int64_t> shape, std::span<const int64_t> position) {
  int64_t index = 0;
  const size_t lead = position.size() - shape.size();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    index = index * shape[axis] + (shape[axis] == 1 ? 0 : position[lead + axis]);
  }
  return index;
}

// The position of a row's first element.
Shape PositionOfRow(const Shape& shape, int64_t row) {
  Shape position(shape.size(), 0);
  for (auto axis = std::ssize(shape) - 2; axis >= 0; --axis) {
    position[axis] = row % shape[axis];
    row /= shape[axis];
  }
  return position;
}

int64_t MatrixStart(const TensorSpec& spec, const Shape& position) {
  const auto batch_of = [](const Shape& shape) { return std::span(shape).first(shape.size() - 2); };
  return BroadcastIndex(batch_of(spec.shape), batch_of(position)) * spec.dim(-2) * spec.dim(-1);
}

// Matrix units drop the 13 low bits of an f32.
double TruncateToTf32(double value) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(static_cast<float>(value)) & ~0x1fffU);
}

void MultiplyRow(const ReferenceRequest& request, const Shape& position, std::span<double> out) {
  const Problem& problem = request.problem;
  const TensorSpec& a = problem.input(kA);
  const bool trans_a = problem.GetBool("trans_a");
  const bool trans_b = problem.GetBool("trans_b");
  const bool shorten = request.arithmetic == Arithmetic::kPlain && a.dtype == DType::kF32 &&
                       problem.GetString("precision") == "tf32";
  const auto load = [&, dtype = a.dtype](int input, int64_t index) {
    const double value = LoadElement(request.inputs[input], dtype, index);
    return shorten ? TruncateToTf32(value) : value;
  };
  const int64_t m = problem.output(0).dim(-2);
  const int64_t n = std::ssize(out);
  const int64_t k = a.dim(trans_a ? -2 : -1);
  const int64_t i = position[position.size() - 2];
  const int64_t a_start = MatrixStart(a, position);
  std::vector<double> left(k);
  for (int64_t l = 0; l < k; ++l) left[l] = load(kA, a_start + (trans_a ? l * m + i : i * k + l));
  if (problem.has_input(kBScale)) {
    MultiplyQuantized(request, kB, kBScale, 0, left, out);
    return;
  }
  const int64_t b_start = MatrixStart(problem.input(kB), position);
  for (int64_t j = 0; j < n; ++j) {
    out[j] = Dot(request.arithmetic, left,
                 [&](int64_t l) { return load(kB, b_start + (trans_b ? j * k + l : l * n + j)); });
  }
}

double Addend(const ReferenceRequest& request, int64_t batch, const Shape& position) {
  const std::span<const int64_t> shape = request.problem.input(kC).shape;
  if (!request.problem.has_input(kCIndex)) return request.Load(kC, BroadcastIndex(shape, position));
  const auto entry = static_cast<int64_t>(request.Load(kCIndex, batch));
  return request.Load(
      kC, entry * Product(shape.subspan(1)) + BroadcastIndex(shape.subspan(1), position));
}

void ComputeRow(const ReferenceRequest& request, int64_t row, std::span<double> out) {
  const Problem& problem = request.problem;
  const double alpha = problem.GetFloat("alpha");
  const double beta = problem.GetFloat("beta");
  const std::string& activation = problem.GetString("activation");
  const int64_t batch = row / problem.output(0).dim(-2);
  Shape position = PositionOfRow(problem.output(0).shape, row);
  MultiplyRow(request, position, out);
  for (double& x : out) {
    x *= alpha;
    if (problem.has_input(kC) && beta != 0) x += beta * Addend(request, batch, position);
    x = Stored(request, Activated(activation, Stored(request, x)));
    if (problem.has_input(kY)) {
      const double y = request.Load(kY, BroadcastIndex(problem.input(kY).shape, position));
      x = Stored(request, x * Stored(request, 1 + y));
    }
    if (request.arithmetic == Arithmetic::kPlain) x = RoundTo(problem.output(0).dtype, x);
    ++position.back();
  }
}

}  // namespace

void MultiplyQuantized(const ReferenceRequest& request, int weights, int scale, int64_t matrix,
                       const std::vector<double>& x, std::span<double> out) {
  const std::vector<double> left = quantized::AsMultiplied(request, scale, x);
  for (int64_t j = 0; j < std::ssize(out); ++j) {
    const std::vector<double> w = quantized::DequantizeRow(request, weights, scale, matrix, j);
    out[j] = Dot(request.arithmetic, left, [&](int64_t l) { return w[l]; });
  }
}

double Activated(const std::string& activation, double x) {
  if (activation == "relu") return x < 0 ? 0 : x;
  if (activation == "silu") return x / (1 + std::exp(-x));
  if (activation == "gelu") return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2;
  if (activation == "gelu_tanh") {
    return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
  }
  return x;
}

double Stored(const ReferenceRequest& request, double value) {
  if (request.arithmetic == Arithmetic::kExact) return value;
  const bool wide = request.problem.output(0).dtype == DType::kF32;
  return RoundTo(wide ? DType::kF32 : request.problem.input(0).dtype, value);
}

std::vector<double> Reference(const ReferenceRequest& request) {
  return ComputeRows(request, request.problem.output(0).dim(-1),
                     [&](int64_t row, std::span<double> out) { ComputeRow(request, row, out); });
}

}  // namespace kernelserve::gemm
