// Attention's forward kernel for many queries, built like FlashAttention-3's: persistent and
// warp-specialised, with TMA loads and wgmma products.
//
// One thread block stays on each multiprocessor and works through tasks. A task is a tile of
// queries of one head. It takes the keys that they see in tiles too, and for key tile j computes
//
//   S = Q·K[j]ᵀ,   P = softmax step of S,   O = O·rescale + P·V[j].
//
// Roles:
//
//   producer warp 0      claims the next task, describes it in shared memory, and loads its Q
//   producer warps 1, 2  load the tiles of K, and of V
//   consumer warpgroups  each take 64 of the task's queries through both products and the softmax
//
// Each buffer of shared memory is a ring of stages, with a `full` and an `empty` mbarrier for each:
//
//   ring        holds                      is released when
//   task_ring   a task's description       its output is stored, and its loads are issued
//   q_rings[g]  warpgroup g's queries      they are in registers, or the last S is computed
//   k_ring      a tile of K                S is computed
//   v_ring      a tile of V                P·V is computed
//
// Beside those, the mbarrier task_wanted tells warp 0 when to claim a task, and named barrier 1 + g
// gives warpgroup g its turn at the tensor cores.
//
// A shape that `skips` visits only the key tiles of which the mask shows something. Its loaders
// find them, and tell the consumers about each in a KeyStep that travels with the tile of K.
//
// The file goes from shared memory through the producer and the consumers to the kernel. It uses
// prefill_task.cuh (a task), tile_scheduler.cuh (their order), token_tile.cuh (the loads), and a
// score function: online_softmax.cuh, or pointwise.cuh for HSTU and GDPA.
#pragma once

#include <array>

#include "kernels/lib/sm90/attention/online_softmax.cuh"
#include "kernels/lib/sm90/attention/prefill_masks.cuh"
#include "kernels/lib/sm90/attention/tile_coverage.cuh"
#include "kernels/lib/sm90/attention/token_tile.cuh"
#include "kernels/lib/sm90/attention/warp_uniform.cuh"
#include "kernels/lib/sm90/section_clock.cuh"

namespace kernelserve::attention::fmha::prefill {

// ---- Shared memory ----

// A consumer holds a task until it has begun the next, and the scheduler runs ahead of both.
inline constexpr int kTaskSlots = 4;
using TaskCursor = sm90::RingCursor<kTaskSlots>;

struct alignas(16) KeyStep {
  int key;
  TileCoverage coverage;
  int last;  // Of its task.
};

template <TileShape kShape>
struct SharedStorage {
  static constexpr bool kHasValues = kShape.value_dim > 0;
  using QueryTile = TokenTile<kWarpgroupRows, kShape.head_dim>;
  using KeyTile = TokenTile<kShape.keys, kShape.head_dim>;
  using ValueTile = TokenTile<kShape.keys, kHasValues ? kShape.value_dim : kChunkColumns>;

  QueryTile q[kShape.warpgroups];
  KeyTile k[kShape.stages];
  ValueTile v[kHasValues ? kShape.stages : 1];
  Task tasks[kTaskSlots];

  sm90::Ring<1> q_rings[kShape.warpgroups];
  sm90::Ring<kShape.stages> k_ring;
  sm90::Ring<kShape.stages> v_ring;
  sm90::Ring<kTaskSlots> task_ring;
  // Tells the scheduler that the loads of a task are nearly all issued.
  sm90::Barrier task_wanted;
  KeyStep steps[kShape.stages];

  // Each warp that reads a buffer releases it once.
  __device__ void InitBarriers() {
    constexpr int kWarpgroupWarps = sm90::kWarpgroupSize / sm90::kWarpSize;
    constexpr int kLoaderWarps = kHasValues ? 2 : 1;
    for (sm90::Ring<1>& ring : q_rings) ring.Init(kWarpgroupWarps);
    k_ring.Init(kShape.warpgroups * kWarpgroupWarps);
    v_ring.Init(kShape.warpgroups * kWarpgroupWarps);
    task_ring.Init(kShape.warpgroups * kWarpgroupWarps + kLoaderWarps);
    task_wanted.Init(1);
    sm90::FenceBarrierInit();
  }
};

// ---- The producer warpgroup ----
//
// Queries, keys and values each have a warp, so that none waits behind another's full ring.

template <TileShape kShape>
__device__ inline void LoadQueries(const Args& args, SharedStorage<kShape>& shared,
                                   QueryPlace place, int rows, uint32_t task_number) {
  using Tile = SharedStorage<kShape>::QueryTile;
  // Queries in shared memory are replaced only after their last use, and are needed at once.
  if (!kShape.q_in_registers && task_number > 0) {
#pragma unroll 1
    for (int row = 0; row < rows; row += kWarpgroupRows) {
      PrefetchBox<kShape.head_dim>(args.q,
                                   {place.outer, place.token + row, rows - row, place.head});
    }
  }
#pragma unroll 1
  for (int warpgroup = 0; warpgroup < kShape.warpgroups; ++warpgroup) {
    const int row = warpgroup * kWarpgroupRows;
    LoadBox(shared.q[warpgroup], 0, args.q,
            {place.outer, place.token + row, rows - row, place.head},
            shared.q_rings[warpgroup].Acquire(sm90::RingCursor<1>::At(task_number), sizeof(Tile)));
  }
}

// One thread runs this. It claims a task as late as it can, so that work goes to the blocks that
// are really about to be free.
template <TileShape kShape, typename ScoreFunction>
__device__ inline void RunScheduler(const Args& args, SharedStorage<kShape>& shared) {
  const uint32_t count = CountTasks(args.p, args.schedule);
  for (uint32_t task_number = 0;; ++task_number) {
    const TaskCursor slot = TaskCursor::At(task_number);
    Task& task = shared.tasks[slot.stage];
    shared.task_ring.empty[slot.stage].Wait(slot.parity ^ 1);
    const uint32_t claimed = ClaimTask(args.schedule, task_number);
    if (claimed >= count) {
      task.keys = Task::kNoneLeft;
      shared.task_ring.full[slot.stage].Arrive();
      return;
    }
    const QueryPlace place = DescribeTask<kShape, ScoreFunction>(
        args, LocateTask(args.p, args.schedule, claimed, kShape.rows()), task);
    shared.task_ring.full[slot.stage].Arrive();
    LoadQueries(args, shared, place, task.rows, task_number);
    shared.task_wanted.Wait(task_number % 2);
  }
}

// The box that starts at one of the task's keys.
__device__ inline Box LocateBox(const Params& p, const Task& task, int key, int column) {
  Box box = {task.kv_index, task.first_key + key, task.keys - key, task.kv_head, column};
  if (p.paged() && box.wanted > 0) {
    const uint32_t page_size = p.kv_tokens;
    box.outer = static_cast<int>(PageAt(p, {.kv_index = task.kv_index}, box.token / page_size));
    box.token %= page_size;
  }
  return box;
}

// One warp runs this, and its lanes share the TMA boxes of a key tile. There is only one box
// unless the cache is paged.
template <TileShape kShape, typename Tile>
__device__ inline void LoadKeyTile(const Params& p, const TokenMap& tokens, const Task& task,
                                   int key, int column, Tile& tile, sm90::Ring<kShape.stages>& ring,
                                   sm90::RingCursor<kShape.stages> at) {
  int row = sm90::LaneIndex() * tokens.box;
  // This comes before the wait, which then hides the read of the block table.
  Box box = LocateBox(p, task, key + min(row, kShape.keys - tokens.box), column);
  if (sm90::ElectOne()) ring.Acquire(at, sizeof(Tile));
  __syncwarp();
  while (row < kShape.keys) {
    LoadBox(tile, row, tokens, box, ring.full[at.stage]);
    row += sm90::kWarpSize * tokens.box;
    if (row < kShape.keys) box = LocateBox(p, task, key + row, column);
  }
  __syncwarp();
}

// Calls load(step, whether at most one more follows) for each key tile that the mask does not hide,
// or else for one tile of zeros. The lanes look at 32 tiles at a time.
template <TileShape kShape, typename Load>
__device__ inline void ForEachShownTile(const Args& args, const Task& task, Load load) {
  constexpr int kWarpKeys = sm90::kWarpSize * kShape.keys;
  // A step is held back until it is known whether it is the last.
  KeyStep held = {.key = task.keys};
  uint32_t shown = 0;
  TileCoverage own = {};
  for (int end = 0; held.last == 0;) {
    for (; shown == 0 && end < task.keys; end += kWarpKeys) {
      const int key = end + sm90::LaneIndex() * kShape.keys;
      own = TileCoverage::Of<kShape.warpgroups, kShape.keys, false>(
          args.mask_blocks, task.mask_plane, {task.first_query, task.rows},
          {task.skipped_keys + key, task.keys - key});
      shown = __ballot_sync(~0U, own.ShowsAny());
    }
    const uint32_t later = shown & (shown - 1);
    held.last = shown == 0;
    if (held.last != 0 || held.coverage.ShowsAny()) load(held, later == 0 && end >= task.keys);
    const int lane = __ffs(static_cast<int>(shown)) - 1;
    held.key = end - kWarpKeys + lane * kShape.keys;
    held.coverage = {__shfl_sync(~0U, own.bits, lane)};
    shown = later;
  }
}

template <TileShape kShape, bool kValues>
__device__ inline void RunLoader(const Args& args, SharedStorage<kShape>& shared) {
  // The next task is requested when no more than this many keys are left to load.
  constexpr int kRequestAheadKeys = 2 * kShape.keys;
  sm90::RingCursor<kShape.stages> at;
  for (TaskCursor slot;; slot.Advance()) {
    shared.task_ring.WaitFull(slot);
    const Task& task = shared.tasks[slot.stage];
    if (task.keys == Task::kNoneLeft) return;
    bool next_requested = false;
    const auto load = [&](int key, auto nearly_done) {
      if constexpr (kValues) {
        LoadKeyTile<kShape>(args.p, args.v, task, key, task.first_column, shared.v[at.stage],
                            shared.v_ring, at);
      } else {
        if (!next_requested && nearly_done()) {
          next_requested = true;
          if (sm90::ElectOne()) shared.task_wanted.Arrive();
        }
        LoadKeyTile<kShape>(args.p, args.k, task, key, 0, shared.k[at.stage], shared.k_ring, at);
      }
    };
    if constexpr (kShape.skips) {
      ForEachShownTile<kShape>(args, task, [&](const KeyStep& step, bool nearly_done) {
        if (!kValues && sm90::ElectOne()) {
          shared.k_ring.empty[at.stage].Wait(at.parity ^ 1);
          shared.steps[at.stage] = step;
        }
        __syncwarp();
        load(step.key, [&] { return nearly_done; });
        at.Advance();
      });
    } else {
      for (int key = 0; key == 0 || key < task.keys; key += kShape.keys, at.Advance()) {
        load(key, [&] { return key + kRequestAheadKeys >= task.keys; });
      }
    }
    __syncwarp();
    ReleaseAsWarp(shared.task_ring, slot);
  }
}

template <TileShape kShape, typename ScoreFunction>
__device__ inline void RunProducer(const Args& args, SharedStorage<kShape>& shared) {
  const int warp = sm90::WarpIndex();
  if (warp == 0) {
    if (sm90::ElectOne()) RunScheduler<kShape, ScoreFunction>(args, shared);
  } else if (warp == 1) {
    RunLoader<kShape, false>(args, shared);
  } else if (warp == 2 && kShape.value_dim > 0) {
    RunLoader<kShape, true>(args, shared);
  }
}

// ---- The consumer warpgroups ----
//
// A step issues S for one key tile and P·V for the tile before it, and runs the softmax on S while
// the second product is in flight. The tile before may be the previous task's last, so the
// pipeline does not drain between tasks. The warpgroups take turns at issuing their products
// (ping-pong scheduling), so that the tensor cores work for one while the others run their softmax.

// `ScoreFunction` says which keys are seen, and turns scores into probabilities; see OnlineSoftmax
// for its interface. One that needs no normalising returns false from ToProbabilities and a
// constant from Finalize.
template <typename T, TileShape kShape, typename ScoreFunction>
class Consumer {
 public:
  __device__ Consumer(const Args& args, SharedStorage<kShape>& shared, int warpgroup)
      : args_(args), shared_(shared), warpgroup_(warpgroup), score_function_(args) {}

  // A task's output is stored during the next task's first step, so the last task needs a finish of
  // its own.
  __device__ void Run() {
    if (Storage::kHasValues && warpgroup_ == kShape.warpgroups - 1) PingPongArrive();
    for (;; ++task_number_) {
      shared_.task_ring.WaitFull(TaskCursor::At(task_number_));
      const int keys = WarpUniform(TaskOf(task_number_).keys);
      if (keys == Task::kNoneLeft) break;
      if constexpr (!Storage::kHasValues) {
        RunWithoutValues(keys);
      } else if constexpr (kShape.skips) {
        RunShownTiles();
      } else {
        RunTask(keys);
      }
    }
    if constexpr (Storage::kHasValues) {
      if (task_number_ > 0) FinishLastTask();
    }
  }

 private:
  using Storage = SharedStorage<kShape>;
  using Cursor = sm90::RingCursor<kShape.stages>;
  using Scores = float[kShape.keys / 2];
  static constexpr int kMmaK = 16;  // The depth of one wgmma.
  static constexpr int kHeadSteps = kShape.head_dim / kMmaK;
  static constexpr int kKeySteps = kShape.keys / kMmaK;
  static constexpr int kChunkSteps = kChunkColumns / kMmaK;

  __device__ const Task& TaskOf(uint32_t task_number) const {
    return shared_.tasks[TaskCursor::At(task_number).stage];
  }

  __device__ void RunTask(int keys) {
    const KeyRange unmasked = ScoreFunction::UnmaskedKeys(args_, TaskOf(task_number_), first_row_);
    const int unmasked_begin = WarpUniform(unmasked.begin);
    const int unmasked_end = WarpUniform(unmasked.end);
    score_function_.Begin(args_, TaskOf(task_number_));
    ReceiveQueries();
    clock_.Charge(Section::kLoad);
    int key = 0;
    do {
      MaskedStep(key, key == 0, key + kShape.keys >= keys);
      key += kShape.keys;
      if (key < unmasked_begin) continue;
      for (; key + kShape.keys <= unmasked_end; key += kShape.keys) {
        UnmaskedStep(key + kShape.keys >= keys);
      }
    } while (key < keys);
  }

  __device__ void RunShownTiles() {
    const KeyRange window = KeyRange::InWindow(TaskOf(task_number_), first_row_);
    const KeyRange unmasked = {WarpUniform(window.begin),
                               WarpUniform(args_.scale_first ? 0 : window.end)};
    ReceiveQueries();
    KeyStep step = ReceiveStep();
    for (bool first = true;; first = false) {
      MaskedStep(step.key, first, step.last != 0, step.coverage.OfWarpgroup(warpgroup_));
      while (true) {
        if (step.last != 0) return;
        step = ReceiveStep();
        if ((step.coverage.OfWarpgroup(warpgroup_) & kMasked) != 0) break;
        if (!unmasked.Covers(step.key, kShape.keys)) break;
        UnmaskedStep(step.last != 0);
      }
    }
  }

  __device__ KeyStep ReceiveStep() {
    shared_.k_ring.WaitFull(tile_);
    const KeyStep step = shared_.steps[tile_.stage];
    return {
        WarpUniform(step.key), {__shfl_sync(~0U, step.coverage.bits, 0)}, WarpUniform(step.last)};
  }

  // With one product in a step, enough warpgroups keep the tensor cores busy without taking turns.
  __device__ void RunWithoutValues(int keys) {
    const Task& task = TaskOf(task_number_);
    const KeyRange range = ScoreFunction::UnmaskedKeys(args_, task, first_row_);
    const KeyRange unmasked = {WarpUniform(range.begin), WarpUniform(range.end)};
    float factors[2];
    ReceiveQueries();
    for (int key = 0; key == 0 || key < keys; key += kShape.keys, tile_.Advance()) {
      Scores scores;
      shared_.k_ring.WaitFull(tile_);
      IssueQK(scores);
      sm90::MmaWait<0>();
      sm90::KeepInRegisters(scores);
      ReleaseAsWarp(shared_.k_ring, tile_);
      if (key + kShape.keys >= keys) ReleaseAsWarp(shared_.q_rings[warpgroup_], {});
      if (!unmasked.Covers(key, kShape.keys)) {
        ScoreFunction::template ScaleAndMask<T>(scores, args_, task, key, first_row_);
      }
      score_function_.ToProbabilities(scores, factors);
    }
    score_function_.Finalize(args_, task, factors);
    __syncwarp();
    ReleaseAsWarp(shared_.task_ring, TaskCursor::At(task_number_));
  }

  // Most steps are these: the key tile is not its task's first, and needs no mask or softcap.
  __device__ void UnmaskedStep(bool last) {
    Scores scores;
    ComputeScores(scores, true, !kShape.q_in_registers && last);
    float factors[2] = {};
    const bool rescale = score_function_.ToProbabilities(scores, factors);
    PackProbabilities(scores, true);
    accumulate_ = true;
    if (rescale) Rescale(factors);
    clock_.Charge(Section::kSoftmax);
  }

  // The general step. A task's first one also finishes the task before it, whose last P·V it
  // issues. Only a shape that skips has a `coverage`.
  __device__ void MaskedStep(int key, bool first, bool last, auto... coverage) {
    const bool has_previous = !first || task_number_ > 0;
    Scores scores;
    ComputeScores(scores, has_previous, kShape.q_in_registers ? first : last);
    ScoreFunction::template ScaleAndMask<T>(scores, args_, TaskOf(task_number_), key, first_row_,
                                            coverage...);
    float factors[2] = {};
    if (first && has_previous) score_function_.Finalize(args_, TaskOf(task_number_ - 1), factors);
    float rescaling[2] = {};
    const bool rescale = score_function_.ToProbabilities(scores, rescaling);
    PackProbabilities(scores, has_previous);
    accumulate_ = !first;
    if (first && has_previous) StoreOutput(factors);
    if (!first && rescale) Rescale(rescaling);
    clock_.Charge(Section::kSoftmax);
  }

  // Issues S for this key tile and P·V for the previous one, and waits only for S.
  __device__ void ComputeScores(Scores& scores, bool has_previous, bool frees_queries) {
    if constexpr (!kShape.skips) shared_.k_ring.WaitFull(tile_);  // Or else ReceiveStep has.
    clock_.Charge(Section::kLoad);
    PingPongWait();
    IssueQK(scores);
    clock_.Charge(Section::kMma);
    if (has_previous) shared_.v_ring.WaitFull(previous_tile_);
    clock_.Charge(Section::kLoad);
    IssuePV();
    PingPongArrive();
    sm90::MmaWait<1>();
    sm90::KeepInRegisters(scores);
    ReleaseAsWarp(shared_.k_ring, tile_);
    if (frees_queries) ReleaseAsWarp(shared_.q_rings[warpgroup_], {});
    clock_.Charge(Section::kMma);
  }

  // Ends a step: once the product is done with the old probabilities, the new ones replace them.
  __device__ void PackProbabilities(Scores& scores, bool has_previous) {
    sm90::KeepInRegisters(scores);
    // ptxas lifts this wait above most exponentials, and mixes those with the packing. That is
    // faster than making them overlap the product.
    WaitForPV();
    if (has_previous) ReleaseAsWarp(shared_.v_ring, previous_tile_);
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      sm90::PackFragment<T>(probs_[step], scores, step);
      sm90::KeepInRegisters(probs_[step]);
    }
    previous_tile_ = tile_;
    tile_.Advance();
  }

  __device__ void Rescale(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < kShape.value_dim / 2; ++i) accum_o_[i] *= factors[RowOf(i)];
  }

  // The very last step has no successor to issue its P·V and store the output.
  __device__ void FinishLastTask() {
    shared_.v_ring.WaitFull(previous_tile_);
    PingPongWait();
    IssuePV();
    PingPongArrive();
    float factors[2];
    score_function_.Finalize(args_, TaskOf(task_number_ - 1), factors);
    WaitForPV();
    StoreOutput(factors);
  }

  // The turn passes around the warpgroups, and the last one gives the first its first turn.
  __device__ void PingPongWait() const {
    sm90::NamedSync(1 + warpgroup_, 2 * sm90::kWarpgroupSize);
  }

  __device__ void PingPongArrive() const {
    const int next = warpgroup_ + 1 == kShape.warpgroups ? 0 : warpgroup_ + 1;
    sm90::NamedArrive(1 + next, 2 * sm90::kWarpgroupSize);
  }

  __device__ void ReceiveQueries() {
    shared_.q_rings[warpgroup_].WaitFull(sm90::RingCursor<1>::At(task_number_));
    if constexpr (kShape.q_in_registers) {
      const int lane = sm90::LaneIndex();
      const int row = threadIdx.x % sm90::kWarpgroupSize / sm90::kWarpSize * kWarpRows + lane % 16;
#pragma unroll
      for (int step = 0; step < kHeadSteps; ++step) {
        sm90::LoadMatrices(queries_[step],
                           shared_.q[warpgroup_].address() +
                               step / kChunkSteps * Storage::QueryTile::kChunkBytes +
                               sm90::SwizzledOffset(row, step % kChunkSteps * 2 + lane / 16));
      }
    }
  }

  __device__ void IssueQK(Scores& scores) {
    // The address is hidden from the compiler, which would keep each step's descriptor in registers
    // throughout.
    uint32_t query_address[] = {shared_.q[warpgroup_].address()};
    sm90::KeepInRegisters(query_address);
    const sm90::KMajor query_tile(query_address[0]);
    const sm90::KMajor key_tile(shared_.k[tile_.stage].address());
    sm90::MmaFence();
#pragma unroll
    for (int step = 0; step < kHeadSteps; ++step) {
      const sm90::KMajor keys = Storage::KeyTile::KStep(key_tile, step);
      if constexpr (kShape.q_in_registers) {
        sm90::Mma<T>(scores, queries_[step], keys, step > 0);
      } else {
        sm90::Mma<T>(scores, Storage::QueryTile::KStep(query_tile, step), keys, step > 0);
      }
    }
    sm90::MmaCommit();
  }

  // The very first step has no tile before it. It multiplies whatever the buffer holds, and the
  // result is dropped: that keeps the products out of branches, where ptxas may serialise them.
  __device__ void IssuePV() {
    const sm90::MNMajor values(shared_.v[previous_tile_.stage].address(),
                               Storage::ValueTile::kChunkBytes);
    sm90::KeepInRegisters(accum_o_);
    sm90::MmaFence();
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      sm90::Mma<T>(accum_o_, probs_[step], values.KStep(step), accumulate_ || step > 0);
    }
    sm90::MmaCommit();
  }

  __device__ void WaitForPV() {
    clock_.Charge(Section::kSoftmax);
    sm90::MmaWait<0>();
    sm90::KeepInRegisters(accum_o_);
    clock_.Charge(Section::kMma);
  }

  // The epilogue of the previous task. It stores straight from registers, so that each row can stop
  // at its sequence's end and no shared memory is needed.
  __device__ void StoreOutput(const float (&factors)[2]) {
    clock_.Charge(Section::kSoftmax);
    const Params& p = args_.p;
    const Task& task = TaskOf(task_number_ - 1);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      T* row = static_cast<T*>(p.out) + task.out_offset + ThreadRow(r) * p.out_strides.token;
      StoreRow(accum_o_, r, factors[r], row,
               ThreadRow(r) < task.rows ? p.value_dim - task.first_column : 0);
    }
    __syncwarp();
    ReleaseAsWarp(shared_.task_ring, TaskCursor::At(task_number_ - 1));
    clock_.Charge(Section::kEpilogue);
  }

  const Args& args_;
  Storage& shared_;
  const int warpgroup_;
  const int first_row_ = warpgroup_ * kWarpgroupRows;
  uint32_t task_number_ = 0;  // The current task's place among this thread block's.
  Cursor tile_;               // In the rings of K and V.
  Cursor previous_tile_;
  bool accumulate_ = false;  // Whether accum_o_ holds a part of the task that probs_ is from.
  ScoreFunction score_function_;
  sm90::SectionClock clock_{args_.counters};
  uint32_t queries_[kShape.q_in_registers ? kHeadSteps : 1][4];
  uint32_t probs_[kKeySteps][4] = {};
  float accum_o_[Storage::kHasValues ? kShape.value_dim / 2 : 1] = {};
};

// ---- The kernel ----

// nvcc cannot make the host side of a kernel whose template argument is a struct's value.
template <int... kFields>
struct ShapeOf {
  static constexpr TileShape kValue = {kFields...};
};

template <typename T, typename Sizes, typename ScoreFunction>
__global__ void __launch_bounds__(Sizes::kValue.threads(), 1)
    Prefill(const __grid_constant__ Args args) {
  constexpr TileShape kShape = Sizes::kValue;
  // The consumers get what the producer leaves of the registers that the block starts with.
  constexpr int kProducerRegisters = kShape.warpgroups == 2 ? 40 : 32;
  constexpr int kStartRegisters = (64 << 10) / kShape.threads() / 8 * 8;
  constexpr int kConsumerRegisters =
      (kStartRegisters * (kShape.warpgroups + 1) - kProducerRegisters) / kShape.warpgroups / 8 * 8;
  auto& shared = sm90::DynamicShared<SharedStorage<kShape>>();
  if (threadIdx.x == 0) shared.InitBarriers();
  if (threadIdx.x == sm90::kWarpSize) {
    sm90::PrefetchMap(args.q.map);
    sm90::PrefetchMap(args.k.map);
    sm90::PrefetchMap(args.v.map);
  }
  __syncthreads();
  const int warpgroup = sm90::WarpgroupIndex();
  if (warpgroup == 0) {
    sm90::ShrinkRegisters<kProducerRegisters>();
    // The consumers need not wait: they touch global memory only once they have been given a task.
    sm90::PdlWait();
    RunProducer<kShape, ScoreFunction>(args, shared);
  } else {
    sm90::GrowRegisters<kConsumerRegisters>();
    Consumer<T, kShape, ScoreFunction>(args, WithUniformAddress(shared), warpgroup - 1).Run();
  }
}

template <typename T, typename ScoreFunction, int... kFields>
KernelConfig ConfigOf(int teraflops) {
  using Sizes = ShapeOf<kFields...>;
  static_assert(sizeof(SharedStorage<Sizes::kValue>) <= sm90::kMaxSharedBytes);
  return {Sizes::kValue, Prefill<T, Sizes, ScoreFunction>, sizeof(SharedStorage<Sizes::kValue>),
          teraflops};
}

template <typename T>
std::span<const KernelConfig> AllConfigs() {
  // ConfigOf<T, score function, head_dim, value_dim, warpgroups, keys, stages, q_in_registers,
  // skips> takes the fields of TileShape, and then KernelConfig::teraflops.
  static const std::array configs = {
      ConfigOf<T, OnlineSoftmax, 64, 64, 2, 128, 4, true>(475),
      ConfigOf<T, OnlineSoftmax, 64, 64, 2, 128, 4, true, true>(475),
      ConfigOf<T, OnlineSoftmax, 64, 64, 3, 128, 4, false>(575),
      ConfigOf<T, OnlineSoftmax, 64, 64, 3, 128, 4, false, true>(575),
      ConfigOf<T, OnlineSoftmax, 64, 64, 4, 64, 4, false>(535),
      ConfigOf<T, OnlineSoftmax, 128, 128, 2, 128, 3, true>(735),
      ConfigOf<T, OnlineSoftmax, 128, 128, 2, 128, 3, true, true>(735),
      ConfigOf<T, OnlineSoftmax, 192, 128, 2, 128, 2, false>(760),
      ConfigOf<T, OnlineSoftmax, 256, 256, 2, 80, 2, false>(800),
      ConfigOf<T, OnlineSoftmax, 256, 256, 2, 80, 2, false, true>(800),
      ConfigOf<T, OnlineSoftmax, 512, 256, 2, 32, 2, false>(430),
  };
  return configs;
}

}  // namespace kernelserve::attention::fmha::prefill
