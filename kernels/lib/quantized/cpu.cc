#include <algorithm>
#include <array>
#include <span>

#include "kernels/lib/grouped/cpu_gemm.h"
#include "kernels/lib/mxfp8/format.h"
#include "kernels/lib/quantized/gemm.h"
#include "kernelserve/convert.h"

namespace kernelserve::quantized {
namespace {

// 32 values of a row, from value `l` on.
void Decode(const Weights& w, int64_t matrix, int64_t row, int64_t l, float* out) {
  static constexpr std::array<float, 16> kE2M1 = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                                  -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
  static const auto kE4M3 = [] {
    std::array<float, 256> values = {};
    for (int code = 0; code < 256; ++code) values[code] = E4M3ToFloat(static_cast<uint8_t>(code));
    return values;
  }();
  const uint8_t* bytes = w.Row(matrix, row);
  const int64_t first = w.FirstScale(matrix, row);
  if (w.format == Format::kFp8) {
    const float scale = static_cast<const float*>(w.scales)[first + l / kFp8Block];
    for (int i = 0; i < kMxfp4Block; ++i) out[i] = kE4M3[bytes[l + i]] * scale;
    return;
  }
  const float scale =
      mxfp8::ScaleValue(static_cast<const uint8_t*>(w.scales)[first + l / kMxfp4Block]);
  for (int i = 0; i < kMxfp4Block; i += 2) {
    const uint8_t pair = bytes[(l + i) / 2];
    out[i] = kE2M1[pair & 15] * scale;
    out[i + 1] = kE2M1[pair >> 4] * scale;
  }
}

void RoundToFp8(std::span<float> block) {
  float largest = 0;
  for (const float value : block) largest = std::max(largest, std::fabs(value));
  const float scale = ActivationScale(largest);
  for (float& value : block) value = E4M3ToFloat(FloatToE4M3(value / scale)) * scale;
}

// TiledGemm's steps along k are whole blocks of either format.
GemmOperand DecodedWeights(const Weights& w, int64_t matrix) {
  return [=](IndexRange lines, IndexRange depth, float* buffer) -> MatrixView {
    for (int64_t i = 0; i < lines.count; ++i) {
      for (int64_t l = 0; l < depth.count; l += kMxfp4Block) {
        Decode(w, matrix, lines.first + i, depth.first + l, buffer + i * depth.count + l);
      }
    }
    return {buffer, depth.count};
  };
}

GemmOperand RoundedRows(const void* x, const grouped::Params& shape) {
  return [=](IndexRange lines, IndexRange depth, float* buffer) -> MatrixView {
    for (int64_t i = 0; i < lines.count; ++i) {
      float* const row = buffer + i * depth.count;
      ToFloats(x, shape.dtype, (lines.first + i) * shape.k + depth.first, depth.count, row);
      for (int64_t l = 0; l < depth.count; l += kFp8Block) RoundToFp8({row + l, kFp8Block});
    }
    return {buffer, depth.count};
  };
}

}  // namespace

Plan PlanOnCpu(const Gemm& gemm, const Cost& cost, const DeviceInfo& device,
               const PlanOptions& options) {
  grouped::CpuOperands operands = {
      .split_sizes = gemm.split_sizes,
      .x =
          [=](const LaunchArgs& args) {
            const void* x = args.inputs[Gemm::kX];
            return gemm.rounds_x ? RoundedRows(x, gemm.shape)
                                 : DenseOperand(x, gemm.shape.dtype, 0, gemm.shape.k, 1);
          },
      .w = [=](const LaunchArgs& args,
               int64_t group) { return DecodedWeights(gemm.WeightsIn(args), group); },
  };
  if (gemm.addend != Gemm::kAbsent) {
    operands.addend = [=](const LaunchArgs& args, int64_t row, int64_t column) {
      return static_cast<float>(LoadElement(args.inputs[gemm.addend], gemm.addend_dtype,
                                            row * gemm.addend_pitch + column));
    };
  }
  return grouped::PlanOnCpu(gemm.shape, operands, cost, device, options);
}

}  // namespace kernelserve::quantized
