// attention.portable: an online softmax over tiles in f32, for any GPU and any shape.
#include "kernels/lib/attention/device.cuh"
#include "kernels/lib/attention/tile_loop/block.cuh"
#include "kernels/lib/attention/tile_loop/plan.h"
#include "kernels/lib/gpu/pack.cuh"
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/ops/attention/sinks.h"

namespace kernelserve::attention {
namespace {

// A block takes kTile rows (queries under the heads of one group) through kTile keys at a time.
// Its threads share out each matrix as the tile loop's do.
using tile_loop::AddProduct, tile_loop::SharedRow, tile_loop::ThreadTile, tile_loop::ThreadColumn,
    tile_loop::ThreadRow;
using tile_loop::kAbsent, tile_loop::kSide, tile_loop::kSlice, tile_loop::kThreads,
    tile_loop::kThreadTile, tile_loop::kTile;
// A block writes up to this many tiles of output channels. A wider head takes several blocks.
constexpr int kOutTiles = 4;
constexpr int kOutChannels = kOutTiles * kTile;

struct alignas(tile_loop::Quad) SharedStorage {
  union {
    struct {
      SharedRow q[kSlice];
      SharedRow k[kSlice];
    } slice;
    SharedRow v[kTile];
  };
  SharedRow probs[kTile];
  // The element offsets of the tile's rows, or kAbsent for those that must read as zero.
  int64_t q_offsets[kTile];
  int64_t k_offsets[kTile];
  int64_t v_offsets[kTile];
  int64_t mask_offsets[kTile];
  int64_t bias_offsets[kTile];
  Range visible[kTile];
};
static_assert(sizeof(SharedStorage) <= 48 << 10);

__host__ __device__ QueryTiling TilingOf(const Params& p) { return {kTile, p.group}; }

__host__ __device__ int OutBlocks(const Params& p) {
  return p.value_dim == 0 ? 1 : CeilDiv(p.value_dim, kOutChannels);
}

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

template <typename T>
class Block {
 public:
  __device__ Block(const Params& p, const Bias& bias, SharedStorage& shared, QueryTiling::Tile tile,
                   int64_t kv_head, int first_channel)
      : p_(p),
        bias_(bias),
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
      if (p_.mask.present && MaskHides(first)) continue;
      LocateKeys({first, keys.end});
      ThreadTile scores = {};
      MultiplyQK(scores);
      ScaleAndMask(first, scores);
      Softmax(scores);
      MultiplyPV();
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
    shared_.bias_offsets[row] = bias_.Row(sequence_.index, head, query);
    shared_.visible[row] = row < rows_ ? VisibleKeys(p_, sequence_, query) : Range();
  }

  // Whether no row sees a key of the tile. A thread stops at the first pair that is shown.
  __device__ bool MaskHides(int64_t first_key) const {
    __syncthreads();
    bool shows = false;
#pragma unroll 1
    for (int i = 0; i < kThreadTile * kThreadTile && !shows; ++i) {
      shows =
          Visible(first_key, i) && Apply(p_.mask, shared_.mask_offsets, first_key, i, 0) != kHidden;
    }
    return __syncthreads_or(shows) == 0;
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

  __device__ void MultiplyQK(ThreadTile& scores) {
    auto& slice = shared_.slice;
    for (int first = 0; first < p_.head_dim; first += kSlice) {
      __syncthreads();
      Gather<T, kSlice>(p_.q, shared_.q_offsets, first, p_.head_dim,
                        [&](int row, int channel, float x) { slice.q[channel][row] = x; });
      Gather<T, kSlice>(p_.k, shared_.k_offsets, first, p_.head_dim,
                        [&](int key, int channel, float x) { slice.k[channel][key] = x; });
      __syncthreads();
      if (ThreadRow() < rows_) AddProduct<kSlice>(slice.q, slice.k, scores);
    }
  }

  // Scales, caps and masks. The rare steps go through this thread's own cells of `probs`, so
  // that they can be a loop and not sixteen copies.
  __device__ void ScaleAndMask(int64_t first_key, ThreadTile& scores) {
    const bool plain = p_.softcap == 0 && !p_.mask.present && !bias_.elements.present;
#pragma unroll
    for (int i = 0; i < kThreadTile * kThreadTile; ++i) {
      float& score = scores[i / kThreadTile][i % kThreadTile];
      const bool visible = Visible(first_key, i);
      score = visible ? score * p_.scale : kHidden;
      if (!plain) Probability(i) = score;
    }
    if (plain) return;
#pragma unroll 1
    for (int i = 0; i < kThreadTile * kThreadTile; ++i) {
      if (!Visible(first_key, i)) continue;
      float& score = Probability(i);
      if (p_.softcap > 0) score = p_.softcap * tanhf(score / p_.softcap);
      if (bias_.elements.present)
        score = Apply(bias_.elements, shared_.bias_offsets, first_key, i, score);
      if (p_.mask.present) score = Apply(p_.mask, shared_.mask_offsets, first_key, i, score);
    }
#pragma unroll
    for (int i = 0; i < kThreadTile * kThreadTile; ++i)
      scores[i / kThreadTile][i % kThreadTile] = Probability(i);
  }

  // These take cell i of the thread tile.
  __device__ bool Visible(int64_t first_key, int i) const {
    return shared_.visible[ThreadRow() + i / kThreadTile].Contains(first_key + ThreadColumn() +
                                                                   i % kThreadTile);
  }
  __device__ static float Apply(const Mask& mask, const int64_t* rows, int64_t first_key, int i,
                                float score) {
    return ApplyMask(mask, rows[ThreadRow() + i / kThreadTile],
                     first_key + ThreadColumn() + i % kThreadTile, score);
  }
  __device__ float& Probability(int i) {
    return shared_.probs[ThreadColumn() + i % kThreadTile][ThreadRow() + i / kThreadTile];
  }

  // Writes the tile's probabilities, and brings the accumulators to the same scale.
  __device__ void Softmax(const ThreadTile& scores) {
#pragma unroll
    for (int i = 0; i < kThreadTile; ++i) {
      float max = row_max_[i];
      for (const float score : scores[i]) max = fmaxf(max, score);
      max = gpu::LaneMax<kSide>(max);
      const float shift = SoftmaxShift(max);
      const float rescale = expf(row_max_[i] - shift);
      row_max_[i] = max;
      row_sum_[i] *= rescale;
#pragma unroll
      for (int j = 0; j < kThreadTile; ++j) {
        const float probability = expf(scores[i][j] - shift);
        Probability(i * kThreadTile + j) = probability;
        row_sum_[i] += probability;
#pragma unroll
        for (ThreadTile& out : accum_o_) out[i][j] *= rescale;
      }
    }
  }

  __device__ void MultiplyPV() {
#pragma unroll
    for (int tile = 0; tile < kOutTiles; ++tile) {
      const int first = first_channel_ + tile * kTile;
      if (first >= p_.value_dim) break;
      __syncthreads();
      Gather<T, kTile>(p_.v, shared_.v_offsets, first, p_.value_dim,
                       [&](int key, int channel, float x) { shared_.v[key][channel] = x; });
      __syncthreads();
      if (ThreadRow() < rows_) AddProduct<kTile>(shared_.probs, shared_.v, accum_o_[tile]);
    }
  }

  __device__ void Store() {
#pragma unroll
    for (int i = 0; i < kThreadTile; ++i) {
      const float sum = gpu::LaneSum<kSide>(row_sum_[i]);
      const int row = ThreadRow() + i;
      if (row >= rows_) continue;
      const int64_t query = Query(row);
      const int64_t head = Head(row);
      if (p_.lse != nullptr && first_channel_ == 0 && ThreadColumn() == 0) {
        p_.lse[sequence_.QueryOffset(p_.lse_strides, query, head)] = row_max_[i] + logf(sum);
      }
      T* out = static_cast<T*>(p_.out) + sequence_.QueryOffset(p_.out_strides, query, head);
      const float inverse = 1 / sum;
#pragma unroll
      for (int j = 0; j < kOutTiles * kThreadTile; ++j) {
        const int channel =
            first_channel_ + j / kThreadTile * kTile + ThreadColumn() + j % kThreadTile;
        const float value = sum == 0 ? 0 : accum_o_[j / kThreadTile][i][j % kThreadTile] * inverse;
        if (channel < p_.value_dim) out[channel] = gpu::FromFloat<T>(value);
      }
    }
  }

  const Params& p_;
  const Bias& bias_;
  SharedStorage& shared_;
  Sequence sequence_;
  int64_t kv_head_;
  int64_t first_row_;
  int rows_;
  int first_channel_;
  float row_max_[kThreadTile] = {kHidden, kHidden, kHidden, kHidden};
  float row_sum_[kThreadTile] = {};  // Over this thread's columns only.
  ThreadTile accum_o_[kOutTiles] = {};
};

template <typename T>
__global__ void __launch_bounds__(kThreads) Attend(const Params p, const Bias bias) {
  // Raw storage, as shared variables may not have initialisers.
  alignas(SharedStorage) __shared__ char storage[sizeof(SharedStorage)];
  const QueryTiling tiling = TilingOf(p);
  const int64_t tiles = tiling.Count(p);
  const int64_t task = blockIdx.x / OutBlocks(p);
  // Backwards, as the last tile of a causal sequence takes longest.
  Block<T>(p, bias, *reinterpret_cast<SharedStorage*>(storage),
           tiling.Locate(p, tiles - 1 - task % tiles), task / tiles,
           static_cast<int>(blockIdx.x) % OutBlocks(p) * kOutChannels)
      .Run();
}

double EstimateTime(const Problem& problem, const Params& p, const DeviceInfo& device,
                    int64_t blocks) {
  // A tile costs the same however few rows it has, and few blocks leave processors idle.
  const int64_t rows = CeilDiv(p.total_queries(), std::max<int64_t>(p.batch, 1)) * p.group;
  const double filled = static_cast<double>(Clamp(rows, 1, kTile)) / kTile;
  const double busy = static_cast<double>(Clamp(blocks, 1, device.processors)) / device.processors;
  return EstimateSeconds(WorstCaseCost(problem), device, 0.1 * filled * busy / OutBlocks(p));
}

__global__ void SinkKernel(const SinkPass pass) {
  const int64_t packs = CeilDiv(pass.width, gpu::kPack);
  for (int64_t i = gpu::GlobalThread(); i < pass.rows * packs; i += gpu::GridThreads()) {
    const int64_t row = i / packs;
    const int64_t column = i % packs * gpu::kPack;
    const int count = gpu::PackCount(pass.width - column);
    gpu::Pack pack = gpu::LoadPack(pass.out, pass.dtype, row * pass.width + column, count);
    const float factor = pass.FactorOf<gpu::DeviceElements>(row);
#pragma unroll
    for (float& value : pack.values) value *= factor;
    gpu::StorePack(pass.out, pass.dtype, row * pass.width + column, count, pack);
  }
}

Status ApplySinks(const SinkPass& pass, const LaunchArgs& args) {
  const int64_t packs = pass.rows * CeilDiv(pass.width, gpu::kPack);
  return gpu::Launch(SinkKernel, gpu::StridingGrid(packs), args.stream, pass);
}

Result<Plan> PlanPortable(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& options) {
  if (problem.has_input(kSinks)) return PlanWithSinks(problem, device, options, ApplySinks);
  if (WantsMxfp8(problem)) return tile_loop::PlanOnGpu(Mxfp8Variant(problem), device);
  const Params p = ParamsOf(problem);
  const Bias bias = BiasOf(problem, p);
  const gpu::Grid grid = {TilingOf(p).Count(p) * p.kv_heads * OutBlocks(p), kThreads};
  const auto kernel = gpu::DispatchFloat(p.dtype, [&]<typename T>() { return &Attend<T>; });
  return Plan{
      .estimated_seconds = EstimateTime(problem, p, device, grid.blocks),
      .launch =
          [=](const LaunchArgs& args) {
            const Params bound = Bind(p, args);
            KS_RETURN_IF_ERROR(LaunchCheckAndPad(bound, ForwardResults(bound), args.stream));
            return gpu::Launch(kernel, grid, args.stream, bound, Bind(bias, args));
          },
      .follows_strides = ViewsAreWholeRows(problem),
  };
}

const bool kRegistered = gpu::RegisterPortableKernel(
    "attention", "Tiled online softmax in f32, for every shape and option.", PlanPortable);

}  // namespace

}  // namespace kernelserve::attention
