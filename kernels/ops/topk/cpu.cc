#include "kernels/lib/select/cpu.h"

#include <cmath>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/ops/topk/op.h"

namespace kernelserve::topk {
namespace {

void SelectRow(const Params& p, const LaunchArgs& args, int64_t row, std::span<uint64_t> keys) {
  selection::MoveGreatestToFront(keys, p.k);
  std::ranges::sort(keys.first(p.k), std::greater());
  const double greatest = selection::ValueOf(keys[0]);
  const auto term = [&](uint64_t key) { return std::exp(selection::ValueOf(key) - greatest); };
  double sum = 0;
  if (p.value != Value::kElement) {
    for (const uint64_t key : p.value == Value::kSoftmaxOfRow ? keys : keys.first(p.k))
      sum += term(key);
  }
  for (int64_t j = 0; j < p.k; ++j) {
    const int64_t element = row * p.length + selection::IndexOf(keys[j]);
    selection::StoreIndex(args.outputs[p.index_output], p.index_dtype, row * p.k + j, keys[j]);
    StoreElement(args.outputs[p.value_output], p.value_dtype, row * p.k + j,
                 p.value == Value::kElement ? LoadElement(args.inputs[0], p.dtype, element)
                                            : term(keys[j]) / sum);
  }
}

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& /*device*/,
                     const PlanOptions& /*options*/) {
  const Params p = ParamsOf(problem);
  return selection::PlanOverRows(p.rows, p.length, p.dtype, std::bind_front(SelectRow, p));
}

const bool kRegistered = std::ranges::all_of(kOperators, [](const std::string& op) {
  return RegisterCpuKernel(op, "A partial sort of each row, threaded over rows.", PlanCpu);
});

}  // namespace
}  // namespace kernelserve::topk
