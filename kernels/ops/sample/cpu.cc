#include "kernels/lib/select/cpu.h"

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/ops/sample/row.h"

namespace kernelserve::sample {
namespace {

using Keys = std::span<uint64_t>;

template <typename Keep>
Keys KeepIf(Keys keys, const Keep& keep) {
  return {keys.begin(), std::ranges::partition(keys, keep).begin()};
}

uint64_t MassOf(const Row& row, Keys keys) {
  uint64_t mass = 0;
  for (const uint64_t key : keys) mass += row.Mass(selection::ValueOf(key));
  return mass;
}

// Halves the keys among which the last one kept lies.
Keys KeepTopP(const Row& row, Keys keys) {
  uint64_t needed = row.MassNeeded(MassOf(row, keys));
  Keys undecided = keys;
  while (undecided.size() > 1) {
    const Keys upper = undecided.first(undecided.size() / 2);
    selection::MoveGreatestToFront(undecided, std::ssize(upper));
    const uint64_t mass = MassOf(row, upper);
    undecided = mass >= needed ? upper : undecided.subspan(upper.size());
    if (mass < needed) needed -= mass;
  }
  return {keys.data(), undecided.data() + undecided.size()};
}

uint64_t Draw(const Row& row, Keys keys) {
  if (row.top_k() > 0 && row.top_k() < std::ssize(keys)) {
    const uint64_t least = selection::BelowTies(selection::MoveGreatestToFront(keys, row.top_k()));
    keys = KeepIf(keys, [&](uint64_t key) { return key >= least; });
  }
  if (row.has_top_p()) keys = KeepTopP(row, keys);
  uint64_t best = row.StartRace();
  for (const uint64_t key : keys) best = row.Race(best, key);
  return best;
}

void SampleRow(const Params& p, const LaunchArgs& args, int64_t index, Keys keys) {
  Row row(Call::Of(p, args), index);
  row.SetTop(std::ranges::max(keys));
  if (const ErrorWord bad = row.Check(index); bad.code != 0) {
    ReportError(args.error, bad.code, bad.position, bad.value);
  }
  selection::StoreIndex(args.outputs[0], p.out_dtype, index,
                        row.draws() ? Draw(row, keys) : row.top());
}

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& /*device*/,
                     const PlanOptions& /*options*/) {
  const Params p = ParamsOf(problem);
  return selection::PlanOverRows(p.rows, p.length, p.dtype, std::bind_front(SampleRow, p));
}

const bool kRegistered =
    RegisterCpuKernel("sample", "Quickselect in each row, threaded over rows.", PlanCpu);

}  // namespace
}  // namespace kernelserve::sample
