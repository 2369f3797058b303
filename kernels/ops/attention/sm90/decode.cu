// attention.sm90_decode, for few queries against many keys. It is bound by reading the keys, so it
// splits them over the whole device: MakeSchedule, then AttendToSplits, then CombineSplits.
#include <algorithm>

#include "kernels/core/registry.h"
#include "kernels/ops/attention/op.h"
#include "kernels/ops/attention/sm90/decode_kernel.cuh"
#include "kernels/ops/attention/split/plan.cuh"

namespace kernelserve::attention::decode {
namespace {

constexpr int kMaxDim = 256;
constexpr int kTileRows = kWarps * kWarpRows;

struct KernelConfig {
  int blocks_per_processor;
  int shared_bytes;
  AttendFn attend;
  CombineFn combine;
};

template <int kDim, bool kAligned>
KernelConfig ConfigOf(DType dtype) {
  return gpu::Dispatch16Bit(dtype, [&]<typename T>() {
    return KernelConfig{kBlocksPerProcessor<kDim>, sizeof(StorageFor<kDim, kAligned>),
                        AttendToSplits<T, kDim, kAligned>, CombineSplits<T, kAligned>};
  });
}

template <bool kAligned>
KernelConfig ChooseConfig(const Params& p) {
  const int dim = std::max(p.head_dim, p.value_dim);
  if (dim <= 64) return ConfigOf<64, kAligned>(p.dtype);
  return dim <= 128 ? ConfigOf<128, kAligned>(p.dtype) : ConfigOf<kMaxDim, kAligned>(p.dtype);
}

Status CheckSupported(const Problem& problem, const Params& p, bool aligned) {
  KS_RETURN_IF_ERROR(DeclineOptions(problem));
  if (p.dtype == DType::kF32) return Decline("it needs f16 or bf16 input");
  for (const int dim : {p.head_dim, p.value_dim}) {
    if (dim == 0 || dim > kMaxDim) return Decline("it needs head sizes from 1 to ", kMaxDim);
  }
  if (aligned != (p.head_dim % kChunk == 0 && p.value_dim % kChunk == 0)) {
    return aligned ? Decline("it needs head sizes that are multiples of ", kChunk)
                   : Decline("it is for head sizes that are not multiples of ", kChunk);
  }
  return CheckCounts(problem, p, kTileRows);
}

template <bool kAligned>
Result<Plan> PlanDecode(const Problem& problem, const DeviceInfo& device,
                        const PlanOptions& /*options*/) {
  const Params params = ParamsOf(problem);
  KS_RETURN_IF_ERROR(CheckSupported(problem, params, kAligned));
  const KernelConfig config = ChooseConfig<kAligned>(params);
  const gpu::Grid grid = {.blocks = int64_t{config.blocks_per_processor} * device.processors,
                          .threads = kThreads,
                          .shared_bytes = config.shared_bytes,
                          .pdl = true};
  Plan plan = PlanSplits(problem, device, kTileRows, grid, config.attend, config.combine);
  plan.follows_strides = kAligned && ViewsShareRows(problem);
  return plan;
}

// This kernel goes ahead of the prefill kernel while a sequence's rows fit one tile. With more rows
// it still wins on long keys where that kernel, which gives each query head's tile to one
// processor, would run mostly empty tiles or leave processors idle. Short keys in a small
// call take less time there than this kernel's two further launches do.
int PriorityFor(const Problem& problem, const DeviceInfo& device) {
  constexpr int kPrefillTileRows = 128;
  constexpr int kPrefillTileKeys = 128;
  constexpr int kPrefillTilesPerTile = 3;  // As many take the time of one tile here.
  constexpr int kLongKeys = 2048;
  constexpr int kKeysOfOneLaunch = 256;
  const Params p = ParamsOf(problem);
  const int64_t rows = RowsPerSequence(p);
  const int64_t tiles = p.batch * CeilDiv(rows, kTileRows) * p.kv_heads;
  const int64_t prefill_tiles = p.batch * CeilDiv(rows / p.group, kPrefillTileRows) * p.q_heads;
  const int64_t waves = CeilDiv(prefill_tiles, device.processors);
  if (!p.has_indices() && (p.head_dim | p.value_dim) % kChunk == 0 &&
      RoundUp(p.max_keys, kPrefillTileKeys) * waves <= kKeysOfOneLaunch) {
    return kTunedPriority - 1;
  }
  const bool wins = rows <= kTileRows ||
                    (std::min(p.max_keys, p.window_left) >= kLongKeys &&
                     kPrefillTilesPerTile * tiles < RoundUp(prefill_tiles, device.processors));
  return wins ? kTunedPriority + 1 : kTunedPriority - 1;
}

const bool kRegistered = RegisterKernel({
    .op = "attention",
    .name = "attention.sm90_decode",
    .doc = "Split-KV decode for f16 and bf16, with a group's query heads as tensor-core rows.",
    .backend = Backend::kCuda,
    .arch = sm90::kArch,
    .priority = kTunedPriority - 1,
    .plan = PlanDecode<true>,
    .priority_for = PriorityFor,
});

const bool kUnalignedRegistered = RegisterKernel({
    .op = "attention",
    .name = "attention.sm90_decode_unaligned",
    .doc = "Split-KV decode for head sizes up to 256 that are not multiples of 8, with no copy of "
           "the cache.",
    .backend = Backend::kCuda,
    .arch = sm90::kArch,
    .priority = kTunedPriority - 1,
    .plan = PlanDecode<false>,
    .priority_for = PriorityFor,
});

}  // namespace
}  // namespace kernelserve::attention::decode
