// One block of attention.sm80_masked: the main loop of mma_block.cuh, for scores under a mask and a
// bias. It skips the steps that the mask hides, and does not read the mask where it shows a step
// whole. What it must read goes from global memory straight to the lane that holds those scores.
#pragma once

#include "kernels/lib/attention/bias.h"
#include "kernels/lib/attention/mask_blocks.cuh"
#include "kernels/lib/mma/sm80.cuh"
#include "kernels/ops/attention/mma_block.cuh"

namespace kernelserve::attention::masked {

using mma::Sm80;

template <int kWidthIn>
struct MaskedShape : MmaShape<Sm80, kWidthIn> {
  // A step lies in one block of the mask, and leaves registers for a bias on its scores.
  static constexpr int kKeys = kWidthIn <= 64 ? 64 : 32;
  static constexpr bool kTakesPages = false;

  // Of 32 columns, lane t of a row holds those at 2t and 2t + 1 of each eight. In this order they
  // are keys 8t to 8t + 7, whose bias is one load.
  __device__ static constexpr int KeyOf(int row) {
    return (row & ~0b11110) | (row & 0b00110) << 2 | (row & 0b11000) >> 2;
  }
};

// What the kernel takes beside Params.
struct Adjustments {
  Bias bias;
  MaskBlocks blocks;
};

template <typename T, typename Shape>
class MaskedBlock : MmaBlock<T, Shape> {
  using Base = MmaBlock<T, Shape>;
  using Base::kKeys, Base::kRowBlocks, Base::p_;
  using typename Base::Scores;

  // Steps are classified this many at a time, one by each thread.
  static constexpr int kRound = Shape::kThreads;
  // In the order in which they apply.
  enum Term : uint8_t { kBiasTerm, kMaskTerm, kTerms };

 public:
  struct SharedStorage : Base::SharedStorage {
    Mask terms[kTerms];
    int64_t term_rows[kTerms][Shape::kRows];
    int64_t planes[Shape::kRows];  // Where each row's head starts in MaskBlocks.
    int first_query;
    int last_query;
    int heads;  // The tile's first rows that differ in their planes.
    Coverage coverage[kRound];
  };
  static_assert(sizeof(SharedStorage) <= Sm80::kSharedBytes);
  static_assert(MaskBlocks::kSize % kKeys == 0);

  __device__ __forceinline__ MaskedBlock(const Params& p, const Adjustments& adjustments,
                                         SharedStorage& shared)
      : Base(p, shared), adjustments_(adjustments), shared_(shared) {}

  __device__ __forceinline__ void Run(QueryTiling::Tile tile, int64_t kv_head) {
    const int rows = Base::LocateRows(tile, kv_head);
    if (rows == 0) return;
    LocateTerms(rows);
    __syncthreads();
    const auto& top = shared_.rows[0];
    const auto& bottom = shared_.bottom;
    if (threadIdx.x == 0) {
      shared_.unmasked = {bottom.first_key, top.end_key - kKeys, AddsToScores() ? 1 : p_.scale};
    }
    Base::LoadQueries();
    Sm80::Commit();
    for (int start = top.first_key / kKeys * kKeys; start < bottom.end_key;
         start += kRound * kKeys) {
      __syncthreads();
      shared_.coverage[threadIdx.x] = Classify(start + static_cast<int>(threadIdx.x) * kKeys);
      __syncthreads();
      RunRound(start, Base::WaveRow() < rows);
    }
    Sm80::Wait<0>();
    __syncthreads();
    Base::Store();
  }

 private:
  // A lane's scores of one step are packs of eight neighbouring keys.
  static constexpr int kPackSpan = 2 * mma::kBlock;
  static constexpr int kRowPacks = kKeys / kPackSpan;
  static constexpr int kPacks = kRowBlocks * Sm80::kRows * kRowPacks;

  // The scores are then scaled before the softmax. Dividing a bias by the scale would instead turn
  // the lowest finite value into -inf, and a row that is all that value into a row without keys.
  __device__ __forceinline__ bool AddsToScores() const {
    return adjustments_.bias.elements.present || p_.mask.additive;
  }

  __device__ __forceinline__ void LocateTerms(int rows) {
    const auto row = static_cast<int>(threadIdx.x);
    if (row >= Shape::kRows) return;
    const int64_t sequence = shared_.sequence.index;
    const int64_t query = (shared_.first_row + row) / p_.group;
    const int64_t head = (shared_.kv_head - query) * p_.group + shared_.first_row + row;
    shared_.term_rows[kBiasTerm][row] = adjustments_.bias.Row(sequence, head, query);
    shared_.term_rows[kMaskTerm][row] = shared_.rows[row].mask;
    shared_.planes[row] = adjustments_.blocks.Plane(sequence, head);
    if (row == rows - 1) shared_.last_query = static_cast<int>(query);
    if (row != 0) return;
    shared_.first_query = static_cast<int>(query);
    shared_.heads = p_.mask.head_stride != 0 ? static_cast<int>(Clamp(p_.group, 1, rows)) : 1;
    shared_.terms[kBiasTerm] = adjustments_.bias.elements;
    shared_.terms[kMaskTerm] = p_.mask;
  }

  // What the mask does to the tile's rows in the step that starts at key `first`.
  __device__ __forceinline__ Coverage Classify(int first) const {
    constexpr int kSize = MaskBlocks::kSize;
    if (first >= shared_.bottom.end_key) return kNoPairs;
    if (!p_.mask.present) return kShown;
    int joined = kNoPairs;
#pragma unroll 1
    for (int row = 0; row < shared_.heads; ++row) {
#pragma unroll 1
      for (int query = shared_.first_query / kSize * kSize; query <= shared_.last_query;
           query += kSize) {
        joined |= adjustments_.blocks.At(shared_.planes[row], query, first);
      }
    }
    return static_cast<Coverage>(joined);
  }

  // The round's first step from `step` on that the mask does not hide, or kRound.
  __device__ __forceinline__ int NextStep(int step) const {
    while (step < kRound && shared_.coverage[step] == kMasked) ++step;
    return step < kRound && shared_.coverage[step] != kNoPairs ? step : kRound;
  }

  // The values load while the keys are multiplied, and the next keys while the values are.
  __device__ __forceinline__ void RunRound(int start, bool has_rows) {
    typename Base::KeyCopy copy;
    int step = NextStep(0);
    if (step < kRound) Base::StartKeys(copy, start + step * kKeys);
    while (step < kRound) {
      const int first = start + step * kKeys;
      const bool mixed = shared_.coverage[step] == kMixed;
      Sm80::Wait<0>();
      __syncthreads();
      Base::StartValues(copy, first);
      Scores scores;
      if (has_rows) Base::MultiplyQK(scores);
      step = NextStep(step + 1);
      Sm80::Wait<0>();
      __syncthreads();
      if (step < kRound) Base::StartKeys(copy, start + step * kKeys);
      if (!has_rows) continue;
      if (mixed || AddsToScores()) Adjust(scores, first, mixed);
      const auto unmasked = shared_.unmasked;
      if (first < unmasked.first || first > unmasked.last) Base::MaskOutsideWindow(scores, first);
      Base::softmax_.ToProbabilities(scores, Base::accum_o_, unmasked.scale);
      Base::MultiplyPV(scores);
    }
  }

  // Score i of one of this lane's packs.
  __device__ __forceinline__ static float& At(Scores& scores, int pack, int i) {
    const int n = pack / kRowPacks;
    return scores[n / Sm80::kRows][pack % kRowPacks * 2 + i / 4].values[n % Sm80::kRows][i % 4];
  }

  struct PackPlace {
    int64_t row;  // Its offset in the term.
    int key;
    int count;  // The keys before the row's window ends. The term may end there too.
  };

  __device__ __forceinline__ PackPlace Locate(int term, int first, int pack) const {
    const int n = pack / kRowPacks;
    const int row = Base::OwnRow(n / Sm80::kRows, n % Sm80::kRows);
    const int key = first + pack % kRowPacks * kPackSpan + Shape::KeyOf(Sm80::Column(0));
    return {shared_.term_rows[term][row], key,
            min(max(shared_.rows[row].end_key - key, 0), gpu::kPack)};
  }

  // Scales, and applies the bias and, in a mixed step, the mask.
  __device__ __forceinline__ void Adjust(Scores& scores, int first, bool mixed) const {
    float scale = AddsToScores() ? p_.scale : 1;  // The first term's multiply-add applies it.
    const int end = mixed ? kTerms : kMaskTerm;
#pragma unroll 1
    for (int term = adjustments_.bias.elements.present ? kBiasTerm : kMaskTerm; term < end;
         ++term) {
      if (shared_.terms[term].additive && shared_.terms[term].key_stride == 1) {
        AddDense(scores, term, first, scale);
      } else {
        ApplyAny(scores, term, first, scale);
      }
      scale = 1;
    }
    if (scale == 1) return;
#pragma unroll
    for (int n = 0; n < kPacks * gpu::kPack; ++n)
      At(scores, n / gpu::kPack, n % gpu::kPack) *= scale;
  }

  // A bias is read in every step, so all its loads start before the first is used.
  __device__ __forceinline__ void AddDense(Scores& scores, int term, int first, float scale) const {
    const void* const data = shared_.terms[term].data;
    const DType dtype = shared_.terms[term].dtype;
    gpu::PackBits bits[kPacks];
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const PackPlace place = Locate(term, first, pack);
      bits[pack] = gpu::FetchPack(data, dtype, place.row + place.key, place.count);
    }
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const gpu::Pack bias = gpu::DecodePack(bits[pack], dtype);
#pragma unroll
      for (int i = 0; i < gpu::kPack; ++i) {
        At(scores, pack, i) = fmaf(At(scores, pack, i), scale, bias.values[i]);
      }
    }
  }

  // A loop, with one copy of LoadBias. Constant indices keep the scores in registers.
  __device__ __forceinline__ void ApplyAny(Scores& scores, int term, int first, float scale) const {
    const Mask& mask = shared_.terms[term];
#pragma unroll 1
    for (int wanted = 0; wanted < kPacks; ++wanted) {
      const PackPlace place = Locate(term, first, wanted);
      const gpu::Pack bias = LoadBias(mask, place.row, place.key, place.count);
      const bool additive = mask.additive;
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        if (pack != wanted) continue;
#pragma unroll
        for (int i = 0; i < gpu::kPack; ++i) {
          // A false element hides a score that is NaN, too.
          float& score = At(scores, pack, i);
          score = additive || bias.values[i] == 0 ? fmaf(score, scale, bias.values[i]) : kHidden;
        }
      }
    }
  }

  const Adjustments& adjustments_;
  SharedStorage& shared_;
};

}  // namespace kernelserve::attention::masked
