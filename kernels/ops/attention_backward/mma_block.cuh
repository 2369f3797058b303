// One block of the matrix-unit backward kernel. Each wave keeps its own tokens' vectors and
// gradients in registers, while the other side's vectors pass through two stages of shared memory.
//
//   owns      scores    dp            adds
//   queries   q·k       d_out·v       dq += ds·k
//   keys      k·q       v·d_out       dk += ds·q, dv += p·d_out
//
// "qk" names a side's q or k, and "ov" its d_out or v. An activation may take the softmax's place.
// That is a branch at run time, as a second set of kernels would double the time to compile them.
#pragma once

#include <numbers>

#include "kernels/lib/attention/tile_loop/scores.h"
#include "kernels/lib/mma/vectors.cuh"
#include "kernels/ops/attention_backward/mma_task.cuh"

namespace kernelserve::attention_backward {

// For heads of up to kWidth channels, padded with zeros.
template <typename Isa, typename T, int kWidth, bool kOwnsKeys>
class MmaBlock {
  // One wave has no registers for the widest heads, so two share their tokens. One computes the
  // scores and the other dp. They swap those, and each sums one slice of the channels.
  static constexpr int kSlices = kWidth > 128 ? 2 : 1;
  static constexpr int kSlice = kWidth / kSlices;
  static constexpr int kRowBlocks = kWidth == 64 ? 2 : 1;
  static constexpr int kDepth = kSlice / mma::kBlock;
  // Two blocks of keys leave too few registers, so the values of the second wait in shared memory.
  static constexpr bool kParks = kOwnsKeys && kRowBlocks == 2;
  static constexpr int kWaves = Isa::kLanes == 32 ? 4 * kSlices : 4;

 public:
  static constexpr int kThreads = kWaves * Isa::kLanes;
  static constexpr int kOwn = kWaves / kSlices * kRowBlocks * mma::kBlock;
  static constexpr int kOther = (Isa::kLanes == 32 ? 64 : 32) / kSlices;

  using Task = MmaTask<kOwnsKeys, kOwn, kOther>;
  using Tile = mma::Tile<kOther, kSlice>;
  using Quad = gpu::Vector<float, 4>;

  struct Stage {
    Tile tiles[2 * kSlices];  // The slices of qk, and then those of ov.
    Softmax softmax[kOwnsKeys ? kOther : 1];
  };

  static constexpr int kQueries = kOwnsKeys ? kOther : kOwn;
  static constexpr int kKeys = kOwnsKeys ? kOwn : kOther;

  struct SharedStorage {
    Stage stages[2];
    // Of a step that is kMixed. The padding spreads a wave's reads over the banks.
    Quad bias[kQueries][kKeys / 4 + (kOwnsKeys ? 1 : 2)];
    Quad swapped[kOther / mma::kBlock][Isa::kRows][kSlices > 1 ? kThreads : 1];
    alignas(16) typename Isa::Fragment parked[kDepth][kParks ? kThreads : 1];
    Task task;
  };
  static_assert(sizeof(SharedStorage) <= Isa::kSharedBytes && kOwn <= kThreads);

  __device__ __forceinline__ MmaBlock(const MmaArgs& args, SharedStorage& shared)
      : args_(args), p_(args.p.base), shared_(shared), task_(shared.task) {}

  __device__ __forceinline__ void Run() {
    if (threadIdx.x == 0) shared_.task.Locate(p_);
    __syncthreads();
    if (task_.count() == 0) return;
    LoadOwnVectors();
    // Where an lse has lost its sum, the queries take their sweep twice: first for the statistics.
    if constexpr (!kOwnsKeys) {
      recomputes_ = TakesSoftmax() && __syncthreads_or(LosesSum(threadIdx.x)) != 0;
    }
    for (bool again = false; again || NextSweep();) {
      if constexpr (!kOwnsKeys) LoadOwnStatistics();
      Sweep();
      again = recomputes_;
      if (again) StoreStatistics();
      recomputes_ = false;
    }
    StoreGradients();
  }

 private:
  static constexpr int kOwnRows = kRowBlocks * Isa::kRows;  // Of one lane.

  using Accumulator = typename Isa::Accumulator;
  using Scores = Accumulator[kRowBlocks];
  using Vectors = mma::WaveVectors<Isa, T, kRowBlocks, kDepth>;
  using TileCopy = mma::TileCopy<Isa, Tile, kThreads>;
  using Strides = attention::Strides;

  struct StageCopy {
    TileCopy tiles[2 * kSlices];
    typename Isa::Copy softmax;
  };

  // One of the four inputs.
  struct Operand {
    const T* data;
    Strides strides;
    int dim;
  };

  __device__ __forceinline__ Operand OperandOf(bool keys, bool ov) const {
    const auto side = attention::tile_loop::SideOf(args_.p, keys);
    const auto of = [](const void* data, Strides strides, int dim) {
      return Operand{static_cast<const T*>(data), strides, dim};
    };
    if (ov) return of(side.ov, keys ? p_.v_strides : p_.out_strides, p_.value_dim);
    return of(side.qk, keys ? p_.k_strides : p_.q_strides, p_.head_dim);
  }

  __device__ __forceinline__ bool TakesSoftmax() const { return args_.p.softmax_heads > 0; }
  __device__ __forceinline__ static int Slice() { return threadIdx.x / Isa::kLanes % kSlices; }
  // True in one of the threads that share a row.
  __device__ __forceinline__ static bool WritesRows() {
    return Slice() == 0 && Isa::Column(0) == 0;
  }
  // The own token in this lane's row n.
  __device__ __forceinline__ static int OwnToken(int n) {
    return (threadIdx.x / Isa::kLanes / kSlices * kRowBlocks + n / Isa::kRows) * mma::kBlock +
           Isa::Row(n % Isa::kRows);
  }
  __device__ __forceinline__ static float (&RowOf(Scores& scores, int n))[4] {
    return scores[n / Isa::kRows].values[n % Isa::kRows];
  }

  // own_[half] meets the other side's tile 2 * Slice() + half.
  __device__ __forceinline__ void LoadOwnVectors() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Operand from = OperandOf(kOwnsKeys, (kSlices > 1 ? Slice() : half) == 1);
      const int channel = kSlices > 1 ? half * kSlice : 0;
#pragma unroll
      for (int n = 0; n < kOwnRows; ++n) {
        Vectors::Load(own_[half][n / Isa::kRows], n % Isa::kRows,
                      from.data + task_.Offset(from.strides, OwnToken(n)) + channel,
                      OwnToken(n) < task_.count() ? from.dim - channel : 0);
      }
    }
    if constexpr (kParks) {
#pragma unroll
      for (int l = 0; l < kDepth; ++l) shared_.parked[l][threadIdx.x] = own_[1][1][l];
    }
  }

  __device__ __forceinline__ bool LosesSum(int token) const {
    return token < task_.count() &&
           attention::LosesSum(args_.p.given_lse[task_.Offset(p_.lse_strides, token)], p_.dtype);
  }

  __device__ __forceinline__ void LoadOwnStatistics() {
#pragma unroll
    for (int n = 0; n < kOwnRows; ++n) {
      softmax_[n] = {INFINITY, 0, 0};  // It gives every pair a probability of 0.
      if (OwnToken(n) >= task_.count() || recomputes_ || !TakesSoftmax()) continue;
      const int64_t offset = task_.Offset(p_.lse_strides, OwnToken(n));
      const attention::RowStatistics row = args_.p.statistics[offset];
      if (row.max != attention::kHidden) softmax_[n] = {row.max, log2f(row.inverse_sum), row.delta};
      if (WritesRows()) args_.softmax[offset] = softmax_[n];
    }
  }

  __device__ __forceinline__ void StoreStatistics() {
#pragma unroll
    for (int n = 0; n < kOwnRows; ++n) {
      online_[n].Merge([](float value, auto combine) { return Isa::ReduceRow(value, combine); });
      if (WritesRows() && LosesSum(OwnToken(n))) {
        online_[n].Store(args_.p, task_.Offset(p_.lse_strides, OwnToken(n)));
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ bool NextSweep() {
    __syncthreads();
    if (threadIdx.x == 0) shared_.task.NextSweep(args_);
    __syncthreads();
    return task_.sweep().end > 0;
  }

  // Each step loads the next one's stage. The first has nothing else to do.
  __device__ __forceinline__ void Sweep() {
    typename Task::Step step = {(task_.sweep().begin / kOther - 1) * kOther, attention::kNoPairs};
    for (int stage = 0;; stage ^= 1) {
      const typename Task::Step next = task_.FindStep(args_, step.first + kOther);
      const bool more = next.first < task_.sweep().end;
      Isa::template Wait<0>();
      __syncthreads();
      StageCopy copy;
      if (more) Start(copy, shared_.stages[stage ^ 1], next.first);
      if (step.coverage == attention::kMixed) StageBias(step.first);
      if (step.coverage != attention::kNoPairs) {
#pragma unroll 1
        for (int block = 0; block < kOther / mma::kBlock; ++block) {
          Visit(shared_.stages[stage], block, step.coverage == attention::kMixed);
        }
      }
      if (!more) break;
      Finish(copy, shared_.stages[stage ^ 1]);
      step = next;
    }
  }

  // Tokens that no own token may see become zeros, as they may hold anything.
  __device__ __forceinline__ void Start(StageCopy& copy, Stage& stage, int first) const {
    const auto& sweep = task_.sweep();
    // Copied, as the compiler would read shared memory again after each chunk.
    const int64_t offsets[] = {sweep.qk, sweep.ov};
    const auto wanted = [skipped = sweep.begin - first, count = sweep.end - sweep.begin](int row) {
      return static_cast<unsigned>(row - skipped) < static_cast<unsigned>(count);
    };
#pragma unroll
    for (int n = 0; n < 2 * kSlices; ++n) {
      const Operand from = OperandOf(!kOwnsKeys, n >= kSlices);
      const int channel = n % kSlices * kSlice + TileCopy::Column();
      const T* top = from.data + offsets[n / kSlices] + channel +
                     (first + TileCopy::Row(0)) * from.strides.token;
      copy.tiles[n].Start(stage.tiles[n], [&](int i) {
        return mma::Source{top + i * TileCopy::kStep * from.strides.token,
                           channel < from.dim && wanted(TileCopy::Row(i))};
      });
    }
    if (kOwnsKeys && threadIdx.x < kOther) {
      const auto row = static_cast<int>(threadIdx.x);
      copy.softmax.Start(SoftmaxPlace(stage), {args_.softmax + sweep.statistics + first + row,
                                               TakesSoftmax() && wanted(row)});
    }
    Isa::Commit();
  }

  __device__ __forceinline__ static void Finish(const StageCopy& copy, Stage& stage) {
#pragma unroll
    for (int n = 0; n < 2 * kSlices; ++n) copy.tiles[n].Finish(stage.tiles[n]);
    if (kOwnsKeys && threadIdx.x < kOther) copy.softmax.Finish(SoftmaxPlace(stage));
  }

  __device__ __forceinline__ static uint4* SoftmaxPlace(Stage& stage) {
    return reinterpret_cast<uint4*>(&stage.softmax[threadIdx.x]);
  }

  __device__ __forceinline__ void StageBias(int first) {
    constexpr int kRuns = kKeys / gpu::kPack;
    const int run = threadIdx.x % kRuns;
#pragma unroll 1
    for (int row = threadIdx.x / kRuns; row < kQueries; row += kThreads / kRuns) {
      const gpu::Pack bias = task_.Bias(p_.mask, (kOwnsKeys ? first : task_.first()) + row,
                                        (kOwnsKeys ? task_.first() : first) + run * gpu::kPack);
      const float* b = bias.values;
      shared_.bias[row][2 * run] = {{b[0], b[1], b[2], b[3]}};
      shared_.bias[row][2 * run + 1] = {{b[4], b[5], b[6], b[7]}};
    }
    __syncthreads();
  }

  // Calls body(score, dp, own row, other token) for each of this lane's pairs.
  template <typename Body>
  __device__ __forceinline__ static void ForEachPair(Scores& scores, Scores& dp, int block,
                                                     const Body& body) {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
#pragma unroll
      for (int n = 0; n < kOwnRows; ++n) {
        body(RowOf(scores, n)[c], RowOf(dp, n)[c], n, block * mma::kBlock + Isa::Column(c));
      }
    }
  }

  // Takes one block of the other side's tokens.
  __device__ __forceinline__ void Visit(const Stage& stage, int block, bool mixed) {
    const auto query = [&](int n, int other) -> const Softmax& {
      return kOwnsKeys ? stage.softmax[other] : softmax_[n];
    };
    Scores scores = {};
    Scores dp = {};
    Vectors::AddDots(scores, own_[0], stage.tiles[2 * Slice()], block);
    if constexpr (kParks) {
#pragma unroll
      for (int l = 0; l < kDepth; ++l) own_[1][1][l] = shared_.parked[l][threadIdx.x];
    }
    Vectors::AddDots(dp, own_[1], stage.tiles[2 * Slice() + 1], block);
    if constexpr (kSlices > 1) Swap(scores, dp, block);
    ForEachPair(scores, dp, block, [&](float& score, float& slope, int n, int other) {
      score = attention::tile_loop::RoundedProduct(score, p_.scale);
      slope -= query(n, other).delta;
    });
    if (p_.softcap > 0) Cap(scores, dp, block);
    if (!TakesSoftmax()) Activate(scores, dp, block);
    if (mixed) AddBias(scores, dp, block);
    if (recomputes_) {
#pragma unroll
      for (int n = 0; n < kOwnRows; ++n) online_[n].Add(RowOf(scores, n), RowOf(dp, n), 4, 1);
      return;
    }
    // The scores become probabilities, and dp becomes ds.
    if (TakesSoftmax()) {
      ForEachPair(scores, dp, block, [&](float& score, float& slope, int n, int other) {
        const Softmax& softmax = query(n, other);
        // A hidden pair's probability is 0 even where the statistics are NaN.
        const float exponent =
            fmaf(score - softmax.max, std::numbers::log2e_v<float>, softmax.log2_inverse_sum);
        score = Isa::Exp2(score == attention::kHidden ? score : exponent);
        slope *= score;
      });
    }
    if constexpr (kOwnsKeys) {
      Vectors::AddVectors(of_ov_, scores, stage.tiles[kSlices + Slice()], block);
    }
    Vectors::AddVectors(of_qk_, dp, stage.tiles[Slice()], block);
  }

  // On entry these hold the two halves of one of the products.
  __device__ __forceinline__ void Swap(Scores& scores, Scores& dp, int block) {
    Quad own[kOwnRows];
#pragma unroll
    for (int n = 0; n < kOwnRows; ++n) {
#pragma unroll
      for (int c = 0; c < 4; ++c) own[n].values[c] = RowOf(scores, n)[c] + RowOf(dp, n)[c];
      shared_.swapped[block][n][threadIdx.x] = own[n];
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kOwnRows; ++n) {
      const Quad theirs = shared_.swapped[block][n][threadIdx.x ^ Isa::kLanes];
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        RowOf(scores, n)[c] = Slice() == 0 ? own[n].values[c] : theirs.values[c];
        RowOf(dp, n)[c] = Slice() == 0 ? theirs.values[c] : own[n].values[c];
      }
    }
  }

  __device__ __forceinline__ void Cap(Scores& scores, Scores& dp, int block) const {
    ForEachPair(scores, dp, block, [&](float& score, float& slope, int /*n*/, int /*other*/) {
      const float squashed = tanhf(__fdividef(score, p_.softcap));
      score = attention::tile_loop::RoundedProduct(p_.softcap, squashed);
      if (!recomputes_) slope *= 1 - squashed * squashed;
    });
  }

  // The scores become activations, and dp becomes ds, both without the gain. silu and gelu_tanh are
  // each x·sigmoid(linear·x + cubic·x³), which unlike 1 + tanh keeps its precision in the tail.
  __device__ __forceinline__ void Activate(Scores& scores, Scores& dp, int block) const {
    const bool silu = args_.p.activation == attention::Activation::kSilu;
    constexpr float kGeluLinear = 2 * gelu_detail::kSqrtTwoOverPi;
    const float linear = silu ? 1 : kGeluLinear;
    const float cubic = silu ? 0 : kGeluLinear * gelu_detail::kCubic;
    ForEachPair(scores, dp, block, [&](float& x, float& slope, int /*n*/, int /*other*/) {
      const float bend = cubic * x * x;
      const float gate =
          __fdividef(1, 1 + Isa::Exp2(-std::numbers::log2e_v<float> * x * (linear + bend)));
      x *= gate;
      slope *= fmaf(x * (1 - gate), fmaf(3, bend, linear), gate);
    });
  }

  // A hidden pair gives nothing, even if its products are NaN.
  __device__ __forceinline__ void AddBias(Scores& scores, Scores& dp, int block) const {
    const float hidden = TakesSoftmax() ? attention::kHidden : 0;
    ForEachPair(scores, dp, block, [&](float& score, float& slope, int n, int other) {
      const auto* row =
          reinterpret_cast<const float*>(shared_.bias[kOwnsKeys ? other : OwnToken(n)]);
      const float bias = row[kOwnsKeys ? OwnToken(n) : other];
      score = bias == attention::kHidden ? hidden : score + bias;
      slope = bias == attention::kHidden ? 0 : slope;
    });
  }

  __device__ __forceinline__ void Store(void* result, bool ov,
                                        const Accumulator (&sums)[kRowBlocks][kDepth]) const {
    const Operand like = OperandOf(kOwnsKeys, ov);
    const int channel = Slice() * kSlice;
#pragma unroll
    for (int n = 0; n < kOwnRows; ++n) {
      if (OwnToken(n) >= task_.count()) continue;
      Vectors::Store(static_cast<T*>(result) + task_.Offset(like.strides, OwnToken(n)) + channel,
                     like.dim - channel, sums[n / Isa::kRows], n % Isa::kRows,
                     args_.p.gain * (ov ? 1 : p_.scale));
    }
  }

  __device__ __forceinline__ void StoreGradients() const {
    Store(kOwnsKeys ? args_.results.dk : args_.results.dq, false, of_qk_);
    if constexpr (kOwnsKeys) Store(args_.results.dv, true, of_ov_);
  }

  const MmaArgs& args_;
  const attention::Params& p_;
  SharedStorage& shared_;
  const Task& task_;

  typename Isa::Fragment own_[2][kRowBlocks][kDepth];
  // The sums of the other side's vectors.
  Accumulator of_qk_[kRowBlocks][kDepth] = {};
  Accumulator of_ov_[kRowBlocks][kDepth] = {};
  // Of own queries. The online softmax covers this lane's keys only, until StoreStatistics.
  Softmax softmax_[kOwnRows];
  attention::tile_loop::OnlineSoftmax online_[kOwnRows];
  bool recomputes_ = false;
};

}  // namespace kernelserve::attention_backward
