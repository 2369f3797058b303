// Runs of eight elements whose dtype is chosen at run time, so that one kernel serves f32, f16 and
// bf16 in any mix. A whole, aligned run moves 16 bytes at a time; any other moves by elements.
#pragma once

#include <cstdint>

#include "kernels/backends/gpu/elements.cuh"

namespace kernelserve::gpu {

inline constexpr int kPack = 8;

struct Pack {
  float values[kPack];
};

// A run as it lay in memory. Fetching and decoding are apart so that a thread can have several
// loads in flight before it waits for the first.
struct PackBits {
  uint32_t words[kPack];
};

// How many elements of a run exist, when `left` remain from its start.
__device__ inline int PackCount(int64_t left) {
  if (left <= 0) return 0;
  return left < kPack ? static_cast<int>(left) : kPack;
}

namespace pack_detail {

using Words = Vector<uint32_t>;

__device__ inline bool IsWhole(DType dtype, int64_t first, int count) {
  return count == kPack && (first & (dtype == DType::kF32 ? 3 : 7)) == 0;
}

__device__ inline Words LoadWords(const Words* at, bool last_use) {
#ifdef __CUDA_ARCH__
  if (last_use) {
    const uint4 words = __ldcs(reinterpret_cast<const uint4*>(at));
    return {{words.x, words.y, words.z, words.w}};
  }
#endif
  return *at;
}

template <typename T>
__device__ inline Pack Widen(const PackBits& bits) {
  Pack pack;
#pragma unroll
  for (int i = 0; i < kPack; i += 2) {
    const float2 pair = Unpack2<T>(bits.words[i / 2]);
    pack.values[i] = pair.x;
    pack.values[i + 1] = pair.y;
  }
  return pack;
}

template <typename T>
__device__ inline Words Narrow(const Pack& pack) {
  Words words;
#pragma unroll
  for (int i = 0; i < kPack; i += 2) {
    words.values[i / 2] = Pack2<T>(pack.values[i], pack.values[i + 1]);
  }
  return words;
}

__device__ inline Words Narrow(const Pack& pack, DType dtype) {
  return dtype == DType::kF16 ? Narrow<Half>(pack) : Narrow<BFloat16>(pack);
}

}  // namespace pack_detail

// A run that the caller knows to be whole, and aligned to 16 bytes. `last_use` asks the
// caches to drop it before anything else, which spares them writing back what others have stored.
__device__ inline PackBits FetchWholePack(const void* data, DType dtype, int64_t first,
                                          bool last_use = false) {
  using pack_detail::Words;
  const bool wide = dtype == DType::kF32;
  const auto* at =
      reinterpret_cast<const Words*>(static_cast<const char*>(data) + first * (wide ? 4 : 2));
  const Words low = pack_detail::LoadWords(at, last_use);
  Words high = {};
  if (wide) high = pack_detail::LoadWords(at + 1, last_use);
  PackBits bits;
#pragma unroll
  for (int i = 0; i < kPack; ++i) bits.words[i] = i < 4 ? low.values[i % 4] : high.values[i % 4];
  return bits;
}

// Reads `count` elements from element `first` on. The rest of the run is zero.
__device__ inline PackBits FetchPack(const void* data, DType dtype, int64_t first, int count) {
  PackBits bits = {};
  const bool wide = dtype == DType::kF32;
  const char* at = static_cast<const char*>(data) + first * (wide ? 4 : 2);
  if (pack_detail::IsWhole(dtype, first, count)) {
    bits = FetchWholePack(data, dtype, first);
  } else if (wide) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (i < count) bits.words[i] = reinterpret_cast<const uint32_t*>(at)[i];
    }
  } else {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (i >= count) continue;
      bits.words[i / 2] |= uint32_t{reinterpret_cast<const uint16_t*>(at)[i]} << (i % 2 * 16);
    }
  }
  return bits;
}

__device__ inline Pack DecodePack(const PackBits& bits, DType dtype) {
  if (dtype == DType::kF16) return pack_detail::Widen<Half>(bits);
  if (dtype == DType::kBF16) return pack_detail::Widen<BFloat16>(bits);
  Pack pack;
#pragma unroll
  for (int i = 0; i < kPack; ++i) pack.values[i] = __uint_as_float(bits.words[i]);
  return pack;
}

__device__ inline Pack LoadPack(const void* data, DType dtype, int64_t first, int count) {
  return DecodePack(FetchPack(data, dtype, first, count), dtype);
}

__device__ inline void StoreWholePack(void* data, DType dtype, int64_t first, const Pack& pack) {
  const float (&v)[kPack] = pack.values;
  if (dtype == DType::kF32) {
    auto* at = reinterpret_cast<Vector<float>*>(static_cast<float*>(data) + first);
    at[0] = {{v[0], v[1], v[2], v[3]}};
    at[1] = {{v[4], v[5], v[6], v[7]}};
  } else {
    *reinterpret_cast<pack_detail::Words*>(static_cast<uint16_t*>(data) + first) =
        pack_detail::Narrow(pack, dtype);
  }
}

// Writes the first `count` values, from element `first` on.
__device__ inline void StorePack(void* data, DType dtype, int64_t first, int count,
                                 const Pack& pack) {
  if (pack_detail::IsWhole(dtype, first, count)) return StoreWholePack(data, dtype, first, pack);
  if (dtype == DType::kF32) {
    float* at = static_cast<float*>(data) + first;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (i < count) at[i] = pack.values[i];
    }
    return;
  }
  const pack_detail::Words words = pack_detail::Narrow(pack, dtype);
  uint16_t* at = static_cast<uint16_t*>(data) + first;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (i < count) at[i] = static_cast<uint16_t>(words.values[i / 2] >> (i % 2 * 16));
  }
}

// For code that the host and a GPU share: see HostElements.
struct DeviceElements {
  __device__ static float Load(const void* data, DType dtype, int64_t index) {
    return LoadFloat(data, dtype, index);
  }
  __device__ static void Store(void* data, DType dtype, int64_t index, float value) {
    StoreFloat(data, dtype, index, value);
  }
};

}  // namespace kernelserve::gpu
