// The backward main loop: a warpgroup takes 64 keys of each task through that task's steps.
//
// All five products are computed transposed, so that the weights and ds feed dv and dk straight
// from registers. dq needs the ds of both warpgroups, through shared memory, and runs a step late.
//
// The warpgroups take turns at starting their products, twice in a step. That keeps the tensor
// cores busy with one while the other computes or stores. It also guards the tiles of ds: at its
// second turn a warpgroup knows that the other has finished the step before.
#pragma once

#include "kernels/lib/sm90/bulk_add.cuh"
#include "kernels/lib/sm90/tma.cuh"
#include "kernels/ops/attention_relatives/sm90/backward_shared.cuh"
#include "kernels/ops/attention_relatives/sm90/backward_weights.cuh"

namespace kernelserve::relatives::backward {

template <typename T, Shape kShape>
class Consumer {
 public:
  __device__ Consumer(const Args& args, Shared<kShape>& shared)
      : args_(args), shared_(shared), warp_(sm90::WarpIndex() - kGroupWarps) {}

  __device__ void Run() {
    if (group() == 1) PassTurn();
    for (TaskCursor slot;; slot.Advance()) {
      shared_.task_ring.WaitFull(slot);
      const Task& task = shared_.tasks[slot.stage];
      const int steps = prefill::Uniform(task.steps);
      if (steps == Task::kNoneLeft) break;
      if (steps > 0) RunSteps(task, steps);
      StoreKeyGradients(task);
      __syncwarp();
      prefill::ReleaseAsWarp(shared_.task_ring, slot);
    }
    if (sm90::ElectOne()) sm90::WaitStoresDone();
  }

 private:
  using Storage = Shared<kShape>;
  using KeyTile = Storage::KeyTile;
  using QueryTile = Storage::QueryTile;
  using PairTile = Storage::PairTile;
  static constexpr int kGroupWarps = kConsumerWarps / kGroups;
  static constexpr int kDepth = 16;  // Of one product instruction.
  static constexpr int kQuerySteps = kShape.queries / kDepth;
  using Pairs = float[kShape.queries / 2];
  using PackedPairs = uint32_t[kQuerySteps][4];
  using Columns = ColumnValues<kShape.queries>;
  using KeySums = float[kShape.channels / 2];
  using QueryPart = float[kShape.part_queries() / 2];

  __device__ int group() const { return warp_ / kGroupWarps; }

  __device__ void RunSteps(const Task& task, int steps) {
    shared_.key_ring.WaitFull(keys_);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) RunStep(task, step > 0);
    Drain();
    keys_.Advance();
  }

  // With no step `behind`, dq multiplies whatever the tile holds and is dropped: ptxas may
  // serialise products that stand in a branch.
  __device__ void RunStep(const Task& task, bool behind) {
    const int stage = step_.stage;
    // Declared at their first use instead, these make ptxas serialise the products.
    QueryPart dq;
    Pairs scores;
    Pairs dp;
    PackedPairs weights;
    PackedPairs ds;

    shared_.step_ring.WaitFull(step_);
    // Before the products, which starve other reads of shared memory.
    const Step step = shared_.steps[stage];
    const float* statistics = shared_.statistics[stage];
    const int weighing = prefill::Uniform(__float_as_int(statistics[kShape.scoring_at()]));
    const Columns minus_lse(statistics + kShape.minus_lse_at());
    const bool adjusts = prefill::Uniform(step.edge) != 0 || weighing >= kCappedSoftmax;
    const int slot_behind = slot_;
    slot_ = prefill::Uniform(step.slot);

    AwaitTurn();
    StartPairs(scores, shared_.k, shared_.q[stage]);
    StartPairs(dp, shared_.v, shared_.d_out[stage]);
    PassTurn();

    Await<1>(scores);
    if (adjusts) {
      Adjust(scores, args_, task, shared_.steps[stage], weighing, statistics + kShape.row_max_at());
    }
    Weigh<T>(scores, weights, args_, weighing, minus_lse);
    Await<0>(dp);
    ScoreGradients<T>(ds, scores, dp, weighing, Columns(statistics + kShape.minus_delta_at()));
    KeepFragments(ds);

    // The stores run beside dv, which leaves half of shared memory's bandwidth free.
    AwaitTurn();
    StartQueryGradient(dq);
    StartKeySums(dv_, weights, shared_.d_out[stage], behind);
    ShareScoreGradients(ds);
    Await<1>(dq);
    StageQueryGradient(dq);
    StartKeySums(dk_, ds, shared_.q[stage], behind);
    PassTurn();

    PublishStores();
    if (behind) AddToSums(slot_behind);
    Await<0>(dk_);
    sm90::KeepInRegisters(dv_);
    prefill::ReleaseAsWarp(shared_.step_ring, step_);
    step_.Advance();
  }

  // The dq of the task's last step.
  __device__ void Drain() {
    QueryPart dq;
    AwaitTurn();
    PassTurn();
    AwaitTurn();
    StartQueryGradient(dq);
    PassTurn();
    Await<0>(dq);
    prefill::ReleaseAsWarp(shared_.key_ring, keys_);
    StageQueryGradient(dq);
    PublishStores();
    AddToSums(slot_);
  }

  __device__ void AwaitTurn() const { sm90::NamedSync(1 + group(), 2 * sm90::kWarpgroupSize); }
  __device__ void PassTurn() const { sm90::NamedArrive(2 - group(), 2 * sm90::kWarpgroupSize); }

  __device__ static void KeepFragments(PackedPairs& fragments) {
#pragma unroll
    for (int step = 0; step < kQuerySteps; ++step) sm90::KeepInRegisters(fragments[step]);
  }

  template <int kPending, int kCount>
  __device__ static void Await(float (&result)[kCount]) {
    sm90::MmaWait<kPending>();
    sm90::KeepInRegisters(result);
  }

  // Hidden from the compiler, which would keep each step's descriptor in registers throughout.
  __device__ static uint32_t Opaque(uint32_t address) {
    asm volatile("" : "+r"(address));
    return address;
  }

  // k·qᵀ or v·d_outᵀ, for the warpgroup's keys.
  __device__ void StartPairs(Pairs& pairs, const KeyTile& keys, const QueryTile& queries) const {
    const sm90::KMajor rows(
        Opaque(keys.address() + group() * prefill::kGroupRows * sm90::kRowBytes));
    const sm90::KMajor columns(queries.address());
    sm90::MmaFence();
#pragma unroll
    for (int step = 0; step < kShape.channels / kDepth; ++step) {
      sm90::Mma<T>(pairs, KeyTile::KStep(rows, step), QueryTile::KStep(columns, step), step > 0);
    }
    sm90::MmaCommit();
  }

  // dv += weights·d_out, or dk += ds·q.
  __device__ static void StartKeySums(KeySums& sums, PackedPairs& factors, const QueryTile& queries,
                                      bool accumulate) {
    const sm90::MNMajor columns(queries.address(), QueryTile::kChunkBytes);
    KeepFragments(factors);
    sm90::MmaFence();
#pragma unroll
    for (int step = 0; step < kQuerySteps; ++step) {
      sm90::Mma<T>(sums, factors[step], columns.KStep(step), accumulate || step > 0);
    }
    sm90::MmaCommit();
  }

  // The row of eight keys that this lane addresses. In one piece, since its parts would each take a
  // register throughout.
  __device__ uint32_t OffsetInPairTile() const {
    const int lane = sm90::LaneIndex();
    const uint32_t offset =
        group() * PairTile::kChunkBytes +
        sm90::SwizzledOffset(lane / 16 * 8 + lane % 8, warp_ % kGroupWarps * 2 + lane / 8 % 2);
    return __shfl_sync(~0U, offset, lane);
  }

  // Transposed on the way, so that a row of the tile is a query.
  __device__ void ShareScoreGradients(const PackedPairs& ds) {
    const uint32_t address = shared_.ds[ds_tile_].address() + ds_offset_;
#pragma unroll
    for (int step = 0; step < kQuerySteps; ++step) {
      sm90::StoreMatrices<true>(address + step * kDepth * sm90::kRowBytes, ds[step]);
    }
    ds_tile_ ^= 1;
  }

  // The warpgroup's part of kᵀ·ds, with the latest ds.
  __device__ void StartQueryGradient(QueryPart& dq) const {
    const int chunk = kShape.PartChannel(group()) / prefill::kChunkColumns;
    const sm90::MNMajor rows(Opaque(shared_.k.address() + chunk * KeyTile::kChunkBytes));
    const sm90::KMajor columns(shared_.ds[ds_tile_ ^ 1].address() +
                               kShape.PartQuery(group()) * sm90::kRowBytes);
    sm90::MmaFence();
#pragma unroll
    for (int step = 0; step < kTileKeys / kDepth; ++step) {
      sm90::Mma<T>(dq, rows.KStep(step), PairTile::KStep(columns, step), step > 0);
    }
    sm90::MmaCommit();
  }

  __device__ void StageQueryGradient(const QueryPart& dq) {
    auto* staged = reinterpret_cast<float4*>(shared_.dq[warp_]) + sm90::LaneIndex();
    sm90::WaitStoresRead();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kShape.part_queries() / 2; i += 4) {
      staged[i / 4 * sm90::kWarpSize] = {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]};
    }
  }

  // Shows the warp's stores to the tensor cores and to TMA.
  __device__ static void PublishStores() {
    sm90::FenceSharedForAsync();
    __syncwarp();
  }

  // Each warp sends its own share, so that it waits for no other.
  __device__ void AddToSums(int slot) const {
    constexpr int kWarpSums = kShape.sums() / kConsumerWarps;
    if (!sm90::ElectOne()) return;
    sm90::BulkAdd(args_.sums + int64_t{slot} * kShape.sums() + warp_ * kWarpSums,
                  sm90::SharedAddress(shared_.dq[warp_]), kWarpSums * sizeof(float));
    sm90::CommitStores();
  }

  // Keys that no step reached get zeros, whatever the accumulators hold.
  __device__ void StoreKeyGradients(const Task& task) const {
    const attention::Params& p = args_.p;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = prefill::ThreadRow(r);
      const float gain = task.steps > 0 && row < task.keys ? args_.late_gain : 0;
      const bool stored = row < task.stored;
      prefill::StoreRow(dv_, r, gain,
                        static_cast<T*>(args_.dv) + task.dv_offset + row * p.v_strides.token,
                        stored ? p.value_dim : 0);
      prefill::StoreRow(dk_, r, gain * p.scale,
                        static_cast<T*>(args_.dk) + task.dk_offset + row * p.k_strides.token,
                        stored ? p.head_dim : 0);
    }
  }

  const Args& args_;
  Storage& shared_;
  const int warp_;  // Among the consumers'.
  const uint32_t ds_offset_ = OffsetInPairTile();
  sm90::RingCursor<1> keys_;
  sm90::RingCursor<kShape.stages> step_;
  uint32_t ds_tile_ = 0;  // The tile of ds to write next.
  int slot_ = 0;          // Of the latest step.
  KeySums dk_ = {};
  KeySums dv_ = {};
};

}  // namespace kernelserve::relatives::backward
