// attention with precision=mxfp8 on the matrix units, which multiply its values exactly in bf16.
//
// The operands are rounded first. A probability can be rounded only once its row's sum is known, so
// each block then takes its keys twice: for the softmax's maximum and sum, and for the output.
#include <numbers>

#include "kernels/ops/attention/mma_block.cuh"
#include "kernels/ops/attention/mxfp8/operands.cuh"
#include "kernels/ops/attention/mxfp8/probabilities.cuh"

namespace kernelserve::attention::in_mxfp8 {
namespace {

// A step holds whole blocks of 32 keys: as many as fit in shared memory and in the registers.
template <typename Isa, int kWidth>
struct TwoPassShape : MmaShape<Isa, kWidth> {
  static constexpr int kKeys = std::min((Isa::kLanes == 64 ? 4096 : 8192) / kWidth, 64);
  static_assert(kKeys % mxfp8::kBlock == 0);
  static constexpr bool kTakesPages = false;
};

template <typename Shape>
class TwoPassBlock : MmaBlock<gpu::BFloat16, Shape> {
  using Base = MmaBlock<gpu::BFloat16, Shape>;

 public:
  using Base::Base;
  using typename Base::SharedStorage;

  __device__ __forceinline__ void Run(QueryTiling::Tile tile, int64_t kv_head) {
    const int rows = this->LocateRows(tile, kv_head);
    if (rows == 0) return;
    const bool has_rows = this->Begin(rows);
    const int begin = shared_.rows[0].first_key / mxfp8::kBlock * mxfp8::kBlock;
    this->template Sweep</*kReadsValues=*/false>(has_rows, begin, [&](Scores& scores, float scale) {
      typename Isa::Accumulator no_output[kRowBlocks][1] = {};
      this->softmax_.ToProbabilities(scores, no_output, scale);
    });
    FinishSoftmax();
    this->template Sweep</*kReadsValues=*/true>(has_rows, begin, [&](Scores& scores, float scale) {
      ToRoundedProbabilities(scores, scale);
      this->MultiplyPV(scores);
    });
    Store();
  }

 private:
  using Isa = typename Shape::Isa;
  using Base::kAbsent, Base::kRowBlocks, Base::p_, Base::shared_;
  using typename Base::Scores;
  static constexpr int kOwnRows = kRowBlocks * Isa::kRows;  // Of one lane.

  // A probability is exp((score - max) * scale) / 2^log2_sum. The two stay apart, as an lse would
  // round the sum away where the maximum is large.
  struct Statistics {
    float max;
    float log2_sum;  // -inf for a row that sees no key.
  };

  __device__ __forceinline__ const QueryRow& RowOf(int n) const {
    return shared_.rows[Base::OwnRow(n / Isa::kRows, n % Isa::kRows)];
  }

  __device__ __forceinline__ void FinishSoftmax() {
#pragma unroll
    for (int n = 0; n < kOwnRows; ++n) {
      const float sum = this->softmax_.Sum(n / Isa::kRows, n % Isa::kRows);
      this->StoreLse(n / Isa::kRows, n % Isa::kRows, sum);
      statistics_[n] = {this->softmax_.Max(n / Isa::kRows, n % Isa::kRows), log2f(sum)};
    }
  }

  __device__ __forceinline__ void ToRoundedProbabilities(Scores& scores, float scale) const {
    constexpr int kLaneValues = 4 * mxfp8::kBlock / mma::kBlock;  // Of one block.
    const float to_exponent = scale * std::numbers::log2e_v<float>;
#pragma unroll
    for (int block = 0; block < kOwnRows * Shape::kKeys / mxfp8::kBlock; ++block) {
      const int n = block % kOwnRows;
      const auto at = [&](int j) -> float& {
        const int column = block / kOwnRows * kLaneValues + j;
        return scores[n / Isa::kRows][column / 4].values[n % Isa::kRows][column % 4];
      };
#pragma unroll
      for (int j = 0; j < kLaneValues; ++j) {
        at(j) = Isa::Exp2(fmaf(at(j) - statistics_[n].max, to_exponent, -statistics_[n].log2_sum));
      }
      RoundProbabilities<kLaneValues>(at, [](float largest) {
        return Isa::ReduceRow(largest, [](float a, float b) { return fmaxf(a, b); });
      });
    }
  }

  // Straight from registers, in the inputs' dtype.
  __device__ __forceinline__ void Store() const {
#pragma unroll
    for (int n = 0; n < kOwnRows; ++n) {
      const int64_t row = RowOf(n).out;
      const int width = row == kAbsent ? 0 : p_.value_dim;
      const bool sees_keys = statistics_[n].log2_sum != -INFINITY;
#pragma unroll
      for (int j = 0; j < Shape::kWidth / 4; j += 2) {
        const int channel = j / 4 * mma::kBlock + Isa::Column(j % 4);
        const float* sums = &this->accum_o_[n / Isa::kRows][j / 4].values[n % Isa::kRows][j % 4];
        if (channel >= width) continue;
        gpu::StoreFloat(p_.out, p_.dtype, row + channel, sees_keys ? sums[0] : 0);
        gpu::StoreFloat(p_.out, p_.dtype, row + channel + 1, sees_keys ? sums[1] : 0);
      }
    }
  }

  Statistics statistics_[kOwnRows];
};

template <typename Shape>
__global__ void __launch_bounds__(Shape::kThreads) AttendMmaKernel(const Params p, int tiles) {
  using Block = TwoPassBlock<Shape>;
  Block(p, *gpu::DynamicShared<typename Block::SharedStorage>())
      .Run(OwnTile(p, Shape::kRows, tiles), OwnKvHead(tiles));
}

template <typename Shape>
Result<Plan> PlanShape(const Problem& problem, const Params& p, const DeviceInfo& device,
                       const PlanOptions& options) {
  KS_ASSIGN_OR_RETURN(const int tiles, CountRowTiles(p, Shape::kRows));
  KS_ASSIGN_OR_RETURN(const RoundedOperands operands, RoundedOperands::Make(p));
  if (operands.bytes() > options.workspace_limit) {
    return Decline("its rounded operands need ", operands.bytes(), " bytes of workspace");
  }
  const gpu::Grid grid = {tiles * p.kv_heads, Shape::kThreads,
                          sizeof(typename TwoPassBlock<Shape>::SharedStorage)};
  const Cost rounding = {.bytes = 3 * static_cast<double>(operands.bytes())};
  return Plan{.config = StrCat(Shape::kRows, "x", Shape::kKeys, "x", Shape::kWidth),
              .workspace_bytes = operands.bytes(),
              .estimated_seconds = 2 * EstimateMmaTime<Shape>(problem, p, device, grid.blocks) +
                                   EstimateSeconds(rounding, device, 1),
              .launch = [=](const LaunchArgs& args) -> Status {
                const Params bound = Bind(p, args);
                KS_RETURN_IF_ERROR(LaunchCheckAndPad(bound, ForwardResults(bound), args.stream));
                KS_ASSIGN_OR_RETURN(const Params rounded, operands.Launch(bound, args));
                return gpu::Launch(AttendMmaKernel<Shape>, grid, args.stream, rounded, tiles);
              }};
}

template <typename Isa>
Result<Plan> PlanRounded(const Problem& problem, const DeviceInfo& device,
                         const PlanOptions& options) {
  KS_RETURN_IF_ERROR(DeclineAllButMxfp8(problem));
  const Params p = ParamsOf(problem);
  KS_RETURN_IF_ERROR(mma::DeclineHeads(DType::kBF16, p.head_dim, p.value_dim));
  const int width = std::max(p.head_dim, p.value_dim);
  if (width <= 64) return PlanShape<TwoPassShape<Isa, 64>>(problem, p, device, options);
  if (width <= 128) return PlanShape<TwoPassShape<Isa, 128>>(problem, p, device, options);
  if constexpr (Isa::kLanes == 64) {
    return Decline("it has shared memory for heads up to 128");
  } else {
    return PlanShape<TwoPassShape<Isa, 256>>(problem, p, device, options);
  }
}

const bool kRegistered = mma::Register(
    {.op = "attention",
     .name = "_mxfp8",
     .doc = "precision=mxfp8, in two passes over bf16 copies of the rounded operands."},
    []<typename Isa>(Isa /*isa*/) { return &PlanRounded<Isa>; });

}  // namespace
}  // namespace kernelserve::attention::in_mxfp8
