// What a back end provides, beside `gemm`, for backward passes to be written over. None of these
// sees a size of 0, and none sums in an order that could change.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <variant>

#include "kernels/lib/pairformer/steps.h"

namespace kernelserve::backward {

using pairformer::Line;
using pairformer::Lines;
using pairformer::Strided;

// A view of a tensor, which may be absent. A matrix has its rows along the last of the four axes.
struct Tensor : Strided {
  Lines lines = {};

  KS_HOST_DEVICE int64_t rows() const { return lines.count(); }
  KS_HOST_DEVICE int64_t width() const { return lines.width; }
  // The offset of a matrix's element.
  KS_HOST_DEVICE int64_t At(int64_t row, int64_t column) const {
    return first + row * strides[3] + column;
  }

  // The address of the first element. Null if the tensor is absent.
  template <typename T = void>
  T* data() const {
    if (!present()) return nullptr;
    void* start = static_cast<std::byte*>(tensor.data) + first * SizeOf(tensor.dtype);
    return static_cast<T*>(start);
  }

  Tensor Slice(int axis, int64_t begin, int64_t count) const {
    Tensor slice = *this;
    slice.first += begin * strides[axis];
    slice.lines.sizes[axis] = count;
    return slice;
  }
  Tensor Rows(int64_t begin, int64_t count) const { return Slice(3, begin, count); }
  Tensor Columns(int64_t begin, int64_t count) const {
    Tensor slice = *this;
    slice.first += begin * along;
    slice.lines.width = count;
    return slice;
  }

  // These are for a dense tensor.
  Tensor As(const Lines& shape) const { return {Dense(tensor, shape, first), shape}; }
  Tensor AsMatrix(int64_t height, int64_t length) const { return As({{1, 1, 1, height}, length}); }
};

// The gradients of gated = value * activation(logits) * factor, and `gated` itself. An output that
// is absent is not written.
struct GateBackward {
  Lines lines;
  Strided d_gated;
  Strided value;
  Strided logits;
  Strided factor = {};
  Strided gated = {};
  Strided d_value = {};
  Strided d_logits;
  bool silu = false;  // Otherwise the activation is the sigmoid.

  template <typename Lanes>
  KS_HOST_DEVICE void operator()(const Lanes& lanes, const Line& line) const {
    using pairformer::kRun;
    StoreLine(lanes, lines, d_logits, line, [&](int64_t column, int count) {
      pairformer::Run d = d_gated.Load<Lanes>(line, column, count);
      pairformer::Run values = value.Load<Lanes>(line, column, count);
      pairformer::Run run = logits.Load<Lanes>(line, column, count);
      const float scale = factor.present() ? factor.Load<Lanes>(line, 0) : 1;
      for (int i = 0; i < kRun; ++i) {
        const float logit = run.values[i];
        const float gate = (silu ? Silu(logit) : Sigmoid(logit)) * scale;
        const float slope = (silu ? SiluSlope(logit) : SigmoidSlope(logit)) * scale;
        run.values[i] = d.values[i] * values.values[i] * slope;
        d.values[i] *= gate;
        values.values[i] *= gate;
      }
      if (gated.present()) Lanes::StoreRun(gated.tensor, gated.Offset(line, column), count, values);
      if (d_value.present()) {
        Lanes::StoreRun(d_value.tensor, d_value.Offset(line, column), count, d);
      }
      return run;
    });
  }
};

// probabilities = softmax(scale * products + bias) over the keys that the mask keeps, and the
// gradient of that argument. If the mask keeps none, all count alike.
struct SoftmaxBackward {
  Lines lines;
  Strided products;
  Strided bias;
  Strided mask;
  Strided d_probabilities;
  Strided probabilities;
  Strided d_scores;
  float scale;
  bool additive_mask;  // As in Attention.

  template <typename Lanes>
  KS_HOST_DEVICE void operator()(const Lanes& lanes, const Line& line) const {
    using pairformer::kRun;
    using pairformer::Run;
    const bool alike = mask.present() && !AnyVisible(lanes, mask, line, lines.width);
    const auto scores = [&](int64_t column, int count) {
      Run run = products.Load<Lanes>(line, column, count);
      const Run biases = bias.Load<Lanes>(line, column, count);
      const Run kept = mask.Load<Lanes>(line, column, count, 1);
      for (int i = 0; i < kRun; ++i) {
        // An explicit fmaf rounds alike in every pass, which a large score needs.
        const float score = fmaf(run.values[i], scale, biases.values[i]);
        const float hidden = alike && i < count ? 0 : -INFINITY;
        run.values[i] = kept.values[i] != 0 ? score : hidden;
      }
      return run;
    };
    // A subnormal changes nothing, and makes a CPU's next product many times slower.
    const auto exponential = [](float x) { return x < -80 ? 0 : expf(x); };
    const int64_t step = lanes.count * kRun;

    float max = -INFINITY;
    for (int64_t column = lanes.index * kRun; column < lines.width; column += step) {
      for (const float score : scores(column, lines.RunAt(column)).values) max = fmaxf(max, score);
    }
    max = lanes.Max(max);

    float sum = 0;
    float delta = 0;
    for (int64_t column = lanes.index * kRun; column < lines.width; column += step) {
      const Run run = scores(column, lines.RunAt(column));
      const Run d = d_probabilities.Load<Lanes>(line, column, lines.RunAt(column));
      for (int i = 0; i < kRun; ++i) {
        const float term = exponential(run.values[i] - max);
        sum += term;
        delta += term * d.values[i];
      }
    }
    sum = lanes.Sum(sum);
    delta = lanes.Sum(delta) / sum;

    StoreLine(lanes, lines, d_scores, line, [&](int64_t column, int count) {
      Run run = scores(column, count);
      Run d = d_probabilities.Load<Lanes>(line, column, count);
      for (int i = 0; i < kRun; ++i) {
        run.values[i] = exponential(run.values[i] - max) / sum;
        d.values[i] = alike && !additive_mask ? 0 : run.values[i] * (d.values[i] - delta);
      }
      Lanes::StoreRun(probabilities.tensor, probabilities.Offset(line, column), count, run);
      return d;
    });
  }
};

// Of matrices.
struct Transpose {
  Tensor out;
  Tensor in;
};

// Cuts the matrix `in` into as many runs of rows as the f32 matrix `out` has rows, and sums each.
struct SumRows {
  Tensor out;
  Tensor in;
  bool accumulate = false;  // Adds to `out`.
};

// The gradients of a LayerNorm or an RMSNorm over the rows of matrices.
struct NormBackward {
  // A GPU keeps rows of up to this width in registers, and reads them once.
  static constexpr int64_t kWidestInOnePass = 8192;

  Tensor x;
  Tensor weight;  // One row; optional.
  Tensor d_out;
  Tensor d_sum;  // Added to dx; optional.
  Tensor dx;
  // The rows are shared out among `parts` workers. Each writes one row of these f32 matrices, which
  // are optional.
  int64_t parts = 0;
  Tensor d_weight;
  Tensor d_bias;
  Tensor statistics = {};  // f32 scratch memory [rows,4], for rows above kWidestInOnePass.
  float eps;
  bool centered;  // False for an RMSNorm.
};

// The gradients of attention with a bias that the rows share. The first eight tensors have the axes
// [rows,batch,heads,tokens], and the dtype that is multiplied.
struct Attention {
  Tensor q, k, v, d_out;
  Tensor out;  // The forward pass's result, which is written if it is present.
  Tensor dq, dk, dv;
  Tensor bias;    // Dense and f32: [1,batch,heads,queries] by keys.
  Tensor d_bias;  // Likewise. The sum over the rows is added to it.
  Tensor mask;    // [rows,batch,1,1] by keys; optional.
  float scale;
  bool unmask_empty;  // A row without a visible key sees them all, and does not take their mean.
  // The gradient of that mean goes on into the scores, as it does where autograd adds -1e9 to them.
  bool additive_mask;
};

using Primitive =
    std::variant<pairformer::Step, GateBackward, SoftmaxBackward, Transpose, SumRows, NormBackward>;

// These enqueue on the stream of `args`.
Status RunOnCpu(const LaunchArgs& args, const Primitive& primitive);
Status RunOnGpu(const LaunchArgs& args, const Primitive& primitive);

}  // namespace kernelserve::backward
