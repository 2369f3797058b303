// Attention for one new token of each sequence, in one launch. It sits between the projections of
// a decode step, where its latency counts as much as its rate.
//
// A cluster takes one sequence under one KV head, and its warps take turns at runs of the keys.
// Each loads K and V straight into the registers of its MMAs, so the main loop has no barrier and
// leaves shared memory to the weights of the kernels beside it. At the end the blocks join their
// warps' softmaxes through each other's shared memory. A few more blocks check the index inputs.
#pragma once

#include "kernels/lib/attention/device.cuh"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/lib/sm90/fast_math.cuh"
#include "kernels/lib/sm90/tma.cuh"

namespace kernelserve::attention::token {

inline constexpr int kMaxGroup = 8;  // The query heads of a KV head are the 8 columns of an MMA.
inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * sm90::kWarpSize;
inline constexpr int kMaxEarlyRuns = 3;

// The keys that a warp takes at once. kDim is D and Dv.
template <int kDim>
inline constexpr int kRunKeys = 2048 / kDim;

struct Work {
  int items = 0;       // Sequences times KV heads.
  int split_bits = 0;  // log2 of a cluster's blocks.
  Strides rows;        // Of k and v, in rows: each is one head of one token.
  int early_runs = 0;  // How many runs a warp fetches into L2 before the wait.
};

// One warp's result for one query head, in shared memory.
template <int kDim>
struct alignas(16) WarpResult {
  float values[kDim];
  float2 max_and_sum;
};

__device__ inline float Exp(float x) { return sm90::FastExp2(x * sm90::kLog2OfE); }

// Which keys a sequence sees, and where they lie.
struct Keys {
  int kv_index;
  int start;
  int first;
  int end;

  __device__ static Keys Of(const Params& p, int index) {
    const Sequence s = ResolveSequence(p, index);
    const Range seen = VisibleKeys(p, s, 0);
    return {static_cast<int>(s.kv_index), static_cast<int>(s.k_start), static_cast<int>(seen.begin),
            static_cast<int>(seen.end)};
  }

  bool operator==(const Keys&) const = default;
};

// A warp's runs of keys. Each lane locates one key of a run.
template <typename T, int kDim>
struct Runs {
  const Params& p;
  const Work& work;
  int kv_head;
  Keys keys;
  int turn = (sm90::WarpIndex() << work.split_bits) + static_cast<int>(sm90::ClusterRank());

  __device__ int FirstKey(int run) const {
    return keys.first + (turn + (run * kWarps << work.split_bits)) * kRunKeys<kDim>;
  }
  __device__ int KeysFrom(int run) const { return keys.end - FirstKey(run); }
  __device__ int OwnKey(int run) const {
    return FirstKey(run) + sm90::LaneIndex() % kRunKeys<kDim>;
  }

  // Apart from Row, so that the load has a whole run's time. The low half of an i64 is enough: a
  // page that needs more is out of range, and is reported.
  __device__ int Page(int run) const {
    if (!p.paged() || OwnKey(run) >= keys.end) return 0;
    const int64_t entry =
        keys.kv_index * p.max_pages + OwnKey(run) / static_cast<uint32_t>(p.kv_tokens);
    return static_cast<const int*>(p.block_table.data)[p.block_table.wide ? 2 * entry : entry];
  }

  // -1 past the end.
  __device__ int Row(int run, int page) const {
    const int key = OwnKey(run);
    const int outer = p.paged() ? min(max(page, 0), static_cast<int>(p.pages) - 1) : keys.kv_index;
    const int token = p.paged() ? key % static_cast<uint32_t>(p.kv_tokens) : keys.start + key;
    if (key >= keys.end) return -1;
    return outer * static_cast<int>(work.rows.outer) + token * static_cast<int>(work.rows.token) +
           kv_head * static_cast<int>(work.rows.head);
  }

  // Fetches a run's keys and values into L2, a line of each for each lane.
  __device__ void Prefetch(int row) const {
    if (row < 0) return;
    const int64_t at = int64_t{row} * kDim + sm90::LaneIndex() / kRunKeys<kDim> * 64;
    sm90::PrefetchLine(static_cast<const T*>(p.k) + at);
    sm90::PrefetchLine(static_cast<const T*>(p.v) + at);
  }
};

// Every kStep-th chunk of a row, from `first`. An absent row is zeros, since memory may hold NaN.
template <int kStep, int kCount>
__device__ inline void LoadChunks(uint32_t (&words)[kCount][4], const void* first, int row) {
  const uint4* from = static_cast<const uint4*>(first) + int64_t{row} * (kStep * kCount);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    uint32_t (&to)[4] = words[i];
    to[0] = to[1] = to[2] = to[3] = 0;
    if (row < 0) continue;
    asm volatile("ld.global.cs.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(from + i * kStep)
                 : "memory");
  }
}

// A warp's online softmax. An MMA sums over its inner axis in any order, so each lane takes whole
// chunks of 16 bytes. Lane l has the scores of head l/4, and the output of heads 2*(l%4) and the
// next: the second product is transposed, which makes the probabilities its right operand as they
// stand.
template <typename T, int kDim>
class WarpSoftmax {
  static constexpr int kKeys = kRunKeys<kDim>;

 public:
  __device__ WarpSoftmax(const Params& p, const T* first_head) : p_(p) {
    LoadChunks<4>(q_, first_head + 8 * member_, quad_ < p.group ? quad_ : -1);
  }

  __device__ void Load(int own_row) {
#pragma unroll
    for (int j = 0; j < kKeys / 8; ++j) {
      LoadChunks<4>(k_[j], static_cast<const T*>(p_.k) + 8 * member_,
                    __shfl_sync(~0U, own_row, 8 * j + quad_));
    }
#pragma unroll
    for (int j = 0; j < kKeys / 4; ++j) {
      LoadChunks<8>(v_[j], static_cast<const T*>(p_.v) + 8 * quad_,
                    __shfl_sync(~0U, own_row, OwnKey(j)));
    }
  }

  // Takes in the first `keys` of those loaded.
  __device__ void Add(int keys) {
    float scores[kKeys / 4];
#pragma unroll
    for (int j = 0; j < kKeys / 8; ++j) {
      float sums[4] = {};
#pragma unroll
      for (int i = 0; i < kDim / 8; i += 2) {
        sm80::WarpMma<T>(sums, {q_[i / 4][i % 4], 0, q_[i / 4][i % 4 + 1], 0}, k_[j][i / 4][i % 4],
                         k_[j][i / 4][i % 4 + 1]);
      }
      scores[2 * j] = sums[0] * p_.scale;
      scores[2 * j + 1] = sums[1] * p_.scale;
    }
    if (p_.softcap > 0) {
#pragma unroll
      for (float& score : scores) score = p_.softcap * tanhf(score / p_.softcap);
    }
    float max = max_;
#pragma unroll
    for (int j = 0; j < kKeys / 4; ++j) {
      if (OwnKey(j) >= keys) scores[j] = kHidden;
      max = fmaxf(max, scores[j]);
    }
    max = gpu::LaneMax<4>(max);
    Rescale(max == max_ ? 1 : Exp(max_ - max));
    max_ = max;
#pragma unroll
    for (float& score : scores) sum_ += score = Exp(score - SoftmaxShift(max));
#pragma unroll
    for (int j = 0; j < kKeys / 4; j += 4) {
      const uint32_t low = gpu::Pack2<T>(scores[j], scores[j + 1]);
      const uint32_t high = gpu::Pack2<T>(scores[j + 2], scores[j + 3]);
#pragma unroll
      for (int i = 0; i < kDim / 16; ++i) {
        // The even or the odd channel of a pair, from two neighbouring keys.
        const auto across = [&](int key, uint32_t halves) {
          return __byte_perm(v_[key][i / 4][i % 4], v_[key + 1][i / 4][i % 4], halves);
        };
        sm80::WarpMma<T>(
            accum_o_[i],
            {across(j, 0x5410), across(j, 0x7632), across(j + 2, 0x5410), across(j + 2, 0x7632)},
            low, high);
      }
    }
  }

  __device__ void Publish(WarpResult<kDim>* heads) const {
    const float sum = gpu::LaneSum<4>(sum_);
    if (member_ == 0 && quad_ < p_.group) heads[quad_ * kWarps].max_and_sum = {max_, sum};
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      if (2 * member_ + odd >= p_.group) continue;
      float* values = heads[(2 * member_ + odd) * kWarps].values + 8 * quad_;
#pragma unroll
      for (int i = 0; i < kDim / 16; i += 2) {
        *reinterpret_cast<float4*>(values + i / 4 * 64 + i % 4 * 2) = {
            accum_o_[i][odd], accum_o_[i][2 + odd], accum_o_[i + 1][odd], accum_o_[i + 1][2 + odd]};
      }
    }
  }

 private:
  // The key of this lane's score j.
  __device__ int OwnKey(int j) const { return j / 2 * 8 + 2 * member_ + j % 2; }

  __device__ void Rescale(float factor) {
    sum_ *= factor;
    const float of_head[2] = {__shfl_sync(~0U, factor, 8 * member_),
                              __shfl_sync(~0U, factor, 8 * member_ + 4)};
#pragma unroll
    for (int i = 0; i < kDim / 4; ++i) accum_o_[i / 4][i % 4] *= of_head[i % 2];
  }

  const Params& p_;
  int quad_ = sm90::LaneIndex() / 4;
  int member_ = sm90::LaneIndex() % 4;
  uint32_t q_[kDim / 32][4];
  uint32_t k_[kKeys / 8][kDim / 32][4];
  uint32_t v_[kKeys / 4][kDim / 64][4];
  float max_ = kHidden;
  float sum_ = 0;  // Over this lane's keys only.
  float accum_o_[kDim / 16][4] = {};
};

// Joins the cluster's softmaxes. Neighbouring threads take the same four channels from each block.
// It is made before the wait, which takes its arithmetic off the path between two kernels.
template <typename T, int kDim>
class Join {
 public:
  __device__ Join(const Params& p, const Work& work, int index, int first_head)
      : p_(p), splits_(1 << work.split_bits) {
    const auto thread = static_cast<int>(sm90::ClusterRank() * kThreads + threadIdx.x);
    split_ = thread & (splits_ - 1);
    task_ = thread >> work.split_bits;
    out_ = p.out_strides.At(index, 0, first_head);
    lse_ = p.lse_strides.At(index, 0, first_head);
  }

  __device__ void Run(const WarpResult<kDim>* results) {
    constexpr int kParts = kDim / 4;
    const auto group = static_cast<int>(p_.group);
#pragma unroll 1
    for (; __any_sync(~0U, task_ < group * kParts); task_ += kThreads) {
      const int head = min(task_ / kParts, group - 1);
      const int channel = task_ % kParts * 4;
      float stats[kWarps][2];
      float values[kWarps][4];
      float max = kHidden;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        const WarpResult<kDim>& result = results[head * kWarps + warp];
        sm90::LoadInCluster(stats[warp],
                            sm90::InBlock(sm90::SharedAddress(&result.max_and_sum), split_));
        sm90::LoadInCluster(values[warp],
                            sm90::InBlock(sm90::SharedAddress(result.values + channel), split_));
      }
#pragma unroll
      for (const auto& of_warp : stats) max = fmaxf(max, of_warp[0]);
      for (int lanes = 1; lanes < splits_; lanes *= 2)
        max = fmaxf(max, __shfl_xor_sync(~0U, max, lanes));
      float sums[5] = {};  // The four channels, and the sum of probabilities.
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        const float scale = Exp(stats[warp][0] - SoftmaxShift(max));
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] += scale * values[warp][i];
        sums[4] += scale * stats[warp][1];
      }
      for (int lanes = 1; lanes < splits_; lanes *= 2) {
#pragma unroll
        for (float& sum : sums) sum += __shfl_xor_sync(~0U, sum, lanes);
      }
      if (split_ != 0 || task_ >= group * kParts) continue;
      const float inverse = sm90::FastReciprocal(sums[4]);
      const uint2 packed = {gpu::Pack2<T>(sums[0] * inverse, sums[1] * inverse),
                            gpu::Pack2<T>(sums[2] * inverse, sums[3] * inverse)};
      // With one query, heads lie side by side in both layouts.
      *reinterpret_cast<uint2*>(static_cast<T*>(p_.out) + out_ + 4 * task_) =
          sums[4] == 0 ? uint2{} : packed;
      if (p_.lse != nullptr && channel == 0) p_.lse[lse_ + head] = max + logf(sums[4]);
    }
  }

 private:
  const Params& p_;
  int splits_;
  int split_;
  int task_;
  int out_;
  int lse_;
};

// As many as registers allow.
constexpr int BlocksPerProcessor(int dim) { return dim == 64 ? 4 : 3; }

template <typename T, int kDim>
__global__ void __launch_bounds__(kThreads, BlocksPerProcessor(kDim))
    AttendToToken(const Params p, const Work work) {
  const auto item = static_cast<int>(sm90::ClusterIndex());
  if (item >= work.items) {
    const int64_t workers = (int64_t{work.items} << work.split_bits) * kThreads;
    sm90::PdlWait();
    sm90::PdlLaunchDependents();
    CheckAndPad(p, {}, {gpu::GlobalThread() - workers, gpu::GridThreads() - workers});
    return;
  }
  const int index = item / static_cast<int>(p.kv_heads);
  const int kv_head = item % static_cast<int>(p.kv_heads);
  const int first_head = kv_head * static_cast<int>(p.group);
  Join<T, kDim> join(p, work, index, first_head);

  // The index inputs may not have been written yet, so this is a guess. Whatever they hold, it
  // leads to rows inside the tensors.
  Runs<T, kDim> runs = {p, work, kv_head, Keys::Of(p, index)};
  int pages[kMaxEarlyRuns];
#pragma unroll
  for (int run = 0; run < kMaxEarlyRuns; ++run) pages[run] = runs.Page(run);
#pragma unroll
  for (int run = 0; run < kMaxEarlyRuns; ++run) {
    if (run < work.early_runs) runs.Prefetch(runs.Row(run, pages[run]));
  }
  const int guessed_row = runs.Row(0, pages[0]);
  const T* q = static_cast<const T*>(p.q) + p.q_strides.At(index, 0, first_head);
  sm90::PdlWait();
  // Only now, or the next kernel's loads of weights would delay the kernels before this one.
  sm90::PdlLaunchDependents();

  // The first run is on its way while the guess is checked.
  WarpSoftmax<T, kDim> softmax(p, q);
  softmax.Load(guessed_row);
  const int first_page = runs.Page(0);
  int page = runs.Page(1);
  const Keys keys = Keys::Of(p, index);
  int run = 0;
  if (!__all_sync(~0U, keys == runs.keys && first_page == pages[0])) {
    runs.keys = keys;
    page = runs.Page(0);
    run = -1;
  }
#pragma unroll 1
  while (true) {
    const int row = runs.Row(run + 1, page);
    page = runs.Page(run + 2);
    if (run >= 0) softmax.Add(runs.KeysFrom(run));
    if (runs.KeysFrom(++run) <= 0) break;
    softmax.Load(row);
  }

  auto* results = &sm90::DynamicShared<WarpResult<kDim>>();  // By head and warp.
  softmax.Publish(results + sm90::WarpIndex());
  const bool split = work.split_bits > 0;
  split ? sm90::ClusterSyncShared() : __syncthreads();
  join.Run(results);
  if (split) sm90::ClusterSyncRelaxed();  // A block's shared memory goes when it ends.
}

}  // namespace kernelserve::attention::token
