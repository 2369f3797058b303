// The backward kernel of attention for heads up to 256: persistent and warp-specialised, with TMA
// loads and wgmma products.
//
// A warpgroup has registers for only one gradient of that width, so each gradient is a launch. It
// owns the gradient's tokens, and sweeps them past the other side's (see backward_sweep.cuh):
//
//   gradient  owns    scores   dP        adds
//   dK        K, V    K·Qᵀ     V·dOᵀ     dSᵀ·Q
//   dQ        Q, dO   Q·Kᵀ     dO·Vᵀ     dS·K
//   dV        K       K·Qᵀ               Pᵀ·dO
//
// That is eight products in place of five. In return nothing passes between warpgroups or blocks,
// and atomic sums of dQ at this width would wait for L2 longer than the three more products take.
//
// Roles:
//
//   two producer warps       claim tasks, and issue the loads (backward_sweep_producer.cuh)
//   two consumer warpgroups  each take 64 of the own tokens
//
// The rings are those of backward_kernel.cu. The warpgroups do not take turns: with two stages,
// that would hold each for so long that its next load came late.
#include <array>

#include "kernels/lib/sm90/attention/backward_products.cuh"
#include "kernels/lib/sm90/attention/backward_sweep_producer.cuh"
#include "kernels/lib/sm90/attention/backward_sweep_scores.cuh"

namespace kernelserve::attention::fmha::backward {
namespace {

template <Gradients kGradient>
inline constexpr TileShape kWideShape = {256, 48, kGradient == Gradients::kDv ? 3 : 2};

template <Gradients kGradient>
struct WideStorage {
  static constexpr TileShape kShape = kWideShape<kGradient>;
  static constexpr int kOwnTiles = kGradient == Gradients::kDv ? 1 : 2;

  TokenTile<kTileKeys, kShape.channels> own_tiles[kOwnTiles];
  TokenTile<kShape.queries, kShape.channels> other_tiles[2][kShape.stages];
  float statistics[kShape.stages][kShape.statistics()];
  SweepStep steps[kShape.stages];
  Sweep tasks[kTaskSlots];

  sm90::Ring<1> own_ring;
  sm90::Ring<kShape.stages> step_ring;
  sm90::Ring<kTaskSlots> task_ring;
  sm90::Barrier task_wanted;

  __device__ auto& own(int i) { return own_tiles[i]; }
  __device__ auto& other(int i, int stage) { return other_tiles[i][stage]; }
};

template <typename T, Gradients kGradient>
class WideConsumer {
 public:
  __device__ WideConsumer(const Args& args, WideStorage<kGradient>& shared)
      : args_(args), shared_(shared), group_(sm90::WarpgroupIndex() - 1) {}

  __device__ void Run() {
    for (TaskCursor slot;; slot.Advance()) {
      shared_.task_ring.WaitFull(slot);
      const Sweep& sweep = shared_.tasks[slot.stage];
      const int steps = WarpUniform(sweep.steps);
      if (steps == Sweep::kNoneLeft) break;
      if (steps > 0) RunSteps(sweep, steps);
      if (WarpUniform(sweep.stored) > 0) Store(sweep);
      __syncwarp();
      ReleaseAsWarp(shared_.task_ring, slot);
    }
  }

 private:
  static constexpr TileShape kShape = kWideShape<kGradient>;
  static constexpr bool kOwnsKeys = kGradient != Gradients::kDq;
  static constexpr bool kTakesDp = kGradient != Gradients::kDv;
  using Scores = float[kShape.queries / 2];
  using PackedScores = uint32_t[kShape.queries / kMmaK][4];

  __device__ void RunSteps(const Sweep& sweep, int steps) {
    if constexpr (!kOwnsKeys) LoadRowStatistics(sweep);
    const bool continues = WarpUniform(sweep.continues) != 0;
    shared_.own_ring.WaitFull(own_);
#pragma unroll 1
    for (int step = 0; step < steps; ++step)
      RunStep(sweep, continues || step > 0, step + 1 == steps);
    own_.Advance();
  }

  __device__ void LoadRowStatistics(const Sweep& sweep) {
    bool shifted = false;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int query = sweep.first_row + min(ThreadRow(r), sweep.rows - 1);
      const float* own = args_.statistics + query % kShape.queries +
                         int64_t{sweep.first_slot + query / kShape.queries} * kShape.statistics();
      const bool has_max = IsShifted(own + kShape.row_max_at());
      minus_lse_.values[r] = own[kShape.minus_lse_at()];
      minus_delta_.values[r] = own[kShape.minus_delta_at()];
      row_max_.values[r] = has_max ? own[kShape.row_max_at()] : 0;
      shifted |= has_max;
    }
    rows_shifted_ = __any_sync(~0U, shifted) != 0;
  }

  // One statistic of the step's queries: from its tile at offset `at`, or else `of_rows`.
  __device__ auto Statistic(int at, const RowValues& of_rows) const {
    if constexpr (kOwnsKeys) {
      return ColumnValues<kShape.queries>(shared_.statistics[step_.stage] + at);
    } else {
      return of_rows;
    }
  }

  __device__ void RunStep(const Sweep& sweep, bool accumulate, bool last) {
    const int stage = step_.stage;
    Scores scores;
    Scores dp;
    PackedScores probs;
    PackedScores ds;

    shared_.step_ring.WaitFull(step_);
    // These are read before the products, which starve other reads of shared memory.
    const bool shifted =
        kOwnsKeys ? IsShifted(shared_.statistics[stage] + kShape.row_max_at()) : rows_shifted_;
    const bool adjusts = WarpUniform(shared_.steps[stage].masked || shifted) != 0;
    auto minus_lse = Statistic(kShape.minus_lse_at(), minus_lse_);

    IssueScores<T>(scores, shared_.own(0), group_, shared_.other(0, stage));
    if constexpr (kTakesDp) IssueScores<T>(dp, shared_.own(1), group_, shared_.other(1, stage));
    WaitFor<kTakesDp ? 1 : 0>(scores);
    if (adjusts) {
      AdjustScores<T, kOwnsKeys>(scores, args_, sweep, shared_.steps[stage], group_, shifted,
                                 [&] { return Statistic(kShape.row_max_at(), row_max_); });
      // Read again, so that its registers are free for the mask's loads.
      minus_lse = Statistic(kShape.minus_lse_at(), minus_lse_);
    }
    ToSweepProbabilities<T>(scores, probs, args_, adjusts, minus_lse);
    if constexpr (kTakesDp) {
      const auto minus_delta = Statistic(kShape.minus_delta_at(), minus_delta_);
      WaitFor<0>(dp);
      ScoreGradients<T>(ds, scores, dp, Step::kSoftmax, minus_delta);
    }
    if (last) ReleaseAsWarp(shared_.own_ring, own_);
    IssueGradient<T>(accum_, kTakesDp ? ds : probs, shared_.other(kTakesDp ? 0 : 1, stage),
                     accumulate);
    WaitFor<0>(accum_);
    ReleaseAsWarp(shared_.step_ring, step_);
    step_.Advance();
  }

  // Rows that no step reached get zeros, whatever the accumulators hold.
  __device__ void Store(const Sweep& sweep) const {
    const Params& p = args_.p;
    T* first = kTakesDp ? static_cast<T*>(kOwnsKeys ? args_.dk : args_.dq) + sweep.dk_offset
                        : static_cast<T*>(args_.dv) + sweep.dv_offset;
    const Strides& of_qk = kOwnsKeys ? p.k_strides : p.q_strides;
    const int64_t stride = kTakesDp ? of_qk.token : p.v_strides.token;
    const int width = kTakesDp ? p.head_dim : p.value_dim;
    const float gain = kTakesDp ? p.scale : 1;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = ThreadRow(r);
      StoreRow(accum_, r, sweep.Gain(args_, row) * gain, first + row * stride,
               row < sweep.stored ? width : 0);
    }
  }

  const Args& args_;
  WideStorage<kGradient>& shared_;
  const int group_;
  sm90::RingCursor<1> own_;
  sm90::RingCursor<kShape.stages> step_;
  // Of own queries.
  RowValues minus_lse_ = {};
  RowValues minus_delta_ = {};
  RowValues row_max_ = {};
  bool rows_shifted_ = false;
  float accum_[kShape.channels / 2] = {};
};

// The three launches need only what came before the first, so each fills the multiprocessors that
// the one before has left. Each waits for that one before it ends, so that the last ends last.
template <typename T, Gradients kGradient>
__global__ void __launch_bounds__(kThreads, 1) WideBackward(const __grid_constant__ Args args) {
  constexpr int kProducerRegisters = 40;
  constexpr int kConsumerRegisters = 232;
  using Storage = WideStorage<kGradient>;
  auto& shared = sm90::DynamicShared<Storage>();
  BeginBlock<true>(args, shared);
  if constexpr (kGradient == Gradients::kDk) sm90::PdlWait();
  sm90::PdlLaunchDependents();
  if (sm90::WarpgroupIndex() == 0) {
    sm90::ShrinkRegisters<kProducerRegisters>();
    SweepProducer<Storage::kShape, kGradient != Gradients::kDq, Storage::kOwnTiles, Storage>(args,
                                                                                             shared)
        .Run();
    sm90::PdlWait();
  } else {
    sm90::GrowRegisters<kConsumerRegisters>();
    WideConsumer<T, kGradient>(args, WithUniformAddress(shared)).Run();
  }
}

template <typename T, Gradients kGradient>
KernelConfig WideConfigOf() {
  static_assert(sizeof(WideStorage<kGradient>) <= sm90::kMaxSharedBytes);
  return {kWideShape<kGradient>, WideBackward<T, kGradient>, sizeof(WideStorage<kGradient>), true,
          kGradient};
}

// dV is the shortest, and so leaves the least of a tail.
template <typename T>
std::span<const KernelConfig> WideConfigsOf() {
  static const std::array configs = {WideConfigOf<T, Gradients::kDk>(),
                                     WideConfigOf<T, Gradients::kDq>(),
                                     WideConfigOf<T, Gradients::kDv>()};
  return configs;
}

}  // namespace

std::span<const KernelConfig> WideConfigs(DType dtype) {
  return dtype == DType::kF16 ? WideConfigsOf<gpu::Half>() : WideConfigsOf<gpu::BFloat16>();
}

}  // namespace kernelserve::attention::fmha::backward
