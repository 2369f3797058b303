// What the two passes of the attention's backward kernel share. One owns queries, and gives dq and
// the softmax's statistics. The other owns keys, and gives dk, dv and the bias's gradient.
//
// Both are persistent, with one thread that loads through TMA and two warpgroups that take 64 of a
// task's own tokens each. A task is one head and a few rows, which share each read of the bias. It
// visits the other side's tokens in tiles, and a step is one row of one tile.
//
//   ring        holds                                      is released when
//   own_ring    a task's own vectors, and then its results  those have been stored
//   other_ring  a tile of vectors, with its bias and notes  its last sum is done
#pragma once

#include "kernels/lib/sm90/attention/fragment.cuh"
#include "kernels/lib/sm90/attention/warp_uniform.cuh"
#include "kernels/lib/sm90/tma.cuh"
#include "kernels/lib/sm90/wgmma.cuh"

namespace kernelserve::backward::hopper {

using attention::fmha::ColumnOf;
using attention::fmha::RowOf;
using gpu::BFloat16;

inline constexpr int kHeadSize = 32;  // Smaller heads are padded with zeros as they are loaded.
inline constexpr int kHeadBytes = 2 * kHeadSize;
inline constexpr int kOwnTokens = 128;
inline constexpr int kOtherTokens = 32;
inline constexpr int kOwnBytes = kOwnTokens * kHeadBytes;
inline constexpr int kOtherBytes = kOtherTokens * kHeadBytes;
inline constexpr int kOwnTiles = 8;  // Of kOwnBytes in a stage, by tensor and then by row.
inline constexpr int kPassWarps = kOwnTokens / 16;
inline constexpr int kPassConsumers = kPassWarps * sm90::kWarpSize;
inline constexpr int kPassThreads = sm90::kWarpgroupSize + kPassConsumers;
inline constexpr int kScores = kOtherTokens / 2;  // A thread's, in one step.
inline constexpr int kValues = kHeadSize / 2;     // A thread's, of its two own tokens.
inline constexpr int kGroupRows = 4;  // The masks and the statistics are laid out in such groups.

// A byte for each row.
enum RowFlag : uint8_t {
  kUniform = 1,     // Its visible keys count alike. If it had none, all have been made visible.
  kNoGradient = 2,  // Its scores get none.
};

// Of 32 queries in a group of rows.
struct QueryStatistics {
  // What each query's scores and dp start from: -lse in the scores' own unit, and -delta. Each is a
  // sum of three bf16, so that the tensor cores add them. Two rows share a swizzled vector.
  uint4 starts[kGroupRows / 2][kOtherTokens][4];
  // Zeros, unless the scores start from 0. It then has two neighbours' shifts, and the logarithms
  // of their sums, which a large shift would swamp.
  float4 apart[kGroupRows][kOtherTokens / 2];
};

// A bias tile, or its gradient's, holds each thread's kScores values as an accumulator does.
using BiasTile = uint4[kScores / 8][kPassConsumers];
using BiasSums = float4[kScores / 4][kPassConsumers];

struct PassArgs {
  CUtensorMap own[3], other[2], results[4];
  int own_tensors;
  uint32_t written;  // A bit for each of `results`.
  int own_tiles, other_tiles, heads, batch;
  uint32_t tasks;
  float scale, score_to_logit, lse_to_score;
  const BiasTile* bias;  // [batch,head,own tile,other tile]

  int mask_words, query_tiles;  // In the next two.
  const uint4* mask;            // [group,batch,word]: a bit for each visible key, in each row.
  QueryStatistics* statistics;  // [group,batch,head,query tile]
  const uint32_t* row_flags;    // [group,batch]
  uint32_t* any_shift;

  BiasSums* d_bias;  // [block,other tile], which is one or more copies of the layout of `bias`.
};

// Neighbouring tasks visit the same vectors, which therefore come from L2.
struct alignas(16) PassTask {
  PassTask() = default;

  __device__ PassTask(const PassArgs& args, uint32_t index, int rows) {
    const uint32_t columns = args.own_tiles * args.heads * args.batch;
    column = index % columns;
    row = index / columns * rows;
    tile = column % args.own_tiles;
    head = column / args.own_tiles % args.heads;
    batch = column / args.own_tiles / args.heads;
    group = row / kGroupRows * args.batch + batch;
    flags = args.row_flags[group] >> (row % kGroupRows * 8);
  }

  __device__ QueryStatistics* statistics(const PassArgs& args) const {
    return args.statistics + (int64_t{group} * args.heads + head) * args.query_tiles;
  }

  int column, row, tile, head, batch, group;
  uint32_t flags;  // Of its rows.
};

template <int kRows, int kStages, typename Notes>
struct PassStorage {
  struct Stage {
    uint8_t vectors[2][kRows][kOtherBytes];
    BiasTile bias;
  };

  uint8_t own[2][kOwnTiles][kOwnBytes];
  Stage stages[kStages];
  uint32_t ones[16 * kHeadBytes / 4];  // Stands to the right of any 16 vectors of a stage.
  Notes notes[kStages];
  PassTask tasks[2];
  uint4 own_masks[2][kOwnTokens / 32];  // If it owns keys.
  sm90::Ring<2> own_ring;
  sm90::Ring<kStages> other_ring;
};

// The base of a pass. That adds kOwnsKeys, Run, End, and NotesOf(args, task): its first tile's
// notes.
template <int kRowCount, int kStageCount, typename Notes>
class PassConsumer {
 public:
  static constexpr int kRows = kRowCount;
  static constexpr int kStages = kStageCount;
  using Storage = PassStorage<kRows, kStages, Notes>;

  __device__ PassConsumer(const PassArgs& args, Storage& shared) : args_(args), shared_(shared) {}

 protected:
  using Stage = typename Storage::Stage;
  template <sm90::Major kMajor>
  using Vectors = sm90::Operand<kMajor, kHeadBytes>;

  // Or the compiler reads the special register again in the loop, which is slow.
  __device__ static int Opaque(int value) { return __shfl_sync(~0U, value, sm90::LaneIndex()); }

  __device__ int Group() const { return warp_ / 4; }

  // It stays until the task's results have been stored.
  __device__ const PassTask& Task() const { return shared_.tasks[own_at_.stage]; }

  __device__ uint32_t Own(int tensor, int row) const {
    return sm90::SharedAddress(shared_.own[own_at_.stage][tensor * kRows + row]);
  }

  // This lane's place in the warp's own vectors, for moving their step-th 16 values as a fragment.
  __device__ uint32_t OwnFragment(int tensor, int row, int step) const {
    const int lane = sm90::LaneIndex();
    return Own(tensor, row) + (warp_ * 16 + lane % 16) * kHeadBytes +
           ((2 * step + lane / 16) ^ (lane / 2 % 4)) * 16;
  }

  template <sm90::Major kMajor>
  __device__ Vectors<kMajor> Other(int stage, int tensor, int row, int step) const {
    return Vectors<kMajor>(sm90::SharedAddress(shared_.stages))
        .Offset((tensor * kRows + row) * kOtherBytes)
        .KStep(step)
        .Offset(stage * sizeof(Stage));
  }

  // Calls step(row, before, stage, after) with the stages of its own and its neighbouring steps,
  // and then finish(stage). A step ends the sums of the one before it. The first and the last stand
  // in for their missing neighbours, which keeps the products out of branches.
  template <typename Step, typename Finish>
  __device__ void ForEachStep(Step step, Finish finish) {
    if (is_storing_ && sm90::LaneIndex() == 0) {
      sm90::WaitStoresRead();
      shared_.own_ring.empty[own_at_.stage ^ 1].Arrive();
    }
    __syncwarp();
    shared_.other_ring.WaitFull(at_);
    int previous = at_.stage;
#pragma unroll 1
    for (int tile = 0; tile < args_.other_tiles; ++tile) {
      const int stage = at_.stage;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (row == kRows - 1) {
          if (tile + 1 < args_.other_tiles) at_.Advance();
          shared_.other_ring.WaitFull(at_);
        }
        step(row, row > 0 ? stage : previous, stage, at_.stage);
        if (row == 0) Release(previous, tile > 0);
      }
      previous = stage;
    }
    finish(previous);
    SyncGroup();
    Release(previous, true);
    at_.Advance();
  }

  // In one lane, and without a branch, which would cost the loop more than all else here.
  __device__ void Release(int stage, bool is_due) const {
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, 0xffffffff; setp.ne.and.u32 p, %1, 0, p;"
        "  @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            shared_.other_ring.empty[stage].address()),
        "r"(static_cast<uint32_t>(is_due))
        : "memory");
  }

  // In the exponent of 2.
  __device__ void LoadBias(int stage) {
#pragma unroll
    for (int half = 0; half < kScores / 8; ++half) {
      uint32_t words[4];
      sm90::LoadShared(words, sm90::SharedAddress(&shared_.stages[stage].bias[half][thread_]));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = gpu::Unpack2<BFloat16>(words[i]);
        bias_[8 * half + 2 * i] = pair.x * sm90::kLog2OfE;
        bias_[8 * half + 2 * i + 1] = pair.y * sm90::kLog2OfE;
      }
    }
  }

  // scores (+)= the warpgroup's own vectors times the other side's.
  __device__ void IssueScores(float (&scores)[kScores], int tensor, int stage, int row,
                              bool accumulate) const {
    const Vectors<sm90::Major::kK> own(Own(0, 0) + Group() * 64 * kHeadBytes);
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      sm90::WgmmaShape<kOtherTokens>::FromShared<BFloat16, 0, 0>(
          scores, own.Offset((tensor * kRows + row) * kOwnBytes).KStep(step).descriptor(),
          Other<sm90::Major::kK>(stage, tensor, row, step).descriptor(), accumulate || step > 0);
    }
  }

  __device__ void GetLogits(float (&logits)[kScores], const float (&scores)[kScores]) const {
#pragma unroll
    for (int i = 0; i < kScores; ++i) logits[i] = fmaf(scores[i], args_.score_to_logit, bias_[i]);
  }

  // A product reads the own vectors of all four warps.
  __device__ void SyncGroup() const { sm90::NamedSync(1 + Group(), sm90::kWarpgroupSize); }

  // Puts value(i), for the thread's kValues, in place of the warp's own vectors.
  template <typename Value>
  __device__ void SetResult(int tensor, int row, Value value) const {
    float values[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = value(i);
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      uint32_t fragment[4];
      sm90::PackFragment<BFloat16>(fragment, values, step);
      sm90::StoreMatrices(OwnFragment(tensor, row, step), fragment);
    }
  }

  __device__ void StoreResults() {
    const PassTask task = Task();
    sm90::FenceSharedForAsync();
    __syncwarp();
    if (sm90::LaneIndex() == 0) {
#pragma unroll
      for (int i = 0; i < kOwnTiles; ++i) {
        if ((args_.written >> (i / kRows) & 1) == 0) continue;
        sm90::TmaStore(
            args_.results[i / kRows],
            {0, task.tile * kOwnTokens + warp_ * 16, task.head, task.row + i % kRows, task.batch},
            Own(0, i) + warp_ * 16 * kHeadBytes);
      }
      sm90::CommitStores();
    }
    __syncwarp();
    is_storing_ = true;
    own_at_.Advance();
  }

  const PassArgs& args_;
  Storage& shared_;
  const int thread_ = Opaque(threadIdx.x - sm90::kWarpgroupSize);
  const int warp_ = sm90::WarpUniform(thread_ / sm90::kWarpSize);
  sm90::RingCursor<2> own_at_;
  sm90::RingCursor<kStages> at_;
  bool is_storing_ = false;
  float bias_[kScores];
};

template <typename Pass>
__device__ inline void LoadPassTasks(const PassArgs& args, typename Pass::Storage& shared) {
  sm90::RingCursor<2> own_at;
  sm90::RingCursor<Pass::kStages> at;
  for (uint32_t index = blockIdx.x; index < args.tasks; index += gridDim.x) {
    const PassTask task(args, index, Pass::kRows);
    constexpr int kMaskBytes = Pass::kOwnsKeys ? sizeof(shared.own_masks[0]) : 0;
    shared.own_ring.empty[own_at.stage].Wait(own_at.parity ^ 1);
    shared.tasks[own_at.stage] = task;
    sm90::Barrier& owned =
        shared.own_ring.Acquire(own_at, args.own_tensors * Pass::kRows * kOwnBytes + kMaskBytes);
    if constexpr (Pass::kOwnsKeys) {
      sm90::BulkLoad(
          sm90::SharedAddress(shared.own_masks[own_at.stage]),
          args.mask + int64_t{task.group} * args.mask_words + task.tile * (kOwnTokens / 32),
          kMaskBytes, owned);
    }
#pragma unroll 1
    for (int tensor = 0; tensor < args.own_tensors; ++tensor) {
      sm90::TmaLoad(sm90::SharedAddress(shared.own[own_at.stage][tensor * Pass::kRows]),
                    args.own[tensor], {0, task.tile * kOwnTokens, task.head, task.row, task.batch},
                    owned);
    }
    own_at.Advance();
    const BiasTile* bias = args.bias + int64_t{task.column} * args.other_tiles;
    const auto* notes = Pass::NotesOf(args, task);
#pragma unroll 1
    for (int tile = 0; tile < args.other_tiles; ++tile, at.Advance()) {
      auto& stage = shared.stages[at.stage];
      sm90::Barrier& full = shared.other_ring.Acquire(at, sizeof(stage) + sizeof(*notes));
      const int place[] = {0, tile * kOtherTokens, task.head, task.row, task.batch};
      sm90::TmaLoad(sm90::SharedAddress(stage.vectors[0]), args.other[0], place, full);
      sm90::TmaLoad(sm90::SharedAddress(stage.vectors[1]), args.other[1], place, full);
      sm90::BulkLoad(sm90::SharedAddress(stage.bias), bias++, sizeof(BiasTile), full);
      sm90::BulkLoad(sm90::SharedAddress(&shared.notes[at.stage]), notes++, sizeof(*notes), full);
    }
  }
}

template <typename Pass>
__device__ inline void RunPass(const PassArgs& args) {
  static_assert(sizeof(typename Pass::Storage) <= sm90::kMaxSharedBytes);
  auto& shared = sm90::DynamicShared<typename Pass::Storage>();
  if (threadIdx.x == 0) {
    shared.own_ring.Init(kPassWarps);
    shared.other_ring.Init(kPassWarps);
    sm90::FenceBarrierInit();
  }
  if (threadIdx.x < sizeof(shared.ones) / 4) shared.ones[threadIdx.x] = gpu::Pack2<BFloat16>(1, 1);
  sm90::FenceSharedForAsync();
  __syncthreads();
  sm90::PdlWait();
  if (sm90::WarpgroupIndex() == 0) {
    sm90::ShrinkRegisters<24>();
    if (sm90::WarpIndex() == 0 && sm90::ElectOne()) LoadPassTasks<Pass>(args, shared);
  } else {
    sm90::GrowRegisters<240>();
    Pass pass(args, attention::fmha::WithUniformAddress(shared));
    for (uint32_t index = blockIdx.x; index < args.tasks; index += gridDim.x) pass.Run();
    sm90::PdlLaunchDependents();
    pass.End();
    if (sm90::LaneIndex() == 0) sm90::WaitStoresDone();
  }
}

}  // namespace kernelserve::backward::hopper
