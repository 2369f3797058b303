// Takes a block's share of a set through shared memory, forward for the statistic and then backward
// for the map.
//
// Batch b lies in slot b % slots, so the way forward leaves the last ones held. On the way back
// each freed slot takes the latest batch that was dropped, which is the likeliest to be in L2. A
// thread reads only the chunks that it copied itself, so the slots need no barriers.
#pragma once

#include "kernels/backends/sm90/copy_async.cuh"
#include "kernels/ops/reduction/sm90/sets.cuh"

namespace kernelserve::reduction::clustered {

using Chunk = gpu::Vector<uint32_t>;

// The first kPerChunk<T> values of the result are the chunk's.
template <typename T>
__device__ Pack Decode(const Chunk& chunk) {
  const auto [a, b, c, d] = chunk.values;
  return gpu::DecodePack({{a, b, c, d}}, gpu::kDTypeOf<T>);
}

template <typename T>
__device__ void StoreChunk(T* at, const Pack& pack) {
  if constexpr (std::is_same_v<T, float>) {
    const float (&v)[kPack] = pack.values;
    *reinterpret_cast<gpu::Vector<float>*>(at) = {{v[0], v[1], v[2], v[3]}};
  } else {
    gpu::StoreWholePack(at, gpu::kDTypeOf<T>, 0, pack);
  }
}

// The first kValues values of each pack count, if its spot exists.
template <int kPacks, int kValues>
struct Batch {
  Spot spots[kPacks];
  Pack packs[kPacks];
};

template <typename T, typename Set>
class HeldShare {
 public:
  using Whole = Batch<kBatch, kPerChunk<T>>;

  // Starts the first copies. `x` points to the set's origin.
  __device__ HeldShare(const T* x, const Split& split, const Set& set, int rank, Chunk* slots)
      : x_(x),
        split_(split),
        set_(set),
        own_slots_(slots + threadIdx.x),
        first_(rank * split.share + static_cast<int>(threadIdx.x)),
        end_(min((rank + 1) * split.share, split.chunks())) {
#pragma unroll 1
    for (int batch = 0; batch < kInFlight; ++batch) Fetch(batch, batch);
  }

  template <typename Visit>
  __device__ void Forward(const Visit& visit) const {
#pragma unroll 1
    for (int batch = 0, slot = 0; batch < split_.batches; ++batch, slot = Wrapped(slot + 1)) {
      visit(Read(batch, slot));
      Fetch(batch + kInFlight, Wrapped(slot + kInFlight));
    }
  }

  template <typename Visit>
  __device__ void Backward(const Visit& visit) const {
    int slot = (split_.batches - 1) % split_.slots;
#pragma unroll 1
    for (int batch = split_.batches - 1; batch >= 0; --batch) {
      visit(Read(batch, slot));
      Fetch(batch - split_.slots, slot);
      slot = Wrapped(slot + split_.slots - 1);
    }
  }

 private:
  __device__ int Wrapped(int slot) const {
    return slot < split_.slots ? slot : slot - split_.slots;
  }

  // From this thread's first chunk to its chunk number `i` of a batch, or of a slot.
  __device__ int Offset(int batch, int i) const { return (batch * kBatch + i) * split_.threads; }

  __device__ Spot Locate(int batch, int i) const {
    const int chunk = first_ + Offset(batch, i);
    Spot spot = set_.Locate(chunk);
    spot.exists &= chunk < end_;
    return spot;
  }

  // Commits a group even for a batch that does not exist, since Read counts groups.
  __device__ void Fetch(int batch, int slot) const {
    if (batch >= 0 && batch < split_.batches) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Spot spot = Locate(batch, i);
        const uint32_t to = sm90::SharedAddress(own_slots_) + Offset(slot, i) * kChunkBytes;
        if (spot.exists) sm90::CopyAsync(to, x_ + spot.offset, kChunkBytes);
      }
    }
    sm90::CommitCopies();
  }

  // In either direction, at least kInFlight - 1 groups have followed that of this batch.
  __device__ Whole Read(int batch, int slot) const {
    sm90::WaitCopies<kInFlight - 1>();
    Whole whole;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      whole.spots[i] = Locate(batch, i);
      Chunk chunk = {};
      if (whole.spots[i].exists) chunk = own_slots_[Offset(slot, i)];
      whole.packs[i] = Decode<T>(chunk);
    }
    return whole;
  }

  const T* const x_;
  const Split& split_;
  const Set& set_;
  Chunk* const own_slots_;
  const int first_;  // This thread's first chunk.
  const int end_;    // Of the block's chunks.
};

}  // namespace kernelserve::reduction::clustered
