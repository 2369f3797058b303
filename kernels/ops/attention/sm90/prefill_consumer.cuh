// The main loop: a warpgroup takes 64 queries of each task through that task's blocks of keys.
//
// A step starts the scores of one block and the output of the block before it, and sets to work
// on the scores while the second product runs. The block before may be the previous task's last, so
// the pipeline does not drain between tasks. The warpgroups take turns at starting their products,
// which keeps the tensor cores busy with one while the others work on their weights.
#pragma once

#include "kernels/lib/sm90/section_clock.cuh"
#include "kernels/lib/sm90/wgmma.cuh"
#include "kernels/ops/attention/sm90/prefill_masks.cuh"
#include "kernels/ops/attention/sm90/prefill_shared.cuh"

namespace kernelserve::attention::prefill {

// `ScoreFunction` says which keys are seen, and turns scores into weights; see Softmax for its
// interface. One that needs no normalising returns false from Weigh and a constant from Finish.
template <typename T, Shape kShape, typename ScoreFunction>
class Consumer {
 public:
  __device__ Consumer(const Args& args, Shared<kShape>& shared, int group)
      : args_(args), shared_(shared), group_(group), function_(args) {}

  __device__ void Run() {
    if (group_ == kShape.groups - 1) PassTurn();
    for (;; ++round_) {
      shared_.task_ring.WaitFull(TaskCursor::At(round_));
      const int keys = Uniform(TaskOf(round_).keys);
      if (keys == Task::kNoneLeft) break;
      RunTask(keys);
    }
    if (round_ > 0) Drain();
  }

 private:
  using Storage = Shared<kShape>;
  using Cursor = sm90::RingCursor<kShape.stages>;
  using Scores = float[kShape.keys / 2];
  static constexpr int kDepth = 16;  // Of one product instruction.
  static constexpr int kHeadSteps = kShape.head_dim / kDepth;
  static constexpr int kKeySteps = kShape.keys / kDepth;
  static constexpr int kChunkSteps = kChunkColumns / kDepth;

  __device__ const Task& TaskOf(uint32_t round) const {
    return shared_.tasks[TaskCursor::At(round).stage];
  }

  __device__ void RunTask(int keys) {
    const ClearKeys clear = ScoreFunction::PlainKeys(args_, TaskOf(round_), first_row_);
    const int plain_begin = Uniform(clear.begin);
    const int plain_end = Uniform(clear.end);
    TakeQueries();
    clock_.Charge(Section::kLoad);
    int key = 0;
    do {
      EdgeStep(key, keys);
      key += kShape.keys;
      if (key < plain_begin) continue;
      for (; key + kShape.keys <= plain_end; key += kShape.keys) PlainStep(key, keys);
    } while (key < keys);
  }

  // Most steps: the block is not its task's first, and its scores need no adjusting.
  __device__ void PlainStep(int key, int keys) {
    Scores scores;
    ComputeScores(scores, true, !kShape.q_in_registers && key + kShape.keys >= keys);
    float factors[2] = {};
    const bool rescale = function_.Weigh(scores, factors);
    TakeWeights(scores, true);
    accumulate_ = true;
    if (rescale) Rescale(factors);
    clock_.Charge(Section::kSoftmax);
  }

  __device__ void EdgeStep(int key, int keys) {
    const bool first = key == 0;
    const bool behind = !first || round_ > 0;
    Scores scores;
    ComputeScores(scores, behind, kShape.q_in_registers ? first : key + kShape.keys >= keys);
    ScoreFunction::template Adjust<T>(scores, args_, TaskOf(round_), key, first_row_);
    float factors[2] = {};
    if (first && behind) function_.Finish(args_, TaskOf(round_ - 1), factors);
    float rescaling[2] = {};
    const bool rescale = function_.Weigh(scores, rescaling);
    TakeWeights(scores, behind);
    accumulate_ = !first;
    if (first && behind) StoreOutput(factors);
    if (!first && rescale) Rescale(rescaling);
    clock_.Charge(Section::kSoftmax);
  }

  // Also starts the output of the block before, if there is one `behind`.
  __device__ void ComputeScores(Scores& scores, bool behind, bool frees_queries) {
    shared_.k_ring.WaitFull(block_);
    clock_.Charge(Section::kLoad);
    AwaitTurn();
    StartScores(scores);
    clock_.Charge(Section::kMma);
    if (behind) shared_.v_ring.WaitFull(block_before_);
    clock_.Charge(Section::kLoad);
    StartOutput();
    PassTurn();
    sm90::MmaWait<1>();
    sm90::KeepInRegisters(scores);
    ReleaseAsWarp(shared_.k_ring, block_);
    if (frees_queries) ReleaseAsWarp(shared_.q_rings[group_], {});
    clock_.Charge(Section::kMma);
  }

  // Ends a step: once the product is done with the old weights, the new ones replace them.
  __device__ void TakeWeights(Scores& scores, bool behind) {
    sm90::KeepInRegisters(scores);
    // ptxas lifts this wait above most exponentials, and mixes those with the packing. That is
    // faster than making them overlap the product.
    AwaitOutput();
    if (behind) ReleaseAsWarp(shared_.v_ring, block_before_);
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      sm90::PackFragment<T>(weights_[step], scores, step);
      sm90::KeepInRegisters(weights_[step]);
    }
    block_before_ = block_;
    block_.Advance();
  }

  __device__ void Rescale(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < kShape.value_dim / 2; ++i) output_[i] *= factors[RowOf(i)];
  }

  // The output of the last block of all.
  __device__ void Drain() {
    shared_.v_ring.WaitFull(block_before_);
    AwaitTurn();
    StartOutput();
    PassTurn();
    float factors[2];
    function_.Finish(args_, TaskOf(round_ - 1), factors);
    AwaitOutput();
    StoreOutput(factors);
  }

  __device__ void AwaitTurn() const { sm90::NamedSync(1 + group_, 2 * sm90::kWarpgroupSize); }

  __device__ void PassTurn() const {
    const int next = group_ + 1 == kShape.groups ? 0 : group_ + 1;
    sm90::NamedArrive(1 + next, 2 * sm90::kWarpgroupSize);
  }

  __device__ void TakeQueries() {
    shared_.q_rings[group_].WaitFull(sm90::RingCursor<1>::At(round_));
    if constexpr (kShape.q_in_registers) {
      const int lane = sm90::LaneIndex();
      const int row = threadIdx.x % sm90::kWarpgroupSize / sm90::kWarpSize * kWarpRows + lane % 16;
#pragma unroll
      for (int step = 0; step < kHeadSteps; ++step) {
        sm90::LoadMatrices(queries_[step],
                           shared_.q[group_].address() +
                               step / kChunkSteps * Storage::QueryTile::kChunkBytes +
                               sm90::SwizzledOffset(row, step % kChunkSteps * 2 + lane / 16));
      }
    }
  }

  __device__ void StartScores(Scores& scores) {
    // Hidden from the compiler, which would keep each step's descriptor in registers throughout.
    uint32_t query_address[] = {shared_.q[group_].address()};
    sm90::KeepInRegisters(query_address);
    const sm90::KMajor query_tile(query_address[0]);
    const sm90::KMajor key_tile(shared_.k[block_.stage].address());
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

  // The very first step has no block before it. It multiplies whatever the buffer holds, and the
  // result is dropped: that keeps the products out of branches, where ptxas may serialise them.
  __device__ void StartOutput() {
    const sm90::MNMajor values(shared_.v[block_before_.stage].address(),
                               Storage::ValueTile::kChunkBytes);
    sm90::KeepInRegisters(output_);
    sm90::MmaFence();
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      sm90::Mma<T>(output_, weights_[step], values.KStep(step), accumulate_ || step > 0);
    }
    sm90::MmaCommit();
  }

  __device__ void AwaitOutput() {
    clock_.Charge(Section::kSoftmax);
    sm90::MmaWait<0>();
    sm90::KeepInRegisters(output_);
    clock_.Charge(Section::kMma);
  }

  // Ends the previous task. Straight from registers, so that each row can stop at its sequence's
  // end and no shared memory is needed.
  __device__ void StoreOutput(const float (&factors)[2]) {
    clock_.Charge(Section::kSoftmax);
    const Params& p = args_.p;
    const Task& task = TaskOf(round_ - 1);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      T* row = static_cast<T*>(p.out) + task.out_offset + ThreadRow(r) * p.out_strides.token;
      StoreRow(output_, r, factors[r], row,
               ThreadRow(r) < task.rows ? p.value_dim - task.first_column : 0);
    }
    __syncwarp();
    ReleaseAsWarp(shared_.task_ring, TaskCursor::At(round_ - 1));
    clock_.Charge(Section::kEpilogue);
  }

  const Args& args_;
  Storage& shared_;
  const int group_;
  const int first_row_ = group_ * kGroupRows;
  uint32_t round_ = 0;  // Tasks begun before the current one.
  Cursor block_;        // In the rings of K and V.
  Cursor block_before_;
  bool accumulate_ = false;  // Whether output_ holds a part of the task that weights_ is from.
  ScoreFunction function_;
  sm90::SectionClock clock_{args_.counters};
  uint32_t queries_[kShape.q_in_registers ? kHeadSteps : 1][4];
  uint32_t weights_[kKeySteps][4] = {};
  float output_[kShape.value_dim / 2] = {};
};

}  // namespace kernelserve::attention::prefill
