// Plans attention.sm90_token, which attends to one new token of each sequence in one launch.
#include <algorithm>

#include "kernels/core/registry.h"
#include "kernels/ops/attention/op.h"
#include "kernels/ops/attention/sm90/token_kernel.cuh"

namespace kernelserve::attention::token {
namespace {

Status CheckTaken(const Problem& problem, const Params& p) {
  constexpr int64_t kMaxCount = int64_t{1} << 30;  // Rows and keys are 32-bit in the kernel.
  KS_RETURN_IF_ERROR(DeclineOptions(problem));
  if (p.dtype == DType::kF32) return Decline("it needs f16 or bf16 input");
  if (p.packed_q() || p.q_tokens != 1) return Decline("it needs one query for each sequence");
  if (p.mask.present) return Decline("it takes no mask");
  if (p.q_heads == 0 || p.group > kMaxGroup)
    return Decline("it needs 1 to ", kMaxGroup, " query heads for each KV head");
  if (p.head_dim != p.value_dim || (p.head_dim != 64 && p.head_dim != 128))
    return Decline("it needs D and Dv both 64, or both 128");
  if (std::max({problem.input(kK).elements() / p.head_dim, p.max_keys,
                problem.input(kQ).elements()}) >= kMaxCount) {
    return Decline("it needs fewer than 2^30 values in q, and rows in k");
  }
  return {};
}

// A few sequences are split until they fill the device. Many are split in two, since shorter blocks
// end closer together; but not if that makes two waves of one.
int SplitBits(const Params& p, const DeviceInfo& device) {
  constexpr int kMaxBits = 3;
  constexpr int kLeastKeys = 128;
  const int64_t items = p.batch * p.kv_heads;
  const int64_t wave = int64_t{BlocksPerProcessor(p.head_dim)} * device.processors;
  if (p.max_keys <= kLeastKeys || items > 4 * wave || (items <= wave && 2 * items > wave)) return 0;
  int bits = 1;
  while (bits < kMaxBits && p.max_keys > kLeastKeys << bits && items << bits <= device.processors)
    ++bits;
  return bits;
}

// Beyond a third of L2, lines that are fetched early push each other out.
int EarlyRuns(int64_t blocks, const DeviceInfo& device) {
  constexpr int64_t kRunBytes = 2 * kRunKeys<64> * 64 * 2;
  return static_cast<int>(
      Clamp(device.cache_bytes / 3 / (blocks * kWarps * kRunBytes), 1, kMaxEarlyRuns));
}

Result<Plan> PlanToken(const Problem& problem, const DeviceInfo& device,
                       const PlanOptions& /*options*/) {
  constexpr int kChecksPerThread = 4;
  const Params p = ParamsOf(problem);
  KS_RETURN_IF_ERROR(CheckTaken(problem, p));
  const Strides& k = p.k_strides;
  const int64_t items = p.batch * p.kv_heads;
  const int split_bits = SplitBits(p, device);
  const Work work = {.items = static_cast<int>(items),
                     .split_bits = split_bits,
                     .rows = {k.outer / p.head_dim, k.token / p.head_dim, k.head / p.head_dim},
                     .early_runs = EarlyRuns(std::max<int64_t>(items, 1) << split_bits, device)};
  const int splits = 1 << work.split_bits;
  const int64_t checking =
      p.has_indices() ? CeilDiv(CheckAndPadThreads(p), kChecksPerThread * kThreads * splits) : 0;
  const bool narrow = p.head_dim == 64;
  const int64_t result_bytes = narrow ? sizeof(WarpResult<64>) : sizeof(WarpResult<128>);
  const gpu::Grid grid = {.blocks = (work.items + checking) * splits,
                          .threads = kThreads,
                          .shared_bytes = static_cast<int>(kWarps * p.group * result_bytes),
                          .cluster = splits,
                          .pdl = true};
  const auto kernel = gpu::Dispatch16Bit(
      p.dtype, [&]<typename T>() { return narrow ? AttendToToken<T, 64> : AttendToToken<T, 128>; });
  return Plan{.estimated_seconds = EstimateSeconds(WorstCaseCost(problem), device, 1),
              .launch =
                  [=](const LaunchArgs& args) {
                    return gpu::Launch(kernel, grid, args.stream, Bind(p, args), work);
                  },
              .follows_strides = ViewsShareRows(problem)};
}

// The split of the keys does not depend on their lengths, so one long sequence can leave most of
// the device idle. Where that could take long, attention.sm90_decode's schedule is worth its cost.
// That kernel also streams a large cache faster, by more than its two further launches take.
int PriorityOfToken(const Problem& problem, const DeviceInfo& device) {
  constexpr int64_t kMostValuesForBlock = 1 << 19;
  constexpr double kLargeCacheBytes = 512 << 20;
  const Params p = ParamsOf(problem);
  const int64_t keys = std::min(p.max_keys, p.window_left + p.window_right + 1);
  const double cache_bytes = 4.0 * p.batch * p.kv_heads * keys * p.head_dim;
  const bool wins = (keys >> SplitBits(p, device)) * p.head_dim <= kMostValuesForBlock &&
                    cache_bytes < kLargeCacheBytes;
  return wins ? kTunedPriority + 2 : kTunedPriority - 2;
}

const bool kTokenRegistered = RegisterKernel({
    .op = "attention",
    .name = "attention.sm90_token",
    .doc = "Decode in one launch, for one f16 or bf16 query of each sequence.",
    .backend = Backend::kCuda,
    .arch = sm90::kArch,
    .priority = kTunedPriority - 1,
    .plan = PlanToken,
    .priority_for = PriorityOfToken,
});

}  // namespace
}  // namespace kernelserve::attention::token
