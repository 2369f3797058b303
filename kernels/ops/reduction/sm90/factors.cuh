// The weight and the bias of layer_norm and rms_norm, which differ along a line.
#pragma once

#include "kernels/ops/reduction/sm90/held_share.cuh"

namespace kernelserve::reduction::clustered {

// kValues neighbouring factors. A line that does not start on 16 bytes has no aligned ones.
template <int kValues, bool kAligned, typename U>
__device__ Pack LoadFactors(const U* first) {
  if constexpr (!kAligned) {
    Pack pack;
#pragma unroll
    for (int j = 0; j < kValues; ++j) pack.values[j] = gpu::ToFloat(first[j]);
    return pack;
  } else if constexpr (kValues == kPerChunk<U>) {
    return Decode<U>(*reinterpret_cast<const Chunk*>(first));
  } else {
    return gpu::DecodePack(gpu::FetchWholePack(first, gpu::kDTypeOf<U>, 0), gpu::kDTypeOf<U>);
  }
}

template <bool kAligned, typename U, int kPacks, int kValues, typename Join>
__device__ void JoinFactors(const U* factors, uint32_t skew, Batch<kPacks, kValues>& batch,
                            const Join& join) {
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    // Without a branch for each pack, their loads are in flight together.
    const uint32_t offset = batch.spots[i].exists ? batch.spots[i].offset : skew;
    const Pack other =
        LoadFactors<kValues, kAligned>(factors + (kAligned ? offset : offset - skew));
    float (&values)[kPack] = batch.packs[i].values;
#pragma unroll
    for (int j = 0; j < kValues; ++j) values[j] = join(values[j], other.values[j]);
  }
}

// For a job that has_one_dtype, T. See Lines::skew.
template <typename T, int kPacks, int kValues>
__device__ void ApplyFactors(const Job& job, uint32_t skew, Batch<kPacks, kValues>& batch) {
  const auto apply = [&](const Array& array, const auto& join) {
    const auto apply_typed = [&](const auto* factors) {
      if constexpr (kValues > 1) {
        if (skew == 0) return JoinFactors<true>(factors, skew, batch, join);
      }
      JoinFactors<false>(factors, skew, batch, join);
    };
    if (!array.present()) return;
    if (std::is_same_v<T, float> || array.dtype == DType::kF32) return apply_typed(array.floats());
    apply_typed(static_cast<const T*>(array.data));
  };
  apply(job.weight, [](float x, float weight) { return x * weight; });
  apply(job.bias, [](float x, float bias) { return x + bias; });
}

// Maps a row, if Split::factors_ahead. ApplyFactors has no registers to load the bias until it is
// done with the weight, so each batch waits for L2 twice. Here only one chunk of x is in registers,
// and its factors make way for those of the next batch. `out` points to the row.
template <typename T>
__device__ void MapWithFactorsAhead(const Job& job, const Split& split,
                                    const HeldShare<T, Row<T>>& share, const Norm& norm, T* out) {
  // Adding -0 changes nothing, not even a zero's sign.
  constexpr uint32_t kNoBias = std::is_same_v<T, float> ? 0x8000'0000 : 0x8000'8000;
  Chunk weights[kBatch] = {};
  Chunk biases[kBatch];
  const auto load = [&](int i, int chunk) {
    if (chunk >= share.end()) return;
    weights[i] = static_cast<const Chunk*>(job.weight.data)[chunk];
    if (job.bias.present()) biases[i] = static_cast<const Chunk*>(job.bias.data)[chunk];
  };
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    biases[i] = {{kNoBias, kNoBias, kNoBias, kNoBias}};
    load(i, share.first() + i * split.threads);
  }
#pragma unroll 1
  for (int chunk = share.first(); chunk < share.end();) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i, chunk += split.threads) {
      if (chunk >= share.end()) return;
      Pack pack = Decode<T>(share.held(chunk - share.first()));
      const Pack weight = Decode<T>(weights[i]);
      const Pack bias = Decode<T>(biases[i]);
#pragma unroll
      for (int j = 0; j < kPerChunk<T>; ++j) {
        pack.values[j] =
            Mapped(Formula::kAffine, pack.values[j], norm) * weight.values[j] + bias.values[j];
      }
      load(i, chunk + kBatch * split.threads);
      StoreChunk</*kEvictFirst=*/true>(out + chunk * kPerChunk<T>, pack);
    }
  }
}

}  // namespace kernelserve::reduction::clustered
