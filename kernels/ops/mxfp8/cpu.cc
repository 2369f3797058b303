#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/lib/grouped/cpu_gemm.h"
#include "kernels/ops/mxfp8/op.h"
#include "kernelserve/convert.h"

namespace kernelserve::mxfp8 {
namespace {

constexpr int64_t kBlocksPerTask = 1024;
constexpr double kSecondsPerBlock = 3e-7;

const uint8_t* Bytes(const void* data) { return static_cast<const uint8_t*>(data); }

void DecodeBlock(const uint8_t* elements, float scale, float* out) {
  static const auto kValues = [] {
    std::array<float, 256> values = {};
    for (int code = 0; code < 256; ++code) values[code] = E4M3ToFloat(static_cast<uint8_t>(code));
    return values;
  }();
  for (int i = 0; i < kBlock; ++i) out[i] = kValues[elements[i]] * scale;
}

// Returns the scale.
uint8_t EncodeBlock(const std::array<float, kBlock>& values, bool round_up, uint8_t* elements) {
  uint32_t largest = 0;
  for (const float value : values) largest = std::max(largest, MagnitudeBits(value));
  const uint8_t scale = ChooseScale(largest, round_up);
  const float inverse = InverseScale(scale);
  for (int i = 0; i < kBlock; ++i) {
    elements[i] = scale == kNaNScale ? kNaNElement : FloatToE4M3(values[i] * inverse);
  }
  return scale;
}

Plan PlanOverBlocks(const Layout& layout, const DeviceInfo& device,
                    std::function<void(const LaunchArgs&)> body) {
  const int64_t tasks = CeilDiv(layout.scale_bytes(), kBlocksPerTask);
  return {.estimated_seconds = static_cast<double>(CeilDiv(tasks, device.processors)) *
                               kBlocksPerTask * kSecondsPerBlock,
          .launch = OnCpuStream(std::move(body))};
}

Result<Plan> PlanQuantize(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& /*options*/) {
  const Layout layout = LayoutOf(problem, kX);
  const DType dtype = problem.input(kX).dtype;
  const bool round_up = problem.GetString("rounding") == "ceil";
  return PlanOverBlocks(layout, device, [=](const LaunchArgs& args) {
    auto* elements = static_cast<uint8_t*>(args.outputs[kElements]);
    auto* scales = static_cast<uint8_t*>(args.outputs[kScales]);
    if (layout.scale_bytes() > layout.blocks()) std::fill_n(scales, layout.scale_bytes(), 0);
    ParallelRanges(layout.blocks(), kBlocksPerTask, [&](int64_t begin, int64_t end) {
      std::array<float, kBlock> values = {};
      for (int64_t block = begin; block < end; ++block) {
        ToFloats(args.inputs[kX], dtype, block * kBlock, kBlock, values.data());
        scales[layout.ScaleOfBlock(block)] =
            EncodeBlock(values, round_up, elements + block * kBlock);
      }
    });
  });
}

Result<Plan> PlanDequantize(const Problem& problem, const DeviceInfo& device,
                            const PlanOptions& /*options*/) {
  const Layout layout = LayoutOf(problem, kX);
  const DType dtype = problem.output(0).dtype;
  return PlanOverBlocks(layout, device, [=](const LaunchArgs& args) {
    ParallelRanges(layout.blocks(), kBlocksPerTask, [&](int64_t begin, int64_t end) {
      std::array<float, kBlock> values = {};
      for (int64_t block = begin; block < end; ++block) {
        const uint8_t scale = Bytes(args.inputs[kXScale])[layout.ScaleOfBlock(block)];
        DecodeBlock(Bytes(args.inputs[kX]) + block * kBlock, ScaleValue(scale), values.data());
        FromFloats(values.data(), kBlock, args.outputs[0], dtype, block * kBlock);
      }
    });
  });
}

// One matrix's values times `gain`. TiledGemm's steps along k are whole blocks.
GemmOperand ScaledOperand(const void* elements, const void* scales, const Layout& layout,
                          int64_t matrix, float gain) {
  return [=](IndexRange lines, IndexRange depth, float* buffer) -> MatrixView {
    for (int64_t i = 0; i < lines.count; ++i) {
      const int64_t row = lines.first + i;
      const uint8_t* row_elements = Bytes(elements) + (matrix * layout.rows + row) * layout.k;
      const uint8_t* row_scales = Bytes(scales) + layout.RowOffset(matrix, row);
      for (int64_t l = 0; l < depth.count; l += kBlock) {
        const uint8_t scale = row_scales[layout.ColumnOffset((depth.first + l) / kBlock)];
        DecodeBlock(row_elements + depth.first + l, ScaleValue(scale) * gain,
                    buffer + i * depth.count + l);
      }
    }
    return {buffer, depth.count};
  };
}

// An x that is floating has no gain.
GemmOperand OperandX(const GemmParams& params, const LaunchArgs& args, float gain) {
  return params.x_is_quantized
             ? ScaledOperand(args.inputs[kX], args.inputs[kXScale], params.x, 0, gain)
             : DenseOperand(args.inputs[kX], params.shape.dtype, 0, params.shape.k, 1);
}

GemmOperand OperandW(const GemmParams& params, const LaunchArgs& args, int64_t group, float gain) {
  return ScaledOperand(args.inputs[kW], args.inputs[kWScale], params.w, group, gain);
}

// One result in f64, for where a value past f32's range was decoded as Inf.
float ExactDot(const GemmParams& params, const LaunchArgs& args, int64_t row, int64_t group,
               int64_t column) {
  const GemmOperand x = OperandX(params, args, kHeadroom);
  const GemmOperand w = OperandW(params, args, group, kHeadroom);
  std::array<float, kBlock> x_buffer = {};
  std::array<float, kBlock> w_buffer = {};
  double sum = 0;
  for (int64_t l = 0; l < params.shape.k && !std::isnan(sum); l += kBlock) {
    const float* a = x({row, 1}, {l, kBlock}, x_buffer.data()).data;
    const float* b = w({column, 1}, {l, kBlock}, w_buffer.data()).data;
    for (int i = 0; i < kBlock; ++i) sum += double{a[i]} * b[i];
  }
  return static_cast<float>(sum / (params.x_is_quantized ? kHeadroom * kHeadroom : kHeadroom));
}

Result<Plan> PlanGemm(const Problem& problem, const DeviceInfo& device,
                      const PlanOptions& options) {
  const GemmParams params = GemmParamsOf(problem);
  const grouped::CpuOperands operands = {
      .split_sizes = kSplitSizes,
      .x = [=](const LaunchArgs& args) { return OperandX(params, args, 1); },
      .w = [=](const LaunchArgs& args, int64_t group) { return OperandW(params, args, group, 1); },
      .redo = std::bind_front(ExactDot, params),
  };
  return grouped::PlanOnCpu(params.shape, operands, problem.cost, device, options);
}

constexpr const char* kGemmDoc = "OpenBLAS on tiles dequantised to f32, one per thread.";
const bool kRegistered =
    RegisterCpuKernel("quantize_mxfp8", "Threaded over blocks.", PlanQuantize) &&
    RegisterCpuKernel("dequantize_mxfp8", "Threaded over blocks.", PlanDequantize) &&
    RegisterCpuKernel("mm_mxfp8", kGemmDoc, PlanGemm) &&
    RegisterCpuKernel("grouped_gemm_mxfp8", kGemmDoc, PlanGemm);

}  // namespace
}  // namespace kernelserve::mxfp8
