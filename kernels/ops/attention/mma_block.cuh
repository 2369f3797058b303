// One block of the matrix-unit attention kernel. It takes a tile of rows (queries under the heads
// of one group) through the keys. Each wave keeps its own rows' scores, probabilities and output in
// registers. The values load while the keys are multiplied, and the next keys while the values are.
#pragma once

#include "kernels/lib/mma/tile.cuh"
#include "kernels/ops/attention/mma_rows.cuh"
#include "kernels/ops/attention/mma_softmax.cuh"

namespace kernelserve::attention {

// For heads of up to kWidth channels, padded with zeros.
template <typename IsaIn, int kWidthIn>
struct MmaShape {
  using Isa = IsaIn;
  static constexpr int kWidth = kWidthIn;
  static constexpr int kWaves = 4;
  static constexpr int kThreads = kWaves * Isa::kLanes;
  // With fewer than 32 rows to a wave, reading keys and values takes longer than multiplying them.
  // The widest heads have registers for no more than 16.
  static constexpr int kWaveRows = kWidth <= 128 ? 32 : 16;
  static constexpr int kRows = kWaves * kWaveRows;
  // As many as fit: in AMD's shared memory, and in NVIDIA's registers without a spill.
  static constexpr int kKeys = Isa::kLanes == 64 ? 4096 / kWidth : (kWidth == 64 ? 128 : 48);
  static constexpr bool kTakesPages = true;

  // The key of a step that lies in one row of its tiles. This may only permute the row's bits.
  __device__ static constexpr int KeyOf(int row) { return row; }
};

template <typename Shape>
double EstimateMmaTime(const Problem& problem, const Params& p, const DeviceInfo& device,
                       int64_t blocks) {
  const double useful = UsefulShare(p, Shape::kRows, Shape::kWidth, blocks, device);
  return EstimateSeconds(WorstCaseCost(problem), device,
                         mma::kShareOfF32Peak * useful / (AdjustsScores(p) ? 8 : 1));
}

// Where a sequence's keys or values lie, in elements.
template <int kKeys>
struct KeySource {
  int64_t first;            // Of key 0, unless they are paged.
  int64_t paged[2][kKeys];  // Of each key of the even and the odd steps.
};

template <typename T, typename Shape>
class MmaBlock {
 public:
  using Isa = typename Shape::Isa;
  using QueryTile = mma::Tile<Shape::kRows, Shape::kWidth>;
  using KeyTile = mma::Tile<Shape::kKeys, Shape::kWidth>;

  using Row = QueryRow;  // Its offsets are kAbsent for what must read as zero.

  // A step that starts at a key from `first` to `last` has no score to adjust or to hide.
  struct alignas(16) UnmaskedRange {
    int first;
    int last;
    float scale;  // What is left for the softmax to apply.
  };

  // The accumulators leave no registers for anything that can wait here.
  struct SharedStorage {
    QueryTile q;  // And the output, at the end.
    KeyTile k;
    KeyTile v;
    Row rows[Shape::kRows];
    Row bottom;  // The last that is present.
    KeySource<Shape::kKeys> k_source;
    KeySource<Shape::kKeys> v_source;
    float cells[4 * Isa::kRows][Shape::kThreads];
    UnmaskedRange unmasked;
    Sequence sequence;
    int64_t first_row;
    int64_t kv_head;
  };
  static_assert(sizeof(SharedStorage) <= Isa::kSharedBytes);

  __device__ __forceinline__ MmaBlock(const Params& p, SharedStorage& shared)
      : p_(p), shared_(shared) {}

  __device__ __forceinline__ void Run(QueryTiling::Tile tile, int64_t kv_head) {
    const int rows = LocateRows(tile, kv_head);
    if (rows == 0) return;
    const bool has_rows = Begin(rows);
    Sweep</*kReadsValues=*/true>(has_rows, shared_.rows[0].first_key,
                                 [&](Scores& scores, float scale) {
                                   softmax_.ToProbabilities(scores, accum_o_, scale);
                                   MultiplyPV(scores);
                                 });
    Store();
  }

 protected:
  static constexpr int64_t kAbsent = -mma::kChunk;  // Aligned, like any other offset.
  static constexpr int kKeys = Shape::kKeys;
  static constexpr int kRowBlocks = Shape::kWaveRows / mma::kBlock;
  static constexpr int kKeyBlocks = kKeys / mma::kBlock;
  static constexpr int kWidthBlocks = Shape::kWidth / mma::kBlock;

  using Scores = typename Isa::Accumulator[kRowBlocks][kKeyBlocks];
  using QueryCopy = mma::TileCopy<Isa, QueryTile, Shape::kThreads>;
  using KeyCopy = mma::TileCopy<Isa, KeyTile, Shape::kThreads>;

  __device__ __forceinline__ static int WaveRow() {
    return threadIdx.x / Isa::kLanes * Shape::kWaveRows;
  }
  __device__ __forceinline__ static unsigned Parity(unsigned first) { return first / kKeys % 2; }
  // Row r of this lane, in block i.
  __device__ __forceinline__ static int OwnRow(int i, int r) {
    return WaveRow() + i * mma::kBlock + Isa::Row(r);
  }

  // Loads the queries. Returns whether this wave has any of the `rows`.
  __device__ __forceinline__ bool Begin(int rows) {
    __syncthreads();
    // Later rows see later keys.
    const Row& top = shared_.rows[0];
    const Row& bottom = shared_.bottom;
    const bool has_rows = WaveRow() < rows;
    LocatePagedKeys(top.first_key);
    if (threadIdx.x == 0) {
      shared_.unmasked = AdjustsScores(p_)
                             ? UnmaskedRange{0, -1, 1}
                             : UnmaskedRange{bottom.first_key, top.end_key - kKeys, p_.scale};
    }
    LoadQueries();
    __syncthreads();
    return has_rows;
  }

  // Calls use(scores, scale) for each step of keys from `begin` on, in the waves that have rows.
  // The scores are masked, and `scale` is what is left to apply. `begin` may stay in shared memory.
  template <bool kReadsValues, typename Use>
  __device__ __forceinline__ void Sweep(bool has_rows, const int& begin, const Use& use) {
    KeyCopy copy;
    StartKeys(copy, begin);
    copy.Finish(shared_.k);
    for (int first = begin; first < shared_.bottom.end_key; first += kKeys) {
      Isa::template Wait<0>();
      __syncthreads();
      if constexpr (kReadsValues) StartValues(copy, first);
      LocatePagedKeys(first + kKeys);
      Scores scores;
      if (has_rows) MultiplyQK(scores);
      if constexpr (kReadsValues) copy.Finish(shared_.v);
      Isa::template Wait<0>();
      __syncthreads();
      const UnmaskedRange unmasked = shared_.unmasked;
      StartKeys(copy, first + kKeys);
      if (has_rows) {
        if (first < unmasked.first || first > unmasked.last) {
          if (AdjustsScores(p_)) ScaleAndMask(scores, first);
          MaskOutsideWindow(scores, first);
        }
        use(scores, unmasked.scale);
      }
      copy.Finish(shared_.k);
    }
    Isa::template Wait<0>();
    __syncthreads();
  }

  // Returns how many there are. One thread reads the index inputs, so that all agree on them.
  __device__ __forceinline__ int LocateRows(QueryTiling::Tile tile, int64_t kv_head) {
    if (threadIdx.x == 0) {
      shared_.sequence = ResolveSequence(p_, tile.sequence);
      const KeyPlace start = {shared_.sequence.kv_index, shared_.sequence.k_start};
      shared_.k_source.first = start.Offset(p_.k_strides, kv_head);
      shared_.v_source.first = start.Offset(p_.v_strides, kv_head);
      shared_.kv_head = kv_head;
      shared_.first_row = tile.first_row;
    }
    __syncthreads();
    const Sequence& sequence = shared_.sequence;
    const int64_t first_row = shared_.first_row;
    const auto rows =
        static_cast<int>(Clamp(sequence.queries * p_.group - first_row, 0, Shape::kRows));
    const auto row = static_cast<int>(threadIdx.x);
    if (row < rows) {
      shared_.rows[row] = LocateRow(p_, sequence, kv_head, first_row, row);
      if (row == rows - 1) shared_.bottom = shared_.rows[row];
    } else if (row < Shape::kRows) {
      shared_.rows[row] = {kAbsent, kAbsent, kAbsent, kAbsent, 0, 0};
    }
    return rows;
  }

  // In 32 bits, unlike LocateKey, whose division would be a call in the main loop.
  __device__ __forceinline__ void LocatePagedKeys(int first) {
    const auto j = static_cast<int>(threadIdx.x);
    if (!p_.paged() || j >= kKeys) return;
    int64_t k = kAbsent;
    int64_t v = kAbsent;
    if (const int key = first + j; key < shared_.bottom.end_key) {
      const auto page = static_cast<int>(p_.kv_tokens);
      const KeyPlace place = {PageAt(p_, shared_.sequence, key / page), key % page};
      k = place.Offset(p_.k_strides, shared_.kv_head);
      v = place.Offset(p_.v_strides, shared_.kv_head);
    }
    shared_.k_source.paged[Parity(first)][j] = k;
    shared_.v_source.paged[Parity(first)][j] = v;
  }

  template <typename Copy>
  __device__ __forceinline__ static mma::Source SourceAt(const void* tensor, int64_t offset,
                                                         int dim) {
    return {static_cast<const T*>(tensor) + Copy::Column() + offset,
            offset >= 0 && Copy::Column() < dim};
  }

  __device__ __forceinline__ void LoadQueries() {
    QueryCopy copy;
    copy.Start(shared_.q, [&](int i) {
      return SourceAt<QueryCopy>(p_.q, shared_.rows[QueryCopy::Row(i)].q, p_.head_dim);
    });
    copy.Finish(shared_.q);
  }

  __device__ __forceinline__ void Start(KeyCopy& copy, KeyTile& tile, const void* tensor,
                                        int64_t stride, int dim, const KeySource<kKeys>& source,
                                        int first) const {
    if (Shape::kTakesPages && p_.paged()) {
      copy.Start(tile, [&](int i) {
        return SourceAt<KeyCopy>(tensor, source.paged[Parity(first)][KeyCopy::Row(i)], dim);
      });
    } else {
      const int key = first + Shape::KeyOf(KeyCopy::Row(0));
      const int left = KeyCopy::Column() < dim ? shared_.bottom.end_key - key : 0;
      const T* own =
          static_cast<const T*>(tensor) + source.first + key * stride + KeyCopy::Column();
      copy.Start(tile, [&](int i) {
        const int ahead = Shape::KeyOf(i * KeyCopy::kStep);
        return mma::Source{own + ahead * stride, ahead < left};
      });
    }
    Isa::Commit();
  }

  __device__ __forceinline__ void StartKeys(KeyCopy& copy, int first) {
    Start(copy, shared_.k, p_.k, p_.k_strides.token, p_.head_dim, shared_.k_source, first);
  }
  __device__ __forceinline__ void StartValues(KeyCopy& copy, int first) {
    Start(copy, shared_.v, p_.v, p_.v_strides.token, p_.value_dim, shared_.v_source, first);
  }

  __device__ __forceinline__ void MultiplyQK(Scores& scores) const {
#pragma unroll
    for (int n = 0; n < kRowBlocks * kKeyBlocks; ++n) scores[n / kKeyBlocks][n % kKeyBlocks] = {};
#pragma unroll
    for (int l = 0; l < Shape::kWidth; l += mma::kBlock) {
      typename Isa::Fragment queries[kRowBlocks];
#pragma unroll
      for (int i = 0; i < kRowBlocks; ++i) {
        queries[i] =
            Isa::template Load<mma::Side::kA, false>(shared_.q, WaveRow() + i * mma::kBlock, l);
      }
#pragma unroll
      for (int j = 0; j < kKeyBlocks; ++j) {
        const auto keys = Isa::template Load<mma::Side::kB, false>(shared_.k, j * mma::kBlock, l);
#pragma unroll
        for (int i = 0; i < kRowBlocks; ++i)
          Isa::template Multiply<T>(scores[i][j], queries[i], keys);
      }
    }
  }

  // Scales, caps and masks. The scores go through this thread's own cells of shared memory, a
  // block at a time, so that this can be a loop.
  __device__ __forceinline__ void ScaleAndMask(Scores& scores, int first_key) {
    constexpr int kCells = 4 * Isa::kRows;
    const auto cell = [&](int n) -> float& { return shared_.cells[n][threadIdx.x]; };
    // Calls body(score, cell) over one block. Constant indices keep the scores in registers.
    const auto each = [&](int wanted, const auto& body) {
#pragma unroll
      for (int block = 0; block < kRowBlocks * kKeyBlocks; ++block) {
        if (block != wanted) continue;
        auto& values = scores[block / kKeyBlocks][block % kKeyBlocks].values;
#pragma unroll
        for (int n = 0; n < kCells; ++n) body(values[n / 4][n % 4], cell(n));
      }
    };
#pragma unroll 1
    for (int block = 0; block < kRowBlocks * kKeyBlocks; ++block) {
      each(block, [](float score, float& to) { to = score; });
#pragma unroll 1
      for (int n = 0; n < kCells; ++n) {
        float score = cell(n) * p_.scale;
        if (p_.softcap > 0) score = p_.softcap * tanhf(__fdividef(score, p_.softcap));
        const Row& row = shared_.rows[OwnRow(block / kKeyBlocks, n / 4)];
        const int key = first_key + block % kKeyBlocks * mma::kBlock + Isa::Column(n % 4);
        if (p_.mask.present && key < row.end_key) score = ApplyMask(p_.mask, row.mask, key, score);
        cell(n) = score;
      }
      each(block, [](float& score, float from) { score = from; });
    }
  }

  __device__ __forceinline__ void MaskOutsideWindow(Scores& scores, int first_key) const {
#pragma unroll
    for (int n = 0; n < kRowBlocks * Isa::kRows; ++n) {
      const int i = n / Isa::kRows;
      const int r = n % Isa::kRows;
      const Row& row = shared_.rows[OwnRow(i, r)];
      const int own_first = first_key + Shape::KeyOf(Isa::Column(0)) - row.first_key;
      const unsigned seen = row.end_key - row.first_key;
#pragma unroll
      for (int j = 0; j < 4 * kKeyBlocks; ++j) {
        const unsigned place = own_first + Shape::KeyOf(j / 4 * mma::kBlock) +
                               Shape::KeyOf(Isa::Column(j % 4) - Isa::Column(0));
        if (place >= seen) scores[i][j / 4].values[r][j % 4] = kHidden;
      }
    }
  }

  __device__ __forceinline__ void MultiplyPV(const Scores& probs) {
#pragma unroll
    for (int l = 0; l < kKeyBlocks; ++l) {
      typename Isa::Fragment rounded[kRowBlocks];
#pragma unroll
      for (int i = 0; i < kRowBlocks; ++i) rounded[i] = probs[i][l].template Rounded<T>();
#pragma unroll
      for (int j = 0; j < kWidthBlocks; ++j) {
        const auto values =
            Isa::template Load<mma::Side::kB, true>(shared_.v, j * mma::kBlock, l * mma::kBlock);
#pragma unroll
        for (int i = 0; i < kRowBlocks; ++i)
          Isa::template Multiply<T>(accum_o_[i][j], rounded[i], values);
      }
    }
  }

  __device__ __forceinline__ void StoreLse(int i, int r, float sum) const {
    const int64_t lse = shared_.rows[OwnRow(i, r)].lse;
    if (p_.lse != nullptr && lse != kAbsent && Isa::Column(0) == 0) {
      p_.lse[lse] = softmax_.Max(i, r) * shared_.unmasked.scale + logf(sum);
    }
  }

  // Through shared memory, so that neighbouring threads write whole rows.
  __device__ __forceinline__ void Store() {
#pragma unroll
    for (int n = 0; n < kRowBlocks * Isa::kRows; ++n) {
      const int i = n / Isa::kRows;
      const int r = n % Isa::kRows;
      const float sum = softmax_.Sum(i, r);
      StoreLse(i, r, sum);
      const float inverse = __fdividef(1, sum);
#pragma unroll
      for (int j = 0; j < 2 * kWidthBlocks; ++j) {
        const float* pair = &accum_o_[i][j / 2].values[r][j % 2 * 2];
        const unsigned column = j / 2 * mma::kBlock + Isa::Column(j % 2 * 2);
        auto* chunk = reinterpret_cast<uint32_t*>(shared_.q.At(OwnRow(i, r), column / mma::kChunk));
        chunk[column % mma::kChunk / 2] =
            sum == 0 ? 0 : gpu::Pack2<T>(pair[0] * inverse, pair[1] * inverse);
      }
    }
    __syncthreads();
#pragma unroll 4
    for (int i = 0; i < QueryCopy::kCount; ++i) {
      const int64_t offset = shared_.rows[QueryCopy::Row(i)].out;
      if (offset == kAbsent || QueryCopy::Column() >= p_.value_dim) continue;
      *reinterpret_cast<uint4*>(static_cast<T*>(p_.out) + offset + QueryCopy::Column()) =
          *QueryCopy::Place(shared_.q, i);
    }
  }

  const Params& p_;
  SharedStorage& shared_;
  WaveSoftmax<Isa, kRowBlocks> softmax_;
  typename Isa::Accumulator accum_o_[kRowBlocks][kWidthBlocks] = {};
};

}  // namespace kernelserve::attention
