// Plans and launches the Hopper core, and packs its bias and its mask.
#include <algorithm>

#include "kernels/lib/gpu/dependent_launch.cuh"
#include "kernels/lib/gpu/registration.cuh"
#include "kernels/ops/triangle_attention/sm90/core_kernel.cuh"

namespace kernelserve::triangle_attention {
namespace {

struct PackArgs {
  CoreParams params;
  CoreTiling tiling;
  Strided bias, mask;
  float4* packed_bias;
  uint32_t* packed_mask;
  int* clear_tiles;
  uint32_t* any_failed;
  uint32_t mask_blocks;
};

// A block takes one tile.
template <typename T>
__device__ void PackBias(const PackArgs& args, uint32_t block) {
  const CoreTiling& tiling = args.tiling;
  constexpr int kGroups = kTileKeys / 8;
  const int first_key = block % tiling.key_tiles * kTileKeys + threadIdx.x % 4 * 2;
  const uint32_t query_tile = block / tiling.key_tiles;
  const int first_query =
      query_tile % tiling.query_tiles * kTaskQueries + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const uint32_t plane = query_tile / tiling.query_tiles;
  const auto heads = static_cast<uint32_t>(args.params.heads);
  const int64_t origin = plane / heads * args.bias.batch + plane % heads * args.bias.head;
  const T* bias = static_cast<const T*>(args.bias.data) + origin;
  const auto queries = static_cast<int>(args.params.queries);
  const auto keys = static_cast<int>(args.params.keys);
  // Queries past the end repeat the last.
  const auto load = [&](int query, int key) {
    const float value = gpu::ToFloat(__ldg(bias + min(query, queries - 1) * args.bias.line +
                                           min(key, keys - 1) * args.bias.key));
    // The lowest finite value, which callers use as a mask, stays finite.
    const float scaled = value * sm90::kLog2OfE;
    return key >= keys                      ? -INFINITY
           : isinf(scaled) && !isinf(value) ? copysignf(FLT_MAX, value)
                                            : scaled;
  };
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const int key = first_key + 8 * group;
    args.packed_bias[(int64_t{block} * kGroups + group) * kConsumerThreads + threadIdx.x] = {
        load(first_query, key), load(first_query, key + 1), load(first_query + 8, key),
        load(first_query + 8, key + 1)};
  }
}

// A block takes one row, and a warp one tile of it at a time.
__device__ void PackMask(const PackArgs& args, uint32_t block) {
  __shared__ int first_hidden[kTaskWarps];
  const CoreTiling& tiling = args.tiling;
  const uint32_t rows = tiling.row_groups * kTaskRows;
  const int64_t origin = block / rows * args.mask.batch + block % rows * args.mask.line;
  const bool masked = args.mask.data != nullptr && block % rows < args.params.rows;
  const int lane = sm90::LaneIndex();
  const int warp = threadIdx.x / 32;
  const auto store = [&](int tile, bool visible, uint32_t bits) {
    const uint32_t keys = __ballot_sync(~0U, visible);
    if (lane >= 4) return keys;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const bool seen = (keys >> (i / 2 * 8 + 2 * lane + i % 2) & 1) != 0;
      bits |= seen ? MaskWord::Visible(i / 2 * 4 + i % 2) : MaskWord::kSomeHidden;
    }
    args.packed_mask[(int64_t{block / kTaskRows} * tiling.key_tiles + tile) * kTileMaskWords +
                     lane * kTaskRows + block % kTaskRows] = bits;
    return keys;
  };
  bool sees = false;
  int clear = tiling.key_tiles;
  for (int tile = warp; tile < tiling.key_tiles; tile += kTaskWarps) {
    const int key = tile * kTileKeys + lane;
    const bool exists = key < args.params.keys;
    const bool visible =
        !masked || !exists ||
        gpu::LoadFloat(args.mask.data, args.mask.dtype, origin + key * args.mask.key) != 0;
    sees |= exists && visible;
    if (store(tile, visible, 0) != ~0U) clear = min(clear, tile);
  }
  if (lane == 0) first_hidden[warp] = clear;
  if (__syncthreads_or(sees) == 0) {
    for (int tile = warp; tile < tiling.key_tiles; tile += kTaskWarps) {
      store(tile, tile * kTileKeys + lane >= args.params.keys, MaskWord::kRowHidden);
    }
  }
  if (threadIdx.x != 0) return;
  for (const int other : first_hidden) clear = min(clear, other);
  args.clear_tiles[block] = clear;
}

__global__ void __launch_bounds__(kConsumerThreads) PackBiasAndMask(const PackArgs args) {
  gpu::PdlBegin();
  if (gpu::GlobalThread() == 0) *args.any_failed = 0;
  const uint32_t block = blockIdx.x - args.mask_blocks;
  if (blockIdx.x < args.mask_blocks) {
    PackMask(args, blockIdx.x);
  } else if (args.bias.dtype == DType::kF32) {
    PackBias<float>(args, block);
  } else if (args.bias.dtype == DType::kF16) {
    PackBias<gpu::Half>(args, block);
  } else {
    PackBias<gpu::BFloat16>(args, block);
  }
}

template <typename T>
T* At(void* buffer, int64_t offset) {
  return reinterpret_cast<T*>(static_cast<std::byte*>(buffer) + offset);
}

Result<Plan> PlanCore(const Problem& problem, const DeviceInfo& device,
                      const PlanOptions& options) {
  constexpr double kShareOfF32Peak = 2;
  const CoreParams p = CoreParamsOf(problem);
  KS_ASSIGN_OR_RETURN(const Core core, Core::Make(p, device));
  if (core.workspace_bytes() > options.workspace_limit) {
    return Decline("its copy of the bias needs ", core.workspace_bytes(), " bytes of workspace");
  }
  const int64_t plane = p.queries * p.keys;
  const Strided bias = {nullptr, problem.input(kCoreBias).dtype, p.heads * plane, plane, p.keys, 1};
  Strided mask = {.batch = p.rows * p.keys, .line = p.keys, .key = 1};
  if (problem.has_input(kCoreMask)) mask.dtype = problem.input(kCoreMask).dtype;
  return Plan{.workspace_bytes = core.workspace_bytes(),
              .estimated_seconds = EstimateSeconds(problem.cost, device, kShareOfF32Peak),
              .launch = [=](const LaunchArgs& args) -> Status {
                KS_RETURN_IF_ERROR(core.Pack(args.stream, bias.At(args.inputs[kCoreBias]),
                                             mask.At(args.inputs[kCoreMask]), args.workspace));
                return core.Attend(args.stream, args.inputs[kCoreQ], args.inputs[kCoreK],
                                   args.inputs[kCoreV], args.outputs[0], args.workspace);
              }};
}

const bool kSm90CoreRegistered = RegisterKernel({
    .op = "triangle_attention_core",
    .name = "triangle_attention_core.sm90",
    .doc = "Four rows at a time on Hopper's tensor cores, for f16 and bf16 heads up to 32.",
    .backend = gpu::kBackend,
    .arch = sm90::kArch,
    .priority = kTunedPriority,
    .plan = PlanCore,
    // With fewer rows, most of each task would be padding.
    .priority_for =
        [](const Problem& problem, const DeviceInfo& /*device*/) {
          return CoreParamsOf(problem).rows >= kTaskRows ? kTunedPriority : kPortablePriority - 1;
        },
});

}  // namespace

Result<Core> Core::Make(const CoreParams& p, const DeviceInfo& device) {
  constexpr int64_t kMaxCount = int64_t{1} << 30;
  if (p.dtype == DType::kF32) return Decline("it needs f16 or bf16 products");
  if (p.head_size > kHeadSize || p.head_size % 8 != 0) {
    return Decline("it needs heads of 8, 16, 24 or 32");
  }
  const int64_t key_tiles = CeilDiv(p.keys, kTileKeys);
  const int64_t query_tiles = CeilDiv(p.queries, kTaskQueries);
  const int64_t row_groups = CeilDiv(p.rows, kTaskRows);
  const int64_t planes = p.batch * p.heads;
  const int64_t tasks = planes * query_tiles * row_groups;
  if (std::max({p.keys, p.queries, tasks * kTaskRows, planes * query_tiles * key_tiles}) >=
      kMaxCount) {
    return Decline("it needs fewer than 2^30 keys, queries and tiles");
  }
  Core core;
  core.params_ = p;
  core.processors_ = device.processors;
  core.tiling_ = {static_cast<int>(key_tiles), static_cast<int>(query_tiles),
                  static_cast<int>(row_groups), tasks};
  BufferLayout layout;
  layout.Add(planes * query_tiles * key_tiles * kTaskQueries * kTileKeys * sizeof(float));
  core.mask_at_ = layout.Add(p.batch * row_groups * key_tiles * kTileMaskWords * sizeof(uint32_t));
  core.clear_tiles_at_ = layout.Add(p.batch * row_groups * kTaskRows * sizeof(int));
  core.failed_at_ = layout.Add(tasks * kTaskWarps);
  core.any_failed_at_ = layout.Add(sizeof(uint32_t));
  core.workspace_bytes_ = layout.bytes();
  return core;
}

Status Core::Pack(Stream* stream, const Strided& bias, const Strided& mask, void* workspace) const {
  const int64_t bias_blocks =
      params_.batch * params_.heads * tiling_.query_tiles * tiling_.key_tiles;
  const int64_t mask_blocks = params_.batch * tiling_.row_groups * kTaskRows;
  return gpu::Launch(
      PackBiasAndMask,
      {.blocks = bias_blocks + mask_blocks, .threads = kConsumerThreads, .pdl = true}, stream,
      {params_, tiling_, bias, mask, At<float4>(workspace, 0), At<uint32_t>(workspace, mask_at_),
       At<int>(workspace, clear_tiles_at_), At<uint32_t>(workspace, any_failed_at_),
       static_cast<uint32_t>(mask_blocks)});
}

Status Core::Attend(Stream* stream, const void* q, const void* k, const void* v, void* out,
                    void* workspace) const {
  const CoreParams& p = params_;
  const auto map = [&](const void* data, int64_t tokens, int box) {
    const int64_t head = tokens * p.head_size;
    return sm90::MakeTensorMap(data, p.dtype,
                               {{p.head_size, 1, kHeadSize},
                                {tokens, p.head_size, box},
                                {p.heads, head, 1},
                                {p.rows, p.heads * head, kTaskRows},
                                {p.batch, p.rows * p.heads * head, 1}},
                               sm90::Swizzle::k64);
  };
  CoreArgs args = {.tiling = tiling_,
                   .heads = static_cast<int>(p.heads),
                   .queries = static_cast<int>(p.queries),
                   .scale = p.scale * sm90::kLog2OfE,
                   .bias = At<float4>(workspace, 0),
                   .mask = At<uint32_t>(workspace, mask_at_),
                   .clear_tiles = At<int4>(workspace, clear_tiles_at_),
                   .failed = At<uint64_t>(workspace, failed_at_),
                   .any_failed = At<uint32_t>(workspace, any_failed_at_)};
  KS_ASSIGN_OR_RETURN(args.q, map(q, p.queries, kTaskQueries));
  KS_ASSIGN_OR_RETURN(args.out, map(out, p.queries, kTaskQueries / kTaskWarps));
  KS_ASSIGN_OR_RETURN(args.k, map(k, p.keys, kTileKeys));
  KS_ASSIGN_OR_RETURN(args.v, map(v, p.keys, kTileKeys));
  const gpu::Grid grid = {.blocks = std::min<int64_t>(tiling_.tasks, processors_),
                          .threads = kCoreThreads,
                          .shared_bytes = sizeof(CoreStorage),
                          .pdl = true};
  if (p.dtype == DType::kF16) {
    return gpu::Launch(AttendRows<gpu::Half, ShiftedSoftmax>, grid, stream, args);
  }
  KS_RETURN_IF_ERROR(gpu::Launch(AttendRows<gpu::BFloat16, UnshiftedSoftmax>, grid, stream, args));
  // This one ends at once unless a task must be redone.
  args.only_failed = true;
  return gpu::Launch(AttendRows<gpu::BFloat16, ShiftedSoftmax>, grid, stream, args);
}

}  // namespace kernelserve::triangle_attention
