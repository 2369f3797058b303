// The passes over memory that stand between the inner calls of a composed sublayer, written once
// for the host and for GPUs. A step works on lines, which are runs along a tensor's last axis.
//
// Its `Lanes` are the threads that share a line: `index` and `count` of them, with Sum over them,
// Load and Store of an element, and LoadRun and StoreRun of neighbouring floats.
#pragma once

#include <cmath>
#include <cstdint>
#include <variant>

#include "kernels/core/kernel.h"
#include "kernels/lib/activations.h"
#include "kernels/lib/tensor_ref.h"

namespace kernelserve::pairformer {

inline constexpr int kRun = 8;

struct Run {
  float values[kRun];
};

// A line's place along up to four axes.
struct Line {
  int64_t at[4];
};

struct Lines {
  int64_t sizes[4];
  int64_t width;

  KS_HOST_DEVICE int64_t count() const { return sizes[0] * sizes[1] * sizes[2] * sizes[3]; }

  KS_HOST_DEVICE Line operator[](int64_t index) const {
    Line line = {};
    for (int axis = 3; axis > 0; --axis) {
      line.at[axis] = index % sizes[axis];
      index /= sizes[axis];
    }
    line.at[0] = index;
    return line;
  }

  // How many elements the run from `column` on has.
  KS_HOST_DEVICE int RunAt(int64_t column) const {
    return width - column < kRun ? static_cast<int>(width - column) : kRun;
  }
};

// Where a tensor keeps those lines, in elements.
struct Strided {
  TensorRef tensor = {};
  int64_t strides[4] = {};
  int64_t first = 0;
  int64_t along = 1;  // The stride within a line, for an operand that is read.

  KS_HOST_DEVICE bool present() const { return tensor.data != nullptr; }

  KS_HOST_DEVICE int64_t Offset(const Line& line, int64_t column) const {
    int64_t offset = first + column * along;
    for (int axis = 0; axis < 4; ++axis) offset += line.at[axis] * strides[axis];
    return offset;
  }

  template <typename Lanes>
  KS_HOST_DEVICE float Load(const Line& line, int64_t column) const {
    return Lanes::Load(tensor.data, tensor.dtype, Offset(line, column));
  }

  // Past `count` a run is 0. An absent operand is `otherwise` throughout.
  template <typename Lanes>
  KS_HOST_DEVICE Run Load(const Line& line, int64_t column, int count, float otherwise = 0) const {
    const DType dtype = tensor.dtype;
    const bool floating = dtype == DType::kF32 || dtype == DType::kF16 || dtype == DType::kBF16;
    if (present() && along == 1 && floating)
      return Lanes::LoadRun(tensor, Offset(line, column), count);
    Run run = {};
    for (int i = 0; i < kRun; ++i) {
      if (i < count) run.values[i] = present() ? Load<Lanes>(line, column + i) : otherwise;
    }
    return run;
  }
};

inline Strided Dense(TensorRef tensor, const Lines& lines, int64_t first = 0) {
  const int64_t plane = lines.sizes[3] * lines.width;
  const int64_t block = lines.sizes[2] * plane;
  return {tensor, {lines.sizes[1] * block, block, plane, lines.width}, first};
}

// Writes make(column, count), a run, all along a line of `out`.
template <typename Lanes, typename Make>
KS_HOST_DEVICE void StoreLine(const Lanes& lanes, const Lines& lines, const Strided& out,
                              const Line& line, Make make) {
  for (int64_t column = lanes.index * kRun; column < lines.width; column += lanes.count * kRun) {
    const int count = lines.RunAt(column);
    Lanes::StoreRun(out.tensor, out.Offset(line, column), count, make(column, count));
  }
}

template <typename Lanes>
KS_HOST_DEVICE bool AnyVisible(const Lanes& lanes, const Strided& mask, const Line& line,
                               int64_t keys) {
  float visible = 0;
  for (int64_t key = lanes.index; key < keys; key += lanes.count) {
    if (mask.Load<Lanes>(line, key) != 0) visible = 1;
  }
  return lanes.Sum(visible) > 0;
}

// out = residual + value * sigmoid(gate) * factor, without the terms that are absent.
struct Combine {
  Lines lines;
  Strided out;
  Strided value = {};
  Strided gate = {};
  Strided factor = {};
  Strided residual = {};

  template <typename Lanes>
  KS_HOST_DEVICE void operator()(const Lanes& lanes, const Line& line) const {
    StoreLine(lanes, lines, out, line, [&](int64_t column, int count) {
      Run run = value.Load<Lanes>(line, column, count);
      const Run logits = gate.Load<Lanes>(line, column, count);
      const Run factors = factor.Load<Lanes>(line, column, count, 1);
      const Run added = residual.Load<Lanes>(line, column, count);
      for (int i = 0; i < kRun; ++i) {
        if (gate.present()) run.values[i] *= Sigmoid(logits.values[i]);
        run.values[i] = run.values[i] * factors.values[i] + added.values[i];
      }
      return run;
    });
  }
};

// LayerNorm.
struct Normalize {
  Lines lines;
  Strided out;
  Strided x;
  Strided weight;
  Strided bias;
  float eps;

  template <typename Lanes>
  KS_HOST_DEVICE void operator()(const Lanes& lanes, const Line& line) const {
    const auto mean_of = [&](auto term) {
      float sum = 0;
      for (int64_t column = lanes.index * kRun; column < lines.width;
           column += lanes.count * kRun) {
        const int count = lines.RunAt(column);
        const Run run = x.Load<Lanes>(line, column, count);
        float part = 0;
        for (int i = 0; i < kRun; ++i) part += i < count ? term(run.values[i]) : 0;
        sum += part;
      }
      return lanes.Sum(sum) / static_cast<float>(lines.width);
    };
    const float mean = mean_of([](float value) { return value; });
    const float variance = mean_of([&](float value) { return (value - mean) * (value - mean); });
    const float scale = 1 / sqrtf(variance + eps);
    StoreLine(lanes, lines, out, line, [&](int64_t column, int count) {
      Run run = x.Load<Lanes>(line, column, count);
      const Run weights = weight.Load<Lanes>(line, column, count);
      const Run biases = bias.Load<Lanes>(line, column, count);
      for (int i = 0; i < kRun; ++i) {
        run.values[i] = (run.values[i] - mean) * scale * weights.values[i] + biases.values[i];
      }
      return run;
    });
  }
};

// Copies a mask as zeros and ones.
struct StageMask {
  Lines lines;
  Strided out;
  Strided mask;
  bool unmask_empty;  // A line of zeros becomes ones.

  template <typename Lanes>
  KS_HOST_DEVICE void operator()(const Lanes& lanes, const Line& line) const {
    const bool all = unmask_empty && !AnyVisible(lanes, mask, line, lines.width);
    StoreLine(lanes, lines, out, line, [&](int64_t column, int count) {
      Run run = mask.Load<Lanes>(line, column, count);
      for (float& value : run.values) value = all || value != 0 ? 1 : 0;
      return run;
    });
  }
};

// Copies lines of `channels` values into longer ones, whose next value is `extra`, and whose others
// are 0. With a mask, which has one value for a line, the lines that it keeps get no `extra`, and
// the others nothing else.
struct AppendChannel {
  Lines lines;
  Strided out;
  Strided x;
  int64_t channels;
  float extra;
  Strided mask = {};

  template <typename Lanes>
  KS_HOST_DEVICE void operator()(const Lanes& lanes, const Line& line) const {
    const bool hidden = mask.present() && mask.Load<Lanes>(line, 0) == 0;
    StoreLine(lanes, lines, out, line, [&](int64_t column, int /*count*/) {
      Run run = {};
      if (column < channels && !hidden) {
        run = x.Load<Lanes>(line, column, Lines{{}, channels}.RunAt(column));
      }
      for (int i = 0; i < kRun; ++i) {
        if (column + i == channels && (hidden || !mask.present())) run.values[i] = extra;
      }
      return run;
    });
  }
};

// Where a line of the mask is all zeros, gives every query the mean of the values. A line of `v` is
// [keys,head_size], and one of `out` [queries,head_size].
struct MeanOfValues {
  Lines lines;  // Of the mask.
  Strided out;
  Strided v;
  Strided mask;
  int64_t queries;
  int64_t head_size;

  template <typename Lanes>
  KS_HOST_DEVICE void operator()(const Lanes& lanes, const Line& line) const {
    if (AnyVisible(lanes, mask, line, lines.width)) return;
    for (int64_t channel = lanes.index; channel < head_size; channel += lanes.count) {
      float sum = 0;
      for (int64_t key = 0; key < lines.width; ++key) {
        sum += v.Load<Lanes>(line, key * head_size + channel);
      }
      const float mean = sum / static_cast<float>(lines.width);
      for (int64_t query = 0; query < queries; ++query) {
        Lanes::Store(out.tensor.data, out.tensor.dtype,
                     out.Offset(line, query * head_size + channel), mean);
      }
    }
  }
};

using Step = std::variant<Combine, Normalize, StageMask, AppendChannel, MeanOfValues>;

// Enqueues a step on the stream of `args`.
using StepRunner = Status (*)(const LaunchArgs& args, const Step& step);

// Plans an operator as steps and inner calls, for any back end.
using Composition = Result<Plan> (*)(StepRunner, const Problem&, const DeviceInfo&,
                                     const PlanOptions&);

// These register OP.cpu and OP.portable.
bool RegisterOnCpu(const std::string& op, const char* doc, Composition plan);
bool RegisterOnGpu(const std::string& op, const char* doc, Composition plan);

}  // namespace kernelserve::pairformer
