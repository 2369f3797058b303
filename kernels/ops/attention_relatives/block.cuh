// The GPU's main loop: one block runs one task of a sweep, in f32, on any GPU.
#pragma once

#include "kernels/lib/gpu/pack.cuh"
#include "kernels/lib/simt/tile_loaders.cuh"
#include "kernels/ops/attention_relatives/pair.h"

namespace kernelserve::relatives {

// The threads form a square, and each holds a patch of every kTile by kTile matrix.
inline constexpr int kTile = 64;
inline constexpr int kPatch = 4;
inline constexpr int kThreads = (kTile / kPatch) * (kTile / kPatch);
// Vectors pass through shared memory in slices of this many channels: one pack for each thread.
inline constexpr int kSlice = kThreads * gpu::kPack / kTile;
static_assert(kSlice == mxfp8::kBlock);
// A block sums this many tiles of result channels.
inline constexpr int kSumTiles = 2;
inline constexpr int kPartChannels = kSumTiles * kTile;

using Patch = float[kPatch][kPatch];
using Quad = gpu::Vector<float, kPatch>;

// A factor of a product, with the summed axis first. The padding spreads a column over banks.
inline constexpr int kPanelStride = kTile + kPatch;
using PanelRow = float[kPanelStride];

struct alignas(Quad) Shared {
  // In turn: a slice of each side, one above the other; the tile's dp; the vectors to be summed.
  PanelRow staged[kTile];
  PanelRow terms[kTile];  // [other line][own line]
  Line own[kTile];
  Line other[kTile];
};
static_assert(sizeof(Shared) <= 48 << 10);

class Block {
 public:
  __device__ Block(const Params& p, const Tasks& tasks, Shared& shared)
      : p_(p), tasks_(tasks), task_(p, tasks, blockIdx.x), shared_(shared) {}

  __device__ void Run(void* result) {
    const bool writes = task_.Writes(Thread());
    if (__syncthreads_or(writes) == 0) return;
    task_.ForEachTile([&](const Visibility& seen, Range rows, Range keys) {
      Locate(seen, rows, keys);
      MultiplySides();
      Weigh(seen);
      if (tasks_.sweep != Sweep::kStatistics) {
        AddVectors();
      } else if (Thread() < kTile) {
        const float* paired = p_.backward ? &shared_.staged[0][Thread()] : nullptr;
        softmax_.Add(&shared_.terms[0][Thread()], paired, kTile, kPanelStride);
      }
    });
    if (tasks_.sweep != Sweep::kStatistics) {
      Store(result);
    } else if (writes) {
      softmax_.Store(p_, task_.ResultOffset(Thread()));
    }
  }

 private:
  __device__ static int Thread() { return static_cast<int>(threadIdx.x); }
  __device__ static int PatchRow() { return Thread() / (kTile / kPatch) * kPatch; }
  __device__ static int PatchColumn() { return Thread() % (kTile / kPatch) * kPatch; }

  // Adds this thread's patch of aᵀ·b. Adding each panel's product whole keeps long sums accurate.
  __device__ void Accumulate(const PanelRow* a, const PanelRow* b, int depth, Patch& sum) const {
    if (PatchRow() >= task_.lines()) return;
    Patch product = {};
#pragma unroll 8
    for (int l = 0; l < depth; ++l) {
      const Quad down = *reinterpret_cast<const Quad*>(&a[l][PatchRow()]);
      const Quad across = *reinterpret_cast<const Quad*>(&b[l][PatchColumn()]);
#pragma unroll
      for (int i = 0; i < kPatch; ++i) {
#pragma unroll
        for (int j = 0; j < kPatch; ++j) product[i][j] += down.values[i] * across.values[j];
      }
    }
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
#pragma unroll
      for (int j = 0; j < kPatch; ++j) sum[i][j] += product[i][j];
    }
  }

  // Channels from `first` on of the vector at `offset`, with zeros for what does not exist.
  __device__ gpu::PackBits Fetch(const void* tensor, int64_t offset, int first, int dim) const {
    const int count = offset == kAbsent ? 0 : gpu::PackCount(dim - first);
    return gpu::FetchPack(tensor, p_.base.dtype, offset + first, count);
  }

  // Each column of a panel holds two blocks.
  __device__ void RoundPanel(PanelRow* panel) const {
    if (!p_.mxfp8) return;
    if (Thread() < 2 * kTile) {
      RoundToMxfp8(&panel[Thread() / kTile * kSlice][Thread() % kTile], kSlice, kPanelStride);
    }
    __syncthreads();
  }

  __device__ void Locate(const Visibility& seen, Range rows, Range keys) {
    __syncthreads();
    const int i = Thread() % kTile;
    if (Thread() < kTile) {
      (task_.owns_keys() ? shared_.other : shared_.own)[i] = task_.QueryLine(seen, rows, i);
    } else if (Thread() < 2 * kTile) {
      (task_.owns_keys() ? shared_.own : shared_.other)[i] = task_.KeyLine(seen, keys, i);
    }
    __syncthreads();
  }

  // Leaves q·k in `terms`, and d_out·v in `staged` if the sweep needs it.
  __device__ void MultiplySides() {
    const Side own = SideOf(p_, task_.owns_keys());
    const Side other = SideOf(p_, !task_.owns_keys());
    const int line = Thread() % kTile;
    const int channel = Thread() / kTile * gpu::kPack;
#pragma unroll 1
    for (int turn = 0; turn < (NeedsPairedProduct(p_, tasks_.sweep) ? 2 : 1); ++turn) {
      const bool paired = turn == 1;
      const int dim = paired ? p_.base.value_dim : p_.base.head_dim;
      const int64_t own_at = paired ? shared_.own[line].paired : shared_.own[line].scored;
      const int64_t other_at = paired ? shared_.other[line].paired : shared_.other[line].scored;
      Patch sum = {};
      for (int first = channel; first - channel < dim; first += kSlice) {
        const gpu::PackBits left = Fetch(paired ? own.paired : own.scored, own_at, first, dim);
        const gpu::PackBits right =
            Fetch(paired ? other.paired : other.scored, other_at, first, dim);
        const gpu::Pack a = gpu::DecodePack(left, p_.base.dtype);
        const gpu::Pack b = gpu::DecodePack(right, p_.base.dtype);
#pragma unroll
        for (int i = 0; i < gpu::kPack; ++i) {
          shared_.staged[channel + i][line] = a.values[i];
          shared_.staged[kSlice + channel + i][line] = b.values[i];
        }
        __syncthreads();
        RoundPanel(shared_.staged);
        Accumulate(shared_.staged, shared_.staged + kSlice, kSlice, sum);
        __syncthreads();
      }
      PanelRow* out = paired ? shared_.staged : shared_.terms;
#pragma unroll
      for (int j = 0; j < kPatch; ++j) {
        *reinterpret_cast<Quad*>(&out[PatchColumn() + j][PatchRow()]) = {
            {sum[0][j], sum[1][j], sum[2][j], sum[3][j]}};
      }
    }
    __syncthreads();
  }

  // Turns the products into the sweep's terms. Going through shared memory makes this a loop, and
  // not sixteen copies of every option.
  __device__ void Weigh(const Visibility& seen) {
    const int i = Thread() % kTile;
    const bool paired = NeedsPairedProduct(p_, tasks_.sweep);
#pragma unroll 1
    for (int j = Thread() / kTile; j < kTile; j += kThreads / kTile) {
      const Line& query = task_.owns_keys() ? shared_.other[j] : shared_.own[i];
      const Line& key = task_.owns_keys() ? shared_.own[i] : shared_.other[j];
      float& term = shared_.terms[j][i];
      term = PairTerm<gpu::DeviceElements>(p_, tasks_.sweep, seen, query, key, term,
                                           paired ? shared_.staged[j][i] : 0);
    }
    __syncthreads();
  }

  // Adds the other side's vectors, each times its term.
  __device__ void AddVectors() {
    const bool values = SumsValues(tasks_.sweep);
    const Side other = SideOf(p_, !task_.owns_keys());
    constexpr int kPacks = kTile / gpu::kPack;
    RoundPanel(shared_.terms);
#pragma unroll
    for (int tile = 0; tile < kSumTiles; ++tile) {
      const int first = task_.first_channel() + tile * kTile;
      if (first >= tasks_.channels) break;
      if (tile > 0) __syncthreads();
      const int channel = Thread() % kPacks * gpu::kPack;
#pragma unroll 1
      for (int j = Thread() / kPacks; j < kTile; j += kThreads / kPacks) {
        const int64_t at = values ? shared_.other[j].paired : shared_.other[j].scored;
        const gpu::Pack pack = gpu::DecodePack(
            Fetch(values ? other.paired : other.scored, at, first + channel, tasks_.channels),
            p_.base.dtype);
#pragma unroll
        for (int i = 0; i < gpu::kPack; ++i) shared_.staged[j][channel + i] = pack.values[i];
      }
      __syncthreads();
      RoundPanel(shared_.staged);
      Accumulate(shared_.terms, shared_.staged, kTile, sums_[tile]);
    }
  }

  __device__ void Store(void* result) const {
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      if (PatchRow() + i >= task_.lines()) break;
      const int64_t offset = task_.ResultOffset(PatchRow() + i);
#pragma unroll
      for (int tile = 0; tile < kSumTiles; ++tile) {
        const int channel = task_.first_channel() + tile * kTile + PatchColumn();
        const float (&sum)[kPatch] = sums_[tile][i];
        gpu::StoreQuad(result, p_.base.dtype, offset + channel, tasks_.channels - channel,
                       {{sum[0], sum[1], sum[2], sum[3]}});
      }
    }
  }

  const Params& p_;
  const Tasks& tasks_;
  Task task_;
  Shared& shared_;
  Patch sums_[kSumTiles] = {};
  RunningSoftmax softmax_;  // Of the line with this thread's number.
};

}  // namespace kernelserve::relatives
