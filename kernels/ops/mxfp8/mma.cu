// Both MXFP8 GEMMs on the matrix units, dequantising to bf16 on the way to shared memory.
#include "kernels/lib/grouped/mma_gemm.cuh"
#include "kernels/ops/mxfp8/convert.cuh"
#include "kernels/ops/mxfp8/op.h"

namespace kernelserve::mxfp8 {
namespace {

static_assert(mma::kDepth == kBlock, "each line of a slab has one scale");

struct QuantizedMatrices {
  Layout layout;
  const uint8_t* elements;
  const uint8_t* scales;
  uint32_t* inexact;  // Set to 1 when a value does not fit in bf16.
};

template <typename Gemm, int kLines>
class DequantizingLoader {
 public:
  static constexpr bool kAcross = false;
  using KBlock = mma::Tile<kLines, mma::kDepth>;

  // Lines past the last repeat it, since their accumulators are never stored.
  __device__ __forceinline__ DequantizingLoader(const QuantizedMatrices& source, int64_t matrix,
                                                int64_t first_row, int64_t rows)
      : source_(source) {
    const Layout& layout = source.layout;
#pragma unroll
    for (int i = 0; i < Share::kCount; ++i) {
      const int64_t row = first_row + min(int64_t{Share::Row(i)}, rows - 1);
      lines_[i].elements = (matrix * layout.rows + row) * layout.k + Share::Column();
      lines_[i].scales = layout.RowOffset(matrix, row);
    }
  }

  __device__ __forceinline__ void Start(KBlock& /*k_block*/) {
#pragma unroll
    for (Line& line : lines_) {
      line.fetched =
          *reinterpret_cast<const uint2*>(source_.elements + line.elements + block_ * kBlock);
      line.scale = source_.scales[line.scales + source_.layout.ColumnOffset(block_)];
    }
    ++block_;
  }

  __device__ __forceinline__ void Finish(KBlock& k_block) const {
#pragma unroll
    for (int i = 0; i < Share::kCount; ++i) {
      const uint2 low = Decode(lines_[i].fetched.x, lines_[i].scale);
      const uint2 high = Decode(lines_[i].fetched.y, lines_[i].scale);
      *Share::Place(k_block, i) = uint4{low.x, low.y, high.x, high.y};
    }
  }

 private:
  using Share = mma::TileCopy<typename Gemm::Isa, KBlock, Gemm::kThreads>;

  struct Line {
    int64_t elements;
    int64_t scales;
    uint2 fetched;
    uint8_t scale;
  };

  __device__ __forceinline__ uint2 Decode(uint32_t four, uint8_t scale) const {
    if (!FitsBf16(four, scale)) *source_.inexact = 1;
    const gpu::Quad quad = DecodeElements(four, ScaleValue(scale));
    return {gpu::Pack2<gpu::BFloat16>(quad.values[0], quad.values[1]),
            gpu::Pack2<gpu::BFloat16>(quad.values[2], quad.values[3])};
  }

  const QuantizedMatrices& source_;
  Line lines_[Share::kCount];
  int64_t block_ = 0;
};

template <bool kQuantizedX>
struct QuantizedOperands {
  QuantizedMatrices x;
  QuantizedMatrices w;

  template <typename Gemm>
  __device__ auto X(const grouped::Params& shape, int64_t first_row, int64_t rows) const {
    if constexpr (kQuantizedX) {
      return DequantizingLoader<Gemm, Gemm::Shape::kRows>(x, 0, first_row, rows);
    } else {
      return typename Gemm::LoaderA(x.elements, first_row * shape.k, shape.k, rows, shape.k);
    }
  }

  template <typename Gemm>
  __device__ auto W(const grouped::Params& shape, int64_t group, int64_t first_column) const {
    return DequantizingLoader<Gemm, Gemm::Shape::kColumns>(w, group, first_column,
                                                           shape.n - first_column);
  }
};

template <typename Isa, bool kQuantizedX>
Plan PlanFused(const Problem& problem, const GemmParams& params, int sms, int64_t inexact_at,
               const DeviceInfo& device) {
  using Operands = QuantizedOperands<kQuantizedX>;
  const auto operands_of = [=](const LaunchArgs& args) {
    const auto matrices = [&](const Layout& layout, int elements, int scales) {
      return QuantizedMatrices{layout, static_cast<const uint8_t*>(args.inputs[elements]),
                               static_cast<const uint8_t*>(args.inputs[scales]),
                               args.workspace_at<uint32_t>(inexact_at)};
    };
    return Operands{matrices(params.x, kX, kXScale), matrices(params.w, kW, kWScale)};
  };
  return grouped::PlanOnMatrixUnits<mma::BlockGemm<Isa, gpu::BFloat16, mma::SmallShape>, Operands>(
      problem, params.shape, kSplitSizes, sms, operands_of, device);
}

// The host cannot know whether every value fits in bf16, so the portable GEMM follows, and runs
// only if one did not.
template <typename Isa>
Result<Plan> PlanMma(const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& /*options*/) {
  const GemmParams params = GemmParamsOf(problem);
  if (params.shape.out_dtype != DType::kBF16) return Decline("it needs MXFP8 or bf16 operands");
  KS_RETURN_IF_ERROR(grouped::CheckMmaSizes(params.shape));
  KS_ASSIGN_OR_RETURN(const int sms, grouped::UsableSms(params.shape, device));
  BufferLayout layout;
  layout.Add(grouped::GroupTable::Bytes(params.shape.groups));
  const int64_t inexact_at = layout.Add(sizeof(uint32_t));
  const auto plan_fused = params.x_is_quantized ? PlanFused<Isa, true> : PlanFused<Isa, false>;
  const Plan fused = plan_fused(problem, params, sms, inexact_at, device);
  KS_ASSIGN_OR_RETURN(const Plan exact, PlanExactRedo(params, inexact_at, device));
  return Plan{.workspace_bytes = layout.bytes(),
              .estimated_seconds = fused.estimated_seconds + exact.estimated_seconds,
              .launch = [=](const LaunchArgs& args) -> Status {
                KS_RETURN_IF_ERROR(args.stream->FillBytes(args.workspace_at<void>(inexact_at), 0,
                                                          sizeof(uint32_t)));
                KS_RETURN_IF_ERROR(fused.launch(args));
                return exact.launch(args);
              }};
}

bool RegisterMma(const std::string& op) {
  return mma::Register({.op = op, .doc = "Dequantises tile by tile into bf16 GEMMs."},
                       []<typename Isa>(Isa /*isa*/) { return &PlanMma<Isa>; });
}

const bool kMmaRegistered = RegisterMma("mm_mxfp8") && RegisterMma("grouped_gemm_mxfp8");

}  // namespace
}  // namespace kernelserve::mxfp8
