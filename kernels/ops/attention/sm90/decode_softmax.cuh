// What one warp of the decode kernel does with the keys and values in shared memory.
#pragma once

#include "kernels/lib/reduce/warp.cuh"
#include "kernels/ops/attention/sm90/decode_loader.cuh"

namespace kernelserve::attention::decode {

// The online softmax of one warp's kWarpRows rows, in the registers of WarpMma: each lane has a
// part of two rows, called its halves.
template <typename T, int kDim, bool kAligned>
class WarpSoftmax {
 public:
  __device__ WarpSoftmax(const Params& p, const Item& item, int first_row)
      : p_(p), item_(item), first_row_(first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int index = first_row + LaneRow(half);
      const bool present = index < item.tile.rows;
      const Row row = Row::Of(p, item.tile, item.kv_head, index);
      const Range visible = present ? VisibleKeys(p, item.tile.sequence, row.query) : Range();
      first_visible_[half] = static_cast<int>(visible.begin);
      end_visible_[half] = static_cast<int>(visible.end);
      const T* q = static_cast<const T*>(p.q) + row.Offset(item.tile, p.q_strides) + LaneColumn();
#pragma unroll
      for (int chunk = 0; chunk < kDim / kChunk; ++chunk) {
        if constexpr (kAligned) {
          q_[chunk / 2][chunk % 2 * 2 + half] =
              present && chunk * kChunk < p.head_dim
                  ? *reinterpret_cast<const uint32_t*>(q + chunk * kChunk)
                  : 0;
        } else {
          q_[chunk / 2][chunk % 2 * 2 + half] = LoadPair(
              q + chunk * kChunk, present ? p.head_dim - LaneColumn() - chunk * kChunk : 0);
        }
      }
    }
  }

  // Takes in kWarpKeys keys: those from `first_key` on, which start at `tile_key` in the tiles.
  __device__ void Add(uint32_t key_tile, uint32_t value_tile, int tile_key, int first_key) {
    const int lane = sm90::LaneIndex();
    Scores scores = {};
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      uint32_t k[4];
      sm90::LoadMatrices(
          k, key_tile + ChunkOffset(tile_key + lane / 16 * 8 + lane % 8, 2 * i + lane / 8 % 2));
      WarpMma<T>(scores[0], q_[i], k[0], k[1]);
      WarpMma<T>(scores[1], q_[i], k[2], k[3]);
    }
    Score(first_key, scores);
    uint32_t weights[4];
    Weigh(scores, weights);
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      uint32_t v[4];
      sm90::LoadMatrices<true>(v,
                               value_tile + ChunkOffset(tile_key + lane % 16, 2 * i + lane / 16));
      WarpMma<T>(out_[2 * i], weights, v[0], v[1]);
      WarpMma<T>(out_[2 * i + 1], weights, v[2], v[3]);
    }
  }

  __device__ void Publish(Shared<kDim>& shared, int warp) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = gpu::LaneSum<4>(sum_[half]);
      if (LaneColumn() == 0) shared.warps.stats[warp][LaneRow(half)] = {max_[half], sum};
      float* values = shared.warps.values[warp][LaneRow(half)] + LaneColumn();
#pragma unroll
      for (int chunk = 0; chunk < kDim / kChunk; ++chunk) {
        *reinterpret_cast<float2*>(values + chunk * kChunk) = {out_[chunk][2 * half],
                                                               out_[chunk][2 * half + 1]};
      }
    }
  }

 private:
  using Scores = float[2][4];

  __device__ static int LaneRow(int half) { return sm90::LaneIndex() / 4 + 8 * half; }
  __device__ static int LaneColumn() { return sm90::LaneIndex() % 4 * 2; }

  // Zeros stand for the values from `count` on.
  __device__ static uint32_t LoadPair(const T* values, int count) {
    const auto* bits = reinterpret_cast<const uint16_t*>(values);
    return (count > 0 ? bits[0] : 0U) | (count > 1 ? bits[1] : 0U) << 16;
  }

  __device__ int64_t MaskRow(int half) const {
    const Row row = Row::Of(p_, item_.tile, item_.kv_head, first_row_ + LaneRow(half));
    return p_.mask.Row(item_.tile.sequence.index, row.head, row.query);
  }

  // Calls visit(score, half, key) on each of this lane's scores.
  template <typename Visit>
  __device__ static void ForEach(Scores& scores, int first_key, Visit visit) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      visit(scores[i / 4][i % 4], i / 2 % 2, first_key + i / 4 * 8 + LaneColumn() + i % 2);
    }
  }

  __device__ void Score(int first_key, Scores& scores) const {
    ForEach(scores, first_key, [&](float& score, int, int) { score *= p_.scale; });
    if (p_.softcap > 0) {
      ForEach(scores, first_key,
              [&](float& score, int, int) { score = p_.softcap * tanhf(score / p_.softcap); });
    }
    const auto visible = [&](int half, int key) {
      return key >= first_visible_[half] && key < end_visible_[half];
    };
    if (p_.mask.present) {
      const int64_t mask_rows[2] = {MaskRow(0), MaskRow(1)};
      ForEach(scores, first_key, [&](float& score, int half, int key) {
        if (visible(half, key)) score = ApplyMask(p_.mask, mask_rows[half], key, score);
      });
    }
    ForEach(scores, first_key, [&](float& score, int half, int key) {
      if (!visible(half, key)) score = kHidden;
    });
  }

  // Makes the next MMA's left operand, and brings the sums so far to the same scale.
  __device__ void Weigh(const Scores& scores, uint32_t (&weights)[4]) {
    float decay[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float max = max_[half];
#pragma unroll
      for (int i = 0; i < 4; ++i) max = fmaxf(max, scores[i / 2][2 * half + i % 2]);
      max = gpu::LaneMax<4>(max);
      decay[half] = max == max_[half] ? 1 : __expf(max_[half] - max);
      max_[half] = max;
      sum_[half] *= decay[half];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float low = __expf(scores[i][2 * half] - SoftmaxShift(max));
        const float high = __expf(scores[i][2 * half + 1] - SoftmaxShift(max));
        sum_[half] += low + high;
        weights[2 * i + half] = gpu::Pack2<T>(low, high);
      }
    }
    if (__all_sync(~0U, decay[0] == 1 && decay[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) out_[i / 4][i % 4] *= decay[i / 2 % 2];
  }

  const Params& p_;
  const Item& item_;
  int first_row_;
  int first_visible_[2];
  int end_visible_[2];
  uint32_t q_[kDim / 16][4];
  float max_[2] = {kHidden, kHidden};
  float sum_[2] = {};  // Over this lane's columns only.
  float out_[kDim / kChunk][4] = {};
};

}  // namespace kernelserve::attention::decode
