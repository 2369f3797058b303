// attention.portable: an online softmax over tiles in f32, for any GPU and any shape.
#include "kernels/core/registry.h"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/ops/attention/device.cuh"
#include "kernels/ops/attention/mxfp8.h"

namespace kernelserve::attention {
namespace {

// A block takes kTile rows (queries under the heads of one group) through kTile keys at a time.
// Its threads form a square, and each holds a patch of every kTile by kTile matrix.
constexpr int kTile = 64;
constexpr int kPatch = 4;
constexpr int kSide = kTile / kPatch;
constexpr int kThreads = kSide * kSide;
// Queries and keys pass through shared memory in slices of this many channels.
constexpr int kSlice = 32;
// A block writes up to this many tiles of output channels. A wider head takes several blocks.
constexpr int kOutTiles = 4;
constexpr int kOutChannels = kOutTiles * kTile;
constexpr int64_t kAbsent = -1;

using Patch = float[kPatch][kPatch];
using Quad = gpu::Vector<float, kPatch>;

// A factor of a product, with the summed axis first. The padding spreads a column over banks.
template <int kDepth>
struct alignas(Quad) Panel {
  float at[kDepth][kTile + kPatch];
};

struct Shared {
  union {
    struct {
      Panel<kSlice> q;
      Panel<kSlice> k;
    } slice;
    Panel<kTile> v;
  };
  Panel<kTile> weights;
  // The element offsets of the tile's rows, or kAbsent for those that must read as zero.
  int64_t q_offsets[kTile];
  int64_t k_offsets[kTile];
  int64_t v_offsets[kTile];
  int64_t mask_offsets[kTile];
  Range visible[kTile];
};
static_assert(sizeof(Shared) <= 48 << 10);

__host__ __device__ QueryTiling TilingOf(const Params& p) { return {kTile, p.group}; }

__host__ __device__ int OutBlocks(const Params& p) {
  return p.value_dim == 0 ? 1 : CeilDiv(p.value_dim, kOutChannels);
}

__device__ int PatchRow() { return static_cast<int>(threadIdx.x) / kSide * kPatch; }
__device__ int PatchColumn() { return static_cast<int>(threadIdx.x) % kSide * kPatch; }

// Calls store(row, channel, value) for kWidth channels from `first`, of the rows at `offsets`.
template <typename T, int kWidth, typename Store>
__device__ void Gather(const void* tensor, const int64_t* offsets, int first, int dim,
                       Store store) {
  const int channel = static_cast<int>(threadIdx.x) % kWidth;
#pragma unroll 8
  for (int pass = 0; pass < kTile * kWidth / kThreads; ++pass) {
    const int row = pass * (kThreads / kWidth) + static_cast<int>(threadIdx.x) / kWidth;
    const bool present = offsets[row] != kAbsent && first + channel < dim;
    const T* element = static_cast<const T*>(tensor) + offsets[row] + first + channel;
    store(row, channel, present ? gpu::ToFloat(*element) : 0.0F);
  }
}

// sum += this thread's patch of aᵀ·b. Adding each panel's product whole keeps long sums accurate.
template <int kDepth>
__device__ void AddProduct(const Panel<kDepth>& a, const Panel<kDepth>& b, Patch& sum) {
  Patch product = {};
#pragma unroll 8
  for (int depth = 0; depth < kDepth; ++depth) {
    const Quad left = *reinterpret_cast<const Quad*>(&a.at[depth][PatchRow()]);
    const Quad right = *reinterpret_cast<const Quad*>(&b.at[depth][PatchColumn()]);
#pragma unroll
    for (int i = 0; i < kPatch * kPatch; ++i) {
      product[i / kPatch][i % kPatch] += left.values[i / kPatch] * right.values[i % kPatch];
    }
  }
#pragma unroll
  for (int i = 0; i < kPatch * kPatch; ++i) {
    sum[i / kPatch][i % kPatch] += product[i / kPatch][i % kPatch];
  }
}

template <typename T>
class Block {
 public:
  __device__ Block(const Params& p, Shared& shared, QueryTiling::Tile tile, int64_t kv_head,
                   int first_channel)
      : p_(p),
        shared_(shared),
        sequence_(ResolveSequence(p, tile.sequence)),
        kv_head_(kv_head),
        first_row_(tile.first_row),
        rows_(static_cast<int>(Clamp(sequence_.queries * p.group - tile.first_row, 0, kTile))),
        first_channel_(first_channel) {}

  __device__ void Run() {
    if (rows_ == 0) return;
    LocateRows();
    const Range keys = VisibleKeys(p_, sequence_, Query(0), Query(rows_ - 1));
    for (int64_t first = keys.begin; first < keys.end; first += kTile) {
      LocateKeys({first, keys.end});
      Patch scores = {};
      MultiplyKeys(scores);
      Score(first, scores);
      Weigh(scores);
      AddValues();
    }
    Store();
  }

 private:
  __device__ int64_t Query(int row) const { return (first_row_ + row) / p_.group; }
  __device__ int64_t Head(int row) const {
    return kv_head_ * p_.group + (first_row_ + row) % p_.group;
  }

  __device__ void LocateRows() {
    const int row = static_cast<int>(threadIdx.x);
    if (row >= kTile) return;
    const int64_t query = Query(row);
    const int64_t head = Head(row);
    shared_.q_offsets[row] =
        row < rows_ ? sequence_.QueryOffset(p_.q_strides, query, head) : kAbsent;
    shared_.mask_offsets[row] = p_.mask.Row(sequence_.index, head, query);
    shared_.visible[row] = row < rows_ ? VisibleKeys(p_, sequence_, query) : Range();
  }

  __device__ void LocateKeys(Range keys) {
    __syncthreads();
    const int j = static_cast<int>(threadIdx.x);
    if (j >= kTile) return;
    shared_.k_offsets[j] = shared_.v_offsets[j] = kAbsent;
    if (j >= keys.size()) return;
    const KeyPlace place = LocateKey(p_, sequence_, keys.begin + j);
    shared_.k_offsets[j] = place.Offset(p_.k_strides, kv_head_);
    shared_.v_offsets[j] = place.Offset(p_.v_strides, kv_head_);
  }

  __device__ void MultiplyKeys(Patch& scores) {
    auto& slice = shared_.slice;
    for (int first = 0; first < p_.head_dim; first += kSlice) {
      __syncthreads();
      Gather<T, kSlice>(p_.q, shared_.q_offsets, first, p_.head_dim,
                        [&](int row, int channel, float x) { slice.q.at[channel][row] = x; });
      Gather<T, kSlice>(p_.k, shared_.k_offsets, first, p_.head_dim,
                        [&](int key, int channel, float x) { slice.k.at[channel][key] = x; });
      __syncthreads();
      if (PatchRow() < rows_) AddProduct(slice.q, slice.k, scores);
    }
  }

  // Scales, caps and masks. The rare steps go through this thread's own cells of `weights`, so
  // that they can be a loop and not sixteen copies.
  __device__ void Score(int64_t first_key, Patch& scores) {
    const bool plain = p_.softcap == 0 && !p_.mask.present;
#pragma unroll
    for (int i = 0; i < kPatch * kPatch; ++i) {
      float& score = scores[i / kPatch][i % kPatch];
      const bool visible = Visible(first_key, i);
      score = visible ? score * p_.scale : kHidden;
      if (!plain) Weight(i) = score;
    }
    if (plain) return;
#pragma unroll 1
    for (int i = 0; i < kPatch * kPatch; ++i) {
      if (!Visible(first_key, i)) continue;
      float& score = Weight(i);
      if (p_.softcap > 0) score = p_.softcap * tanhf(score / p_.softcap);
      if (!p_.mask.present) continue;
      score = ApplyMask(p_.mask, shared_.mask_offsets[PatchRow() + i / kPatch],
                        first_key + PatchColumn() + i % kPatch, score);
    }
#pragma unroll
    for (int i = 0; i < kPatch * kPatch; ++i) scores[i / kPatch][i % kPatch] = Weight(i);
  }

  // Of cell i of this thread's patch.
  __device__ bool Visible(int64_t first_key, int i) const {
    return shared_.visible[PatchRow() + i / kPatch].Contains(first_key + PatchColumn() +
                                                             i % kPatch);
  }
  __device__ float& Weight(int i) {
    return shared_.weights.at[PatchColumn() + i % kPatch][PatchRow() + i / kPatch];
  }

  // Writes the tile's weights, and brings the sums so far to the same scale.
  __device__ void Weigh(const Patch& scores) {
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      float max = max_[i];
      for (const float score : scores[i]) max = fmaxf(max, score);
      max = gpu::LaneMax<kSide>(max);
      const float shift = SoftmaxShift(max);
      const float decay = expf(max_[i] - shift);
      max_[i] = max;
      sum_[i] *= decay;
#pragma unroll
      for (int j = 0; j < kPatch; ++j) {
        const float weight = expf(scores[i][j] - shift);
        Weight(i * kPatch + j) = weight;
        sum_[i] += weight;
#pragma unroll
        for (Patch& out : out_) out[i][j] *= decay;
      }
    }
  }

  __device__ void AddValues() {
#pragma unroll
    for (int tile = 0; tile < kOutTiles; ++tile) {
      const int first = first_channel_ + tile * kTile;
      if (first >= p_.value_dim) break;
      __syncthreads();
      Gather<T, kTile>(p_.v, shared_.v_offsets, first, p_.value_dim,
                       [&](int key, int channel, float x) { shared_.v.at[key][channel] = x; });
      __syncthreads();
      if (PatchRow() < rows_) AddProduct(shared_.weights, shared_.v, out_[tile]);
    }
  }

  __device__ void Store() {
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      const float sum = gpu::LaneSum<kSide>(sum_[i]);
      const int row = PatchRow() + i;
      if (row >= rows_) continue;
      const int64_t query = Query(row);
      const int64_t head = Head(row);
      if (p_.lse != nullptr && first_channel_ == 0 && PatchColumn() == 0) {
        p_.lse[sequence_.QueryOffset(p_.lse_strides, query, head)] = max_[i] + logf(sum);
      }
      T* out = static_cast<T*>(p_.out) + sequence_.QueryOffset(p_.out_strides, query, head);
      const float inverse = 1 / sum;
#pragma unroll
      for (int j = 0; j < kOutTiles * kPatch; ++j) {
        const int channel = first_channel_ + j / kPatch * kTile + PatchColumn() + j % kPatch;
        const float value = sum == 0 ? 0 : out_[j / kPatch][i][j % kPatch] * inverse;
        if (channel < p_.value_dim) out[channel] = gpu::FromFloat<T>(value);
      }
    }
  }

  const Params& p_;
  Shared& shared_;
  Sequence sequence_;
  int64_t kv_head_;
  int64_t first_row_;
  int rows_;
  int first_channel_;
  float max_[kPatch] = {kHidden, kHidden, kHidden, kHidden};
  float sum_[kPatch] = {};  // Over this thread's columns only.
  Patch out_[kOutTiles] = {};
};

template <typename T>
__global__ void __launch_bounds__(kThreads) Attend(const Params p) {
  // Raw storage, as shared variables may not have initialisers.
  alignas(Shared) __shared__ char storage[sizeof(Shared)];
  const QueryTiling tiling = TilingOf(p);
  const int64_t tiles = tiling.Count(p);
  const int64_t task = blockIdx.x / OutBlocks(p);
  // Backwards, as the last tile of a causal sequence takes longest.
  Block<T>(p, *reinterpret_cast<Shared*>(storage), tiling.Locate(p, tiles - 1 - task % tiles),
           task / tiles, static_cast<int>(blockIdx.x) % OutBlocks(p) * kOutChannels)
      .Run();
}

__global__ void CheckAndPadKernel(const Params p, const Results results) {
  CheckAndPad(p, results);
}

double EstimateTime(const Problem& problem, const Params& p, const DeviceInfo& device,
                    int64_t blocks) {
  // A tile costs the same however few rows it has, and few blocks leave processors idle.
  const int64_t rows = CeilDiv(p.total_queries(), std::max<int64_t>(p.batch, 1)) * p.group;
  const double filled = static_cast<double>(Clamp(rows, 1, kTile)) / kTile;
  const double busy = static_cast<double>(Clamp(blocks, 1, device.processors)) / device.processors;
  return EstimateSeconds(WorstCaseCost(problem), device, 0.1 * filled * busy / OutBlocks(p));
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& /*options*/) {
  if (WantsMxfp8(problem)) return PlanMxfp8OnGpu(problem, device);
  const Params p = ParamsOf(problem);
  const gpu::Grid grid = {TilingOf(p).Count(p) * p.kv_heads * OutBlocks(p), kThreads};
  const auto kernel = gpu::DispatchFloat(p.dtype, [&]<typename T>() { return &Attend<T>; });
  return Plan{
      .estimated_seconds = EstimateTime(problem, p, device, grid.blocks),
      .launch =
          [=](const LaunchArgs& args) {
            const Params bound = Bind(p, args);
            KS_RETURN_IF_ERROR(LaunchCheckAndPad(bound, ForwardResults(bound), args.stream));
            return gpu::Launch(kernel, grid, args.stream, bound);
          },
  };
}

const bool kRegistered = RegisterKernel({
    .op = "attention",
    .name = "attention.portable",
    .doc = "Tiled online softmax in f32, for every shape and option.",
    .backend = gpu::kBackend,
    .plan = PlanPortable,
});

}  // namespace

Status LaunchCheckAndPad(const Params& p, const Results& results, Stream* stream) {
  if (!p.has_indices()) return {};
  return gpu::Launch(CheckAndPadKernel, gpu::StridingGrid(CheckAndPadThreads(p)), stream, p,
                     results);
}

}  // namespace kernelserve::attention
