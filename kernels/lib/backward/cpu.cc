// The primitives on the CPU.
#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/lib/backward/primitives.h"
#include "kernels/lib/pairformer/cpu_lanes.h"

namespace kernelserve::backward {
namespace {

// Rows are converted in pieces of this many values, which fit on the stack.
constexpr int64_t kPiece = 256;
using Piece = std::array<float, kPiece>;

int64_t PieceAt(const Tensor& matrix, int64_t column) {
  return std::min(kPiece, matrix.width() - column);
}

// An absent matrix is `otherwise` throughout.
void LoadPiece(const Tensor& matrix, int64_t row, int64_t column, std::span<float> to,
               float otherwise = 0) {
  if (matrix.present()) {
    row_math::Load(matrix.tensor.data, matrix.tensor.dtype, matrix.At(row, column), to);
  } else {
    std::ranges::fill(to, otherwise);
  }
}

void StorePiece(const Tensor& matrix, int64_t row, int64_t column, std::span<const float> from) {
  row_math::Store(from, matrix.tensor.data, matrix.tensor.dtype, matrix.At(row, column));
}

float* FloatsAt(const Tensor& matrix, int64_t row) {
  return matrix.present() ? static_cast<float*>(matrix.tensor.data) + matrix.At(row, 0) : nullptr;
}

void RunOnHost(const GateBackward& step) { pairformer::RunLinesOnHost(step); }
void RunOnHost(const SoftmaxBackward& step) { pairformer::RunLinesOnHost(step); }

void RunOnHost(const Transpose& p) {
  constexpr int64_t kSide = 32;
  const int64_t across = CeilDiv(p.in.width(), kSide);
  ParallelRanges(CeilDiv(p.in.rows(), kSide) * across, 16, [&](int64_t begin, int64_t end) {
    std::array<std::array<float, kSide>, kSide> square = {};
    std::array<float, kSide> line = {};
    for (int64_t task = begin; task < end; ++task) {
      const int64_t top = task / across * kSide;
      const int64_t left = task % across * kSide;
      const int64_t height = std::min(kSide, p.in.rows() - top);
      const int64_t width = std::min(kSide, p.in.width() - left);
      for (int64_t i = 0; i < height; ++i) {
        LoadPiece(p.in, top + i, left, std::span(square[i]).first(width));
      }
      for (int64_t j = 0; j < width; ++j) {
        for (int64_t i = 0; i < height; ++i) line[i] = square[i][j];
        StorePiece(p.out, left + j, top, std::span(line).first(height));
      }
    }
  });
}

void RunOnHost(const SumRows& p) {
  const int64_t across = CeilDiv(p.in.width(), kPiece);
  const int64_t run = CeilDiv(p.in.rows(), p.out.rows());
  const int64_t grain = CeilDiv(64, run);
  ParallelRanges(p.out.rows() * across, grain, [&](int64_t begin, int64_t end) {
    Piece piece = {};
    for (int64_t task = begin; task < end; ++task) {
      const int64_t part = task / across;
      const int64_t column = task % across * kPiece;
      const int64_t count = PieceAt(p.in, column);
      std::array<double, kPiece> sums = {};
      for (int64_t row = part * run; row < std::min((part + 1) * run, p.in.rows()); ++row) {
        LoadPiece(p.in, row, column, std::span(piece).first(count));
        for (int64_t i = 0; i < count; ++i) sums[i] += piece[i];
      }
      float* out = FloatsAt(p.out, part) + column;
      for (int64_t i = 0; i < count; ++i) {
        out[i] = static_cast<float>(p.accumulate ? out[i] + sums[i] : sums[i]);
      }
    }
  });
}

// One worker's rows of a NormBackward.
class NormRows {
 public:
  NormRows(const NormBackward& p, int64_t part)
      : p_(p), d_weight_(FloatsAt(p.d_weight, part)), d_bias_(FloatsAt(p.d_bias, part)) {
    for (float* sums : {d_weight_, d_bias_}) {
      if (sums != nullptr) std::fill_n(sums, p.x.width(), 0.0F);
    }
  }

  void Add(int64_t row) {
    const auto width = static_cast<double>(p_.x.width());
    // With g = d_out * weight, dx = rstd * (g - mean(g) - normal * mean(g * normal)).
    double mean = 0;
    double mean_g = 0;
    if (p_.centered) {
      ForEachPiece(row, [&](int64_t /*column*/, int64_t count) {
        for (int64_t i = 0; i < count; ++i) {
          mean += x_[i];
          mean_g += double{d_out_[i]} * weight_[i];
        }
      });
      mean /= width;
      mean_g /= width;
    }
    double squares = 0;
    double products = 0;
    ForEachPiece(row, [&](int64_t /*column*/, int64_t count) {
      for (int64_t i = 0; i < count; ++i) {
        squares += (x_[i] - mean) * (x_[i] - mean);
        products += (x_[i] - mean) * d_out_[i] * weight_[i];
      }
    });
    const double rstd = 1 / std::sqrt(squares / width + p_.eps);
    const double slope = products / width * rstd;
    ForEachPiece(row, [&](int64_t column, int64_t count) {
      LoadPiece(p_.d_sum, row, column, std::span(dx_).first(count));
      for (int64_t i = 0; i < count; ++i) {
        const double normal = (x_[i] - mean) * rstd;
        const double g = double{d_out_[i]} * weight_[i];
        dx_[i] = static_cast<float>(dx_[i] + rstd * (g - mean_g - normal * slope));
        if (d_weight_ != nullptr) d_weight_[column + i] += static_cast<float>(d_out_[i] * normal);
        if (d_bias_ != nullptr) d_bias_[column + i] += d_out_[i];
      }
      StorePiece(p_.dx, row, column, std::span(dx_).first(count));
    });
  }

 private:
  template <typename Visit>
  void ForEachPiece(int64_t row, const Visit& visit) {
    for (int64_t column = 0; column < p_.x.width(); column += kPiece) {
      const int64_t count = PieceAt(p_.x, column);
      LoadPiece(p_.x, row, column, std::span(x_).first(count));
      LoadPiece(p_.d_out, row, column, std::span(d_out_).first(count));
      LoadPiece(p_.weight, 0, column, std::span(weight_).first(count), 1);
      visit(column, count);
    }
  }

  const NormBackward& p_;
  float* d_weight_;
  float* d_bias_;
  Piece x_ = {};
  Piece d_out_ = {};
  Piece weight_ = {};
  Piece dx_ = {};
};

void RunOnHost(const NormBackward& p) {
  const int64_t run = CeilDiv(p.x.rows(), p.parts);
  ParallelFor(p.parts, [&](int64_t part, int /*worker*/) {
    NormRows rows(p, part);
    for (int64_t row = part * run; row < std::min((part + 1) * run, p.x.rows()); ++row) {
      rows.Add(row);
    }
  });
}

}  // namespace

Status RunOnCpu(const LaunchArgs& args, const Primitive& primitive) {
  return std::visit(
      [&]<typename Work>(const Work& work) {
        if constexpr (std::is_same_v<Work, pairformer::Step>) {
          return pairformer::RunOnCpu(args, work);
        } else {
          return OnCpuStream([work](const LaunchArgs&) { RunOnHost(work); })(args);
        }
      },
      primitive);
}

}  // namespace kernelserve::backward
