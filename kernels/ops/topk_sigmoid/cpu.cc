#include <algorithm>
#include <functional>
#include <vector>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/lib/cpu/host_elements.h"
#include "kernels/ops/topk_sigmoid/op.h"

namespace kernelserve::topk_sigmoid {
namespace {

struct OneThread : HostElements {
  template <typename Body>
  void ForEach(int count, const Body& body) const {
    for (int i = 0; i < count; ++i) body(i);
  }

  template <typename Body>
  void ForGreatest(uint64_t* keys, int count, int k, const Body& body) const {
    std::partial_sort(keys, keys + k, keys + count, std::greater());
    for (int rank = 0; rank < k; ++rank) body(rank, keys[rank]);
  }
};

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& /*options*/) {
  const auto run = [params = ParamsOf(problem)](const LaunchArgs& args) {
    constexpr int64_t kRowsPerTask = 16;
    const Params p = params.Bind(args);
    ParallelRanges(p.rows, kRowsPerTask, [&](int64_t begin, int64_t end) {
      std::vector<uint64_t> scratch(p.scratch_keys());
      for (int64_t row = begin; row < end; ++row) Route(p, row, scratch.data(), OneThread());
    });
  };
  return Plan{.estimated_seconds = EstimateSeconds(problem.cost, device, 0.01),
              .launch = OnCpuStream(run)};
}

const bool kRegistered = RegisterCpuKernel("topk_sigmoid", "Threaded over tokens.", PlanCpu);

}  // namespace
}  // namespace kernelserve::topk_sigmoid
