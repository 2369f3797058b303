// attention.sm80_split: f32 on the tensor cores, with both GEMMs by split products.
//
// A block takes 64 rows (queries under the heads of one group), and a warp 16 of them. Keys and
// values pass through registers, where they are split, and each loads while the other is
// multiplied. A row whose sums cannot be trusted is computed again at the end, in plain f32.
#ifndef __HIP__

#include "kernels/lib/attention/tile_loop/scores.h"
#include "kernels/lib/mma/split.cuh"
#include "kernels/ops/attention/mma_rows.cuh"
#include "kernels/ops/attention/op.h"

namespace kernelserve::attention::f32 {
namespace {

using mma::kBlock, mma::Side, mma::Sm80, mma::SplitFragment;

constexpr int kRows = 64;
constexpr int kThreads = kRows / kBlock * Sm80::kLanes;

// A thread's share of kLines rows of q, k or v, on their way to shared memory.
template <int kLines, int kWidth>
class Loader {
 public:
  using Terms = mma::Tile<kLines, kWidth>[mma::kTerms];

  // Rows from `count` on read as zeros.
  template <typename LineAt>
  __device__ __forceinline__ void Fetch(const LineAt& line_at, int count, int dim) {
#pragma unroll
    for (int i = 0; i < kLines / kStep; ++i) {
      quads_[i] = {};
      if (Line(i) < count && Column() < dim) {
        quads_[i] = *reinterpret_cast<const gpu::Quad*>(line_at(Line(i)) + Column());
      }
    }
  }

  __device__ __forceinline__ void Store(Terms& terms) const {
#pragma unroll
    for (int i = 0; i < kLines / kStep; ++i) {
      mma::StoreTerms(quads_[i], terms, i * kStep / 8 * 8, Line(i % CeilDiv(8, kStep)), Column());
    }
  }

 private:
  static constexpr int kStep = kThreads / (kWidth / 4);

  __device__ __forceinline__ static int Line(int i) {
    return static_cast<int>(threadIdx.x / (kWidth / 4)) + i * kStep;
  }
  __device__ __forceinline__ static int Column() { return threadIdx.x % (kWidth / 4) * 4; }

  gpu::Quad quads_[kLines / kStep];
};

// For heads of up to kWidth channels.
template <int kWidth>
class Block {
 public:
  static constexpr int kKeys = 64 * 64 / kWidth;

  struct SharedStorage {
    typename Loader<kRows, kWidth>::Terms q;
    typename Loader<kKeys, kWidth>::Terms k;
    typename Loader<kKeys, kWidth>::Terms v;
    QueryRow rows[kRows];
    Sequence sequence;
    int64_t first_row;
  };
  static_assert(sizeof(SharedStorage) <= Sm80::kSharedBytes);

  __device__ __forceinline__ Block(const Params& p, SharedStorage& shared)
      : p_(p), shared_(shared) {}

  __device__ __forceinline__ void Run(QueryTiling::Tile tile, int64_t kv_head) {
    if (!Locate(tile, kv_head)) return;
    Loader<kRows, kWidth> queries;
    queries.Fetch([&](int row) { return Query(row); }, rows_, p_.head_dim);
    queries.Store(shared_.q);
    const int end = shared_.rows[rows_ - 1].end_key;
    Loader<kKeys, kWidth> next;
    const auto fetch_keys = [&](int first) {
      next.Fetch([&](int j) { return Key(first + j); }, end - first, p_.head_dim);
    };
    fetch_keys(shared_.rows[0].first_key);
#pragma unroll 1
    for (int first = shared_.rows[0].first_key; first < end; first += kKeys) {
      next.Store(shared_.k);
      next.Fetch([&](int j) { return Value(first + j); }, end - first, p_.value_dim);
      __syncthreads();
      Scores scores = {};
      MultiplyQK(scores);
      ScaleAndMask(first, scores);
      Softmax(scores);
      next.Store(shared_.v);
      fetch_keys(first + kKeys);
      __syncthreads();
      MultiplyPV(scores);
    }
    Store();
  }

 private:
  using Scores = Sm80::Accumulator[kKeys / kBlock];
  static constexpr int kLaneScores = 4 * kKeys / kBlock;  // Of each of a lane's rows.
  static constexpr int kLaneChannels = 4 * kWidth / kBlock;

  __device__ __forceinline__ static int WarpRow() { return threadIdx.x / Sm80::kLanes * kBlock; }
  // Of a lane's n-th value in a row of blocks.
  __device__ __forceinline__ static int Column(int n) {
    return n / 4 * kBlock + Sm80::Column(n % 4);
  }

  __device__ __forceinline__ const float* Query(int row) const {
    return static_cast<const float*>(p_.q) + shared_.rows[row].q;
  }
  __device__ __forceinline__ const float* Key(int key) const {
    return keys_ + key * p_.k_strides.token;
  }
  __device__ __forceinline__ const float* Value(int key) const {
    return values_ + key * p_.v_strides.token;
  }

  // Returns false for an idle tile. One thread reads the index inputs, so that all agree on them
  // even if their owner changes them meanwhile.
  __device__ __forceinline__ bool Locate(QueryTiling::Tile tile, int64_t kv_head) {
    if (threadIdx.x == 0) {
      shared_.sequence = ResolveSequence(p_, tile.sequence);
      shared_.first_row = tile.first_row;
    }
    __syncthreads();
    const Sequence& sequence = shared_.sequence;
    rows_ = static_cast<int>(Clamp(sequence.queries * p_.group - shared_.first_row, 0, kRows));
    if (rows_ == 0) return false;
    const KeyPlace first_key = {sequence.kv_index, sequence.k_start};
    keys_ = static_cast<const float*>(p_.k) + first_key.Offset(p_.k_strides, kv_head);
    values_ = static_cast<const float*>(p_.v) + first_key.Offset(p_.v_strides, kv_head);
    if (const int row = threadIdx.x; row < kRows) {
      shared_.rows[row] =
          row < rows_ ? LocateRow(p_, sequence, kv_head, shared_.first_row, row) : QueryRow();
    }
    __syncthreads();
    return true;
  }

  __device__ __forceinline__ void MultiplyQK(Scores& scores) const {
#pragma unroll 1
    for (int l = 0; l < p_.head_dim; l += kBlock) {
      const auto q = SplitFragment::Load<Side::kA>(shared_.q, WarpRow(), l);
#pragma unroll
      for (int j = 0; j < kKeys / kBlock; ++j) {
        mma::MultiplySplit(scores[j], q, SplitFragment::Load<Side::kB>(shared_.k, j * kBlock, l));
      }
    }
  }

  __device__ __forceinline__ void ScaleAndMask(int first_key, Scores& scores) {
#pragma unroll
    for (int r = 0; r < Sm80::kRows; ++r) {
      const QueryRow& row = shared_.rows[WarpRow() + Sm80::Row(r)];
      const int begin = row.first_key - first_key;
      const int end = row.end_key - first_key;
      const auto for_each = [&](const auto& update) {
#pragma unroll
        for (int n = 0; n < kLaneScores; ++n) {
          update(scores[n / 4].values[r][n % 4], Column(n), begin <= Column(n) && Column(n) < end);
        }
      };
      for_each([&](float& score, int /*key*/, bool visible) {
        score *= mma::kSplitUnscale;
        redo_[r] |= visible & !isfinite(score);
        score = visible ? score * p_.scale : kHidden;
      });
      if (!p_.mask.present) continue;
      // ApplyMask would branch on the dtype for each key, and so load one at a time.
      const int64_t first = row.mask + first_key * p_.mask.key_stride;
      const auto stride = static_cast<int>(p_.mask.key_stride);  // 0 or 1.
      if (p_.mask.additive) {
        const float* bias = static_cast<const float*>(p_.mask.data) + first;
        for_each([&](float& score, int key, bool visible) {
          score += visible ? bias[key * stride] : 0;
        });
      } else {
        const uint8_t* shown = static_cast<const uint8_t*>(p_.mask.data) + first;
        for_each([&](float& score, int key, bool visible) {
          if ((visible ? shown[key * stride] : 0) == 0) score = kHidden;
        });
      }
    }
  }

  // Turns the scores into probabilities, and brings the accumulators to the same scale.
  __device__ __forceinline__ void Softmax(Scores& scores) {
#pragma unroll
    for (int r = 0; r < Sm80::kRows; ++r) {
      float max = row_max_[r];
#pragma unroll
      for (int n = 0; n < kLaneScores; ++n) max = fmaxf(max, scores[n / 4].values[r][n % 4]);
      max = gpu::LaneMax<4>(max);
      const float shift = SoftmaxShift(max);
      const float rescale = expf(row_max_[r] - shift);
      float sum = 0;
#pragma unroll
      for (int n = 0; n < kLaneScores; ++n) {
        float& score = scores[n / 4].values[r][n % 4];
        score = expf(score - shift);
        sum += score;
      }
      row_max_[r] = max;
      row_sum_[r] = row_sum_[r] * rescale + sum;
#pragma unroll
      for (int n = 0; n < kLaneChannels; ++n) accum_o_[n / 4].values[r][n % 4] *= rescale;
    }
  }

  __device__ __forceinline__ void MultiplyPV(const Scores& probabilities) {
    SplitFragment left[kKeys / kBlock];
#pragma unroll
    for (int j = 0; j < kKeys / kBlock; ++j) left[j] = SplitFragment::Of(probabilities[j]);
#pragma unroll
    for (int c = 0; c < kWidth / kBlock; ++c) {
      if (c * kBlock >= p_.value_dim) break;
#pragma unroll
      for (int j = 0; j < kKeys / kBlock; ++j) {
        mma::MultiplySplit(accum_o_[c], left[j],
                           SplitFragment::Load<Side::kB, true>(shared_.v, c * kBlock, j * kBlock));
      }
    }
  }

  __device__ __forceinline__ void Store() {
    uint32_t redo_rows = 0;
#pragma unroll
    for (int r = 0; r < Sm80::kRows; ++r) {
      const float sum = gpu::LaneSum<4>(row_sum_[r]);
      if (WarpRow() + Sm80::Row(r) >= rows_) continue;
      const QueryRow& row = shared_.rows[WarpRow() + Sm80::Row(r)];
      if (p_.lse != nullptr && Column(0) == 0) p_.lse[row.lse] = row_max_[r] + logf(sum);
      const float inverse = sum == 0 ? 0 : 1 / sum;
#pragma unroll
      for (int n = 0; n < kLaneChannels; n += 2) {
        const float* values = &accum_o_[n / 4].values[r][n % 4];
        const float2 sums = {values[0] * mma::kSplitUnscale, values[1] * mma::kSplitUnscale};
        redo_[r] |= !(isfinite(sums.x) & isfinite(sums.y));
        if (Column(n) >= p_.value_dim) continue;
        *reinterpret_cast<float2*>(static_cast<float*>(p_.out) + row.out + Column(n)) =
            float2{sums.x * inverse, sums.y * inverse};
      }
      if (redo_[r]) redo_rows |= 1U << Sm80::Row(r);
    }
    redo_rows =
        gpu::LaneReduce<Sm80::kLanes>(redo_rows, [](uint32_t a, uint32_t b) { return a | b; });
    Sm80::SyncWave();  // Other lanes write these rows again.
    for (; redo_rows != 0; redo_rows &= redo_rows - 1) {
      Redo(WarpRow() + __ffs(static_cast<int>(redo_rows)) - 1);
    }
  }

  __device__ __forceinline__ float PlainScore(int i, int key) const {
    float score = 0;
#pragma unroll 2
    for (int c = 0; c < p_.head_dim; c += 4) {
      const gpu::Quad q = *reinterpret_cast<const gpu::Quad*>(Query(i) + c);
      const gpu::Quad k = *reinterpret_cast<const gpu::Quad*>(Key(key) + c);
#pragma unroll
      for (int v = 0; v < 4; ++v) score = fmaf(q.values[v], k.values[v], score);
    }
    score = tile_loop::RoundedProduct(score, p_.scale);
    return p_.mask.present ? ApplyMask(p_.mask, shared_.rows[i].mask, key, score) : score;
  }

  // One row, by a whole warp. A lane has one key's score, and every 32nd channel of the output. The
  // first pass finds the softmax's statistics, so that the second's sums cannot overflow.
  __device__ __forceinline__ void Redo(int i) const {
    constexpr int kLanes = Sm80::kLanes;
    const QueryRow& row = shared_.rows[i];
    const int lane = threadIdx.x % kLanes;
    float own_max = kHidden;
    float sum = 0;
#pragma unroll 1
    for (int key = row.first_key + lane; key < row.end_key; key += kLanes) {
      const float score = PlainScore(i, key);
      const float shift = SoftmaxShift(fmaxf(own_max, score));
      sum = sum * expf(own_max - shift) + expf(score - shift);
      own_max = fmaxf(own_max, score);
    }
    const float max = gpu::LaneMax<kLanes>(own_max);
    sum = gpu::LaneSum<kLanes>(sum * expf(own_max - SoftmaxShift(max)));
    if (p_.lse != nullptr && lane == 0) p_.lse[row.lse] = max + logf(sum);
    float out[kWidth / kLanes] = {};
#pragma unroll 1
    for (int first = row.first_key; first < row.end_key && sum != 0; first += kLanes) {
      const int count = min(row.end_key - first, kLanes);
      const float own = expf(PlainScore(i, first + min(lane, count - 1)) - SoftmaxShift(max)) / sum;
#pragma unroll 2
      for (int j = 0; j < count; ++j) {
        const float probability = gpu::ShuffleXor<kLanes>(own, lane ^ j);
#pragma unroll
        for (int n = 0; n < kWidth / kLanes; ++n) {
          const int channel = min(lane + n * kLanes, p_.value_dim - 1);
          out[n] = fmaf(probability, Value(first + j)[channel], out[n]);
        }
      }
    }
#pragma unroll
    for (int n = 0; n < kWidth / kLanes; ++n) {
      const int channel = lane + n * kLanes;
      if (channel < p_.value_dim) static_cast<float*>(p_.out)[row.out + channel] = out[n];
    }
  }

  const Params& p_;
  SharedStorage& shared_;
  const float* keys_ = nullptr;
  const float* values_ = nullptr;
  int rows_ = 0;
  float row_max_[Sm80::kRows] = {kHidden, kHidden};
  float row_sum_[Sm80::kRows] = {};  // Over this lane's keys only.
  bool redo_[Sm80::kRows] = {};
  Sm80::Accumulator accum_o_[kWidth / kBlock] = {};
};

template <int kWidth>
__global__ void __launch_bounds__(kThreads, 2)
    AttendKernel(const __grid_constant__ Params p, int tiles) {
  Block<kWidth>(p, *gpu::DynamicShared<typename Block<kWidth>::SharedStorage>())
      .Run(OwnTile(p, kRows, tiles), OwnKvHead(tiles));
}

template <int kWidth>
Plan PlanWidth(const Problem& problem, const Params& p, int tiles, const DeviceInfo& device) {
  const gpu::Grid grid = {tiles * p.kv_heads, kThreads,
                          sizeof(typename Block<kWidth>::SharedStorage)};
  const double useful = UsefulShare(p, kRows, kWidth, grid.blocks, device);
  return {.config = StrCat(kRows, "x", Block<kWidth>::kKeys, "x", kWidth),
          .estimated_seconds =
              EstimateSeconds(WorstCaseCost(problem), device, mma::kSplitShareOfF32Peak * useful),
          .launch =
              [=](const LaunchArgs& args) {
                const Params bound = Bind(p, args);
                KS_RETURN_IF_ERROR(LaunchCheckAndPad(bound, ForwardResults(bound), args.stream));
                return gpu::Launch(AttendKernel<kWidth>, grid, args.stream, bound, tiles);
              },
          .follows_strides = ViewsAreWholeRows(problem)};
}

Result<Plan> PlanSplit(const Problem& problem, const DeviceInfo& device,
                       const PlanOptions& /*options*/) {
  KS_RETURN_IF_ERROR(DeclineOptions(problem));
  const Params p = ParamsOf(problem);
  const auto fits = [](int dim) { return dim >= kBlock && dim <= 128 && dim % 4 == 0; };
  if (p.dtype != DType::kF32) return Decline("it needs f32 input");
  if (!fits(p.head_dim) || !fits(p.value_dim)) {
    return Decline("it needs D and Dv that are multiples of 4, from 16 to 128");
  }
  if (p.paged() || p.softcap != 0) return Decline("it takes neither a paged cache nor softcap");
  if (p.mask.present && SizeOf(p.mask.dtype) != 1 && p.mask.dtype != DType::kF32) {
    return Decline("it needs a mask of f32, bool or u8");
  }
  KS_ASSIGN_OR_RETURN(const int tiles, CountRowTiles(p, kRows));
  const auto plan = std::max(p.head_dim, p.value_dim) <= 64 ? PlanWidth<64> : PlanWidth<128>;
  return plan(problem, p, tiles, device);
}

// The backward pass computes the scores again as the portable kernel rounds them. With an lse of
// scores that were rounded otherwise, its gradients would miss the accuracy rule.
bool WantsLse(const Problem& problem) { return problem.has_output(kLse); }

const bool kRegistered = mma::RegisterSplit(
    {.op = "attention", .doc = "Online softmax for f32 as three bf16 terms; dense or packed."},
    PlanSplit, WantsLse);

}  // namespace
}  // namespace kernelserve::attention::f32

#endif
