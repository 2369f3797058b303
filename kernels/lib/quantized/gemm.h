// The kernels of gemm and grouped_gemm for quantised weights. A gemm is a single group.
#pragma once

#include <string>

#include "kernels/core/kernel.h"
#include "kernels/lib/grouped/params.h"
#include "kernels/lib/quantized/format.h"

namespace kernelserve::quantized {

// out = x·wᵀ + addend, where x is input 0 and the weights are input 1.
struct Gemm {
  static constexpr int kX = 0;
  static constexpr int kW = 1;
  static constexpr int kAbsent = kMaxInputs - 1;  // Always null.

  grouped::Params shape;
  Format format = Format::kFp8;
  bool rounds_x = false;  // To FP8, first.
  int scales = kAbsent;   // These three are inputs.
  int split_sizes = kAbsent;
  int addend = kAbsent;
  DType addend_dtype = DType::kF32;
  int64_t addend_pitch = 0;  // 0 for a bias.

  Weights WeightsIn(const LaunchArgs& args) const {
    return {format, shape.n, shape.k, static_cast<const uint8_t*>(args.inputs[kW]),
            args.inputs[scales]};
  }
};

Plan PlanOnCpu(const Gemm& gemm, const Cost& cost, const DeviceInfo& device,
               const PlanOptions& options);

// Streams the stored weights through registers, once for every four rows of a group.
Result<Plan> PlanStreaming(const Gemm& gemm, const DeviceInfo& device);

// Registers OP.dequantize, which hands floating weights to the operator's best kernel. `describe`
// is for problems that have the input `scales`.
bool RegisterDequantizing(const std::string& op, int scales, Gemm (*describe)(const Problem&));

}  // namespace kernelserve::quantized
