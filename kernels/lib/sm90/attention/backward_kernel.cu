// The backward kernel of attention and of HSTU, built like FlashAttention-3's: persistent and
// warp-specialised, with TMA loads and wgmma products.
//
// One block stays on each multiprocessor and works through tasks. A task is 128 keys of one KV
// head, whose dK and dV stay in registers. Each of its steps takes a tile of the queries that see
// them:
//
//   Sᵀ = K·Qᵀ      dPᵀ = V·dOᵀ     P = exp(S - lse)     dS = P∘(dP - delta)
//   dV += Pᵀ·dO    dK += dSᵀ·Q     dQᵀ = Kᵀ·dSᵀ, which is added atomically to dq_accum
//
// Roles:
//
//   one producer thread      claims tasks, and issues every load
//   two consumer warpgroups  each take 64 of the task's keys through all five products
//
// Each buffer of shared memory is a ring of stages, with a `full` and an `empty` mbarrier for each:
//
//   ring       holds                                     is released when
//   task_ring  a task's description                      its dK and dV are stored
//   own_ring   the task's K and V                        its last dQ is computed
//   step_ring  a tile of Q and dO, with its statistics   the step's dK is computed
//
// Named barrier 1 + g gives warpgroup g its turn at the tensor cores.
//
// With kSweeps it takes a mask and kv_index. A task then comes as one sweep for each sequence that
// reads its keys, without the steps that the mask hides. The backward_sweep files have that
// producer, and its P and dS.
//
// The file goes from shared memory through the producer and the consumers to the kernel. It uses
// backward_task.cuh (a task), tile_scheduler.cuh (their order), token_tile.cuh (the loads) and
// backward_scores.cuh (P and dS). backward_preprocess.cu has the launches before and after it.
#include <array>
#include <type_traits>

#include "kernels/lib/sm90/attention/backward_products.cuh"
#include "kernels/lib/sm90/attention/backward_sweep_producer.cuh"
#include "kernels/lib/sm90/attention/backward_sweep_scores.cuh"

namespace kernelserve::attention::fmha::backward {
namespace {

// ---- Shared memory ----

template <TileShape kShape, bool kSweeps = false>
struct SharedStorage {
  using Work = std::conditional_t<kSweeps, Sweep, Task>;
  using KeyTile = TokenTile<kTileKeys, kShape.channels>;
  using QueryTile = TokenTile<kShape.queries, kShape.channels>;
  using ScoreTile = TokenTile<kShape.queries, kTileKeys>;

  KeyTile k;
  KeyTile v;
  QueryTile q[kShape.stages];
  QueryTile d_out[kShape.stages];
  // The gradients of the scores, for this step and the one before. A warpgroup writes one chunk.
  ScoreTile ds[2];
  float dq[kConsumerWarps][kShape.dq_floats() / kConsumerWarps];  // On its way to Args::dq_accum.
  float statistics[kShape.stages][kShape.statistics()];
  std::conditional_t<kSweeps, SweepStep, Step> steps[kShape.stages];
  Work tasks[kTaskSlots];

  sm90::Ring<1> own_ring;
  sm90::Ring<kShape.stages> step_ring;
  sm90::Ring<kTaskSlots> task_ring;
  sm90::Barrier task_wanted;  // With kSweeps.

  __device__ KeyTile& own(int i) { return i == 0 ? k : v; }
  __device__ QueryTile& other(int i, int stage) { return i == 0 ? q[stage] : d_out[stage]; }
};

// ---- The producer ----

template <TileShape kShape>
class Producer {
 public:
  __device__ Producer(const Args& args, SharedStorage<kShape>& shared)
      : args_(args), shared_(shared) {}

  __device__ void Run() {
    const uint32_t count = CountTasks(args_.keys, args_.schedule);
    for (uint32_t task_number = 0;; ++task_number) {
      const TaskCursor slot = TaskCursor::At(task_number);
      Task& task = shared_.tasks[slot.stage];
      shared_.task_ring.empty[slot.stage].Wait(slot.parity ^ 1);
      const uint32_t claimed = ClaimTask(args_.schedule, task_number);
      if (claimed >= count) {
        task.steps = Task::kNoneLeft;
        shared_.task_ring.full[slot.stage].Arrive();
        return;
      }
      const QueryTiles visit = DescribeTask<kShape>(
          args_, LocateTask(args_.keys, args_.schedule, claimed, kTileKeys), task);
      shared_.task_ring.full[slot.stage].Arrive();
      if (task.steps > 0) LoadTask(task, visit);
    }
  }

 private:
  using Storage = SharedStorage<kShape>;

  // The heads of a group take turns, so that tasks of one sequence pass the same queries at about
  // the same time, and find them in L2. A group's queries are too many to stay there for a task
  // that comes later, so they go from the last, where all causal tasks can begin.
  __device__ void LoadTask(const Task& task, const QueryTiles& visit) {
    const int group = static_cast<int>(args_.p.group);
#pragma unroll 1
    for (int i = 0; i < visit.tiles(); ++i) {
#pragma unroll 1
      for (int member = 0; member < group; ++member) {
        LoadStep(task, visit, visit.Tile(group > 1 ? visit.tiles() - 1 - i : i),
                 visit.kv_head * group + member);
        if (i == 0 && member == 0) LoadKeys(task, visit);
      }
    }
  }

  // K and V replace the previous task's only after its last product, and are then needed at once.
  __device__ void LoadKeys(const Task& task, const QueryTiles& visit) {
    const Box box = {visit.sequence, visit.first_key_token, task.keys, visit.kv_head};
    PrefetchBox<kShape.channels>(args_.k, box);
    PrefetchBox<kShape.channels>(args_.v, box);
    sm90::Barrier& done = shared_.own_ring.Acquire(keys_, sizeof(shared_.k) + sizeof(shared_.v));
    LoadBox(shared_.k, 0, args_.k, box, done);
    LoadBox(shared_.v, 0, args_.v, box, done);
    keys_.Advance();
  }

  __device__ void LoadStep(const Task& task, const QueryTiles& visit, int tile, int head) {
    constexpr int kStatisticsBytes = sizeof(shared_.statistics[0]);
    const int first = tile * kShape.queries;
    const int slot = head * args_.query_tiles + visit.first_slot + tile;
    const Box box = {visit.sequence, visit.first_query_token + first, task.queries - first, head};
    const auto softmax = args_.p.softcap == 0 ? Step::kSoftmax : Step::kCappedSoftmax;
    shared_.step_ring.empty[step_.stage].Wait(step_.parity ^ 1);
    shared_.steps[step_.stage] = {
        .first_query = first,
        .slot = slot,
        .scoring = head < args_.softmax_heads ? softmax : Step::kSilu,
        .masked = first < visit.unmasked_begin || first + kShape.queries > visit.unmasked_end};
    sm90::Barrier& done = shared_.step_ring.full[step_.stage];
    done.ArriveExpecting(2 * sizeof(typename Storage::QueryTile) + kStatisticsBytes);
    LoadBox(shared_.q[step_.stage], 0, args_.q, box, done);
    LoadBox(shared_.d_out[step_.stage], 0, args_.d_out, box, done);
    sm90::BulkLoad(sm90::SharedAddress(shared_.statistics[step_.stage]),
                   args_.statistics + int64_t{slot} * kShape.statistics(), kStatisticsBytes, done);
    step_.Advance();
  }

  const Args& args_;
  Storage& shared_;
  sm90::RingCursor<1> keys_;
  sm90::RingCursor<kShape.stages> step_;
};

// ---- The consumer warpgroups ----
//
// All five products are computed transposed, so that P and dS feed dV and dK straight from
// registers. dQ needs the dS of both warpgroups, which passes through shared memory, so it runs a
// step late.
//
// The warpgroups take turns at issuing their products (ping-pong scheduling), twice in a step. That
// keeps the tensor cores busy with one while the other computes or stores. It also guards the tiles
// of dS: at its second turn a warpgroup knows that the other has finished the step before.

template <typename T, TileShape kShape, bool kSweeps>
class Consumer {
 public:
  using Storage = SharedStorage<kShape, kSweeps>;
  using Work = Storage::Work;

  __device__ Consumer(const Args& args, Storage& shared)
      : args_(args), shared_(shared), warp_(sm90::WarpIndex() - kWarpgroupWarps) {}

  __device__ void Run() {
    if (group() == 1) PingPongArrive();
    for (TaskCursor slot;; slot.Advance()) {
      shared_.task_ring.WaitFull(slot);
      const Work& task = shared_.tasks[slot.stage];
      const int steps = WarpUniform(task.steps);
      if (steps == Work::kNoneLeft) break;
      if (steps > 0) RunSteps(task, steps);
      if (!kSweeps || WarpUniform(task.stored) > 0) StoreKeyGradients(task);
      __syncwarp();
      ReleaseAsWarp(shared_.task_ring, slot);
    }
    if (sm90::ElectOne()) sm90::WaitStoresDone();
  }

 private:
  using KeyTile = Storage::KeyTile;
  using QueryTile = Storage::QueryTile;
  using ScoreTile = Storage::ScoreTile;
  static constexpr int kWarpgroupWarps = kConsumerWarps / kWarpgroups;
  static constexpr int kQuerySteps = kShape.queries / kMmaK;
  using Scores = float[kShape.queries / 2];
  using PackedScores = uint32_t[kQuerySteps][4];
  using Columns = ColumnValues<kShape.queries>;
  using KeyAccumulator = float[kShape.channels / 2];
  using QueryPart = float[kShape.part_queries() / 2];

  __device__ int group() const { return warp_ / kWarpgroupWarps; }

  __device__ void RunSteps(const Work& task, int steps) {
    bool continues = false;
    if constexpr (kSweeps) continues = WarpUniform(task.continues) != 0;
    shared_.own_ring.WaitFull(keys_);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) RunStep(task, step > 0, continues || step > 0);
    LastQueryGradient();
    keys_.Advance();
  }

  // In a task's first step, dq multiplies whatever the tile holds and is dropped: ptxas may
  // serialise products that stand in a branch.
  __device__ void RunStep(const Work& task, bool has_previous, bool accumulate) {
    const int stage = step_.stage;
    // Declared at their first use instead, these make ptxas serialise the products.
    QueryPart dq;
    Scores scores;
    Scores dp;
    PackedScores probs;
    PackedScores ds;

    shared_.step_ring.WaitFull(step_);
    // These are read before the products, which starve other reads of shared memory.
    const Step step = shared_.steps[stage];
    const float* statistics = shared_.statistics[stage];
    const bool shifted = IsShifted(statistics + kShape.row_max_at());
    Columns minus_lse(statistics + kShape.minus_lse_at());
    const int scoring = kSweeps ? Step::kSoftmax : WarpUniform(step.scoring);
    const bool masks = WarpUniform(step.masked) != 0 || scoring == Step::kCappedSoftmax || shifted;
    const int previous_slot = slot_;
    slot_ = WarpUniform(step.slot);

    PingPongWait();
    IssueScores<T>(scores, shared_.k, group(), shared_.q[stage]);
    IssueScores<T>(dp, shared_.v, group(), shared_.d_out[stage]);
    PingPongArrive();

    WaitFor<1>(scores);
    const float* row_max = statistics + kShape.row_max_at();
    if constexpr (kSweeps) {
      if (masks) {
        AdjustScores<T, true>(scores, args_, task, shared_.steps[stage], group(), shifted,
                              [&] { return Columns(row_max); });
        // Read again, so that its registers are free for the mask's loads.
        minus_lse = Columns(statistics + kShape.minus_lse_at());
      }
      ToSweepProbabilities<T>(scores, probs, args_, masks, minus_lse);
    } else {
      if (masks) CapShiftAndMask(scores, args_, task, shared_.steps[stage], row_max);
      ToProbabilities<T>(scores, probs, args_, scoring, minus_lse);
    }
    WaitFor<0>(dp);
    ScoreGradients<T>(ds, scores, dp, scoring, Columns(statistics + kShape.minus_delta_at()));
    KeepFragments(ds);

    // The stores run beside dv, which leaves half of shared memory's bandwidth free.
    PingPongWait();
    IssueQueryGradient(dq);
    IssueGradient<T>(accum_dv_, probs, shared_.d_out[stage], accumulate);
    ShareScoreGradients(ds);
    WaitFor<1>(dq);
    StageQueryGradient(dq);
    IssueGradient<T>(accum_dk_, ds, shared_.q[stage], accumulate);
    PingPongArrive();

    PublishStores();
    if (has_previous) AddToDqAccum(previous_slot);
    WaitFor<0>(accum_dk_);
    sm90::KeepInRegisters(accum_dv_);
    ReleaseAsWarp(shared_.step_ring, step_);
    step_.Advance();
  }

  // The dq of the task's last step.
  __device__ void LastQueryGradient() {
    QueryPart dq;
    PingPongWait();
    PingPongArrive();
    PingPongWait();
    IssueQueryGradient(dq);
    PingPongArrive();
    WaitFor<0>(dq);
    ReleaseAsWarp(shared_.own_ring, keys_);
    StageQueryGradient(dq);
    PublishStores();
    AddToDqAccum(slot_);
  }

  __device__ void PingPongWait() const { sm90::NamedSync(1 + group(), 2 * sm90::kWarpgroupSize); }
  __device__ void PingPongArrive() const {
    sm90::NamedArrive(2 - group(), 2 * sm90::kWarpgroupSize);
  }

  // The row of eight keys that this lane addresses. The shuffle makes it one value, since its parts
  // would each take a register throughout.
  __device__ uint32_t OffsetInScoreTile() const {
    const int lane = sm90::LaneIndex();
    const uint32_t offset =
        group() * ScoreTile::kChunkBytes +
        sm90::SwizzledOffset(lane / 16 * 8 + lane % 8, warp_ % kWarpgroupWarps * 2 + lane / 8 % 2);
    return __shfl_sync(~0U, offset, lane);
  }

  // dS is transposed on the way, so that a row of the tile is a query.
  __device__ void ShareScoreGradients(const PackedScores& ds) {
    const uint32_t address = shared_.ds[ds_tile_].address() + ds_offset_;
#pragma unroll
    for (int step = 0; step < kQuerySteps; ++step) {
      sm90::StoreMatrices<true>(address + step * kMmaK * sm90::kRowBytes, ds[step]);
    }
    ds_tile_ ^= 1;
  }

  // The warpgroup's part of kᵀ·ds, with the latest ds.
  __device__ void IssueQueryGradient(QueryPart& dq) const {
    const int chunk = kShape.PartChannel(group()) / kChunkColumns;
    const sm90::MNMajor rows(Opaque(shared_.k.address() + chunk * KeyTile::kChunkBytes));
    const sm90::KMajor columns(shared_.ds[ds_tile_ ^ 1].address() +
                               kShape.PartQuery(group()) * sm90::kRowBytes);
    sm90::MmaFence();
#pragma unroll
    for (int step = 0; step < kTileKeys / kMmaK; ++step) {
      sm90::Mma<T>(dq, rows.KStep(step), ScoreTile::KStep(columns, step), step > 0);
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

  // Makes the warp's stores visible to the tensor cores and to TMA.
  __device__ static void PublishStores() {
    sm90::FenceSharedForAsync();
    __syncwarp();
  }

  // Each warp sends its own share, so that it waits for no other.
  __device__ void AddToDqAccum(int slot) const {
    constexpr int kWarpFloats = kShape.dq_floats() / kConsumerWarps;
    if (!sm90::ElectOne()) return;
    sm90::BulkAdd(args_.dq_accum + int64_t{slot} * kShape.dq_floats() + warp_ * kWarpFloats,
                  sm90::SharedAddress(shared_.dq[warp_]), kWarpFloats * sizeof(float));
    sm90::CommitStores();
  }

  // Keys that no step reached get zeros, whatever the accumulators hold.
  __device__ void StoreKeyGradients(const Work& task) const {
    const Params& p = args_.p;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = ThreadRow(r);
      const float gain = task.Gain(args_, row);
      const bool stored = row < task.stored;
      StoreRow(accum_dv_, r, gain,
               static_cast<T*>(args_.dv) + task.dv_offset + row * p.v_strides.token,
               stored ? p.value_dim : 0);
      StoreRow(accum_dk_, r, gain * p.scale,
               static_cast<T*>(args_.dk) + task.dk_offset + row * p.k_strides.token,
               stored ? p.head_dim : 0);
    }
  }

  const Args& args_;
  Storage& shared_;
  const int warp_;  // Among the consumers'.
  const uint32_t ds_offset_ = OffsetInScoreTile();
  sm90::RingCursor<1> keys_;
  sm90::RingCursor<kShape.stages> step_;
  uint32_t ds_tile_ = 0;  // The tile of ds to write next.
  int slot_ = 0;          // Of the latest step.
  KeyAccumulator accum_dk_ = {};
  KeyAccumulator accum_dv_ = {};
};

// ---- The kernel ----

template <typename T, bool kSweeps, int... kFields>
__global__ void __launch_bounds__(kThreads, 1) Backward(const __grid_constant__ Args args) {
  constexpr TileShape kShape = {kFields...};
  constexpr int kProducerRegisters = kSweeps ? 40 : 24;
  constexpr int kConsumerRegisters = kSweeps ? 232 : 240;
  using Storage = SharedStorage<kShape, kSweeps>;
  auto& shared = sm90::DynamicShared<Storage>();
  BeginBlock<kSweeps>(args, shared);
  sm90::PdlLaunchDependents();
  if (sm90::WarpgroupIndex() == 0) {
    sm90::ShrinkRegisters<kProducerRegisters>();
    // The consumers need not wait: they touch global memory only once they have been given a task.
    sm90::PdlWait();
    if constexpr (kSweeps) {
      SweepProducer<kShape, true, 2, Storage>(args, shared).Run();
    } else {
      if (sm90::WarpIndex() == 0 && sm90::ElectOne()) Producer<kShape>(args, shared).Run();
    }
  } else {
    sm90::GrowRegisters<kConsumerRegisters>();
    Consumer<T, kShape, kSweeps>(args, WithUniformAddress(shared)).Run();
  }
}

template <typename T, bool kSweeps, int... kFields>
KernelConfig ConfigOf() {
  constexpr TileShape kShape = {kFields...};
  constexpr int kSharedBytes = sizeof(SharedStorage<kShape, kSweeps>);
  static_assert(kSharedBytes <= sm90::kMaxSharedBytes);
  return {kShape, Backward<T, kSweeps, kFields...>, kSharedBytes, kSweeps};
}

template <typename T>
std::span<const KernelConfig> AllConfigs() {
  // The numbers are the fields of TileShape.
  static const std::array configs = {
      ConfigOf<T, false, 64, 96, 4>(), ConfigOf<T, true, 64, 96, 4>(),
      ConfigOf<T, false, 128, 64, 3>(), ConfigOf<T, true, 128, 64, 3>()};
  return configs;
}

}  // namespace

std::span<const KernelConfig> Configs(DType dtype) {
  return dtype == DType::kF16 ? AllConfigs<gpu::Half>() : AllConfigs<gpu::BFloat16>();
}

}  // namespace kernelserve::attention::fmha::backward
