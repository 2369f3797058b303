// Launches the attention's two passes, and moves the bias, the mask and the bias's gradient between
// the caller's layouts and theirs.
#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "kernels/lib/backward/sm90/attention.h"
#include "kernels/lib/backward/sm90/key_pass.cuh"
#include "kernels/lib/backward/sm90/query_pass.cuh"
#include "kernels/lib/gpu/dependent_launch.cuh"

namespace kernelserve::backward::hopper {
namespace {

__global__ void __launch_bounds__(kPassThreads, 1)
    QueryGradients(const __grid_constant__ PassArgs args) {
  RunPass<QueryPass>(args);
}

__global__ void __launch_bounds__(kPassThreads, 1)
    KeyGradients(const __grid_constant__ PassArgs args) {
  RunPass<KeyPass>(args);
}

// A tensor like the bias, in the tiles of one pass.
struct BiasView {
  BiasView(const Tensor& bias, bool owns_keys)
      : tensor{bias.data(), bias.tensor.dtype},
        batch_stride(bias.strides[1]),
        head_stride(bias.strides[2]),
        own_stride(bias.strides[3]),
        other_stride(bias.along),
        heads(static_cast<int>(bias.lines.sizes[2])),
        own(static_cast<int>(bias.lines.sizes[3])),
        other(static_cast<int>(bias.width())) {
    if (owns_keys) {
      std::swap(own_stride, other_stride);
      std::swap(own, other);
    }
    own_tiles = CeilDiv(own, kOwnTokens);
    other_tiles = CeilDiv(other, kOtherTokens);
    tiles = bias.lines.sizes[1] * heads * own_tiles * other_tiles;
  }

  // Calls visit(i, offset) for each of the thread's kScores elements of a tile that exists.
  template <typename Visit>
  __device__ void ForEach(uint32_t tile, Visit visit) const {
    const uint32_t column = tile / other_tiles;
    const uint32_t plane = column / own_tiles;
    const int first_own =
        column % own_tiles * kOwnTokens + threadIdx.x / 32 * 16 + sm90::LaneIndex() / 4;
    const int first_other = tile % other_tiles * kOtherTokens + attention::fmha::ThreadColumn();
    const int64_t corner = plane / heads * batch_stride + plane % heads * head_stride +
                           first_own * own_stride + first_other * other_stride;
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      if (first_own + 8 * RowOf(i) < own && first_other + ColumnOf(i) < other) {
        visit(i, corner + 8 * RowOf(i) * own_stride + ColumnOf(i) * other_stride);
      }
    }
  }

  TensorRef tensor;
  int64_t batch_stride, head_stride, own_stride, other_stride;
  int heads, own, other, own_tiles, other_tiles;
  int64_t tiles;
};

struct PrepareArgs {
  BiasView by_query, by_key;
  BiasTile* query_bias;
  BiasTile* key_bias;
  BiasSums* d_bias;
  int copies;  // Of d_bias.

  Tensor mask;
  int rows, batch, keys, mask_words;
  bool unmask_empty, additive_mask;
  uint4* packed_mask;
  uint32_t* row_flags;
  uint32_t* any_shift;
};

// The bias is rounded to bf16, as the scores are under autocast.
__device__ void PackBias(const BiasView& view, uint32_t tile, BiasTile* packed) {
  // The lowest finite value, which callers use as a mask, must stay finite in the exponent of 2.
  constexpr float kLargest = 2e38F;
  float values[kScores] = {};
  const auto load = [&]<typename T>(const T* data) {
    view.ForEach(tile, [&](int i, int64_t at) { values[i] = gpu::ToFloat(data[at]); });
  };
  if (view.tensor.dtype == DType::kF32) {
    load(static_cast<const float*>(view.tensor.data));
  } else if (view.tensor.dtype == DType::kF16) {
    load(static_cast<const gpu::Half*>(view.tensor.data));
  } else {
    load(static_cast<const BFloat16*>(view.tensor.data));
  }
#pragma unroll
  for (float& value : values) {
    if (fabsf(value) > kLargest && !isinf(value)) value = copysignf(kLargest, value);
  }
#pragma unroll
  for (int half = 0; half < kScores / 8; ++half) {
    uint32_t words[4];
    sm90::PackFragment<BFloat16>(words, values, half);
    packed[tile][half][threadIdx.x] = {words[0], words[1], words[2], words[3]};
  }
}

// A block takes one row. Those past the last see every key.
__device__ void PackMask(const PrepareArgs& args, uint32_t block) {
  const uint32_t group = block / kGroupRows;
  const int row = group / args.batch * kGroupRows + block % kGroupRows;
  const Tensor& mask = args.mask;
  const int64_t first = mask.first + row * mask.strides[0] + group % args.batch * mask.strides[1];
  const auto is_visible = [&](int key) {
    return key < args.keys &&
           (!mask.present() || row >= args.rows ||
            gpu::LoadFloat(mask.tensor.data, mask.tensor.dtype, first + key * mask.along) != 0);
  };
  int visible = 0;
  for (int key = 0; key < args.keys; key += kPassConsumers) {
    visible += __syncthreads_count(is_visible(key + threadIdx.x));
  }
  for (int word = threadIdx.x / 32; word < args.mask_words; word += kPassWarps) {
    const int key = word * 32 + sm90::LaneIndex();
    const uint32_t bits = __ballot_sync(~0U, visible == 0 ? key < args.keys : is_visible(key));
    uint4& words = args.packed_mask[int64_t{group} * args.mask_words + word];
    if (sm90::LaneIndex() == 0) (&words.x)[block % kGroupRows] = bits;
  }
  if (threadIdx.x != 0) return;
  uint8_t flags = 0;
  if (visible == 0 && !args.unmask_empty) flags = kUniform | (args.additive_mask ? 0 : kNoGradient);
  // A lone key's gradient is exactly 0, where the passes would leave their rounding.
  if (visible == 1 || args.keys == 1) flags |= kNoGradient;
  reinterpret_cast<uint8_t*>(args.row_flags)[block] = flags;
}

__global__ void __launch_bounds__(kPassConsumers, 4)
    PackBiasAndMask(const __grid_constant__ PrepareArgs args) {
  gpu::PdlBegin();
  if (gpu::GlobalThread() == 0) *args.any_shift = 0;
  if (blockIdx.x >= args.by_query.tiles + args.by_key.tiles) {
    PackMask(args, blockIdx.x - args.by_query.tiles - args.by_key.tiles);
    return;
  }
  const bool by_key = blockIdx.x < args.by_key.tiles;
  const uint32_t tile = by_key ? blockIdx.x : blockIdx.x - args.by_key.tiles;
  PackBias(by_key ? args.by_key : args.by_query, tile, by_key ? args.key_bias : args.query_bias);
  for (int copy = 0; by_key && copy < args.copies; ++copy) {
#pragma unroll
    for (auto& sums : args.d_bias[copy * args.by_key.tiles + tile]) sums[threadIdx.x] = {};
  }
}

__global__ void __launch_bounds__(kPassConsumers)
    UnpackBiasGradient(const BiasView view, const BiasSums* sums, int copies, bool accumulate) {
  gpu::PdlBegin();
  float values[kScores] = {};
#pragma unroll 4
  for (int copy = 0; copy < copies; ++copy) {
#pragma unroll
    for (int i = 0; i < kScores; i += 4) {
      const float4 four = sums[copy * view.tiles + blockIdx.x][i / 4][threadIdx.x];
      values[i] += four.x;
      values[i + 1] += four.y;
      values[i + 2] += four.z;
      values[i + 3] += four.w;
    }
  }
  if (accumulate) {
    const auto* before = static_cast<const float*>(view.tensor.data);
    view.ForEach(blockIdx.x, [&](int i, int64_t at) { values[i] += before[at]; });
  }
  view.ForEach(blockIdx.x, [&](int i, int64_t at) {
    gpu::StoreFloat(view.tensor.data, view.tensor.dtype, at, values[i]);
  });
}

Result<CUtensorMap> MapVectors(const Tensor& tensor, int tokens, int rows) {
  const auto& [sizes, width] = tensor.lines;
  return sm90::MakeTensorMap(tensor.data(), DType::kBF16,
                             {{width, 1, kHeadSize},
                              {sizes[3], tensor.strides[3], tokens},
                              {sizes[2], tensor.strides[2], 1},
                              {sizes[0], tensor.strides[0], rows},
                              {sizes[1], tensor.strides[1], 1}},
                             sm90::Swizzle::k64);
}

// Absent tensors are left out.
struct PassTensors {
  std::vector<Tensor> own, other, results;
};

template <typename Pass>
Status LaunchPass(void (*kernel)(PassArgs), PassArgs args, const BiasView& view,
                  const PassTensors& tensors, int64_t blocks, Stream* stream) {
  for (const Tensor& tensor : tensors.own) {
    if (!tensor.present()) continue;
    KS_ASSIGN_OR_RETURN(args.own[args.own_tensors++], MapVectors(tensor, kOwnTokens, Pass::kRows));
  }
  for (size_t i = 0; i < tensors.other.size(); ++i) {
    KS_ASSIGN_OR_RETURN(args.other[i], MapVectors(tensors.other[i], kOtherTokens, Pass::kRows));
  }
  for (size_t i = 0; i < tensors.results.size(); ++i) {
    if (!tensors.results[i].present()) continue;
    KS_ASSIGN_OR_RETURN(args.results[i], MapVectors(tensors.results[i], 16, 1));
    args.written |= 1U << i;
  }
  const int64_t rows = RoundUp(tensors.own[0].lines.sizes[0], kGroupRows);
  args.own_tiles = view.own_tiles;
  args.other_tiles = view.other_tiles;
  args.tasks = rows / Pass::kRows * (view.tiles / view.other_tiles);
  return gpu::Launch(kernel,
                     {.blocks = std::min<int64_t>(args.tasks, blocks),
                      .threads = kPassThreads,
                      .shared_bytes = sizeof(typename Pass::Storage),
                      .pdl = true},
                     stream, args);
}

Status CheckTaken(const Attention& a) {
  constexpr int64_t kMostTokens = int64_t{1} << 30;
  const auto& [sizes, width] = a.q.lines;
  if (a.q.tensor.dtype != DType::kBF16) return Decline("it multiplies in bf16");
  if (width % 8 != 0 || width > kHeadSize) return Decline("it needs heads of 8, 16, 24 or 32");
  // This bounds the counts of tasks and of tiles.
  const int64_t tokens = std::max(sizes[3], a.bias.width());
  const int64_t own_tiles = CeilDiv(tokens, kOwnTokens);
  const int64_t each = sizes[0] + kGroupRows + CeilDiv(tokens, kOtherTokens);
  const double tiles = static_cast<double>(sizes[1] * sizes[2]) * static_cast<double>(own_tiles) *
                       static_cast<double>(each);
  if (tokens > kMostTokens || 2 * tiles > kMostTokens) return Decline("it has too many tiles");
  return {};
}

// How many of the key pass's blocks share the tasks of one tile of keys. More of them fill the last
// wave better, but each has sums to clear and to add up.
int64_t BlocksPerColumn(int64_t columns, int64_t tasks, int64_t processors) {
  constexpr int64_t kBlocksInATask = 100;  // That take as long.
  int64_t best = 1;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int64_t count = 1; count <= std::min(tasks, CeilDiv(4 * processors, columns)); ++count) {
    const int64_t blocks = count * columns;
    const int64_t cost =
        kBlocksInATask * CeilDiv(blocks, processors) * CeilDiv(tasks, count) + blocks;
    if (cost < least) best = count;
    least = std::min(least, cost);
  }
  return best;
}

template <typename T>
T* Scratch(Sequence& s, int64_t count) {
  return s.Matrix(DType::kU8, count, sizeof(T)).data<T>();
}

}  // namespace

void Attend(Sequence& s, const Attention& a, const AttentionOptions& options) {
  s.Fail(CheckTaken(a));
  if (!s.ok()) return;
  const Sequence::Scope scope(s);
  const auto [rows, batch, heads, queries] = a.q.lines.sizes;
  const int64_t groups = CeilDiv(rows, kGroupRows) * batch;
  const BiasView by_query(a.bias, false);
  const BiasView by_key(a.bias, true);
  const int mask_words = by_key.own_tiles * (kOwnTokens / 32);
  const int query_tiles = by_query.own_tiles * (kOwnTokens / kOtherTokens);

  const int64_t columns = by_key.tiles / by_key.other_tiles;
  const int64_t copies = BlocksPerColumn(columns, groups / batch, s.processors());

  const PrepareArgs prepare = {.by_query = by_query,
                               .by_key = by_key,
                               .query_bias = Scratch<BiasTile>(s, by_query.tiles),
                               .key_bias = Scratch<BiasTile>(s, by_key.tiles),
                               .d_bias = Scratch<BiasSums>(s, copies * by_key.tiles),
                               .copies = static_cast<int>(copies),
                               .mask = a.mask,
                               .rows = static_cast<int>(rows),
                               .batch = static_cast<int>(batch),
                               .keys = by_key.own,
                               .mask_words = mask_words,
                               .unmask_empty = a.unmask_empty,
                               .additive_mask = a.additive_mask,
                               .packed_mask = Scratch<uint4>(s, groups * mask_words),
                               .row_flags = Scratch<uint32_t>(s, groups),
                               .any_shift = Scratch<uint32_t>(s, 1)};
  PassArgs args = {.heads = static_cast<int>(heads),
                   .batch = static_cast<int>(batch),
                   .scale = a.scale,
                   .score_to_logit = a.scale * sm90::kLog2OfE,
                   .lse_to_score = -1 / (a.scale * sm90::kLog2OfE),
                   .mask_words = mask_words,
                   .query_tiles = query_tiles,
                   .mask = prepare.packed_mask,
                   .statistics = Scratch<QueryStatistics>(s, groups * heads * query_tiles),
                   .row_flags = prepare.row_flags,
                   .any_shift = prepare.any_shift,
                   .d_bias = prepare.d_bias};
  const double scores = static_cast<double>(by_key.tiles) * kOwnTokens * kOtherTokens *
                        static_cast<double>(RoundUp(rows, kGroupRows));
  s.Launch({6 * kHeadSize * scores}, [&](Stream* stream) -> Status {
    const auto small = [](int64_t blocks) {
      return gpu::Grid{.blocks = blocks, .threads = kPassConsumers, .pdl = true};
    };
    KS_RETURN_IF_ERROR(gpu::Launch(PackBiasAndMask,
                                   small(by_query.tiles + by_key.tiles + groups * kGroupRows),
                                   stream, prepare));
    const Tensor& logits = options.gate_logits;
    args.bias = prepare.query_bias;
    KS_RETURN_IF_ERROR(
        LaunchPass<QueryPass>(QueryGradients, args, by_query,
                              {{a.q, a.d_out, logits},
                               {a.k, a.v},
                               {a.dq, logits.present() ? a.d_out : Tensor(), logits, a.out}},
                              s.processors(), stream));
    args.bias = prepare.key_bias;
    KS_RETURN_IF_ERROR(LaunchPass<KeyPass>(KeyGradients, args, by_key,
                                           {{a.k, a.v}, {a.q, a.d_out}, {a.dk, a.dv}},
                                           copies * columns, stream));
    return gpu::Launch(UnpackBiasGradient, small(by_key.tiles), stream, BiasView(a.d_bias, true),
                       prepare.d_bias, prepare.copies, options.accumulate);
  });
}

}  // namespace kernelserve::backward::hopper
