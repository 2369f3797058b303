// The backward kernel's producer: one thread that claims tasks and issues all their loads.
#pragma once

#include "kernels/ops/attention/sm90/prefill_producer.cuh"
#include "kernels/ops/attention_relatives/sm90/backward_shared.cuh"

namespace kernelserve::relatives::backward {

template <Shape kShape>
class Producer {
 public:
  __device__ Producer(const Args& args, Shared<kShape>& shared) : args_(args), shared_(shared) {}

  __device__ void Run() {
    const uint32_t count = prefill::CountTasks(args_.keys, args_.schedule);
    for (uint32_t round = 0;; ++round) {
      const TaskCursor slot = TaskCursor::At(round);
      Task& task = shared_.tasks[slot.stage];
      shared_.task_ring.empty[slot.stage].Wait(slot.parity ^ 1);
      const uint32_t claimed = prefill::ClaimTask(args_.schedule, round);
      if (claimed >= count) {
        task.steps = Task::kNoneLeft;
        shared_.task_ring.full[slot.stage].Arrive();
        return;
      }
      const Route route = DescribeTask<kShape>(
          args_, prefill::LocateTask(args_.keys, args_.schedule, claimed, kTileKeys), task);
      shared_.task_ring.full[slot.stage].Arrive();
      if (task.steps > 0) LoadTask(task, route);
    }
  }

 private:
  using Storage = Shared<kShape>;

  // The heads of a group take turns, so that tasks of one sequence pass the same queries at about
  // the same time, and find them in L2.
  __device__ void LoadTask(const Task& task, const Route& route) {
    const int group = static_cast<int>(args_.p.group);
#pragma unroll 1
    for (int i = 0; i < route.tiles(); ++i) {
#pragma unroll 1
      for (int member = 0; member < group; ++member) {
        LoadStep(task, route, route.Tile(i), route.kv_head * group + member);
        if (i == 0 && member == 0) LoadKeys(task, route);
      }
    }
  }

  // They replace the previous task's only after its last product, and are then needed at once.
  __device__ void LoadKeys(const Task& task, const Route& route) {
    const prefill::Box box = {route.sequence, route.first_key_token, task.keys, route.kv_head};
    Prefetch(args_.k, box);
    Prefetch(args_.v, box);
    sm90::Barrier& done = shared_.key_ring.Acquire(keys_, sizeof(shared_.k) + sizeof(shared_.v));
    prefill::LoadBox(shared_.k, 0, args_.k, box, done);
    prefill::LoadBox(shared_.v, 0, args_.v, box, done);
    keys_.Advance();
  }

  __device__ static void Prefetch(const prefill::TokenMap& tokens, const prefill::Box& box) {
    prefill::ForEachChunk<Storage::KeyTile::kChunks>(
        tokens, box, [&](int /*chunk*/, const int (&at)[5]) { sm90::TmaPrefetch(tokens.map, at); });
  }

  __device__ void LoadStep(const Task& task, const Route& route, int tile, int head) {
    constexpr int kStatisticsBytes = sizeof(shared_.statistics[0]);
    const int first = tile * kShape.queries;
    const int slot = head * args_.query_tiles + route.first_slot + tile;
    const prefill::Box box = {route.sequence, route.first_query_token + first, task.queries - first,
                              head};
    shared_.step_ring.empty[step_.stage].Wait(step_.parity ^ 1);
    shared_.steps[step_.stage] = {
        .first_query = first,
        .slot = slot,
        .edge = first < route.clear_begin || first + kShape.queries > route.clear_end};
    sm90::Barrier& done = shared_.step_ring.full[step_.stage];
    done.ArriveExpecting(2 * sizeof(typename Storage::QueryTile) + kStatisticsBytes);
    prefill::LoadBox(shared_.q[step_.stage], 0, args_.q, box, done);
    prefill::LoadBox(shared_.d_out[step_.stage], 0, args_.d_out, box, done);
    sm90::BulkLoad(sm90::SharedAddress(shared_.statistics[step_.stage]),
                   args_.statistics + int64_t{slot} * kShape.statistics(), kStatisticsBytes, done);
    step_.Advance();
  }

  const Args& args_;
  Storage& shared_;
  sm90::RingCursor<1> keys_;
  sm90::RingCursor<kShape.stages> step_;
};

}  // namespace kernelserve::relatives::backward
