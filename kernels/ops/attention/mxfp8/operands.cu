#include "kernels/lib/gpu/pack.cuh"
#include "kernels/lib/mma/gemm.cuh"
#include "kernels/lib/mxfp8/round.h"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/ops/attention/mxfp8/operands.cuh"
#include "kernels/ops/attention/op.h"

namespace kernelserve::attention::in_mxfp8 {
namespace {

// A thread block takes 32 tokens of one head, and each group of 32 lanes a square of 32 channels of
// those. A lane has the same run of channels in every eighth token.
constexpr int kSide = mxfp8::kBlock;
constexpr int kRuns = kSide / gpu::kPack;
constexpr int kTokenStep = kSide / kRuns;

// The blocks of v start at each sequence's first key and stop at its last. Pages, and keys that
// several sequences read to different lengths, therefore need a copy for each query sequence.
bool CopiesForEachReader(const Params& p) {
  return p.paged() || (p.kv_index.present && p.kv_lens.present);
}

// Describes one copy as a call: its keys `k` are rounded into `out`, which lies as its queries do.
Params CopyOf(const Params& p, Input input) {
  Params copy = p;
  if (input == kQ) {
    const int64_t outer = p.packed_q() ? 1 : p.batch;
    copy = {.dtype = p.dtype,
            .batch = outer,
            .kv_batch = outer,
            .kv_heads = p.q_heads,
            .head_dim = p.head_dim,
            .q_tokens = p.q_tokens,
            .max_keys = p.q_tokens,
            .k_strides = p.q_strides,
            .k = p.q};
  } else if (CopiesForEachReader(p)) {
    copy.cu_seqlens_q = {};
    copy.q_tokens = p.max_keys;
  } else {
    copy.kv_index = {};
    copy.batch = p.kv_batch;
    copy.cu_seqlens_q = p.cu_seqlens_k;
    copy.q_tokens = p.kv_tokens;
  }
  if (input == kV) {
    copy.head_dim = p.value_dim;
    copy.k_strides = p.v_strides;
    copy.k = p.v;
  }
  const int64_t head = copy.q_tokens * copy.head_dim;
  const bool packed = input == kQ ? p.packed_q() : copy.packed_q();
  copy.out_strides = {packed ? 0 : copy.kv_heads * head, copy.head_dim, head};
  return copy;
}

// Rounds the block in which this lane has at(0) to at(kCount - 1). The other values are in the
// lanes whose numbers differ by the bits from kNearest up to, but not including, kFarthest.
template <int kCount, int kNearest, int kFarthest, typename At>
__device__ __forceinline__ void RoundBlock(const At& at) {
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) largest = std::max(largest, mxfp8::MagnitudeBits(at(i)));
#pragma unroll
  for (int distance = kNearest; distance < kFarthest; distance *= 2) {
    largest = std::max(largest, gpu::ShuffleXor<kSide>(largest, distance));
  }
  const uint8_t scale = mxfp8::ChooseScale(largest, /*round_up=*/true);
#pragma unroll
  for (int i = 0; i < kCount; ++i) at(i) = mxfp8::RoundToScale(at(i), scale);
}

__global__ void RoundOperandKernel(const Params copy, bool along_tokens) {
  const auto heads = static_cast<unsigned>(copy.kv_heads);
  const unsigned head = blockIdx.x % heads;
  const QueryTiling::Tile tile = QueryTiling{kSide}.Locate(copy, blockIdx.x / heads);
  const Sequence sequence = ResolveSequence(copy, tile.sequence);
  if (tile.first_row >= sequence.keys) return;
  const int channel = threadIdx.x / kSide * kSide + threadIdx.x % kRuns * gpu::kPack;
  const int64_t first = tile.first_row + threadIdx.x % kSide / kRuns;
  const int64_t left = channel < copy.head_dim ? sequence.keys - first : 0;

  gpu::PackBits bits[kRuns] = {};
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    if (i * kTokenStep >= left) continue;
    const KeyPlace place = LocateKey(copy, sequence, first + i * kTokenStep);
    bits[i] = gpu::FetchWholePack(copy.k, copy.dtype, place.Offset(copy.k_strides, head) + channel);
  }
  gpu::Pack packs[kRuns];
#pragma unroll
  for (int i = 0; i < kRuns; ++i) packs[i] = gpu::DecodePack(bits[i], copy.dtype);
  if (along_tokens) {
#pragma unroll
    for (int c = 0; c < gpu::kPack; ++c) {
      RoundBlock<kRuns, kRuns, kSide>([&](int i) -> float& { return packs[i].values[c]; });
    }
  } else {
#pragma unroll
    for (gpu::Pack& pack : packs) {
      RoundBlock<gpu::kPack, 1, kRuns>([&](int c) -> float& { return pack.values[c]; });
    }
  }
  const int64_t top = (copy.packed_q() ? sequence.k_start : 0) + first;
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    if (i * kTokenStep >= left) continue;
    const int64_t offset = copy.out_strides.At(sequence.index, top + i * kTokenStep, head);
    gpu::StoreWholePack(copy.out, DType::kBF16, offset + channel, packs[i]);
  }
}

}  // namespace

Status DeclineAllButMxfp8(const Problem& problem) {
  Problem plain = problem;
  plain.attrs.erase("precision");
  KS_RETURN_IF_ERROR(DeclineOptions(plain));
  return WantsMxfp8(problem) ? Status() : Decline("it is for precision=mxfp8");
}

Result<RoundedOperands> RoundedOperands::Make(const Params& p) {
  RoundedOperands operands;
  BufferLayout workspace;
  for (const Input input : {kQ, kK, kV}) {
    const Params copy = CopyOf(p, input);
    if (QueryTiling{kSide}.Count(copy) > mma::kMaxTiles / std::max<int64_t>(copy.kv_heads, 1)) {
      return Decline("it rounds at most 2^27 vectors of each operand");
    }
    operands.offsets_[input] =
        workspace.Add(copy.total_queries() * copy.kv_heads * copy.head_dim * SizeOf(DType::kBF16));
  }
  operands.bytes_ = workspace.bytes();
  return operands;
}

Result<Params> RoundedOperands::Launch(const Params& p, const LaunchArgs& args) const {
  Params rounded = p;
  const auto round = [&](Input input, const void*& data, Strides& strides) {
    Params copy = CopyOf(p, input);
    data = copy.out = args.workspace_at<void>(offsets_[input]);
    strides = copy.out_strides;
    constexpr int kWidestWave = 64;  // Shuffles need whole waves.
    const gpu::Grid grid = {QueryTiling{kSide}.Count(copy) * copy.kv_heads,
                            static_cast<int>(RoundUp(copy.head_dim, kWidestWave))};
    return gpu::Launch(RoundOperandKernel, grid, args.stream, copy, input == kV);
  };
  KS_RETURN_IF_ERROR(round(kQ, rounded.q, rounded.q_strides));
  KS_RETURN_IF_ERROR(round(kK, rounded.k, rounded.k_strides));
  KS_RETURN_IF_ERROR(round(kV, rounded.v, rounded.v_strides));
  if (CopiesForEachReader(p)) {
    rounded.block_table = rounded.kv_index = rounded.cu_seqlens_k = {};
    rounded.kv_batch = p.batch;
    rounded.kv_tokens = p.max_keys;
  }
  return rounded;
}

}  // namespace kernelserve::attention::in_mxfp8
