// The producer warpgroup: one warp schedules tasks and loads their queries, one loads keys and one
// loads values, so that none of them waits behind another's full buffer.
#pragma once

#include "kernels/lib/sm90/tma.cuh"
#include "kernels/ops/attention/sm90/prefill_shared.cuh"

namespace kernelserve::attention::prefill {

// One box of a TokenMap.
struct Box {
  int outer;
  int token;
  int wanted;  // Tokens; zeros follow them. May be negative, or more than the box holds.
  int head;
  int column = 0;
};

// Calls visit(chunk, its coordinates) for the first kChunks of the box.
template <int kChunks, typename Visit>
__device__ inline void ForEachChunk(const TokenMap& tokens, const Box& box, Visit visit) {
  const int real = max(0, min(box.wanted, tokens.box));
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const int at[] = {box.column + chunk * kChunkColumns, TokenMap::kFar - real, box.token + real,
                      TokenMap::kFar, box.outer * tokens.outer_planes + box.head};
    visit(chunk, at);
  }
}

// Fills the rows of `tile` from `row` on.
template <typename Tile>
__device__ inline void LoadBox(Tile& tile, int row, const TokenMap& tokens, const Box& box,
                               sm90::Barrier& done) {
  ForEachChunk<Tile::kChunks>(tokens, box, [&](int chunk, const int (&at)[5]) {
    sm90::TmaLoad(tile.address() + chunk * Tile::kChunkBytes + row * sm90::kRowBytes, tokens.map,
                  at, done);
  });
}

template <Shape kShape>
__device__ inline void LoadQueries(const Args& args, Shared<kShape>& shared, QueryPlace place,
                                   int rows, uint32_t round) {
  using Tile = Shared<kShape>::QueryTile;
  // Queries in shared memory are replaced only after their last use, and are needed at once.
  if (!kShape.q_in_registers && round > 0) {
#pragma unroll 1
    for (int row = 0; row < rows; row += kGroupRows) {
      ForEachChunk<Tile::kChunks>(
          args.q, {place.outer, place.token + row, rows - row, place.head},
          [&](int /*chunk*/, const int (&at)[5]) { sm90::TmaPrefetch(args.q.map, at); });
    }
  }
#pragma unroll 1
  for (int group = 0; group < kShape.groups; ++group) {
    const int row = group * kGroupRows;
    LoadBox(shared.q[group], 0, args.q, {place.outer, place.token + row, rows - row, place.head},
            shared.q_rings[group].Acquire(sm90::RingCursor<1>::At(round), sizeof(Tile)));
  }
}

// For one thread. It claims a task as late as it can, so that work goes to the blocks that are
// really about to be free.
template <Shape kShape, typename ScoreFunction>
__device__ inline void RunScheduler(const Args& args, Shared<kShape>& shared) {
  const uint32_t count = CountTasks(args.p, args.schedule);
  for (uint32_t round = 0;; ++round) {
    const TaskCursor slot = TaskCursor::At(round);
    Task& task = shared.tasks[slot.stage];
    shared.task_ring.empty[slot.stage].Wait(slot.parity ^ 1);
    const uint32_t claimed = ClaimTask(args.schedule, round);
    if (claimed >= count) {
      task.keys = Task::kNoneLeft;
      shared.task_ring.full[slot.stage].Arrive();
      return;
    }
    const QueryPlace place = DescribeTask<kShape, ScoreFunction>(
        args, LocateTask(args.p, args.schedule, claimed, kShape.rows()), task);
    shared.task_ring.full[slot.stage].Arrive();
    LoadQueries(args, shared, place, task.rows, round);
    shared.task_wanted.Wait(round % 2);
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

// For one warp, whose lanes share the boxes of a block: one box, unless the cache is paged.
template <Shape kShape, typename Tile>
__device__ inline void LoadBlock(const Params& p, const TokenMap& tokens, const Task& task, int key,
                                 int column, Tile& tile, sm90::Ring<kShape.stages>& ring,
                                 sm90::RingCursor<kShape.stages> at) {
  int row = sm90::LaneIndex() * tokens.box;
  // Before the wait, which then hides the read of the block table.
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

template <Shape kShape, bool kValues>
__device__ inline void RunLoader(const Args& args, Shared<kShape>& shared) {
  constexpr int kNoticeKeys = 2 * kShape.keys;
  sm90::RingCursor<kShape.stages> at;
  for (TaskCursor slot;; slot.Advance()) {
    shared.task_ring.WaitFull(slot);
    const Task& task = shared.tasks[slot.stage];
    if (task.keys == Task::kNoneLeft) return;
    bool noticed = false;
    for (int key = 0; key == 0 || key < task.keys; key += kShape.keys, at.Advance()) {
      if constexpr (kValues) {
        LoadBlock<kShape>(args.p, args.v, task, key, task.first_column, shared.v[at.stage],
                          shared.v_ring, at);
      } else {
        if (!noticed && key + kNoticeKeys >= task.keys) {
          noticed = true;
          if (sm90::ElectOne()) shared.task_wanted.Arrive();
        }
        LoadBlock<kShape>(args.p, args.k, task, key, 0, shared.k[at.stage], shared.k_ring, at);
      }
    }
    __syncwarp();
    ReleaseAsWarp(shared.task_ring, slot);
  }
}

template <Shape kShape, typename ScoreFunction>
__device__ inline void RunProducer(const Args& args, Shared<kShape>& shared) {
  const int warp = sm90::WarpIndex();
  if (warp == 0) {
    if (sm90::ElectOne()) RunScheduler<kShape, ScoreFunction>(args, shared);
  } else if (warp == 1) {
    RunLoader<kShape, false>(args, shared);
  } else if (warp == 2) {
    RunLoader<kShape, true>(args, shared);
  }
}

}  // namespace kernelserve::attention::prefill
