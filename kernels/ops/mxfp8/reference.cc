#include "kernels/ops/mxfp8/reference.h"

#include <algorithm>
#include <cmath>

#include "kernels/backends/cpu/parallel.h"
#include "kernels/lib/mxfp8/testing/inputs.h"
#include "kernels/ops/gemm/reference.h"
#include "kernels/ops/grouped_gemm/reference.h"
#include "kernels/ops/mxfp8/op.h"

namespace kernelserve::mxfp8 {
namespace {

bool IsBlocked(const Problem& problem) {
  return problem.GetString("sf_layout") == "cublas_blocked";
}

int64_t MatrixRows(const TensorSpec& spec) { return spec.rank() > 1 ? spec.dim(-2) : 1; }

int ByteAt(const ReferenceRequest& request, int input, int64_t index) {
  return static_cast<const uint8_t*>(request.inputs[input])[index];
}

double ElementValue(int code) {
  if ((code & 0x7f) == 0x7f) return NAN;
  const int exponent = code >> 3 & 15;
  const int significand = (code & 7) + (exponent > 0 ? 8 : 0);
  return (code >= 0x80 ? -significand : significand) * 0x1p-10 * (1 << std::max(exponent, 1));
}

// Nearest, with ties to even, among values of four significant bits and steps of 2^-9 or more.
double NearestElement(double value) {
  if (value == 0 || std::isnan(value)) return value;
  const double step = std::ldexp(1.0, std::max(std::ilogb(value) - 3, -9));
  return std::clamp(std::nearbyint(value / step) * step, -448.0, 448.0);
}

int64_t BlockedByte(int64_t matrix_rows, int64_t k, int64_t row, int64_t column) {
  const int64_t c4 = CeilDiv(k, 128);
  const int64_t r = row % matrix_rows;
  return row / matrix_rows * CeilDiv(matrix_rows, 128) * c4 * 512 +
         (r / 128 * c4 + column / 4) * 512 + r % 32 * 16 + r % 128 / 32 * 4 + column % 4;
}

// The scale that the quantiser gives to the 32 values from block * 32 on.
double ScaleFor(const ReferenceRequest& request, int64_t block) {
  double largest = 0;
  for (int64_t i = block * 32; i < (block + 1) * 32; ++i) {
    if (!std::isfinite(request.Load(kX, i))) return NAN;
    largest = std::max(largest, std::fabs(request.Load(kX, i)));
  }
  if (largest == 0) return 0x1p-127;
  double scale = std::ldexp(1.0, std::ilogb(largest) - 8);
  if (request.problem.GetString("rounding") == "ceil" && largest > 448 * scale) scale *= 2;
  return std::max(scale, 0x1p-127);
}

void QuantizedRow(const ReferenceRequest& request, int64_t row, std::span<double> out) {
  double scale = 0;
  for (int64_t l = 0; l < std::ssize(out); ++l) {
    const int64_t index = row * std::ssize(out) + l;
    if (l % 32 == 0) scale = ScaleFor(request, index / 32);
    out[l] = NearestElement(request.Load(kX, index) / scale);
  }
}

void ScaleRow(const ReferenceRequest& request, int64_t row, std::span<double> out) {
  const TensorSpec& x = request.problem.input(kX);
  for (int64_t column = 0; column < std::ssize(out); ++column) {
    const int64_t index = row * std::ssize(out) + column;
    const std::optional<int64_t> block =
        IsBlocked(request.problem) ? BlockAtByte(index, MatrixRows(x), x.dim(-1)) : index;
    out[column] = block ? ScaleFor(request, *block) : 0x1p-127;
  }
}

// Requested rows that follow one another and have the same expert.
struct ExpertRows {
  int64_t expert = 0;
  int64_t first = 0;  // Among the requested rows.
  std::vector<std::vector<double>> x = {};
};

std::vector<ExpertRows> RowsByExpert(const ReferenceRequest& request) {
  const int64_t m = request.problem.output(0).dim(0);
  const bool grouped = request.inputs.size() > kSplitSizes;
  const auto expert_of = grouped ? grouped_gemm::ExpertFinder(request, kSplitSizes) : nullptr;
  std::vector<ExpertRows> experts;
  for (int64_t i = 0; i < std::ssize(request.rows); ++i) {
    const int64_t expert = grouped ? expert_of(request.rows[i]) : 0;
    if (grouped && expert == request.problem.input(kSplitSizes).dim(0)) break;  // Padding.
    if (experts.empty() || experts.back().expert != expert) experts.push_back({expert, i});
    experts.back().x.push_back(ReadRow(request, kX, kXScale, m, request.rows[i]));
  }
  return experts;
}

}  // namespace

std::vector<double> ReadRow(const ReferenceRequest& request, int input, int scale,
                            int64_t matrix_rows, int64_t row) {
  const TensorSpec& spec = request.problem.input(input);
  const int64_t k = spec.dim(-1);
  std::vector<double> values(k);
  if (IsFloat(spec.dtype)) {
    for (int64_t l = 0; l < k; ++l) {
      values[l] = LoadElement(request.inputs[input], spec.dtype, row * k + l);
    }
    return values;
  }
  const bool blocked = IsBlocked(request.problem);
  for (int64_t column = 0; column < k / 32; ++column) {
    const int byte = ByteAt(
        request, scale, blocked ? BlockedByte(matrix_rows, k, row, column) : row * k / 32 + column);
    const double factor = byte == 0xff ? NAN : std::ldexp(1.0, byte - 127);
    for (int64_t l = column * 32; l < (column + 1) * 32; ++l) {
      values[l] = ElementValue(ByteAt(request, input, row * k + l)) * factor;
    }
  }
  return values;
}

std::vector<double> QuantizeReference(const ReferenceRequest& request) {
  const bool scales = request.result == "scale";
  return ComputeRows(request, request.problem.output(scales ? kScales : kElements).dim(-1),
                     [&](int64_t row, std::span<double> out) {
                       (scales ? ScaleRow : QuantizedRow)(request, row, out);
                     });
}

std::vector<double> DequantizeReference(const ReferenceRequest& request) {
  const TensorSpec& spec = request.problem.output(0);
  return ComputeRows(request, spec.dim(-1), [&](int64_t row, std::span<double> out) {
    std::ranges::transform(ReadRow(request, kX, kXScale, MatrixRows(spec), row), out.begin(),
                           [&](double value) { return RoundTo(spec.dtype, value); });
  });
}

// Decoding a row of w costs more than a product with it, so each is decoded once for all the rows
// of x that meet it. The threads share out those of w, since a case may have very few of x.
std::vector<double> GemmReference(const ReferenceRequest& request) {
  const TensorSpec& spec = request.problem.output(0);
  const int64_t n = spec.dim(1);
  const std::vector<ExpertRows> experts = RowsByExpert(request);
  std::vector<double> values(request.rows.size() * n);
  ParallelRanges(std::ssize(experts) * n, 16, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const ExpertRows& rows = experts[item / n];
      const int64_t j = item % n;
      const std::vector<double> w = ReadRow(request, kW, kWScale, n, rows.expert * n + j);
      for (int64_t i = 0; i < std::ssize(rows.x); ++i) {
        values[(rows.first + i) * n + j] =
            gemm::Dot(request.arithmetic, rows.x[i], [&](int64_t l) { return w[l]; });
      }
    }
  });
  return values;
}

}  // namespace kernelserve::mxfp8
