#include <algorithm>
#include <array>
#include <utility>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/lib/cpu/host_elements.h"
#include "kernels/ops/elementwise/exact.h"
#include "kernels/ops/elementwise/functions.h"

namespace kernelserve::elementwise {
namespace {

constexpr int64_t kRun = 1024;
using Run = std::array<float, kRun>;

// Even, as are the runs, so that no pair of dropout is split.
constexpr int64_t kGrain = 1 << 16;

// A stride of 0 repeats one element.
void LoadRun(const void* data, DType dtype, int64_t first, int64_t stride, int64_t count,
             Run& run) {
  ToFloats(data, dtype, first, stride == 0 ? 1 : count, run.data());
  if (stride == 0) std::fill_n(run.begin() + 1, count - 1, run[0]);
}

void ApplyToRange(const Pointwise& p, const LaunchArgs& args, int64_t begin, int64_t end) {
  const BroadcastLayout& layout = p.layout;
  const BroadcastLayout::Axis& inner = layout.axes[0];
  Run a;
  Run b = {};
  while (begin < end) {
    const int64_t count = std::min({kRun, end - begin, inner.size - begin % inner.size});
    const BroadcastLayout::Offsets at = layout.Locate(begin);
    LoadRun(args.inputs[0], layout.dtype, at.a, inner.stride.a, count, a);
    if (p.b_source == Pointwise::SourceOfB::kInput) {
      LoadRun(args.inputs[1], layout.dtype, at.b, inner.stride.b, count, b);
    } else if (p.b_source == Pointwise::SourceOfB::kDropout) {
      const uint64_t seed = SeedOf(p.dropout, args.inputs[kSeedInput]);
      for (int64_t i = 0; i < count; i += 2) {
        DropoutFactors(p.dropout, seed, (begin + i) / 2, b[i], b[i + 1]);
      }
    }
    WithFunction(p.function, p.bounds, [&](auto function) {
      for (int64_t i = 0; i < count; ++i) a[i] = function(a[i], b[i]);
    });
    FromFloats(a.data(), count, args.outputs[0], layout.out_dtype, begin);
    begin += count;
  }
}

void CastRange(const Pointwise& p, const LaunchArgs& args, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i) {
    CastElement<HostElements>(args.inputs[0], p.layout.dtype, args.outputs[0], p.layout.out_dtype,
                              i);
  }
}

void ExactRange(const Exact& e, const LaunchArgs& args, int64_t begin, int64_t end) {
  const BroadcastLayout::Axis& inner = e.layout.axes[0];
  const auto load = [&](int input, int64_t index) {
    return input < e.operands ? LoadBits(args.inputs[input], e.sizes[input], index) : 0;
  };
  // `element` takes the places of the operands.
  const auto each = [&](auto element) {
    while (begin < end) {
      const int64_t stop = begin + std::min(end - begin, inner.size - begin % inner.size);
      for (BroadcastLayout::Offsets at = e.layout.Locate(begin); begin < stop; ++begin) {
        StoreBits(args.outputs[0], e.out_size, begin, element(at));
        at = {at.a + inner.stride.a, at.b + inner.stride.b, at.c + inner.stride.c};
      }
    }
  };
  if (e.function == Function::kWhere) {
    return each([&](auto at) { return load(0, at.a) != 0 ? load(1, at.b) : load(2, at.c); });
  }
  bool reported = false;
  WithExactFunction(e, args.inputs[1], [&](auto function) {
    each([&](auto at) {
      const int64_t b = load(1, at.b);
      if (e.divides() && b == 0 && !std::exchange(reported, true))
        ReportError(args.error, 1, at.b, 0);
      return function(load(0, at.a), b);
    });
  });
}

void UpdateRange(const Update& u, const LaunchArgs& args, int64_t begin, int64_t end) {
  std::array<Run, kUpdateInputs> runs = {};
  for (; begin < end; begin += kRun) {
    const int64_t count = std::min(kRun, end - begin);
    for (int input = 0; input < u.inputs; ++input) {
      ToFloats(args.inputs[input], u.dtypes[input], begin, count, runs[input].data());
    }
    for (int64_t i = 0; i < count; ++i) {
      Step(u, runs[kParam][i], runs[kGrad][i], runs[kFirstMoment][i], runs[kSecondMoment][i]);
    }
    for (int input = 0; input < u.inputs; ++input) {
      if (input == kGrad) continue;
      FromFloats(runs[input].data(), count, args.inputs[input], u.dtypes[input], begin);
    }
  }
}

template <typename Params>
LaunchFn OverRanges(const Params& params, int64_t elements,
                    void (*run)(const Params&, const LaunchArgs&, int64_t, int64_t)) {
  return OnCpuStream([=](const LaunchArgs& args) {
    ParallelRanges(elements, kGrain,
                   [&](int64_t begin, int64_t end) { run(params, args, begin, end); });
  });
}

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& /*options*/) {
  // On one thread, an element of the slowest functions takes about 17 ns, and one of add a fifth.
  const double flops_share = problem.op->name == "add" ? 0.005 : 0.001;
  Plan plan = {.estimated_seconds = EstimateSeconds(problem.cost, device, flops_share)};
  if (IsUpdate(problem)) {
    const Update u = UpdateOf(problem);
    plan.launch = OnCpuStream([u](const LaunchArgs& args) {
      if (args.earlier.Skip(args.error)) return;
      ParallelRanges(u.elements, kGrain,
                     [&](int64_t begin, int64_t end) { UpdateRange(u, args, begin, end); });
    });
    plan.skips_after_error = true;
  } else if (IsExact(problem)) {
    const Exact e = ExactOf(problem);
    plan.launch = OverRanges(e, e.layout.elements, ExactRange);
  } else {
    const Pointwise p = PointwiseOf(problem);
    plan.launch = OverRanges(p, p.layout.elements, p.floating() ? ApplyToRange : CastRange);
  }
  return plan;
}

bool Register(const std::string& op) { return RegisterCpuKernel(op, "Threaded.", PlanCpu); }

const bool kRegistered = Register("add") && std::ranges::all_of(kOperators, Register);

}  // namespace
}  // namespace kernelserve::elementwise
