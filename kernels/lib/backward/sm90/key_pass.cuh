// The pass that owns keys. Its scores are transposed, so that p and ds are factors of dv and dk
// without leaving the registers. It sums ds over its rows, and adds that to the bias's gradient in
// L2. A block keeps to one tile of keys and has those sums to itself, so their order is fixed.
#pragma once

#include "kernels/lib/backward/sm90/attention_pass.cuh"

namespace kernelserve::backward::hopper {

class KeyPass : public PassConsumer<kGroupRows, 3, QueryStatistics> {
 public:
  // The own tensors, each of which is replaced by its gradient. The other side's are q and d_out.
  enum Tensor : uint8_t { kK, kV };

  static constexpr bool kOwnsKeys = true;

  __device__ KeyPass(const PassArgs& args, Storage& shared) : PassConsumer(args, shared) {
    for (auto& selector : selectors_) sm90::KeepInRegisters(selector);
    if (Group() == 1) PassTurn();
  }

  __device__ static const QueryStatistics* NotesOf(const PassArgs& args, const PassTask& task) {
    return task.statistics(args);
  }

  __device__ void Run() {
    Begin();
    ForEachStep([&](int row, int before, int stage, int /*after*/) { Step(row, before, stage); },
                [&](int stage) {
                  sm90::MmaFence();
                  IssueSums(stage, kRows - 1);
                  WaitForSums(kRows - 1);
                });
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      SetResult(kK, row, [&](int i) { return dk_[row][i] * args_.scale; });
      SetResult(kV, row, [&](int i) { return dv_[row][i]; });
    }
    StoreResults();
  }

  __device__ void End() const {
    if (Group() == 0) WaitForTurn();
  }

 private:
  static constexpr int kTurnBarrier = 3;  // And the next. SyncGroup has the two before.
  static constexpr uint32_t kOnes = 0x3f803f80;
  // More bits for a row's byte in flags_.
  static constexpr uint32_t kShifted = 4;
  static constexpr uint32_t kHidden = 8;  // The thread's first key, and above it its second.

  __device__ void Begin() {
    const uint32_t shifted = *args_.any_shift != 0 ? kShifted * 0x01010101 : 0;
    shared_.own_ring.WaitFull(own_at_);
    const uint4 mask = shared_.own_masks[own_at_.stage][warp_ / 2];
    const uint32_t words[] = {mask.x, mask.y, mask.z, mask.w};
    flags_ = Task().flags | shifted;
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      const uint32_t visible = words[i / 2] >> (attention::fmha::ThreadRow(i % 2) % 32) & 1;
      flags_ |= (visible ^ 1) * kHidden << (i / 2 * 8 + i % 2);
    }
    any_flags_ = __reduce_or_sync(~0U, flags_);
    d_bias_at_ = &args_.d_bias[int64_t{blockIdx.x} * args_.other_tiles][0][thread_];
#pragma unroll
    for (int i = 0; i < kRows * kValues; ++i) {
      dk_[i / kValues][i % kValues] = dv_[i / kValues][i % kValues] = 0;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) p_[i / 4][i % 4] = ds_[i / 4][i % 4] = 0;
  }

  __device__ void IssueSums(int stage, int row) {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      sm90::Mma<BFloat16>(dk_[row], ds_[step], Other<sm90::Major::kMN>(stage, 0, row, step), true);
      sm90::Mma<BFloat16>(dv_[row], p_[step], Other<sm90::Major::kMN>(stage, 1, row, step), true);
    }
    sm90::MmaCommit();
  }

  __device__ void Keep(int row) {
    sm90::KeepInRegisters(dk_[row]);
    sm90::KeepInRegisters(dv_[row]);
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      sm90::KeepInRegisters(p_[step]);
      sm90::KeepInRegisters(ds_[step]);
    }
  }

  __device__ void WaitForSums(int row) {
    sm90::MmaWait<0>();
    Keep(row);
  }

  // The warpgroups take turns to issue, so that one makes its probabilities while the other waits.
  __device__ void WaitForTurn() const { sm90::NamedSync(kTurnBarrier + Group(), kPassConsumers); }
  __device__ void PassTurn() const {
    sm90::NamedArrive(kTurnBarrier + 1 - Group(), kPassConsumers);
  }

  __device__ void Step(int row, int before, int stage) {
    const int earlier_row = (row + kRows - 1) % kRows;
    const QueryStatistics& statistics = shared_.notes[stage];
    const Vectors<sm90::Major::kK> starts =
        Vectors<sm90::Major::kK>(sm90::SharedAddress(shared_.notes))
            .Offset(row / 2 * kOtherBytes)
            .KStep(row % 2)
            .Offset(stage * sizeof(QueryStatistics));
    Keep(earlier_row);
    WaitForTurn();
    sm90::MmaFence();
    sm90::Mma<BFloat16>(scores_, selectors_[0], starts, false);
    sm90::Mma<BFloat16>(dp_, selectors_[1], starts, false);
    IssueScores(scores_, kK, stage, row, true);
    IssueScores(dp_, kV, stage, row, true);
    sm90::MmaCommit();
    IssueSums(before, earlier_row);
    PassTurn();
    if (row == 0) LoadBias(stage);

    float logits[kScores];
    float differences[kScores];
    sm90::MmaWait<1>();
    sm90::KeepInRegisters(scores_);
    sm90::KeepInRegisters(dp_);
    GetLogits(logits, scores_);
#pragma unroll
    for (int i = 0; i < kScores; ++i) differences[i] = dp_[i];
    if (__builtin_expect((any_flags_ >> (8 * row) & 0xff) != 0, false)) {
      ApplyFlags(logits, differences, statistics, row);
    }
    WaitForSums(earlier_row);
#pragma unroll
    for (int i = 0; i < kScores; i += 2) {
      float p[2];
      float ds[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        p[j] = sm90::FastExp2(logits[i + j]);
        ds[j] = p[j] * differences[i + j];
        d_bias_[i + j] = row == 0 ? ds[j] : d_bias_[i + j] + ds[j];
      }
      p_[i / 8][i % 8 / 2] = gpu::Pack2<BFloat16>(p[0], p[1]);
      ds_[i / 8][i % 8 / 2] = gpu::Pack2<BFloat16>(ds[0], ds[1]);
    }
    Keep(row);
    if (row == kRows - 1) AddBiasGradient();
  }

  __device__ void ApplyFlags(float (&logits)[kScores], float (&differences)[kScores],
                             const QueryStatistics& statistics, int row) const {
    // Or the compiler tests every flag ahead of the loop, and spills the answers.
    uint32_t flags[] = {flags_};
    sm90::KeepInRegisters(flags);
    const auto has = [&](uint32_t flag) { return (flags[0] >> (8 * row) & flag) != 0; };
    if ((any_flags_ >> (8 * row) & (kUniform | kNoGradient | kShifted)) != 0) {
#pragma unroll
      for (int i = 0; i < kScores; i += 4) {
        uint32_t words[4];
        sm90::LoadShared(words, sm90::SharedAddress(&statistics.apart[row][i + thread_ % 4]));
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          logits[i + j] = (has(kUniform) ? 0 : logits[i + j]) - __uint_as_float(words[j % 2]) -
                          __uint_as_float(words[2 + j % 2]);
          if (has(kNoGradient)) differences[i + j] = 0;
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      if (has(kHidden << RowOf(i))) logits[i] = -INFINITY;
    }
  }

  __device__ void AddBiasGradient() {
#pragma unroll
    for (int i = 0; i < kScores; i += 4) {
      asm volatile(
          "red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(d_bias_at_ + i / 4 * kPassConsumers),
          "f"(d_bias_[i]), "f"(d_bias_[i + 1]), "f"(d_bias_[i + 2]), "f"(d_bias_[i + 3])
          : "memory");
    }
    d_bias_at_ += sizeof(BiasSums) / sizeof(float4);
  }

  float dk_[kRows][kValues], dv_[kRows][kValues];
  float scores_[kScores] = {};
  float dp_[kScores] = {};  // The gradient of the probabilities.
  // Each sums one of a query's two starts.
  uint32_t selectors_[2][4] = {{kOnes, kOnes, 0, 0}, {0, 0, kOnes, kOnes}};
  uint32_t p_[2][4], ds_[2][4];
  float d_bias_[kScores];
  float4* d_bias_at_;
  uint32_t flags_;
  uint32_t any_flags_;  // Of any lane.
};

}  // namespace kernelserve::backward::hopper
