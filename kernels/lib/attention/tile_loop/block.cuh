// The GPU's main loop: one block runs one task of a pass, in f32, on any GPU.
#pragma once

#include "kernels/lib/attention/tile_loop/mask_tasks.h"
#include "kernels/lib/attention/tile_loop/scores.h"
#include "kernels/lib/gpu/pack.cuh"
#include "kernels/lib/simt/tile_loaders.cuh"

namespace kernelserve::attention::tile_loop {

// The threads form a square, and each holds a 4 by 4 part of every kTile by kTile matrix.
inline constexpr int kTile = 64;
inline constexpr int kThreadTile = 4;
inline constexpr int kSide = kTile / kThreadTile;
inline constexpr int kThreads = kSide * kSide;
// Vectors pass through shared memory in slices of this many channels: one pack for each thread.
inline constexpr int kSlice = kThreads * gpu::kPack / kTile;
static_assert(kSlice == mxfp8::kBlock);
// A block sums this many tiles of result channels.
inline constexpr int kAccumTiles = 2;
inline constexpr int kPartChannels = kAccumTiles * kTile;

using ThreadTile = float[kThreadTile][kThreadTile];
using Quad = gpu::Vector<float, kThreadTile>;

// An operand of a product, with the summed axis first. The padding spreads a column over banks.
inline constexpr int kSharedStride = kTile + kThreadTile;
using SharedRow = float[kSharedStride];

__device__ inline int ThreadRow() { return static_cast<int>(threadIdx.x) / kSide * kThreadTile; }
__device__ inline int ThreadColumn() { return static_cast<int>(threadIdx.x) % kSide * kThreadTile; }

// sum += this thread's part of aᵀ·b. Adding each slice's product whole keeps long sums
// accurate.
template <int kDepth>
__device__ void AddProduct(const SharedRow* a, const SharedRow* b, ThreadTile& sum) {
  ThreadTile product = {};
#pragma unroll 8
  for (int depth = 0; depth < kDepth; ++depth) {
    const Quad left = *reinterpret_cast<const Quad*>(&a[depth][ThreadRow()]);
    const Quad right = *reinterpret_cast<const Quad*>(&b[depth][ThreadColumn()]);
#pragma unroll
    for (int i = 0; i < kThreadTile * kThreadTile; ++i) {
      product[i / kThreadTile][i % kThreadTile] +=
          left.values[i / kThreadTile] * right.values[i % kThreadTile];
    }
  }
#pragma unroll
  for (int i = 0; i < kThreadTile * kThreadTile; ++i) {
    sum[i / kThreadTile][i % kThreadTile] += product[i / kThreadTile][i % kThreadTile];
  }
}

struct alignas(Quad) SharedStorage {
  // In turn: a slice of each side, one above the other; the tile's dp; the vectors to be summed.
  SharedRow staged[kTile];
  SharedRow terms[kTile];  // [other token][own token]
  Token own[kTile];
  Token other[kTile];
};
static_assert(sizeof(SharedStorage) <= 48 << 10);

// What every pass does with a pair of tiles.
template <typename TaskType>
class ScoreBlock {
 protected:
  __device__ ScoreBlock(const VariantParams& p, Pass pass, const TaskType& task,
                        SharedStorage& shared)
      : p_(p), pass_(pass), task_(task), shared_(shared) {}

  // Leaves each pair's ScoreTerm in `terms`.
  __device__ void ComputeTerms(const Visibility& seen, Range rows, Range keys) {
    Locate(seen, rows, keys);
    MultiplySides();
    ApplyScoreTerms(seen);
  }

  __device__ static int Thread() { return static_cast<int>(threadIdx.x); }
  __device__ bool HasRows() const { return ThreadRow() < task_.tokens(); }

  // Channels from `first` on of the vector at `offset`, with zeros for what does not exist.
  __device__ gpu::PackBits Fetch(const void* tensor, int64_t offset, int first, int dim) const {
    const int count = offset == kAbsent ? 0 : gpu::PackCount(dim - first);
    return gpu::FetchPack(tensor, p_.base.dtype, offset + first, count);
  }

  // Each column of a shared tile holds two blocks.
  __device__ void RoundTile(SharedRow* tile) const {
    if (!p_.mxfp8) return;
    if (Thread() < 2 * kTile) {
      RoundToMxfp8(&tile[Thread() / kTile * kSlice][Thread() % kTile], kSlice, kSharedStride);
    }
    __syncthreads();
  }

  __device__ void Locate(const Visibility& seen, Range rows, Range keys) {
    __syncthreads();
    const int i = Thread() % kTile;
    if (Thread() < kTile) {
      (task_.owns_keys() ? shared_.other : shared_.own)[i] = task_.QueryToken(seen, rows, i);
    } else if (Thread() < 2 * kTile) {
      (task_.owns_keys() ? shared_.own : shared_.other)[i] = task_.KeyToken(seen, keys, i);
    }
    __syncthreads();
  }

  // Leaves q·k in `terms`, and d_out·v in `staged` if the pass needs it.
  __device__ void MultiplySides() {
    const Side own = SideOf(p_, task_.owns_keys());
    const Side other = SideOf(p_, !task_.owns_keys());
    const int token = Thread() % kTile;
    const int channel = Thread() / kTile * gpu::kPack;
#pragma unroll 1
    for (int turn = 0; turn < (NeedsDp(p_, pass_) ? 2 : 1); ++turn) {
      const bool for_dp = turn == 1;
      const int dim = for_dp ? p_.base.value_dim : p_.base.head_dim;
      const int64_t own_at = for_dp ? shared_.own[token].ov : shared_.own[token].qk;
      const int64_t other_at = for_dp ? shared_.other[token].ov : shared_.other[token].qk;
      ThreadTile sum = {};
      for (int first = channel; first - channel < dim; first += kSlice) {
        const gpu::PackBits left = Fetch(for_dp ? own.ov : own.qk, own_at, first, dim);
        const gpu::PackBits right = Fetch(for_dp ? other.ov : other.qk, other_at, first, dim);
        const gpu::Pack a = gpu::DecodePack(left, p_.base.dtype);
        const gpu::Pack b = gpu::DecodePack(right, p_.base.dtype);
#pragma unroll
        for (int i = 0; i < gpu::kPack; ++i) {
          shared_.staged[channel + i][token] = a.values[i];
          shared_.staged[kSlice + channel + i][token] = b.values[i];
        }
        __syncthreads();
        RoundTile(shared_.staged);
        if (HasRows()) AddProduct<kSlice>(shared_.staged, shared_.staged + kSlice, sum);
        __syncthreads();
      }
      SharedRow* out = for_dp ? shared_.staged : shared_.terms;
#pragma unroll
      for (int j = 0; j < kThreadTile; ++j) {
        *reinterpret_cast<Quad*>(&out[ThreadColumn() + j][ThreadRow()]) = {
            {sum[0][j], sum[1][j], sum[2][j], sum[3][j]}};
      }
    }
    __syncthreads();
  }

  // Turns the products into the pass's terms. Going through shared memory makes this a loop, and
  // not sixteen copies of every option.
  __device__ void ApplyScoreTerms(const Visibility& seen) {
    const int i = Thread() % kTile;
    const bool needs_dp = NeedsDp(p_, pass_);
#pragma unroll 1
    for (int j = Thread() / kTile; j < kTile; j += kThreads / kTile) {
      const Token& query = task_.owns_keys() ? shared_.other[j] : shared_.own[i];
      const Token& key = task_.owns_keys() ? shared_.own[i] : shared_.other[j];
      float& term = shared_.terms[j][i];
      term = ScoreTerm<gpu::DeviceElements>(p_, pass_, seen, query, key, term,
                                            needs_dp ? shared_.staged[j][i] : 0);
    }
    __syncthreads();
  }

  const VariantParams& p_;
  Pass pass_;
  TaskType task_;
  SharedStorage& shared_;
};

class Block : ScoreBlock<Task> {
 public:
  __device__ Block(const VariantParams& p, const Tasks& tasks, SharedStorage& shared)
      : ScoreBlock(p, tasks.pass, Task(p, tasks, blockIdx.x), shared), tasks_(tasks) {}

  __device__ void Run(void* result) {
    const bool writes = task_.Writes(Thread());
    if (__syncthreads_or(writes) == 0) return;
    task_.ForEachTile([&](const Visibility& seen, Range rows, Range keys) {
      ComputeTerms(seen, rows, keys);
      if (pass_ != Pass::kStatistics) {
        AddVectors();
      } else if (Thread() < kTile) {
        const float* dp = p_.backward ? &shared_.staged[0][Thread()] : nullptr;
        softmax_.Add(&shared_.terms[0][Thread()], dp, kTile, kSharedStride);
      }
    });
    if (pass_ != Pass::kStatistics) {
      Store(result);
    } else if (writes) {
      softmax_.Store(p_, task_.ResultOffset(Thread()));
    }
  }

 private:
  // Adds the other side's vectors, each times its term.
  __device__ void AddVectors() {
    const bool values = SumsValues(pass_);
    const Side other = SideOf(p_, !task_.owns_keys());
    constexpr int kPacks = kTile / gpu::kPack;
    RoundTile(shared_.terms);
#pragma unroll
    for (int tile = 0; tile < kAccumTiles; ++tile) {
      const int first = task_.first_channel() + tile * kTile;
      if (first >= tasks_.channels) break;
      if (tile > 0) __syncthreads();
      const int channel = Thread() % kPacks * gpu::kPack;
#pragma unroll 1
      for (int j = Thread() / kPacks; j < kTile; j += kThreads / kPacks) {
        const int64_t at = values ? shared_.other[j].ov : shared_.other[j].qk;
        const gpu::Pack pack = gpu::DecodePack(
            Fetch(values ? other.ov : other.qk, at, first + channel, tasks_.channels),
            p_.base.dtype);
#pragma unroll
        for (int i = 0; i < gpu::kPack; ++i) shared_.staged[j][channel + i] = pack.values[i];
      }
      __syncthreads();
      RoundTile(shared_.staged);
      if (HasRows()) AddProduct<kTile>(shared_.terms, shared_.staged, accum_[tile]);
    }
  }

  __device__ void Store(void* result) const {
#pragma unroll
    for (int i = 0; i < kThreadTile; ++i) {
      if (ThreadRow() + i >= task_.tokens()) break;
      const int64_t offset = task_.ResultOffset(ThreadRow() + i);
#pragma unroll
      for (int tile = 0; tile < kAccumTiles; ++tile) {
        const int channel = task_.first_channel() + tile * kTile + ThreadColumn();
        const float (&sum)[kThreadTile] = accum_[tile][i];
        gpu::StoreQuad(result, p_.base.dtype, offset + channel, tasks_.channels - channel,
                       {{sum[0], sum[1], sum[2], sum[3]}});
      }
    }
  }

  const Tasks& tasks_;
  ThreadTile accum_[kAccumTiles] = {};
  OnlineSoftmax softmax_;  // Of the token with this thread's number.
};

class MaskBlock : ScoreBlock<MaskTask> {
 public:
  __device__ MaskBlock(const VariantParams& p, const MaskTasks& tasks, SharedStorage& shared)
      : ScoreBlock(p, Pass::kMaskGradient, MaskTask(p, tasks, blockIdx.x), shared) {}

  __device__ void Run(void* d_mask) {
    constexpr int kTerms = kTile * kTile / kThreads;
    // These are the terms that this thread wrote, so it needs no barrier to write them again.
    const auto term = [&](int n) -> float& {
      return shared_.terms[Thread() / kTile + n * (kThreads / kTile)][Thread() % kTile];
    };
    float sums[kTerms] = {};
    task_.ForEachTile([&](const Visibility& seen, Range rows, Range keys) {
      ComputeTerms(seen, rows, keys);
#pragma unroll
      for (int n = 0; n < kTerms; ++n) sums[n] += term(n);
    });
#pragma unroll
    for (int n = 0; n < kTerms; ++n) term(n) = sums[n];
    __syncthreads();
    task_.Store<gpu::DeviceElements>(d_mask, {Thread(), kThreads},
                                     [&](int query, int key) { return shared_.terms[key][query]; });
  }
};

}  // namespace kernelserve::attention::tile_loop
