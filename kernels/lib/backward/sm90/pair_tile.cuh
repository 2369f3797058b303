// 64 pairs by 128 features of bf16 in shared memory, and the two weight matrices that multiply
// them.
#pragma once

#include "kernels/lib/backward/sm90/pair_kernels.h"
#include "kernels/lib/sm90/attention/fragment.cuh"
#include "kernels/lib/sm90/tma.cuh"
#include "kernels/lib/sm90/wgmma.cuh"

namespace kernelserve::backward::hopper {

using attention::fmha::RowOf;
using gpu::BFloat16;

inline constexpr int kTileBytes = kTilePairs * kWidth * 2;
inline constexpr int kFeatureSteps = kWidth / 16;

// As planes, a row of the tile is one feature's pairs. Otherwise each half of the tile has 64
// features, with a row for each pair.
template <bool kPlanes>
class PairTile {
 public:
  // Of a matrix whose tiles these are. With `height`, of weights that are laid out alike.
  static Result<CUtensorMap> Map(const Tensor& matrix, int height = kPlanes ? kWidth : kTilePairs) {
    return sm90::MakeTensorMap(matrix.data(), DType::kBF16,
                               {{kPlanes ? matrix.width() : 64, 1, 64},
                                {matrix.rows(), matrix.strides[3], height},
                                {kPlanes ? 1 : 2, 64, kPlanes ? 1 : 2}});
  }

  __device__ explicit PairTile(const void* shared) : address_(sm90::SharedAddress(shared)) {}

  __device__ void Load(const CUtensorMap& map, int tile, sm90::Barrier& done) const {
    const int first = tile * kTilePairs;
    sm90::TmaLoad(address_, map, {kPlanes ? first : 0, kPlanes ? 0 : first, 0}, done);
  }

  __device__ void Store(const CUtensorMap& map, int tile) const {
    const int first = tile * kTilePairs;
    sm90::TmaStore(map, {kPlanes ? first : 0, kPlanes ? 0 : first, 0}, address_);
    sm90::CommitStores();
  }

  // The step-th 16 features of the warp's 16 pairs, as an accumulator holds them.
  __device__ void Get(float (&values)[8], int step) const {
    uint32_t fragment[4];
    Fetch(fragment, step);
    Unpack(values, fragment);
  }

  __device__ void Fetch(uint32_t (&fragment)[4], int step) const {
    sm90::LoadMatrices<kPlanes>(fragment, FragmentAt(step));
  }

  __device__ static void Unpack(float (&values)[8], const uint32_t (&fragment)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = gpu::Unpack2<BFloat16>(fragment[i]);
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
  }

  __device__ void Set(int step, const float (&values)[8]) const {
    uint32_t fragment[4];
    sm90::PackFragment<BFloat16>(fragment, values, 0);
    sm90::StoreMatrices<kPlanes>(FragmentAt(step), fragment);
  }

  // A factor of a sum over the features.
  __device__ auto OverFeatures(int step) const {
    if constexpr (kPlanes) {
      return sm90::MNMajor(address_).KStep(step);
    } else {
      return sm90::KMajor(address_).Offset(step / 4 * kHalfBytes).KStep(step % 4);
    }
  }

  // A factor of a sum over the pairs, from feature 64 * half on.
  __device__ auto OverPairs(int step, int half = 0) const {
    if constexpr (kPlanes) {
      return sm90::KMajor(address_).Offset(half * kHalfBytes).KStep(step);
    } else {
      return sm90::MNMajor(address_, kHalfBytes).Offset(half * kHalfBytes).KStep(step);
    }
  }

 private:
  static constexpr int kHalfBytes = kTileBytes / 2;

  __device__ uint32_t FragmentAt(int step) const {
    const int warp = threadIdx.x / sm90::kWarpSize % 4;
    const int lane = sm90::LaneIndex();
    if constexpr (kPlanes) {
      return address_ + step * 16 * sm90::kRowBytes +
             sm90::SwizzledOffset(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
    } else {
      return address_ + step / 4 * kHalfBytes +
             sm90::SwizzledOffset(16 * warp + lane % 16, step % 4 * 2 + lane / 16);
    }
  }

  uint32_t address_;
};

// Which of its tile's pairs a thread has in one half of an accumulator.
__device__ inline int PairInTile(int half) {
  return threadIdx.x / sm90::kWarpSize % 4 * 16 + sm90::LaneIndex() / 4 + 8 * half;
}

struct PairMaps {
  static Result<PairMaps> Of(const LinearPair& pair) {
    PairMaps maps = {.biases = {pair.biases[0], pair.biases[1]}};
    for (int i = 0; i < 2; ++i) {
      const Tensor weights = {{{const_cast<void*>(pair.weights[i]), DType::kBF16}}};
      KS_ASSIGN_OR_RETURN(maps.weights[i],
                          PairTile<false>::Map(weights.AsMatrix(kWidth, kWidth), kWidth));
    }
    return maps;
  }

  CUtensorMap weights[2];
  const float* biases[2];
};

// A LinearPair in shared memory. Each half of a matrix has 64 channels, with a row for each
// feature.
struct SharedPair {
  static constexpr int kChunks = 2;  // Of 64 features.
  static constexpr int kChunkSteps = kFeatureSteps / kChunks;

  // The value and the logit of one chunk.
  using Chunk = float[2][kWidth / kChunks / 2];

  // For one thread. The barrier gets one arrival.
  __device__ void Load(const PairMaps& maps, sm90::Barrier& done) {
    done.ArriveExpecting(sizeof(*this));
    for (int i = 0; i < 2; ++i) {
      sm90::TmaLoad(sm90::SharedAddress(weights[i]), maps.weights[i], {0, 0, 0}, done);
      sm90::BulkLoad(sm90::SharedAddress(biases[i]), maps.biases[i], sizeof(biases[i]), done);
    }
  }

  // Issues the value's layer on one tile and the logit's on another, and commits chunk by chunk.
  template <typename ValueInput>
  __device__ void IssueForward(Chunk (&chunks)[kChunks], ValueInput value_input,
                               PairTile<false> logit_input) const {
    const sm90::KMajor first(sm90::SharedAddress(weights));
    sm90::MmaFence();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
      for (int step = 0; step < kFeatureSteps; ++step) {
        const sm90::KMajor at =
            first.Offset(step / 4 * kTileBytes + chunk * kTileBytes / 2).KStep(step % 4);
        sm90::Mma<BFloat16>(chunks[chunk][0], value_input.OverFeatures(step), at, step > 0);
        sm90::Mma<BFloat16>(chunks[chunk][1], logit_input.OverFeatures(step),
                            at.Offset(sizeof(weights[0])), step > 0);
      }
      sm90::MmaCommit();
    }
  }

  // Calls visit(step, values, logits) for each 16 features, as their products end, and begin(step)
  // before each chunk. No load can pass a store to shared memory, so a chunk's loads all come
  // first.
  template <typename Begin, typename Visit>
  __device__ void ForEachStep(Chunk (&chunks)[kChunks], Begin begin, Visit visit) const {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      begin(c * kChunkSteps);
      if (c == 0) {
        sm90::MmaWait<1>();
      } else {
        sm90::MmaWait<0>();
      }
      float results[2][kChunkSteps][8];
#pragma unroll
      for (int matrix = 0; matrix < 2; ++matrix) {
        sm90::KeepInRegisters(chunks[c][matrix]);
#pragma unroll
        for (int i = 0; i < 8 * kChunkSteps; ++i) {
          const float2 bias = biases[matrix][8 * kChunkSteps * c + i / 4 * 4 + threadIdx.x % 4];
          results[matrix][i / 8][i % 8] = chunks[c][matrix][i] + (i % 2 == 0 ? bias.x : bias.y);
        }
      }
#pragma unroll
      for (int step = 0; step < kChunkSteps; ++step) {
        visit(c * kChunkSteps + step, results[0][step], results[1][step]);
      }
    }
  }

  // sums (+)= gradient * weights[matrix]
  template <typename Gradient>
  __device__ void IssueBackward(float (&sums)[kWidth / 2], int matrix, Gradient gradient,
                                bool accumulate) const {
    const sm90::MNMajor first(sm90::SharedAddress(weights[matrix]), kTileBytes);
#pragma unroll
    for (int step = 0; step < kFeatureSteps; ++step) {
      sm90::Mma<BFloat16>(sums, gradient.OverFeatures(step), first.KStep(step),
                          accumulate || step > 0);
    }
  }

  uint8_t weights[2][2 * kTileBytes];
  float2 biases[2][kWidth / 2];
};

__device__ inline float FastSigmoid(float x) { return sm90::TimesSigmoid(1, -sm90::kLog2OfE * x); }

}  // namespace kernelserve::backward::hopper
