// Brings packed weights to the tensor cores. Every tile needs the same stages in the same order.
// When they all fit in the ring they are loaded once and stay. Otherwise they stream from L2 once
// per round of tiles.
#pragma once

#include "kernels/lib/sm90/tma.cuh"
#include "kernels/lib/sm90/wgmma.cuh"
#include "kernels/ops/trimul/sm90/pair_tile.cuh"

namespace kernelserve::trimul {

struct WeightSource {
  const std::byte* data;
  int stages;  // For one tile.
  int lag;     // Group g joins the stream after g times this many stages.
  int total;   // The stream's length.
  const Tables* tables;
  int table_bytes;  // As much of them as the pass needs.
};

template <int kStages>
struct WeightRing {
  alignas(1024) std::byte stages[kStages][kStageBytes];
  sm90::Ring<kStages> barriers;
  sm90::Barrier tables_loaded;

  // Each warp of each consumer warpgroup releases a stage.
  __device__ void Init(int groups) {
    barriers.Init(4 * groups);
    tables_loaded.Init(1);
  }

  // For one thread of the block.
  __device__ void Feed(const WeightSource& source, void* tables) {
    tables_loaded.ArriveExpecting(source.table_bytes);
    sm90::BulkLoad(sm90::SharedAddress(tables), source.tables, source.table_bytes, tables_loaded);
    sm90::RingCursor<kStages> at;
    for (int left = source.total, stage = 0; left > 0; --left, at.Advance()) {
      sm90::Barrier& full = barriers.Acquire(at, kStageBytes);
      sm90::BulkLoad(sm90::SharedAddress(stages[at.stage]), source.data + stage * kStageBytes,
                     kStageBytes, full);
      stage = stage + 1 == source.stages ? 0 : stage + 1;
    }
  }
};

// A consumer warpgroup's view of the ring.
template <int kStages>
class WeightReader {
 public:
  __device__ WeightReader(WeightRing<kStages>& ring, const WeightSource& source)
      : ring_(ring), source_(source) {}

  // Once this returns, the tables may be read.
  __device__ void Begin(int group) {
    ring_.tables_loaded.Wait(0);
    const int late = min(group * source_.lag, source_.total);
    Skip(late);
    left_ = source_.total - late;
  }

  __device__ void BeginTile() {
    settled_ = resident() && left_ < source_.total;
    if (resident()) at_ = {};
    left_ -= source_.stages;
  }

  __device__ void End() {
    if (!resident()) Skip(left_);
  }

  // acc = A * (the next chunk)^T, where issue(step, weights) starts the product of A's step-th
  // 16 columns.
  template <int kSteps, typename Issue>
  __device__ void Multiply(Accumulator& acc, Issue issue) {
    if (kSteps <= 8 && settled_) {
      const sm90::KMajor weights(sm90::SharedAddress(ring_.stages[at_.stage]));
      at_.stage += kSteps / 4;
      sm90::MmaFence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        issue(step, weights.Offset(step / 4 * kStageBytes).KStep(step % 4));
      sm90::MmaCommit();
      sm90::MmaWait();
      sm90::KeepInRegisters(acc);
      return;
    }
    sm90::RingCursor<kStages> previous;
#pragma unroll
    for (int first = 0; first < kSteps; first += 4) {
      ring_.barriers.WaitFull(at_);
      const sm90::KMajor weights(sm90::SharedAddress(ring_.stages[at_.stage]));
      sm90::MmaFence();
#pragma unroll
      for (int step = 0; step < 4; ++step) issue(first + step, weights.KStep(step));
      sm90::MmaCommit();
      if (first > 0) {
        sm90::MmaWait<1>();
        Release(previous);
      }
      previous = at_;
      at_.Advance();
    }
    sm90::MmaWait();
    sm90::KeepInRegisters(acc);
    Release(previous);
  }

  template <int kSteps>
  __device__ void Multiply(Accumulator& acc, const Fragment (&a)[kSteps]) {
    Multiply<kSteps>(acc, [&](int step, sm90::KMajor weights) {
      sm90::Mma<gpu::Half>(acc, a[step], weights, step > 0);
    });
  }

 private:
  __device__ bool resident() const { return source_.stages <= kStages; }

  // A group without a tile must still let the stream pass.
  __device__ void Skip(int stages) {
    for (; stages > 0; --stages, at_.Advance()) {
      ring_.barriers.WaitFull(at_);
      __syncwarp();
      Release(at_);
    }
  }

  __device__ void Release(sm90::RingCursor<kStages> at) {
    if (!resident() && sm90::LaneIndex() == 0) ring_.barriers.Release(at);
  }

  WeightRing<kStages>& ring_;
  const WeightSource& source_;
  sm90::RingCursor<kStages> at_;
  bool settled_ = false;  // The weights are resident, and an earlier tile has waited for them.
  int left_ = 0;          // Stages of the stream after this tile.
};

}  // namespace kernelserve::trimul
