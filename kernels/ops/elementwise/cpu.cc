#include <algorithm>
#include <array>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/lib/cpu/vector_math.h"
#include "kernels/ops/elementwise/exact.h"
#include "kernels/ops/elementwise/functions.h"
#include "kernelserve/convert.h"

namespace kernelserve::elementwise {
namespace {

constexpr int64_t kRun = 1024;
using Run = std::array<float, kRun>;

// Even, as are the runs, so that no pair of dropout is split.
constexpr int64_t kGrain = 1 << 16;

// One input of a broadcast, as the output's elements see it.
class Operand {
 public:
  Operand(const BroadcastLayout& layout, int input)
      : layout_(layout),
        offset_(kOffsets.at(input)),
        whole_(layout.Locate(layout.elements - 1).*offset_ == layout.elements - 1) {}

  // Fills `out` for `count` elements of the output, by calls of load(first, count, to) for
  // neighbouring elements of the input. A run spans rows, so that short rows still fill vectors.
  template <typename T, typename Load>
  void Gather(int64_t begin, int64_t count, T* out, const Load& load) const {
    if (whole_) return load(begin, count, out);
    const BroadcastLayout::Axis& inner = layout_.axes[0];
    const BroadcastLayout::Axis& outer = layout_.axes[1];
    const int64_t stride = inner.stride.*offset_;
    int64_t row = begin / inner.size;
    int64_t column = begin % inner.size;
    int64_t row_start = 0;
    for (int64_t rows_left = 0; count > 0; --rows_left, ++row, column = 0) {
      if (rows_left == 0) {
        row_start = layout_.Locate(row, 1).*offset_;
        rows_left = outer.size - row % outer.size;
      }
      const int64_t length = std::min(count, inner.size - column);
      load(row_start + column * stride, stride == 0 ? 1 : length, out);
      if (stride == 0) std::fill_n(out, length, T{*out});
      row_start += outer.stride.*offset_;
      out += length;
      count -= length;
    }
  }

 private:
  using Offsets = BroadcastLayout::Offsets;
  static constexpr std::array kOffsets = {&Offsets::a, &Offsets::b, &Offsets::c};

  const BroadcastLayout& layout_;
  int64_t Offsets::* offset_;
  bool whole_;  // It is not broadcast along any axis.
};

KS_WIDE void Apply(const Pointwise& p, int64_t count, float* __restrict a, const float* b) {
  WithFunction(p.function, p.bounds, [&](auto function) {
    for (int64_t i = 0; i < count; ++i) a[i] = function(a[i], b[i]);
  });
}

KS_WIDE void DrawDropout(Dropout dropout, uint64_t seed, int64_t begin, int64_t count, Run& run) {
  for (int64_t pair = 0; pair < (count + 1) / 2; ++pair) {
    DropoutFactors(dropout, seed, begin / 2 + pair, run[2 * pair], run[2 * pair + 1]);
  }
}

void ApplyToRange(const Pointwise& p, const LaunchArgs& args, int64_t begin, int64_t end) {
  Run a;
  Run b = {};
  for (; begin < end; begin += kRun) {
    const int64_t count = std::min(kRun, end - begin);
    const auto gather = [&](int input, Run& run) {
      Operand(p.layout, input).Gather(begin, count, run.data(), [&](auto first, auto n, float* to) {
        ToFloats(args.inputs[input], p.layout.dtype, first, n, to);
      });
    };
    gather(0, a);
    if (p.b_source == Pointwise::SourceOfB::kInput) {
      gather(1, b);
    } else if (p.b_source == Pointwise::SourceOfB::kDropout) {
      DrawDropout(p.dropout, SeedOf(p.dropout, args.inputs[kSeedInput]), begin, count, b);
    }
    Apply(p, count, a.data(), b.data());
    FromFloats(a.data(), count, args.outputs[0], p.layout.out_dtype, begin);
  }
}

// For CastElement, on a run that is f32 already.
struct RunElements {
  static float Load(const void* run, DType /*dtype*/, int64_t i) {
    return static_cast<const float*>(run)[i];
  }
  static void Store(void* run, DType /*dtype*/, int64_t i, float value) {
    static_cast<float*>(run)[i] = value;
  }
};

KS_WIDE void CastToIntegers(const void* x, DType from, void* out, DType to, int64_t count) {
  // A constant dtype leaves few branches in the loop.
  const auto cast_if = [&](DType constant) {
    if (to != constant) return;
    for (int64_t i = 0; i < count; ++i) CastElement<RunElements>(x, from, out, constant, i);
  };
  cast_if(DType::kBool);
  cast_if(DType::kU8);
  cast_if(DType::kI32);
  cast_if(DType::kI64);
}

void CastRange(const Pointwise& p, const LaunchArgs& args, int64_t begin, int64_t end) {
  const DType from = p.layout.dtype;
  const DType to = p.layout.out_dtype;
  const auto at = [&](void* data, DType dtype) {
    return static_cast<std::byte*>(data) + begin * SizeOf(dtype);
  };
  if (!IsFloat(to) && (from == DType::kI32 || from == DType::kI64)) {
    return CastToIntegers(at(args.inputs[0], from), from, at(args.outputs[0], to), to, end - begin);
  }
  for (Run run; begin < end; begin += kRun) {
    const int64_t count = std::min(kRun, end - begin);
    ToFloats(args.inputs[0], from, begin, count, run.data());
    if (IsFloat(to)) {
      FromFloats(run.data(), count, args.outputs[0], to, begin);
    } else {
      CastToIntegers(run.data(), DType::kF32, at(args.outputs[0], to), to, count);
    }
  }
}

using BitRuns = std::array<std::array<int64_t, kRun>, Exact::kMaxOperands>;

KS_WIDE void LoadBitRun(const void* data, int size, int64_t first, int64_t count, int64_t* to) {
  for (int64_t i = 0; i < count; ++i) to[i] = LoadBits(data, size, first + i);
}

KS_WIDE void StoreBitRun(const int64_t* bits, int64_t count, void* data, int size, int64_t first) {
  for (int64_t i = 0; i < count; ++i) StoreBits(data, size, first + i, bits[i]);
}

// The results replace the first run. `e` is a copy, so that no store to a run can change it.
KS_WIDE void ApplyExact(const Exact e, const void* second, int64_t count, BitRuns& runs) {
  if (e.function == Function::kWhere) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t a = runs[1][i];
      const int64_t b = runs[2][i];
      runs[0][i] = runs[0][i] != 0 ? a : b;
    }
    return;
  }
  WithExactFunction(e, second, [&](auto function) {
    for (int64_t i = 0; i < count; ++i) runs[0][i] = function(runs[0][i], runs[1][i]);
  });
}

void ExactRange(const Exact& e, const LaunchArgs& args, int64_t begin, int64_t end) {
  BitRuns runs = {};
  for (; begin < end; begin += kRun) {
    const int64_t count = std::min(kRun, end - begin);
    for (int input = 0; input < e.operands; ++input) {
      Operand(e.layout, input)
          .Gather(begin, count, runs[input].data(), [&](auto first, auto n, int64_t* to) {
            LoadBitRun(args.inputs[input], e.sizes[input], first, n, to);
          });
    }
    for (int64_t i = 0; e.divides() && i < count; ++i) {
      if (runs[1][i] == 0) return ReportError(args.error, 1, e.layout.Locate(begin + i).b, 0);
    }
    ApplyExact(e, args.inputs[1], count, runs);
    StoreBitRun(runs[0].data(), count, args.outputs[0], e.out_size, begin);
  }
}

// `u` is a copy, so that no store to a run can change it.
KS_WIDE void StepRun(const Update u, int64_t count, std::array<Run, kUpdateInputs>& runs) {
  for (int64_t i = 0; i < count; ++i) {
    Step(u, runs[kParam][i], runs[kGrad][i], runs[kFirstMoment][i], runs[kSecondMoment][i]);
  }
}

void UpdateRange(const Update& u, const LaunchArgs& args, int64_t begin, int64_t end) {
  std::array<Run, kUpdateInputs> runs = {};
  for (; begin < end; begin += kRun) {
    const int64_t count = std::min(kRun, end - begin);
    for (int input = 0; input < u.inputs; ++input) {
      ToFloats(args.inputs[input], u.dtypes[input], begin, count, runs[input].data());
    }
    StepRun(u, count, runs);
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
