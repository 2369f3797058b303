// The pass that owns queries: the forward pass, which also gives dq.
//
// dq is the sum of p·(dp - delta)·k, and delta is known only after the last key. So the pass sums
// p·dp·k and p·k apart, and subtracts at the end. Columns of ones beside k give the sums of the
// same rounded factors, so the difference is as accurate as if only dp had been rounded.
#pragma once

#include <cfloat>

#include "kernels/lib/backward/sm90/attention_pass.cuh"

namespace kernelserve::backward::hopper {

class QueryPass : public PassConsumer<2, 5, uint4> {
 public:
  // The own tensors, each of which is replaced by a result. The other side's are k and v.
  enum Tensor : uint8_t { kQ, kDOut, kLogits, kOut };

  static constexpr bool kOwnsKeys = false;

  using PassConsumer::PassConsumer;

  __device__ static const uint4* NotesOf(const PassArgs& args, const PassTask& task) {
    return args.mask + int64_t{task.group} * args.mask_words;
  }

  __device__ void Run() {
    Begin();
    ForEachStep([&](int row, int before, int stage, int after) { Step(row, before, stage, after); },
                [&](int stage) {
                  sm90::MmaFence();
                  IssueSums(stage, kRows - 1);
                  Wait(kRows - 1);
                });
    float deltas[kRows][2];
#pragma unroll
    for (int row = 0; row < kRows; ++row) Finish(row, deltas[row]);
    StoreStatistics(deltas);
    StoreResults();
  }

  __device__ void End() const {}

 private:
  using Fragments = uint32_t[2][4];

  // The four values after a sum of k are the sums of its factors.
  struct Row {
    float scores[kScores], dp[kScores];  // dp is the gradient of the probabilities.
    Fragments p, p_dp;
    float p_k[kValues + 4], p_dp_k[kValues + 4], p_v[kValues];
    float shift[2];
  };

  __device__ static float At(const Fragments& fragments, int i) {
    const float2 pair = gpu::Unpack2<BFloat16>(fragments[i / 8][i % 8 / 2]);
    return i % 2 == 0 ? pair.x : pair.y;
  }

  __device__ void Load(Fragments& fragments, int tensor, int row) const {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      sm90::LoadMatrices(fragments[step], OwnFragment(tensor, row, step));
    }
  }

  __device__ bool IsGated() const { return args_.own_tensors > kLogits; }

  __device__ void LoadGates(float (&gates)[kValues], int row) const {
    Fragments logits;
    Load(logits, kLogits, row);
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      gates[i] = sm90::TimesSigmoid(1, -sm90::kLog2OfE * At(logits, i));
    }
  }

  __device__ void Begin() {
    shared_.own_ring.WaitFull(own_at_);
    first_row_ = sm90::WarpUniform(Task().row % kGroupRows);
    flags_ = sm90::WarpUniform(static_cast<int>(Task().flags));
    if (IsGated()) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        Fragments d_gated;
        float gates[kValues];
        Load(d_gated, kDOut, row);
        LoadGates(gates, row);
        SetResult(kDOut, row, [&](int i) { return At(d_gated, i) * gates[i]; });
      }
      sm90::FenceSharedForAsync();
      SyncGroup();
    }
#pragma unroll
    for (Row& r : rows_) {
      r = {.shift = {-FLT_MAX, -FLT_MAX}};
      Keep(r);
    }
    shared_.other_ring.WaitFull(at_);
    sm90::MmaFence();
    IssueRow(at_.stage, 0);
    sm90::MmaCommit();
    Wait(0);
  }

  __device__ void IssueRow(int stage, int row) {
    IssueScores(rows_[row].scores, kQ, stage, row, false);
    IssueScores(rows_[row].dp, kDOut, stage, row, false);
  }

  __device__ void IssueSums(int stage, int row) {
    const Vectors<sm90::Major::kMN> keys(sm90::SharedAddress(shared_.stages),
                                         offsetof(Storage, ones) - offsetof(Storage, stages));
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const auto with_ones = keys.TowardNextTile(row * kOtherTokens + step * 16, kHeadBytes)
                                 .TowardNextTile(stage, sizeof(Stage));
      sm90::Mma<BFloat16>(rows_[row].p_k, rows_[row].p[step], with_ones, true);
      sm90::Mma<BFloat16>(rows_[row].p_dp_k, rows_[row].p_dp[step], with_ones, true);
      sm90::Mma<BFloat16>(rows_[row].p_v, rows_[row].p[step],
                          Other<sm90::Major::kMN>(stage, 1, row, step), true);
    }
    sm90::MmaCommit();
  }

  __device__ static void KeepSums(Row& r) {
    sm90::KeepInRegisters(r.p_k);
    sm90::KeepInRegisters(r.p_dp_k);
    sm90::KeepInRegisters(r.p_v);
  }

  __device__ static void KeepFactors(Row& r) {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      sm90::KeepInRegisters(r.p[step]);
      sm90::KeepInRegisters(r.p_dp[step]);
    }
  }

  __device__ static void Keep(Row& r) {
    sm90::KeepInRegisters(r.scores);
    sm90::KeepInRegisters(r.dp);
    KeepFactors(r);
    KeepSums(r);
  }

  __device__ void Wait(int row) {
    sm90::MmaWait<0>();
    Keep(rows_[row]);
  }

  // The tensor cores work on one row while the other makes its probabilities.
  __device__ void Step(int row, int before, int stage, int after) {
    Row& r = rows_[row];
    const uint32_t visible =
        sm90::LoadSharedWord(sm90::SharedAddress(&shared_.notes[stage]) + 4 * (first_row_ + row));
    if (row == 0) LoadBias(stage);
    sm90::MmaFence();
    IssueRow(after, row ^ 1);
    IssueSums(before, row ^ 1);
    const bool uniform = (flags_ >> (8 * row) & kUniform) != 0;
    const bool masked = __any_sync(~0U, visible != ~0U || uniform);

    float logits[kScores];
    GetLogits(logits, r.scores);
    if (__builtin_expect(masked, false)) {
      const uint32_t own = visible >> (thread_ % 4 * 2);
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        const float seen = uniform ? 0 : logits[i];
        logits[i] = (own >> ColumnOf(i) & 1) != 0 ? seen : -INFINITY;
      }
    }
    if (__builtin_expect(__any_sync(~0U, SetFactors(r, logits)), false)) {
      Rescale(r, logits);
      SetFactors(r, logits);
    }
    Wait(row ^ 1);
  }

  // Returns whether an exponential has reached 2, which one bit of its exponent shows.
  __device__ bool SetFactors(Row& r, const float (&logits)[kScores]) {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kScores; i += 2) {
      const uint32_t p = gpu::Pack2<BFloat16>(sm90::FastExp2(logits[i] - r.shift[RowOf(i)]),
                                              sm90::FastExp2(logits[i + 1] - r.shift[RowOf(i)]));
      bits |= r.p[i / 8][i % 8 / 2] = p;
      asm("mul.rn.bf16x2 %0, %1, %2;"
          : "=r"(r.p_dp[i / 8][i % 8 / 2])
          : "r"(p), "r"(gpu::Pack2<BFloat16>(r.dp[i], r.dp[i + 1])));
    }
    KeepFactors(r);
    return (bits & 0x40004000) != 0;
  }

  // The shift stays well above the largest logit, so that it seldom has to move.
  __device__ static void Rescale(Row& r, const float (&logits)[kScores]) {
    constexpr float kSlack = 12;
    float top[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < kScores; ++i) top[RowOf(i)] = fmaxf(top[RowOf(i)], logits[i]);
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float shift = fmaxf(r.shift[half], attention::fmha::QuadMax(top[half]) + kSlack);
      factors[half] = sm90::FastExp2(r.shift[half] - shift);
      r.shift[half] = shift;
    }
#pragma unroll
    for (int i = 0; i < kValues + 4; ++i) {
      r.p_k[i] *= factors[RowOf(i)];
      r.p_dp_k[i] *= factors[RowOf(i)];
      if (i < kValues) r.p_v[i] *= factors[RowOf(i)];
    }
    KeepSums(r);
  }

  __device__ void Finish(int row, float (&deltas)[2]) {
    Row& r = rows_[row];
    Fragments d_out;
    Load(d_out, kDOut, row);
    const float inverse[] = {sm90::FastReciprocal(r.p_k[kValues]),
                             sm90::FastReciprocal(r.p_k[kValues + 2])};
    const bool has_gradient = (flags_ >> (8 * row) & kNoGradient) == 0;
    SetResult(kQ, row, [&](int i) {
      const float delta = r.p_dp_k[kValues + 2 * RowOf(i)] * inverse[RowOf(i)];
      const float sum = fmaf(-delta, r.p_k[i], r.p_dp_k[i]);
      return has_gradient ? sum * (args_.scale * inverse[RowOf(i)]) : 0;
    });

    // The other pass does not round dp, so it needs a delta of its own.
    float out[kValues];
    deltas[0] = deltas[1] = 0;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      out[i] = r.p_v[i] * inverse[RowOf(i)];
      deltas[RowOf(i)] = fmaf(out[i], At(d_out, i), deltas[RowOf(i)]);
    }
#pragma unroll
    for (float& delta : deltas) delta = attention::fmha::QuadSum(delta);
    if (IsGated()) {
      float gates[kValues];
      LoadGates(gates, row);
      SetResult(kLogits, row, [&](int i) { return At(d_out, i) * out[i] * (1 - gates[i]); });
#pragma unroll
      for (int i = 0; i < kValues; ++i) out[i] *= gates[i];
    }
    SetResult(kOut, row, [&](int i) { return out[i]; });
  }

  // Each lane of a quad takes one of the quad's four queries.
  __device__ void StoreStatistics(const float (&deltas)[kRows][2]) const {
    constexpr float kLargeShift = 1024;
    const auto own = [&](float a, float b, float c, float d) {
      const float first = thread_ % 2 == 0 ? a : b;
      const float second = thread_ % 2 == 0 ? c : d;
      return thread_ % 4 < 2 ? first : second;
    };
    const auto& [r0, r1] = rows_;
    const float shift = own(r0.shift[0], r0.shift[1], r1.shift[0], r1.shift[1]);
    const float sum =
        own(r0.p_k[kValues], r0.p_k[kValues + 2], r1.p_k[kValues], r1.p_k[kValues + 2]);
    const float delta = own(deltas[0][0], deltas[0][1], deltas[1][0], deltas[1][1]);
    const uint32_t row = first_row_ + thread_ % 4 / 2;
    const uint32_t query = Task().tile * kOwnTokens + attention::fmha::ThreadRow(thread_ % 2);
    QueryStatistics& tile = Task().statistics(args_)[query / kOtherTokens];
    const bool is_large = fabsf(shift) > kLargeShift;
    const bool is_apart = is_large || (flags_ >> (thread_ % 4 / 2 * 8) & kUniform) != 0;
    const float rest = __log2f(sum);
    const uint32_t token = query % kOtherTokens;
    const auto set_start = [&](int index, float value) {
      const uint32_t high = __float_as_uint(value) & 0xffff0000U;
      const float low = value - __uint_as_float(high);
      const uint32_t middle = __float_as_uint(low) & 0xffff0000U;
      tile.starts[row / 2][token][(row % 2 * 2 + index) ^ (token / 2 % 4)] = {
          high | middle >> 16, gpu::Pack2<BFloat16>(low - __uint_as_float(middle), 0), 0, 0};
    };
    set_start(0, is_apart ? 0 : (shift + rest) * args_.lse_to_score);
    set_start(1, -delta);
    float* apart = &tile.apart[row][token / 2].x + token % 2;
    apart[0] = is_apart ? shift : 0;
    apart[2] = is_apart ? rest : 0;
    if (is_large) *args_.any_shift = 1;
  }

  Row rows_[kRows];
  int first_row_;  // In its group.
  uint32_t flags_;
};

}  // namespace kernelserve::backward::hopper
