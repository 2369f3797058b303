#include <algorithm>
#include <cstddef>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/ops/kv_append/op.h"

namespace kernelserve::kv_append {
namespace {

void CopyToken(const Params& p, const LaunchArgs& args, int64_t token, int64_t slot) {
  const auto copy = [&](Input from, Input to, int64_t row_bytes) {
    for (int64_t head = 0; head < p.heads && row_bytes > 0; ++head) {
      std::copy_n(
          static_cast<const std::byte*>(args.inputs[from]) + p.source.At(token, head) * row_bytes,
          row_bytes, static_cast<std::byte*>(args.inputs[to]) + p.cache.At(slot, head) * row_bytes);
    }
  };
  copy(kK, kKCache, p.k_row_bytes);
  copy(kV, kVCache, p.v_row_bytes);
}

void Run(Params p, const LaunchArgs& args) {
  if (args.earlier.Skip(args.error)) return;
  // A private copy, since slots in shared memory could change after their check.
  auto* slots = args.workspace_at<int64_t>(0);
  p.slots.data = args.inputs[kSlots];
  for (int64_t token = 0; token < p.tokens; ++token) {
    slots[token] = p.slots[token];
    if (!p.IsLegal(slots[token])) {
      ReportError(args.error, kBadSlot, token, slots[token]);
      return;
    }
  }
  // Each slot belongs to one task, which goes through the tokens in order, so the last one wins.
  constexpr int64_t kTokensPerTask = 256;
  const int64_t tasks = std::min<int64_t>(ThreadCount(), CeilDiv(p.tokens, kTokensPerTask));
  ParallelFor(tasks, [&](int64_t task, int /*worker*/) {
    for (int64_t token = 0; token < p.tokens; ++token) {
      const int64_t slot = slots[token];
      if (slot != kSkippedSlot && slot % tasks == task) CopyToken(p, args, token, slot);
    }
  });
}

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& /*options*/) {
  const Params p = ParamsOf(problem);
  return Plan{.workspace_bytes = p.tokens * int64_t{sizeof(int64_t)},
              .estimated_seconds = EstimateSeconds(problem.cost, device, 1),
              .launch = OnCpuStream([p](const LaunchArgs& args) { Run(p, args); }),
              .skips_after_error = true};
}

const bool kRegistered =
    RegisterCpuKernel("kv_append", "Checks every slot, then copies on several threads.", PlanCpu);

}  // namespace
}  // namespace kernelserve::kv_append
