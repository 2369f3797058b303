// The launches before and after the backward kernel. In both, a block takes one slot: a tile of
// queries of one head.
#include <numbers>

#include "kernels/backends/gpu/elements.cuh"
#include "kernels/lib/reduce/warp.cuh"
#include "kernels/lib/sm90/attention/backward_recompute.cuh"
#include "kernels/lib/sm90/sync.cuh"

namespace kernelserve::attention::fmha::backward {
namespace {

constexpr int kQueryLanes = kQuad;  // That share one query's delta.
constexpr int kRun = 8;             // The channels in 16 bytes.
constexpr int kDeltaChannels = 128;

struct Slot {
  Sequence sequence;
  int64_t head;
  int64_t first_query;
  int64_t index;

  __device__ Slot(const Args& args, const TileShape& shape) {
    const auto heads = static_cast<uint32_t>(args.p.q_heads);
    const uint32_t tile = blockIdx.x / heads;
    const auto place = QueryTiling{shape.queries}.Locate(args.p, tile);
    sequence = ResolveSequence(args.p, place.sequence);
    head = blockIdx.x % heads;
    first_query = place.first_row;
    index = head * args.query_tiles + tile;
  }

  __device__ bool Has(int query) const { return first_query + query < sequence.queries; }
  __device__ int64_t Offset(const Strides& strides, int query) const {
    return sequence.QueryOffset(strides, first_query + query, head);
  }
};

// This lane's share of d_out·out, over the kDeltaChannels from `first`. All its loads are in flight
// at once.
template <typename T>
__device__ float PartialDelta(const Args& args, int64_t offset, int first) {
  constexpr int kLoads = kDeltaChannels / (kQueryLanes * kRun);
  uint4 out[kLoads] = {};
  uint4 d_out[kLoads] = {};
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int c = first + (i * kQueryLanes + threadIdx.x % kQueryLanes) * kRun;
    const auto load = [&](const void* data) {
      return __ldg(reinterpret_cast<const uint4*>(static_cast<const T*>(data) + offset + c));
    };
    if (c >= args.p.value_dim) continue;
    out[i] = load(args.p.out);
    d_out[i] = load(args.d_out_data);
  }
  float sum = 0;
  const auto add = [&](uint32_t left, uint32_t right) {
    const float2 a = gpu::Unpack2<T>(left);
    const float2 b = gpu::Unpack2<T>(right);
    sum += a.x * b.x + a.y * b.y;
  };
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    add(out[i].x, d_out[i].x);
    add(out[i].y, d_out[i].y);
    add(out[i].z, d_out[i].z);
    add(out[i].w, d_out[i].w);
  }
  return sum;
}

// The bounds keep the rare recomputation from taking registers that the usual path needs for its
// occupancy.
template <typename T, bool kSweeps>
__global__ void __launch_bounds__(96 * kQueryLanes, kSweeps ? 2 : 3)
    Preprocess(const __grid_constant__ Args args, const TileShape shape) {
  sm90::PdlLaunchDependents();
  if (gpu::GlobalThread() == 0 && args.schedule.claimed != nullptr) {
    for (int i = 0; i < (kSweeps ? kMostLaunches : 1); ++i) args.schedule.claimed[i] = 0;
  }
  const Slot slot(args, shape);
  if (!slot.Has(0)) return;
  if (!kSweeps || args.dq_accum != nullptr) {
    auto* dq_accum = reinterpret_cast<float4*>(args.dq_accum + slot.index * shape.dq_floats());
    for (int i = threadIdx.x; i < shape.dq_floats() / 4; i += blockDim.x) dq_accum[i] = {};
  }

  const int query = threadIdx.x / kQueryLanes;
  float lse = -INFINITY;
  float delta = 0;
  if (slot.Has(query) && slot.head < args.softmax_heads) {
    lse = args.p.lse[slot.Offset(args.p.lse_strides, query)];
    const int64_t offset = slot.Offset(args.p.out_strides, query);
    delta = PartialDelta<T>(args, offset, 0);
    if (kSweeps && args.p.value_dim > kDeltaChannels) {
      delta += PartialDelta<T>(args, offset, kDeltaChannels);
    }
  }
  delta = gpu::LaneSum<kQueryLanes>(delta);
  float* statistics = args.statistics + slot.index * shape.statistics();
  const auto store = [&](float lse_in_base_2, float row_delta, float row_max) {
    if (threadIdx.x % kQueryLanes != 0) return;
    statistics[shape.minus_lse_at() + query] = -lse_in_base_2;
    statistics[shape.minus_delta_at() + query] = -row_delta;
    statistics[shape.row_max_at() + query] = row_max;
  };
  const bool lost = args.p.softcap == 0 && LosesSum(lse, gpu::kDTypeOf<T>);
  const bool shifted = __syncthreads_or(lost) != 0;
  // A query that saw no key gives every pair the probability 0.
  const bool sees_no_key = lse == -INFINITY;
  store(sees_no_key ? INFINITY : lse * std::numbers::log2e_v<float>, sees_no_key ? 0 : delta,
        shifted ? 0 : NAN);

  if (!__any_sync(~0U, lost)) return;
  const RecomputedRow row = RecomputeRow<T, kSweeps>(
      args, slot.sequence, slot.head, slot.first_query + query / kWarpQueries * kWarpQueries);
  if (lost && row.sum != 0 && !CoversOtherKeys(lse, row.lse)) {
    store(log2f(row.sum), row.delta, row.max);
  }
}

// A warp takes one key sequence. Its readers are listed in order, so that their sums repeat.
__global__ void ListReaders(const IndexArray kv_index, int batch, int kv_batch, int* readers) {
  const int64_t sequence = gpu::GlobalThread() / sm90::kWarpSize;
  if (sequence >= kv_batch) return;
  const int lane = sm90::LaneIndex();
  int next = -1;
  for (int base = (batch - 1) / sm90::kWarpSize * sm90::kWarpSize; base >= 0;
       base -= sm90::kWarpSize) {
    const bool reads = base + lane < batch && kv_index[base + lane] == sequence;
    const uint32_t all = __ballot_sync(~0U, reads);
    const auto first_of = [&](uint32_t lanes) {
      return lanes == 0 ? next : base + __ffs(static_cast<int>(lanes)) - 1;
    };
    if (reads) readers[kv_batch + base + lane] = first_of(all & (~1U << lane));
    next = first_of(all);
  }
  if (lane == 0) readers[sequence] = next;
}

// Eight lanes of a consumer warp, four apart, hold 16 channels of two queries in each four of their
// registers. One thread gathers those.
template <typename T>
__global__ void Postprocess(const __grid_constant__ Args args, const TileShape shape) {
  const Slot slot(args, shape);
  const int pair = threadIdx.x % 4;
  const int warp = threadIdx.x / 4 % 8;
  const int four = threadIdx.x / 32;
  const int query = shape.PartQuery(warp / 4) + 8 * four + 2 * pair;
  const int channel = shape.PartChannel(warp / 4) + 16 * (warp % 4);
  sm90::PdlWait();
  if (!slot.Has(query) || channel >= args.p.head_dim) return;
  const float4* dq_accum =
      reinterpret_cast<const float4*>(args.dq_accum + slot.index * shape.dq_floats()) +
      warp * shape.dq_floats() / 32 + four * 32 + pair;
  const float factor = args.p.scale * args.late_gain;
  float values[4][kRun];  // The first query, the second, and both again eight channels on.
#pragma unroll
  for (int c = 0; c < kRun; ++c) {
    const float4 sum = dq_accum[4 * c];
    values[0][c] = sum.x;
    values[1][c] = sum.y;
    values[2][c] = sum.z;
    values[3][c] = sum.w;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int first = channel + i / 2 * kRun;
    if (!slot.Has(query + i % 2) || first >= args.p.head_dim) continue;
    const auto pack = [&](int c) {
      return gpu::Pack2<T>(values[i][c] * factor, values[i][c + 1] * factor);
    };
    T* row = static_cast<T*>(args.dq) + slot.Offset(args.p.q_strides, query + i % 2);
    *reinterpret_cast<uint4*>(row + first) = {pack(0), pack(2), pack(4), pack(6)};
  }
}

int64_t CountSlots(const Args& args) { return args.query_tiles * args.p.q_heads; }

}  // namespace

Status LaunchPreprocess(const Args& args, const KernelConfig& config, Stream* stream) {
  const Params& p = args.p;
  if (args.readers != nullptr) {
    constexpr int kWarps = 4;
    KS_RETURN_IF_ERROR(gpu::Launch(
        ListReaders, {CeilDiv(p.kv_batch, kWarps), kWarps * sm90::kWarpSize}, stream, p.kv_index,
        static_cast<int>(p.batch), static_cast<int>(p.kv_batch), args.readers));
  }
  return gpu::Dispatch16Bit(p.dtype, [&]<typename T>() {
    return gpu::Launch(config.sweeps ? Preprocess<T, true> : Preprocess<T, false>,
                       {CountSlots(args), config.shape.queries * kQueryLanes}, stream, args,
                       config.shape);
  });
}

Status LaunchPostprocess(const Args& args, const TileShape& shape, Stream* stream) {
  const gpu::Grid grid = {
      .blocks = CountSlots(args), .threads = shape.dq_floats() / (4 * kRun), .pdl = true};
  return gpu::Launch(
      args.p.dtype == DType::kF16 ? Postprocess<gpu::Half> : Postprocess<gpu::BFloat16>, grid,
      stream, args, shape);
}

}  // namespace kernelserve::attention::fmha::backward
