#include <algorithm>
#include <cmath>
#include <functional>
#include <span>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/core/registry.h"
#include "kernels/ops/topk_softmax/op.h"
#include "kernelserve/convert.h"

namespace kernelserve::topk_softmax {
namespace {

void RouteRow(const Params& params, const LaunchArgs& args, int64_t row, std::span<uint64_t> keys) {
  const auto logit = [&](int64_t expert) {
    return LoadElement(args.inputs[kLogits], params.dtype, row * params.experts + expert);
  };
  for (int64_t expert = 0; expert < params.experts; ++expert) {
    keys[expert] = RankKey(static_cast<float>(logit(expert)), expert);
  }
  std::ranges::partial_sort(keys, keys.begin() + params.k, std::greater());
  const double greatest = logit(ExpertOfKey(keys[0]));
  const auto term = [&](uint64_t key) { return std::exp(logit(ExpertOfKey(key)) - greatest); };
  double sum = 0;
  for (const uint64_t key : params.renormalize ? keys.first(params.k) : keys) sum += term(key);
  for (int64_t j = 0; j < params.k; ++j) {
    const int64_t index = row * params.k + j;
    static_cast<uint32_t*>(args.outputs[kIds])[index] = ExpertOfKey(keys[j]);
    StoreElement(args.outputs[kWeights], params.out_dtype, index, term(keys[j]) / sum);
  }
}

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& /*device*/,
                     const PlanOptions& /*options*/) {
  constexpr double kSecondsPerLogit = 5e-8;
  const Params params = ParamsOf(problem);
  const int64_t rows_per_task = CeilDiv(params.rows, ThreadCount());
  const int64_t tasks = CeilDiv(params.rows, rows_per_task);
  return Plan{
      .workspace_bytes = tasks * params.experts * int64_t{sizeof(uint64_t)},
      .estimated_seconds = static_cast<double>(rows_per_task * params.experts) * kSecondsPerLogit,
      .launch = OnCpuStream([=](const LaunchArgs& args) {
        ParallelRanges(params.rows, rows_per_task, [&](int64_t begin, int64_t end) {
          uint64_t* keys = args.workspace_at<uint64_t>(0) + begin / rows_per_task * params.experts;
          for (int64_t row = begin; row < end; ++row) {
            RouteRow(params, args, row, {keys, keys + params.experts});
          }
        });
      }),
  };
}

const bool kRegistered = RegisterKernel({
    .op = "topk_softmax",
    .name = "topk_softmax.cpu",
    .doc = "A partial sort of each row, threaded over rows.",
    .plan = PlanCpu,
});

}  // namespace
}  // namespace kernelserve::topk_softmax
