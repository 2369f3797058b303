// The kernel of triangle attention's core: persistent, with one thread that loads through TMA and
// two warpgroups that take 64 of a task's queries each.
//
// With heads of 32 the exponentials are the bottleneck, so a score costs little else: one FMA that
// scales it and adds its bias, and half an instruction each to pack and to mask it. A tile's bias
// is read into registers once for the task's four rows, and the sums of the probabilities come from
// columns of ones beside V.
//
// A step is one row and one tile of keys. It issues the next step's Q·Kᵀ and the previous step's
// P·V, and turns its own scores into probabilities while they run.
//
//   ring        holds                                  is released when
//   query_ring  a task and its queries                 they are in registers
//   key_ring    a tile of K, V, the bias and the mask  its last P·V is done
#pragma once

#include "kernels/lib/sm90/attention/warp_uniform.cuh"
#include "kernels/lib/sm90/tma.cuh"
#include "kernels/ops/triangle_attention/sm90/core.h"
#include "kernels/ops/triangle_attention/sm90/softmax.cuh"

namespace kernelserve::triangle_attention {

inline constexpr int kHeadBytes = 2 * kHeadSize;
inline constexpr int kConsumerThreads = kTaskWarps * sm90::kWarpSize;
inline constexpr int kCoreThreads = sm90::kWarpgroupSize + kConsumerThreads;
inline constexpr int kTileMaskWords = attention::fmha::kQuad * kTaskRows;

struct CoreArgs {
  CUtensorMap q, k, v, out;
  CoreTiling tiling;
  int heads, queries;
  float scale;  // Times log2(e), as the bias is.
  // [batch,head,query tile,key tile,8 keys,consumer thread], each as an accumulator holds them.
  const float4* bias;
  const uint32_t* mask;  // [batch,row group,key tile,lane of the quad,row] of MaskWord.
  // [batch,row group]: how many tiles come before the first with a hidden key, for each row.
  const int4* clear_tiles;
  // A byte for each warp of each task, set where UnshiftedSoftmax failed, and whether any is.
  uint64_t* failed;
  uint32_t* any_failed;
  bool only_failed;
};

// Neighbouring tasks share their keys, and a head's tasks are together, so that both the keys and
// the bias come from L2.
struct alignas(16) CoreTask {
  CoreTask() = default;

  __device__ CoreTask(const CoreArgs& args, uint32_t index) {
    query_tile = index % args.tiling.query_tiles;
    index /= args.tiling.query_tiles;
    row_group = index % args.tiling.row_groups;
    index /= args.tiling.row_groups;
    head = index % args.heads;
    batch = index / args.heads;
    const int4 clear = __ldcg(args.clear_tiles + batch * args.tiling.row_groups + row_group);
    clear_tiles = min(min(clear.x, clear.y), min(clear.z, clear.w));
  }

  int query_tile, row_group, head, batch, clear_tiles;
};

template <typename Visit>
__device__ inline void ForEachTask(const CoreArgs& args, Visit visit) {
  for (uint32_t index = blockIdx.x; index < args.tiling.tasks; index += gridDim.x) {
    if (!args.only_failed || args.failed[index] != 0) visit(index);
  }
}

struct CoreStorage {
  static constexpr int kStages = 5;

  struct Stage {
    uint8_t k[kTaskRows][kTileKeys * kHeadBytes];
    uint8_t v[kTaskRows][kTileKeys * kHeadBytes];
    float4 bias[kTileKeys / 8][kConsumerThreads];
  };

  Stage stages[kStages];
  uint8_t q[kTaskRows][kTaskQueries * kHeadBytes];
  uint8_t out[kTaskWarps][kTaskRows][16 * kHeadBytes];
  uint32_t ones[16 * kHeadBytes / 4];  // Stands to the right of any 16 keys of V.
  uint32_t masks[kStages][kTileMaskWords];
  CoreTask task;
  sm90::Ring<kStages> key_ring;
  sm90::Ring<1> query_ring;
};

__device__ inline void LoadTasks(const CoreArgs& args, CoreStorage& shared) {
  constexpr int kTileVectors = kTileKeys / 8 * kConsumerThreads;
  const CoreTiling& tiling = args.tiling;
  sm90::RingCursor<CoreStorage::kStages> at;
  sm90::RingCursor<1> query_at;
  ForEachTask(args, [&](uint32_t index) {
    const CoreTask task(args, index);
    const int row = task.row_group * kTaskRows;
    shared.query_ring.empty[0].Wait(query_at.parity ^ 1);
    shared.task = task;
    sm90::TmaLoad(sm90::SharedAddress(shared.q), args.q,
                  {0, task.query_tile * kTaskQueries, task.head, row, task.batch},
                  shared.query_ring.Acquire(query_at, sizeof(shared.q)));
    query_at.Advance();
    const int64_t plane = int64_t{task.batch} * args.heads + task.head;
    const float4* bias = args.bias + (plane * tiling.query_tiles + task.query_tile) *
                                         tiling.key_tiles * kTileVectors;
    const uint32_t* mask = args.mask + (int64_t{task.batch} * tiling.row_groups + task.row_group) *
                                           tiling.key_tiles * kTileMaskWords;
#pragma unroll 1
    for (int tile = 0; tile < tiling.key_tiles; ++tile) {
      auto& stage = shared.stages[at.stage];
      sm90::Barrier& full = shared.key_ring.Acquire(at, sizeof(stage) + sizeof(shared.masks[0]));
      const int place[] = {0, tile * kTileKeys, task.head, row, task.batch};
      sm90::TmaLoad(sm90::SharedAddress(stage.k), args.k, place, full);
      sm90::TmaLoad(sm90::SharedAddress(stage.v), args.v, place, full);
      sm90::BulkLoad(sm90::SharedAddress(stage.bias), bias, sizeof(stage.bias), full);
      sm90::BulkLoad(sm90::SharedAddress(shared.masks[at.stage]), mask, sizeof(shared.masks[0]),
                     full);
      bias += kTileVectors;
      mask += kTileMaskWords;
      at.Advance();
    }
  });
}

template <typename T, typename Softmax>
class CoreConsumer {
 public:
  __device__ CoreConsumer(const CoreArgs& args, CoreStorage& shared)
      : args_(args), shared_(shared) {}

  __device__ void Run(uint32_t index) {
    const CoreTask task = ReceiveTask();
    bool failed = false;
    const int first_query = task.query_tile * kTaskQueries + warp_ / 4 * 64;
    if (sm90::WarpUniform(first_query) < args_.queries) {
      Attend(sm90::WarpUniform(task.clear_tiles));
      failed = Store(task);
    } else {
      for (int tile = 0; tile < args_.tiling.key_tiles; ++tile, at_.Advance()) {
        shared_.key_ring.WaitFull(at_);
        Release(at_.stage);
      }
    }
    if constexpr (Softmax::kMayFail) {
      failed = __any_sync(~0U, failed);
      if (sm90::LaneIndex() == 0) {
        reinterpret_cast<uint8_t*>(args_.failed + index)[warp_] = failed;
        if (failed) *args_.any_failed = 1;
      }
    }
  }

 private:
  static constexpr int kScores = kTileKeys / 2;
  static constexpr int kValues = kHeadSize / 2;  // Four sums follow them in a row's accumulator.
  static constexpr int kLastRow = kTaskRows - 1;
  using Stage = CoreStorage::Stage;

  // This lane's place in 16 swizzled heads, for moving their step-th 16 values as a fragment.
  __device__ static uint32_t FragmentOffset(int step) {
    const int lane = sm90::LaneIndex();
    return lane % 16 * kHeadBytes + ((2 * step + lane / 16) ^ (lane / 2 % 4)) * 16;
  }

  __device__ CoreTask ReceiveTask() {
    shared_.query_ring.WaitFull(query_at_);
    const CoreTask task = shared_.task;
#pragma unroll
    for (int row = 0; row < kTaskRows; ++row) {
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        sm90::LoadMatrices(queries_[row][step], sm90::SharedAddress(shared_.q[row]) +
                                                    warp_ * 16 * kHeadBytes + FragmentOffset(step));
        if constexpr (Softmax::kQueryFactor != 1) {
          const uint32_t factors = gpu::Pack2<T>(Softmax::kQueryFactor, Softmax::kQueryFactor);
          for (uint32_t& two : queries_[row][step])
            asm("mul.bf16x2 %0, %0, %1;" : "+r"(two) : "r"(factors));
          sm90::KeepInRegisters(queries_[row][step]);
        }
      }
    }
    __syncwarp();
    attention::fmha::ReleaseAsWarp(shared_.query_ring, query_at_);
    query_at_.Advance();
    return task;
  }

  // The tiles before the first hidden key need no mask. With padding, that is nearly all of them.
  __device__ void Attend(int clear_tiles) {
    Softmax softmax[kTaskRows];
#pragma unroll
    for (int i = 0; i < kTaskRows * (kValues + 4); ++i) out_[i % kTaskRows][i / kTaskRows] = 0;
    int left = args_.tiling.key_tiles;
    if (Softmax::kMayFail && clear_tiles > 0) {
      AttendTiles<false>(softmax, clear_tiles);
      left -= clear_tiles;
    }
    if (left > 0) AttendTiles<true>(softmax, left);
  }

  template <bool kMasked>
  __device__ void AttendTiles(Softmax (&softmax)[kTaskRows], int tiles) {
    // The first step has no P·V before it, and the last no Q·Kᵀ after it. They multiply
    // zeros, or drop the result, which keeps the products out of branches.
#pragma unroll
    for (int i = 0; i < kScores / 2; ++i) probs_[kLastRow][i / 4][i % 4] = 0;
#pragma unroll
    for (auto& fragment : probs_[kLastRow]) sm90::KeepInRegisters(fragment);
#pragma unroll
    for (auto& out : out_) sm90::KeepInRegisters(out);
    shared_.key_ring.WaitFull(at_);
    LoadBias(at_.stage);
    sm90::MmaFence();
    IssueQK(at_.stage, 0);
    sm90::MmaWait<0>();
    int previous = at_.stage;
    int tile = 0;
#pragma unroll 1
    do {
      AttendTile<kMasked>(softmax, tile, tiles, previous);
    } while (++tile < tiles);
    sm90::MmaFence();
    IssuePV(previous, kLastRow, tiles == 1);
    sm90::MmaWait<0>();
#pragma unroll
    for (auto& out : out_) sm90::KeepInRegisters(out);
    Release(previous);
    at_.Advance();
  }

  template <bool kMasked>
  __device__ void AttendTile(Softmax (&softmax)[kTaskRows], int tile, int tiles, int& previous) {
    const int stage = at_.stage;
    uint32_t masks[kTaskRows] = {};
    if constexpr (kMasked) {
      sm90::LoadShared(masks, sm90::SharedAddress(shared_.masks[stage]) + thread_ % 4 * 16);
    }
    if (tile + 1 < tiles) at_.Advance();
    shared_.key_ring.WaitFull(at_);
#pragma unroll
    for (int row = 0; row < kTaskRows; ++row) {
      sm90::MmaFence();
      IssueQK(row < kLastRow ? stage : at_.stage, (row + 1) % kTaskRows);
      IssuePV(row > 0 ? stage : previous, (row + kLastRow) % kTaskRows, row == 0 && tile == 1);
      auto& scores = scores_[row % 2];
      sm90::KeepInRegisters(scores);
      float logits[kScores];
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        logits[i] = fmaf(scores[i], Softmax::Scale(i, args_.scale), bias_[i]);
      }
      if (row == kLastRow) LoadBias(at_.stage);
      softmax[row].template Step<T, kMasked>(logits, {masks[row]}, probs_[row], out_[row]);
#pragma unroll
      for (auto& fragment : probs_[row]) sm90::KeepInRegisters(fragment);
      // ptxas serialises all products if one whose sums the loop touches outlives an iteration.
      sm90::MmaWait<Softmax::kRescales ? 0 : 1>();
    }
    if (tile > 0) Release(previous);
    previous = stage;
  }

  __device__ void LoadBias(int stage) {
#pragma unroll
    for (int group = 0; group < kTileKeys / 8; ++group) {
      uint32_t words[4];
      sm90::LoadShared(words, sm90::SharedAddress(&shared_.stages[stage].bias[group][thread_]));
#pragma unroll
      for (int i = 0; i < 4; ++i)
        bias_[4 * group + i] = Softmax::Bias(4 * group + i, __uint_as_float(words[i]));
    }
  }

  __device__ void IssueQK(int stage, int row) {
    const sm90::Operand<sm90::Major::kK, kHeadBytes> keys(sm90::SharedAddress(shared_.stages));
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      sm90::Mma<T>(
          scores_[row % 2], queries_[row][step],
          keys.Offset(row * kTileKeys * kHeadBytes).KStep(step).Offset(stage * sizeof(Stage)),
          step > 0);
    }
    sm90::MmaCommit();
  }

  // `after_zeros` marks the product that follows the one with zeros. An infinite value makes that
  // one NaN, so a softmax that cannot fail starts afresh.
  __device__ void IssuePV(int stage, int row, bool after_zeros) {
    const sm90::Operand<sm90::Major::kMN, kHeadBytes> values(
        sm90::SharedAddress(shared_.stages[0].v), offsetof(CoreStorage, ones) - offsetof(Stage, v));
#pragma unroll
    for (int step = 0; step < kTileKeys / 16; ++step) {
      sm90::Mma<T>(out_[row], probs_[row][step],
                   values.TowardNextTile(row * kTileKeys + step * 16, kHeadBytes)
                       .TowardNextTile(stage, sizeof(Stage)),
                   Softmax::kMayFail || !after_zeros || step > 0);
    }
    sm90::MmaCommit();
  }

  __device__ void Release(int stage) {
    if (sm90::LaneIndex() == 0) shared_.key_ring.empty[stage].Arrive();
  }

  // Returns whether one of the thread's results cannot be trusted.
  __device__ bool Store(const CoreTask& task) {
    bool failed = false;
    if (sm90::LaneIndex() == 0) sm90::WaitStoresRead();
    __syncwarp();
#pragma unroll
    for (int row = 0; row < kTaskRows; ++row) {
      auto& out = out_[row];
      const float factors[] = {sm90::FastReciprocal(out[kValues]),
                               sm90::FastReciprocal(out[kValues + 2])};
      float total = 0;  // Not finite if one of the values is not.
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        total += out[i];
        out[i] *= factors[RowOf(i)];
      }
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        uint32_t fragment[4];
        sm90::PackFragment<T>(fragment, out, step);
        sm90::StoreMatrices(sm90::SharedAddress(shared_.out[warp_][row]) + FragmentOffset(step),
                            fragment);
      }
      if constexpr (Softmax::kMayFail) {
        failed |=
            !Softmax::Trusts(fmaf(total, 0, out[kValues])) | !Softmax::Trusts(out[kValues + 2]);
      }
    }
    sm90::FenceSharedForAsync();
    __syncwarp();
    if (sm90::LaneIndex() == 0) {
      sm90::TmaStore(args_.out,
                     {0, task.query_tile * kTaskQueries + warp_ * 16, task.head,
                      task.row_group * kTaskRows, task.batch},
                     sm90::SharedAddress(shared_.out[warp_]));
      sm90::CommitStores();
    }
    return failed;
  }

  const CoreArgs& args_;
  CoreStorage& shared_;
  const int thread_ = threadIdx.x - sm90::kWarpgroupSize;
  const int warp_ = sm90::WarpUniform(thread_ / sm90::kWarpSize);
  sm90::RingCursor<CoreStorage::kStages> at_;
  sm90::RingCursor<1> query_at_;
  uint32_t queries_[kTaskRows][2][4];
  float bias_[kScores];
  float scores_[2][kScores] = {};
  uint32_t probs_[kTaskRows][kTileKeys / 16][4] = {};
  float out_[kTaskRows][kValues + 4] = {};
};

template <typename T, typename Softmax>
__global__ void __launch_bounds__(kCoreThreads, 1)
    AttendRows(const __grid_constant__ CoreArgs args) {
  static_assert(sizeof(CoreStorage) <= sm90::kMaxSharedBytes);
  auto& shared = sm90::DynamicShared<CoreStorage>();
  if (threadIdx.x == 0) {
    shared.key_ring.Init(kTaskWarps);
    shared.query_ring.Init(kTaskWarps);
    sm90::FenceBarrierInit();
  }
  if (threadIdx.x < sizeof(shared.ones) / 4) shared.ones[threadIdx.x] = gpu::Pack2<T>(1, 1);
  sm90::FenceSharedForAsync();
  __syncthreads();
  sm90::PdlLaunchDependents();
  sm90::PdlWait();
  if (args.only_failed && *args.any_failed == 0) return;
  if (sm90::WarpgroupIndex() == 0) {
    sm90::ShrinkRegisters<24>();
    if (sm90::WarpIndex() == 0 && sm90::ElectOne()) LoadTasks(args, shared);
  } else {
    sm90::GrowRegisters<240>();
    CoreConsumer<T, Softmax> consumer(args, attention::fmha::WithUniformAddress(shared));
    ForEachTask(args, [&](uint32_t index) { consumer.Run(index); });
    if (sm90::LaneIndex() == 0) sm90::WaitStoresDone();
  }
}

}  // namespace kernelserve::triangle_attention
