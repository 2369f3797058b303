// One block of the kernel for a latent cache. It takes a tile of rows (queries under the heads of
// one group) through one split of the keys. Each cached vector is copied to shared memory once,
// and serves there as the key and as the value.
//
// A wave has no registers for 16 whole rows of queries and output. So several waves share those
// rows, each with a part of the channels. They add up their partial scores through shared memory,
// all run the same softmax, and each multiplies its own part of the values.
#pragma once

#include "kernels/lib/mma/tile.cuh"
#include "kernels/ops/attention/mma_softmax.cuh"
#include "kernels/ops/attention/split/combine.cuh"

namespace kernelserve::attention::decode {

// Narrower vectors are padded with zeros.
inline constexpr int kLatentWidth = 576;
inline constexpr int kLatentValues = 512;

template <typename IsaIn, int kRowsIn, int kPartsIn>
struct LatentShape {
  using Isa = IsaIn;
  static constexpr int kRows = kRowsIn;
  static constexpr int kParts = kPartsIn;  // The waves that share 16 rows.
  static constexpr int kWaves = kRows / mma::kBlock * kParts;
  static constexpr int kThreads = kWaves * Isa::kLanes;
};

template <typename T, typename Shape>
class LatentBlock {
  using Isa = typename Shape::Isa;
  using Accumulator = typename Isa::Accumulator;

  static constexpr int kKeys = 32;  // In a step.
  static constexpr int kKeyBlocks = kKeys / mma::kBlock;
  // On AMD the next step's keys wait in registers.
  static constexpr int kStages = Isa::kLanes == 64 ? 1 : 2;
  // A wave has the same channels of every panel, so its addresses are constants apart.
  static constexpr int kPanelWidth = 64;
  static constexpr int kPanels = kLatentWidth / kPanelWidth;
  static constexpr int kOwnBlocks = kPanelWidth / mma::kBlock / Shape::kParts;
  static constexpr int kDepthBlocks = kPanels * kOwnBlocks;
  static constexpr int kOutBlocks = kLatentValues / kPanelWidth * kOwnBlocks;
  static constexpr int kStoreRounds = 2;
  static constexpr int kStoreWidth = kLatentValues / kStoreRounds;
  static_assert(kStepKeys % kKeys == 0, "no step may reach into the next split");
  static_assert(Shape::kParts == 2 || Shape::kParts == 4);

  using Panel = mma::Tile<kKeys, kPanelWidth>;
  using Stage = Panel[kPanels];
  using PanelCopy = mma::TileCopy<Isa, Panel, Shape::kThreads>;
  using Scores = Accumulator[1][kKeyBlocks];

  struct alignas(8) KeyRange {
    int first;
    int end;
  };

 public:
  struct SharedStorage {
    union {
      Stage stages[kStages];
      float out[Shape::kRows][kStoreWidth + 8];  // Padded against bank conflicts.
    };
    float4 partial_scores[kKeyBlocks * Isa::kRows][Shape::kThreads];
    int key_rows[Shape::kThreads];  // For several steps; -1 past the split's end.
    int64_t q_offsets[Shape::kRows];
    KeyRange visible[Shape::kRows];
    float2 stats[Shape::kRows];
    WorkItem item;
    int next_item;
  };
  static_assert(sizeof(SharedStorage) <= Isa::kSharedBytes);

  __device__ __forceinline__ LatentBlock(const Params& p, const Strides& rows,
                                         SharedStorage& shared)
      : p_(p), rows_(rows), shared_(shared), item_(shared.item) {}

  // Runs shared.item.
  __device__ __forceinline__ void Run(const Schedule& s) {
    LocateKeys(0);
    LocateRows();
    __syncthreads();
    PanelCopy copies[kPanels];
    StartCopies(copies, 0);
    LoadQueries();
    FinishCopies(copies, 0);
    for (unsigned step = 0; FirstKey(step) < item_.end_key; ++step) {
      Isa::template Wait<0>();
      __syncthreads();  // This step has landed, and every wave is done with the one before.
      const bool more = FirstKey(step + 1) < item_.end_key;
      if (more) StartCopies(copies, step + 1);
      const bool has_rows = WaveRow() < item_.tile.rows;
      const Stage& stage = shared_.stages[step % kStages];
      Scores scores = {};
      if (has_rows) MultiplyQK(stage, scores);
      __syncthreads();
      if (has_rows) {
        AddOtherParts(scores);
        HideUnseenKeys(scores, FirstKey(step));
        softmax_.ToProbabilities(scores, accum_o_, p_.scale);
        MultiplyPV(stage, scores);
      }
      if ((step + 2) * kKeys % Shape::kThreads == 0) LocateKeys(step + 2);
      if constexpr (kStages == 1) __syncthreads();
      if (more) FinishCopies(copies, step + 1);
    }
    Isa::template Wait<0>();
    Store(s);
  }

 private:
  __device__ __forceinline__ static int WaveRow() {
    return threadIdx.x / Isa::kLanes / Shape::kParts * mma::kBlock;
  }
  // Where this wave's block i of the channels starts in its panel, which is i / kOwnBlocks.
  __device__ __forceinline__ static int OwnColumn(int i) {
    return (threadIdx.x / Isa::kLanes % Shape::kParts * kOwnBlocks + i % kOwnBlocks) * mma::kBlock;
  }
  // The channel of this lane's value c in that block.
  __device__ __forceinline__ static int OwnChannel(int i, int c) {
    return i / kOwnBlocks * kPanelWidth + OwnColumn(i) + Isa::Column(c);
  }
  __device__ __forceinline__ int FirstKey(unsigned step) const {
    return item_.first_key + static_cast<int>(step) * kKeys;
  }

  // Rows past the tile's end repeat its last, and are never stored.
  __device__ __forceinline__ void LocateRows() {
    const auto index = static_cast<int>(threadIdx.x);
    if (index >= Shape::kRows) return;
    const Tile& tile = item_.tile;
    const Row row = Row::Of(p_, tile, item_.kv_head, min(index, tile.rows - 1));
    const Range keys = VisibleKeys(p_, tile.sequence, row.query);
    shared_.visible[index] = {static_cast<int>(keys.begin), static_cast<int>(keys.end)};
    shared_.q_offsets[index] = row.Offset(tile, p_.q_strides);
  }

  // A key for each thread, so that few steps wait for the block table. In 32 bits, unlike
  // LocateKey, whose division would be a call in the main loop.
  __device__ __forceinline__ void LocateKeys(unsigned step) {
    const int key = FirstKey(step) + static_cast<int>(threadIdx.x);
    int row = -1;
    if (key < item_.end_key) {
      const Sequence& sequence = item_.tile.sequence;
      KeyPlace place = {sequence.kv_index, sequence.k_start + key};
      if (p_.paged()) {
        const auto page = static_cast<int>(p_.kv_tokens);
        place = {PageAt(p_, sequence, key / page), key % page};
      }
      row = static_cast<int>(place.Offset(rows_, item_.kv_head));
    }
    shared_.key_rows[threadIdx.x] = row;
  }

  // Keys past the split's end are not read but zeroed, as whatever lies there may be NaN.
  __device__ __forceinline__ void StartCopies(PanelCopy (&copies)[kPanels], unsigned step) {
    const T* from[PanelCopy::kCount];
    int left[PanelCopy::kCount];
#pragma unroll
    for (int i = 0; i < PanelCopy::kCount; ++i) {
      const int row = shared_.key_rows[step * kKeys % Shape::kThreads + PanelCopy::Row(i)];
      from[i] = static_cast<const T*>(p_.k) + int64_t{row} * p_.head_dim + PanelCopy::Column();
      left[i] = row < 0 ? 0 : p_.head_dim - PanelCopy::Column();
    }
#pragma unroll
    for (int n = 0; n < kPanels; ++n) {
      copies[n].Start(shared_.stages[step % kStages][n], [&](int i) {
        return mma::Source{from[i] + n * kPanelWidth, n * kPanelWidth < left[i]};
      });
    }
    Isa::Commit();
  }

  __device__ __forceinline__ void FinishCopies(const PanelCopy (&copies)[kPanels], unsigned step) {
#pragma unroll
    for (int n = 0; n < kPanels; ++n) copies[n].Finish(shared_.stages[step % kStages][n]);
  }

  __device__ __forceinline__ void LoadQueries() {
#pragma unroll
    for (int r = 0; r < Isa::kRows; ++r) {
      const T* q = static_cast<const T*>(p_.q) + shared_.q_offsets[WaveRow() + Isa::Row(r)];
#pragma unroll
      for (int n = 0; n < 2 * kDepthBlocks; ++n) {
        const int channel = OwnChannel(n / 2, n % 2 * 2);
        queries_[n / 2].pairs[r][n % 2] =
            channel < p_.head_dim ? *reinterpret_cast<const uint32_t*>(q + channel) : 0;
      }
    }
  }

  // Over this wave's channels. The other parts get the result too.
  __device__ __forceinline__ void MultiplyQK(const Stage& stage, Scores& scores) {
#pragma unroll
    for (int n = 0; n < kDepthBlocks * kKeyBlocks; ++n) {
      const int l = n / kKeyBlocks;
      const int j = n % kKeyBlocks;
      const auto keys = Isa::template Load<mma::Side::kB, false>(stage[l / kOwnBlocks],
                                                                 j * mma::kBlock, OwnColumn(l));
      Isa::template Multiply<T>(scores[0][j], queries_[l], keys);
    }
#pragma unroll
    for (int n = 0; n < kKeyBlocks * Isa::kRows; ++n) {
      const auto& own = scores[0][n / Isa::kRows].values[n % Isa::kRows];
      shared_.partial_scores[n][threadIdx.x] = {own[0], own[1], own[2], own[3]};
    }
  }

  // In pairs, so that every part gets the same bits.
  __device__ __forceinline__ void AddOtherParts(Scores& scores) const {
    const auto add = [](float4 a, float4 b) {
      return float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
    };
#pragma unroll
    for (int n = 0; n < kKeyBlocks * Isa::kRows; ++n) {
      const auto part = [&](unsigned distance) -> float4 {
        return shared_.partial_scores[n][threadIdx.x ^ (distance * Isa::kLanes)];
      };
      auto& own = scores[0][n / Isa::kRows].values[n % Isa::kRows];
      float4 sum = add({own[0], own[1], own[2], own[3]}, part(1));
      if constexpr (Shape::kParts == 4) sum = add(sum, add(part(2), part(3)));
      own[0] = sum.x;
      own[1] = sum.y;
      own[2] = sum.z;
      own[3] = sum.w;
    }
  }

  __device__ __forceinline__ void HideUnseenKeys(Scores& scores, int first_key) const {
    // Later rows see later keys.
    if (first_key >= shared_.visible[Shape::kRows - 1].first &&
        first_key + kKeys <= shared_.visible[0].end) {
      return;
    }
#pragma unroll
    for (int r = 0; r < Isa::kRows; ++r) {
      const KeyRange seen = shared_.visible[WaveRow() + Isa::Row(r)];
#pragma unroll
      for (int j = 0; j < 4 * kKeyBlocks; ++j) {
        const int key = first_key + j / 4 * mma::kBlock + Isa::Column(j % 4);
        if (key < seen.first || key >= seen.end) scores[0][j / 4].values[r][j % 4] = kHidden;
      }
    }
  }

  __device__ __forceinline__ void MultiplyPV(const Stage& stage, const Scores& probs) {
#pragma unroll
    for (int l = 0; l < kKeyBlocks; ++l) {
      const auto rounded = probs[0][l].template Rounded<T>();
#pragma unroll
      for (int j = 0; j < kOutBlocks; ++j) {
        const auto values = Isa::template Load<mma::Side::kB, true>(stage[j / kOwnBlocks],
                                                                    OwnColumn(j), l * mma::kBlock);
        Isa::template Multiply<T>(accum_o_[0][j], rounded, values);
      }
    }
  }

  // Through shared memory, so that neighbouring threads write whole rows.
  __device__ __forceinline__ void Store(const Schedule& s) {
#pragma unroll
    for (int r = 0; r < Isa::kRows; ++r) {
      const float2 stats = {softmax_.Max(0, r) * p_.scale, softmax_.Sum(0, r)};
      if (OwnChannel(0, 0) == 0) shared_.stats[WaveRow() + Isa::Row(r)] = stats;
    }
    constexpr int kRoundBlocks = kOutBlocks / kStoreRounds;
#pragma unroll
    for (int round = 0; round < kStoreRounds; ++round) {
      __syncthreads();
#pragma unroll
      for (int n = 0; n < kRoundBlocks * Isa::kRows * 2; ++n) {
        const int j = n / 2 / Isa::kRows;
        const int r = n / 2 % Isa::kRows;
        const float* pair = &accum_o_[0][round * kRoundBlocks + j].values[r][n % 2 * 2];
        float* to = &shared_.out[WaveRow() + Isa::Row(r)][OwnChannel(j, n % 2 * 2)];
        *reinterpret_cast<float2*>(to) = {pair[0], pair[1]};
      }
      __syncthreads();
      StoreChannels(s, round * kStoreWidth);
    }
  }

  __device__ __forceinline__ void StoreChannels(const Schedule& s, int first_channel) const {
    constexpr int kRowThreads = kStoreWidth / kPartialChannels;
    const int column = static_cast<int>(threadIdx.x) % kRowThreads * kPartialChannels;
    if (first_channel + column >= p_.value_dim) return;
#pragma unroll 1
    for (int row = static_cast<int>(threadIdx.x) / kRowThreads; row < item_.tile.rows;
         row += Shape::kThreads / kRowThreads) {
      const Partial<true> partial = {shared_.stats[row].x, shared_.stats[row].y,
                                     *reinterpret_cast<const float4*>(&shared_.out[row][column])};
      partial.template Deliver<T>(p_, s, item_, row, first_channel + column);
    }
  }

  const Params& p_;
  const Strides& rows_;
  SharedStorage& shared_;
  const WorkItem& item_;
  WaveSoftmax<Isa, 1> softmax_;
  typename Isa::Fragment queries_[kDepthBlocks];
  Accumulator accum_o_[1][kOutBlocks] = {};
};

}  // namespace kernelserve::attention::decode
