// Takes a block's share of a set through shared memory, forward for the statistic and then backward
// for the map.
//
// Batch b lies in slot b % slots, so the way forward leaves the last ones held. On the way back
// each freed slot takes the latest batch that was dropped, which is the likeliest to be in L2. A
// thread reads only the chunks that it copied itself, so the slots need no barriers.
#pragma once

#include "kernels/lib/sm90/copy_async.cuh"
#include "kernels/ops/reduction/sm90/sets.cuh"

namespace kernelserve::reduction::clustered {

using Chunk = gpu::Vector<uint32_t>;

// The first kPerChunk<T> values of the result are the chunk's.
template <typename T>
__device__ Pack Decode(const Chunk& chunk) {
  const auto [a, b, c, d] = chunk.values;
  return gpu::DecodePack({{a, b, c, d}}, gpu::kDTypeOf<T>);
}

__device__ inline void StoreEvictFirst(void* global, const uint32_t (&words)[4]) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Whole cache lines should leave L2 first, which keeps the prefetched ones there. A strip writes
// parts of lines, which should wait for the rest.
template <bool kEvictFirst, typename T>
__device__ void StoreChunk(T* at, const Pack& pack) {
  const auto word = [&](int i) -> uint32_t {
    if constexpr (std::is_same_v<T, float>) {
      return __float_as_uint(pack.values[i]);
    } else {
      return gpu::Pack2<T>(pack.values[2 * i], pack.values[2 * i + 1]);
    }
  };
  const Chunk chunk = {{word(0), word(1), word(2), word(3)}};
  if constexpr (kEvictFirst) {
    StoreEvictFirst(at, chunk.values);
  } else {
    *reinterpret_cast<Chunk*>(at) = chunk;
  }
}

// Keeps a shared address in a register. The compiler would work it out again for each chunk.
__device__ inline uint32_t PinnedAddress(const void* shared) {
  uint32_t address = sm90::SharedAddress(shared);
  asm volatile("" : "+r"(address));
  return address;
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

  // Starts the copies into all slots. `x` points to the set's origin.
  __device__ HeldShare(const T* x, const Split& split, const Set& set, int rank, Chunk* slots)
      : x_(x),
        split_(split),
        set_(set),
        own_slots_(PinnedAddress(slots + threadIdx.x)),
        first_(rank * split.share + static_cast<int>(threadIdx.x)),
        end_(min((rank + 1) * split.share, split.chunks())) {
#pragma unroll 1
    for (int batch = 0; batch < split.opening; ++batch) {
      if (batch < split.batches) Copy(batch, batch);
      // Those past kInFlight join the last group.
      if (batch < kInFlight - 1) sm90::CommitCopies();
    }
    sm90::CommitCopies();
  }

  template <typename Visit>
  __device__ void Forward(const Visit& visit) const {
#pragma unroll 1
    for (int batch = 0, slot = 0; batch < split_.batches; ++batch, slot = Wrapped(slot + 1)) {
      visit(Read(batch, slot));
      Fetch(batch + kInFlight, Wrapped(slot + kInFlight), split_.opening);
    }
  }

  template <typename Visit>
  __device__ void Backward(const Visit& visit) const {
    int slot = (split_.batches - 1) % split_.slots;
#pragma unroll 1
    for (int batch = split_.batches - 1; batch >= 0; --batch) {
      visit(Read(batch, slot));
      Fetch(batch - split_.slots, slot, 0);
      slot = Wrapped(slot + split_.slots - 1);
    }
  }

  // After Forward, if Split::holds_all: this thread has chunks first() + n below end(), for each
  // multiple n of the threads, and held(n) is one's value.
  __device__ int first() const { return first_; }
  __device__ int end() const { return end_; }
  __device__ Chunk held(int n) const {
    return *static_cast<const Chunk*>(__cvta_shared_to_generic(own_slots_ + n * kChunkBytes));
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

  __device__ void Copy(int batch, int slot) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Spot spot = Locate(batch, i);
      const uint32_t to = own_slots_ + Offset(slot, i) * kChunkBytes;
      if (spot.exists) sm90::CopyAsync(to, x_ + spot.offset, kChunkBytes);
    }
  }

  // Commits a group even for a batch below `least` or past the last, since Read counts groups.
  __device__ void Fetch(int batch, int slot, int least) const {
    if (batch >= least && batch < split_.batches) Copy(batch, slot);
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
      if (whole.spots[i].exists) chunk = held(Offset(slot, i));
      whole.packs[i] = Decode<T>(chunk);
    }
    return whole;
  }

  const T* const x_;
  const Split& split_;
  const Set& set_;
  const uint32_t own_slots_;
  const int first_;  // This thread's first chunk.
  const int end_;    // Of the block's chunks.
};

}  // namespace kernelserve::reduction::clustered
