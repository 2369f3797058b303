// What one thread loads of quantised weights at a time, and its decoding in registers.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/lib/gpu/pack.cuh"
#include "kernels/lib/mxfp8/format.h"
#include "kernels/lib/quantized/format.h"

namespace kernelserve::quantized {

inline constexpr int kRunPacks = 2;
inline constexpr int kRunLength = kRunPacks * gpu::kPack;

// Neighbouring values of one row, as they lie in memory. They share a scale.
template <Format kFormat>
struct StoredRun {
  static constexpr bool kFp8 = kFormat == Format::kFp8;
  // A weight is an element of Decode, times this, times scale().
  static constexpr float kGain = kFp8 ? 1 : 0x1p14F;
  using Words = gpu::Vector<uint32_t, kFp8 ? 4 : 2>;

  Words words;
  uint32_t scale_bits;

  __device__ float scale() const {
    return kFp8 ? __uint_as_float(scale_bits) : mxfp8::ScaleValue(scale_bits);
  }

  __device__ gpu::Pack Decode(int pack) const {
    gpu::Pack out;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kFp8) {
        const uint32_t word = words.values[2 * pack + i / 2];
        const float2 pair = gpu::UnpackE4M3(static_cast<uint16_t>(word >> (i % 2 * 16)));
        out.values[2 * i] = pair.x;
        out.values[2 * i + 1] = pair.y;
      } else {
        // Moved into an f16's fields, a nibble stands for its value over 2^14, subnormals
        // included. Values i and i + 4 lie 16 bits apart, so they move together.
        const uint32_t both = words.values[pack] >> (4 * i);
        const float2 pair =
            gpu::Unpack2<gpu::Half>((both << 9 & 0x0e000e00U) | (both << 12 & 0x80008000U));
        out.values[i] = pair.x;
        out.values[i + 4] = pair.y;
      }
    }
    return out;
  }
};

template <Format kFormat>
struct StoredRow {
  using Run = StoredRun<kFormat>;
  using Scale = std::conditional_t<Run::kFp8, uint32_t, uint8_t>;

  const typename Run::Words* words;
  const Scale* scales;

  __device__ static StoredRow Of(const Weights& w, int64_t matrix, int64_t row) {
    return {reinterpret_cast<const typename Run::Words*>(w.Row(matrix, row)),
            static_cast<const Scale*>(w.scales) + w.FirstScale(matrix, row)};
  }

  __device__ Run Fetch(uint64_t run) const {
    return {words[run], scales[run / ((Run::kFp8 ? kFp8Block : kMxfp4Block) / kRunLength)]};
  }
};

}  // namespace kernelserve::quantized
