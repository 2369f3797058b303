// TriMul's weights for the matrix units: in f16, with the input norm's weight and bias folded in,
// and with the projections scaled by powers of two so that no f16 intermediate can overflow.
#pragma once

#include <cstddef>

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/lib/mma/tile.cuh"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/ops/trimul/raw_weights.cuh"
#include "kernels/ops/trimul/steps.h"

namespace kernelserve::trimul::on_mma {

// Scaled, no value of a or b passes 2^kOperandBits, and none of t passes 2^kSumBits.
inline constexpr int kOperandBits = 14;
inline constexpr int kSumBits = 15;

struct Layer {
  gpu::Half* weights;
  float* biases;
};

struct Weights {
  // [4H,D]. The channels of a and then b, in groups of 16 projections and then their 16 gates, so
  // that a thread holds both.
  Layer sides;
  Layer gate;
  Layer out;
  int* exponents;      // [2H]: a channel of a or b is its scaled value times 2 to this.
  float* norm_weight;  // Of to_out_norm.
  float* norm_bias;
};

inline int64_t GateWidth(const Params& p) { return p.gate_after ? p.d : p.h; }

// Where they lie in `packed`; adds their size to `layout`.
inline Weights WeightsAt(const Params& p, void* packed, BufferLayout& layout) {
  const auto add = [&]<typename T>(T*& pointer, int64_t count) {
    const int64_t offset = layout.Add(count * int64_t{sizeof(T)});
    if (packed != nullptr) pointer = reinterpret_cast<T*>(static_cast<std::byte*>(packed) + offset);
  };
  Weights w = {};
  add(w.sides.weights, 4 * p.h * p.d);
  add(w.sides.biases, 4 * p.h);
  add(w.gate.weights, GateWidth(p) * p.d);
  add(w.gate.biases, GateWidth(p));
  add(w.out.weights, p.d * p.h);
  add(w.out.biases, p.d);
  add(w.exponents, 2 * p.h);
  add(w.norm_weight, p.h);
  add(w.norm_bias, p.h);
  return w;
}

inline constexpr int kPackLanes = 32;  // For each row.

// One row of a packed layer, and what it is made from.
struct PackedRow {
  Layer layer;
  int row;
  int input;  // Its bias is the next.
  int channel;
  int* exponent;  // Null for a row that is not scaled.
};

__device__ inline PackedRow LocateRow(const RawWeights& raw, const Weights& w, int row) {
  if (const int past = row - 4 * raw.h; past >= raw.gate_width) {
    return {w.out, past - raw.gate_width, kToOutWeight, past - raw.gate_width, nullptr};
  } else if (past >= 0) {
    return {w.gate, past, kOutGateWeight, past, nullptr};
  }
  const int channel = row / (2 * mma::kBlock) * mma::kBlock + row % mma::kBlock;
  const bool left = channel < raw.h;
  if (row / mma::kBlock % 2 == 1) {
    return {w.sides, row, left ? kLeftGateWeight : kRightGateWeight, channel % raw.h, nullptr};
  }
  return {w.sides, row, left ? kLeftProjWeight : kRightProjWeight, channel % raw.h,
          w.exponents + channel};
}

// A block of kPackLanes for each row.
static __global__ void PackWeightsKernel(const RawWeights raw, const Weights packed) {
  const PackedRow row = LocateRow(raw, packed, blockIdx.x);
  const bool folds = row.input != kToOutWeight;
  const int width = folds ? raw.d : raw.h;
  const auto given = [&](int l) { return raw(row.input, int64_t{row.channel} * width + l); };
  const auto folded = [&](int l) { return given(l) * (folds ? raw(kNormWeight, l) : 1); };
  float bias = 0;
  double squares = 0;  // In f32, those of a decayed channel would vanish.
  for (int l = threadIdx.x; folds && l < width; l += kPackLanes) {
    bias += given(l) * raw(kNormBias, l);
    squares += static_cast<double>(folded(l)) * folded(l);
  }
  bias = gpu::LaneSum<kPackLanes>(bias) + raw(row.input + 1, row.channel);
  squares = gpu::LaneReduce<kPackLanes>(squares, [](double a, double b) { return a + b; });
  int exponent = 0;
  if (row.exponent != nullptr) {
    // A normalised pair has a length of at most sqrt(D).
    const float bound = static_cast<float>(sqrt(squares * width)) + fabsf(bias);
    exponent = static_cast<int>(__float_as_uint(bound) >> 23 & 0xff) - 126 - kOperandBits;
    *row.exponent = exponent;
  }
  for (int l = threadIdx.x; l < width; l += kPackLanes) {
    row.layer.weights[int64_t{row.row} * width + l] =
        gpu::FromFloat<gpu::Half>(ldexpf(folded(l), -exponent));
  }
  if (threadIdx.x != 0) return;
  row.layer.biases[row.row] = ldexpf(bias, -exponent);
  if (const auto c = static_cast<int>(blockIdx.x); c < raw.h) {
    packed.norm_weight[c] = raw(kToOutNormWeight, c);
    packed.norm_bias[c] = raw(kToOutNormBias, c);
  }
}

inline Packing PlanPacking(const Problem& problem) {
  const Params p = ParamsOf(problem);
  const RawWeights raw(problem);
  BufferLayout sized;
  WeightsAt(p, nullptr, sized);
  const auto pack = [=](const LaunchArgs& args) {
    BufferLayout layout;
    return gpu::Launch(PackWeightsKernel, {raw.rows(), kPackLanes}, args.stream, raw.Bind(args),
                       WeightsAt(p, args.packed, layout));
  };
  return {RawWeights::Inputs(), p.gate_after ? "after" : "before", sized.bytes(), pack};
}

}  // namespace kernelserve::trimul::on_mma
