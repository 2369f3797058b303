// The producer warpgroup of the backward kernels that work in sweeps.
//
//   warp 0   loads the tiles of each sweep, without the steps that the mask hides
//   warp 1   claims tasks, and describes their sweeps
//
// The lanes of both look up 32 steps at a time in the mask's blocks. The mbarrier task_wanted tells
// warp 1 that a sweep's loads are nearly all issued, so that it claims as late as it can.
#pragma once

#include "kernels/lib/sm90/attention/backward_sweep.cuh"
#include "kernels/lib/sm90/attention/token_tile.cuh"

namespace kernelserve::attention::fmha::backward {

// Of Storage's own(i) and other(i, stage), tile 0 holds q or k, and tile 1 d_out or v.
template <TileShape kShape, bool kOwnsKeys, int kOwnTiles, typename Storage>
class SweepProducer {
 public:
  __device__ SweepProducer(const Args& args, Storage& shared) : args_(args), shared_(shared) {}

  __device__ void Run() {
    const int warp = sm90::WarpIndex();
    if (warp == 0) RunLoader();
    if (warp == 1) RunScheduler();
  }

 private:
  static constexpr int kColumns = kShape.queries;

  // What it must remember is in the sweep before, as it has few registers.
  __device__ void RunScheduler() {
    for (uint32_t number = 0;; ++number) {
      const TaskCursor slot = TaskCursor::At(number);
      Sweep& sweep = shared_.tasks[slot.stage];
      shared_.task_ring.empty[slot.stage].Wait(slot.parity ^ 1);
      if (sm90::LaneIndex() == 0) {
        BeginSweep(number, shared_.tasks[TaskCursor::At(number - 1).stage], sweep);
      }
      __syncwarp();
      const int steps = sweep.candidates < 0 ? Sweep::kNoneLeft : CountSteps(sweep);
      if (sm90::LaneIndex() == 0) {
        sweep.steps = steps;
        if (steps > 0) sweep.reached = max(sweep.reached, sweep.rows);
        shared_.task_ring.full[slot.stage].Arrive();
      }
      if (steps == Sweep::kNoneLeft) return;
      shared_.task_wanted.Wait(number % 2);
      __syncwarp();
    }
  }

  // The next reader of the same keys, or else the first of a new task. With neither, it leaves a
  // negative count of candidates.
  __device__ void BeginSweep(uint32_t number, const Sweep& before, Sweep& sweep) const {
    const bool indexed = kOwnsKeys && args_.readers != nullptr;
    if (number > 0 && before.next_reader >= 0) {
      sweep.task = before.task;
      sweep.sequence = before.next_reader;
      sweep.reached = before.reached;
    } else {
      const Params& side = kOwnsKeys ? args_.keys : args_.p;
      const uint32_t claimed = ClaimTask(args_.schedule, number);
      sweep.candidates = -1;
      if (claimed >= CountTasks(side, args_.schedule)) return;
      sweep.task = LocateTask(side, args_.schedule, claimed, kTileKeys);
      sweep.sequence = indexed ? args_.readers[sweep.task.sequence] : sweep.task.sequence;
      sweep.reached = 0;
    }
    sweep.continues = sweep.reached > 0;
    sweep.next_reader =
        indexed && sweep.sequence >= 0 ? args_.readers[args_.p.kv_batch + sweep.sequence] : -1;
    DescribeSweep<kOwnsKeys, kColumns>(args_, sweep);
  }

  // It need not release a sweep: the scheduler reuses that slot only after the next one's
  // task_wanted.
  __device__ void RunLoader() {
    for (TaskCursor slot;; slot.Advance()) {
      shared_.task_ring.WaitFull(slot);
      const Sweep& sweep = shared_.tasks[slot.stage];
      if (sweep.steps == Sweep::kNoneLeft) return;
      if (sweep.steps == 0) WantTask();
      LoadSteps(sweep);
    }
  }

  __device__ void WantTask() {
    if (sm90::ElectOne()) shared_.task_wanted.Arrive();
    __syncwarp();
  }

  struct Place {
    int tile;
    int member;  // Of the group of heads.
  };

  // In the order of backward_kernel.cu's LoadTask.
  __device__ Place PlaceOf(const Sweep& sweep, uint32_t candidate) const {
    const auto group = static_cast<uint32_t>(kOwnsKeys ? args_.p.group : 1);
    if (group > 1) candidate = sweep.candidates - 1 - candidate;
    return {sweep.first_tile + static_cast<int>(candidate / group),
            static_cast<int>(candidate % group)};
  }

  __device__ TileCoverage CoverageOf(const Sweep& sweep, int candidate) const {
    if (candidate >= sweep.candidates) return {};
    if (!args_.p.mask.present) return TileCoverage::Whole();
    const Place place = PlaceOf(sweep, candidate);
    const int first = place.tile * kColumns;
    return TileCoverage::Of<kWarpgroups, kColumns, kOwnsKeys>(
        args_.mask_blocks, args_.mask_blocks.Plane(sweep.sequence, sweep.head + place.member),
        {sweep.first_row, sweep.rows}, {first, sweep.columns - first});
  }

  __device__ int CountSteps(const Sweep& sweep) const {
    if (!args_.p.mask.present) return sweep.candidates;
    int steps = 0;
#pragma unroll 1
    for (int base = 0; base < sweep.candidates; base += sm90::kWarpSize) {
      steps += __popc(__ballot_sync(~0U, CoverageOf(sweep, base + sm90::LaneIndex()).ShowsAny()));
    }
    return steps;
  }

  __device__ void LoadSteps(const Sweep& sweep) {
    int loaded = 0;
#pragma unroll 1
    for (int base = 0; loaded < sweep.steps; base += sm90::kWarpSize) {
      const TileCoverage own = CoverageOf(sweep, base + sm90::LaneIndex());
#pragma unroll 1
      for (uint32_t shown = __ballot_sync(~0U, own.ShowsAny()); shown != 0; shown &= shown - 1) {
        const int lane = __ffs(static_cast<int>(shown)) - 1;
        if (++loaded == sweep.steps) WantTask();
        LoadStep(sweep, PlaceOf(sweep, base + lane), {__shfl_sync(~0U, own.bits, lane)});
        if (loaded == 1) LoadOwn(sweep);
      }
    }
  }

  // These replace the previous sweep's only after its last product, and are then needed at once.
  __device__ void LoadOwn(const Sweep& sweep) {
    if (sm90::ElectOne()) {
      const Box box = {sweep.task.sequence, sweep.own_token, sweep.rows, sweep.task.head_slice};
#pragma unroll
      for (int i = 0; i < kOwnTiles; ++i) {
        PrefetchBox<kShape.channels>(MapOf(kOwnsKeys, i), box);
      }
      sm90::Barrier& done = shared_.own_ring.Acquire(own_, kOwnTiles * sizeof(shared_.own(0)));
#pragma unroll
      for (int i = 0; i < kOwnTiles; ++i) {
        LoadBox(shared_.own(i), 0, MapOf(kOwnsKeys, i), box, done);
      }
    }
    __syncwarp();
    own_.Advance();
  }

  __device__ const TokenMap& MapOf(bool keys, int tile) const {
    if (keys) return tile == 0 ? args_.k : args_.v;
    return tile == 0 ? args_.q : args_.d_out;
  }

  __device__ void LoadStep(const Sweep& sweep, Place place, TileCoverage coverage) {
    constexpr int kStatisticsBytes = kOwnsKeys ? kShape.statistics() * sizeof(float) : 0;
    const int stage = step_.stage;
    const int first = place.tile * kColumns;
    const int64_t mask_offset = args_.p.mask.Row(sweep.sequence, sweep.head + place.member,
                                                 kOwnsKeys ? first : sweep.first_row) +
                                args_.p.mask.key_stride * (kOwnsKeys ? sweep.first_row : first);
    if (coverage.ChangesAny()) PrefetchMask(sweep, mask_offset, first);
    if (sm90::ElectOne()) {
      const int slot = sweep.first_slot + place.member * args_.query_tiles + place.tile;
      // Unused rows of keys would add to dq. Those of queries are only left out of the result.
      const bool edge = first < sweep.low + sweep.rows - 1 ||
                        first + kColumns > min(sweep.high, sweep.columns) ||
                        (kOwnsKeys && sweep.rows < kTileKeys);
      shared_.step_ring.empty[stage].Wait(step_.parity ^ 1);
      shared_.steps[stage] = {{.first_query = first,
                               .slot = slot,
                               .scoring = Step::kSoftmax,
                               .masked = edge || coverage.ChangesAny() || args_.p.softcap != 0},
                              mask_offset,
                              coverage,
                              edge};
      sm90::Barrier& done = shared_.step_ring.full[stage];
      done.ArriveExpecting(2 * sizeof(shared_.other(0, 0)) + kStatisticsBytes);
      const Box box = {sweep.other_outer, sweep.other_token + first, sweep.columns - first,
                       sweep.other_head + place.member};
#pragma unroll
      for (int i = 0; i < 2; ++i)
        LoadBox(shared_.other(i, stage), 0, MapOf(!kOwnsKeys, i), box, done);
      if constexpr (kOwnsKeys) {
        sm90::BulkLoad(sm90::SharedAddress(shared_.statistics[stage]),
                       args_.statistics + int64_t{slot} * kShape.statistics(), kStatisticsBytes,
                       done);
      }
    }
    __syncwarp();
    step_.Advance();
  }

  // Masks are larger than L2, and the consumers wait for each batch of their loads.
  __device__ void PrefetchMask(const Sweep& sweep, int64_t offset, int first) const {
    constexpr int kLineBytes = 128;
    const Mask& mask = args_.p.mask;
    if (mask.query_stride == 0 || mask.key_stride == 0) return;
    const int columns = min(sweep.columns - first, kColumns);
    const int bytes = (kOwnsKeys ? sweep.rows : columns) * args_.mask_element_bytes;
#pragma unroll 1
    for (int query = sm90::LaneIndex(); query < (kOwnsKeys ? columns : sweep.rows);
         query += sm90::kWarpSize) {
      const char* row = static_cast<const char*>(mask.data) +
                        (offset + query * mask.query_stride) * args_.mask_element_bytes;
#pragma unroll 1
      for (int at = 0; at < bytes; at += kLineBytes) sm90::PrefetchLine(row + at);
    }
    __syncwarp();
  }

  const Args& args_;
  Storage& shared_;
  sm90::RingCursor<1> own_;
  sm90::RingCursor<kShape.stages> step_;
};

}  // namespace kernelserve::attention::fmha::backward
