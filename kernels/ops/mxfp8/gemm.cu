#include <optional>
#include <string>

#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/grouped/simt_gemm.cuh"
#include "kernels/lib/inner_call.h"
#include "kernels/ops/mxfp8/convert.cuh"
#include "kernels/ops/mxfp8/op.h"

namespace kernelserve::mxfp8 {
namespace {

using ShapeParams = grouped::Params;

struct ScaledLoader {
  static constexpr bool along_depth = true;

  const InputOperand& source;
  int64_t matrix;
  int64_t first_row;
  int64_t rows;

  // The elements, and their scale.
  __device__ uint2 Fetch(int line, int64_t l) const {
    const Layout& layout = source.layout;
    if (line >= rows || l >= layout.k) return {};
    const int64_t row = first_row + line;
    const int64_t element = (matrix * layout.rows + row) * layout.k + l;
    const int64_t scale = layout.RowOffset(matrix, row) + layout.ColumnOffset(l >> 5);
    return {static_cast<const uint32_t*>(source.values)[element >> 2],
            static_cast<const uint8_t*>(source.scales)[scale]};
  }

  __device__ gpu::Quad Decode(uint2 fetched) const {
    return DecodeElements(fetched.x, ScaleValue(fetched.y));
  }
};

template <bool kQuantizedX>
struct ScaledOperands {
  ExactGemm given;
  const uint32_t* only_if;  // If given, there is nothing to do while it holds 0.

  __device__ bool Needed() const { return only_if == nullptr || *only_if != 0; }

  // A value past f32's range was loaded as Inf.
  __device__ float Finish(float value, int64_t row, int64_t group, int64_t column) const {
    return isfinite(value) ? value : given.Dot<int64_t>(row, group, column, 0, given.w.layout.k);
  }

  __device__ auto X(const ShapeParams& shape, int64_t first_row, int64_t rows) const {
    if constexpr (kQuantizedX) {
      return ScaledLoader{given.x, 0, first_row, rows};
    } else {
      return gpu::DenseLoader(given.x.values, shape.dtype, first_row * shape.k, shape.k, 1, rows,
                              shape.k);
    }
  }

  __device__ ScaledLoader W(const ShapeParams& shape, int64_t group, int64_t first_column) const {
    return {given.w, group, first_column, shape.n - first_column};
  }
};

// With `only_if_at`, the place of ScaledOperands::only_if in the workspace.
template <bool kQuantizedX>
Result<Plan> PlanInF32(const GemmParams& params, std::optional<int64_t> only_if_at,
                       const DeviceInfo& device, const PlanOptions& options) {
  using Operands = ScaledOperands<kQuantizedX>;
  const auto operands_of = [=](const LaunchArgs& args) {
    return Operands{{{params.x, args.inputs[kX], args.inputs[kXScale], params.shape.dtype},
                     {params.w, args.inputs[kW], args.inputs[kWScale]}},
                    only_if_at ? args.workspace_at<uint32_t>(*only_if_at) : nullptr};
  };
  return grouped::PlanOnGpu<Operands>(params.shape, kSplitSizes, operands_of, device, options);
}

auto PlannerFor(const GemmParams& params) {
  return params.x_is_quantized ? PlanInF32<true> : PlanInF32<false>;
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& options) {
  const GemmParams params = GemmParamsOf(problem);
  return PlannerFor(params)(params, std::nullopt, device, options);
}

Result<InnerCall> PlanBf16Gemm(const Problem& problem, const ShapeParams& shape,
                               const DeviceInfo& device, int64_t workspace_limit) {
  const TensorSpec x = {DType::kBF16, {shape.rows, shape.k}};
  const TensorSpec w = {DType::kBF16, problem.input(kW).shape};
  if (problem.inputs.size() <= kSplitSizes) {
    return InnerCall::Make("gemm", {{"a", x}, {"b", w}}, {{"trans_b", true}}, device,
                           workspace_limit);
  }
  Attrs attrs;
  if (shape.num_sms != 0) attrs["num_sms"] = shape.num_sms;
  return InnerCall::Make("grouped_gemm",
                         {{"x", x}, {"w", w}, {"split_sizes", problem.input(kSplitSizes)}}, attrs,
                         device, workspace_limit);
}

// Dequantises, and multiplies on the matrix units. The host cannot know whether every value fits
// in bf16, so the portable GEMM follows, and runs only if one did not.
Result<Plan> PlanThroughBf16(const Problem& problem, const DeviceInfo& device,
                             const PlanOptions& options) {
  const GemmParams params = GemmParamsOf(problem);
  const ShapeParams& shape = params.shape;
  if (shape.out_dtype != DType::kBF16) return Decline("it needs MXFP8 or bf16 operands");
  BufferLayout layout;
  layout.Add(grouped::GroupTable::Bytes(shape.groups));  // The portable GEMM's.
  const int64_t inexact_at = layout.Add(sizeof(uint32_t));
  const int64_t x_at = layout.Add(params.x_is_quantized ? 2 * shape.rows * shape.k : 0);
  const int64_t w_at = layout.Add(2 * shape.groups * shape.n * shape.k);
  KS_ASSIGN_OR_RETURN(const Plan exact, PlanExactRedo(params, inexact_at, device));
  KS_ASSIGN_OR_RETURN(const InnerCall gemm, PlanBf16Gemm(problem, shape, device,
                                                         options.workspace_limit - layout.bytes()));
  if (gemm.kernel().priority == kPortablePriority) {
    return Decline("no kernel multiplies these sizes on the matrix units");
  }
  const int64_t gemm_at = layout.Add(gemm.workspace_bytes());
  const int64_t max_blocks = shape.num_sms < device.processors ? shape.num_sms : 0;
  const auto launch = [=](const LaunchArgs& args) -> Status {
    auto* inexact = args.workspace_at<uint32_t>(inexact_at);
    const auto dequantize = [&](const Layout& matrices, int elements, int scales, void* out) {
      return LaunchDequantize({matrices, args.inputs[elements], args.inputs[scales], out,
                               DType::kBF16, inexact, max_blocks},
                              args.stream);
    };
    void* x = params.x_is_quantized ? args.workspace_at<void>(x_at) : args.inputs[kX];
    void* w = args.workspace_at<void>(w_at);
    KS_RETURN_IF_ERROR(args.stream->FillBytes(inexact, 0, sizeof(*inexact)));
    KS_RETURN_IF_ERROR(dequantize(params.w, kW, kWScale, w));
    if (params.x_is_quantized) KS_RETURN_IF_ERROR(dequantize(params.x, kX, kXScale, x));
    KS_RETURN_IF_ERROR(
        gemm.Launch(args, {x, w, args.inputs[kSplitSizes]}, args.outputs[0], gemm_at));
    return exact.launch(args);
  };
  const double slowdown = max_blocks == 0 ? 1 : 4.0 * device.processors / max_blocks;
  const Cost dequantizing = {.bytes = 1.5 * slowdown * static_cast<double>(gemm_at)};
  return Plan{.config = gemm.kernel().name,
              .workspace_bytes = layout.bytes(),
              .estimated_seconds = EstimateSeconds(dequantizing, device, 1) +
                                   gemm.estimated_seconds() + exact.estimated_seconds,
              .launch = launch};
}

bool Register(const std::string& op) {
  return gpu::RegisterPortableKernel(
             op, "Dequantises tile by tile into f32 arithmetic, for any GPU and any problem.",
             PlanPortable, gpu::TileNames()) &&
         RegisterKernel({
             .op = op,
             .name = op + ".bf16",
             .doc = "Dequantises into the workspace, then runs the device's best bf16 GEMM.",
             .backend = gpu::kBackend,
             .priority = kVendorPriority,
             .plan = PlanThroughBf16,
         });
}

const bool kRegistered = Register("mm_mxfp8") && Register("grouped_gemm_mxfp8");

}  // namespace

Result<Plan> PlanExactRedo(const GemmParams& params, int64_t inexact_at, const DeviceInfo& device) {
  return PlannerFor(params)(params, inexact_at, device, {});
}

}  // namespace kernelserve::mxfp8
