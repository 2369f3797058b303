// The passes of kda_backward, and its CPU kernel.
#include "kernels/ops/kda/backward.h"

#include <algorithm>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/core/wide.h"
#include "kernels/lib/cpu/host_elements.h"

namespace kernelserve::kda::gradients {
namespace {

// The rows whose sums share vectors.
struct HostRows : HostElements {
  static constexpr int kRows = 32;

  static void LoadRows(const void* data, DType dtype, int64_t first, int rows, float* out) {
    ToFloats(data, dtype, first, rows, out);
  }
  static void StoreRows(void* data, DType dtype, int64_t first, int rows, const float* values) {
    FromFloats(values, rows, data, dtype, first);
  }
};

// In a scan, one thread takes every row.
struct OneLane : HostRows {
  static constexpr int kRows = kMaxKeyDim;
  static constexpr int kColumns = 32;

  static int first_row() { return 0; }
  static int Bound(int rows) { return rows; }
  static float Sum(float value) { return value; }
};

KS_WIDE void ScanColumns(const Pass& p, int64_t state, int first_column, bool backward) {
  Scan(p, OneLane(), state / p.heads, state % p.heads, first_column).Run(backward);
}

KS_WIDE void SumChunk(const Pass& p, int64_t slot) {
  const ChunkSums<HostElements> sums(p, slot);
  for (int t = 0; t < kChunk; ++t) sums.OfToken(t);
  for (int c = 0; c < p.base.head_dim; c += HostRows::kRows) sums.OfRows<HostRows>(c);
}

Status RunPass(const Pass& p) {
  const int64_t slices = CeilDiv(p.base.value_dim, OneLane::kColumns);
  ParallelFor(2 * p.base.batch * p.heads * slices, [&](int64_t task, int /*worker*/) {
    const auto first_column = static_cast<int>(task / 2 % slices) * OneLane::kColumns;
    ScanColumns(p, task / 2 / slices, first_column, task % 2 == 1);
  });
  ParallelFor(p.slots, [&](int64_t slot, int /*worker*/) { SumChunk(p, slot); });
  return {};
}

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device, const PlanOptions& options) {
  KS_ASSIGN_OR_RETURN(const Passes passes, Passes::Make(problem, options));
  const attention::Params& base = passes.sizes();
  const double token_seconds = 1e-8 * (base.head_dim + 16) * (base.value_dim + 16);
  const double tokens =
      static_cast<double>(base.total_queries() + base.batch) * static_cast<double>(base.q_heads);
  const auto run = [passes](const LaunchArgs& args) {
    const Pass whole = passes.Bind(args);
    CheckIndices(whole.base, {}, *args.error);
    if (args.error->code != 0) return;
    PadGradients(whole, {});
    static_cast<void>(passes.ForEach(args, RunPass));  // Which cannot fail.
  };
  return Plan{.workspace_bytes = passes.workspace_bytes(),
              .estimated_seconds = token_seconds * tokens / device.processors,
              .launch = OnCpuStream(run)};
}

const bool kRegistered = RegisterCpuKernel(
    "kda_backward", "Two scans in f32, and then sums over chunks of 16 tokens.", PlanCpu);

}  // namespace

Result<Passes> Passes::Make(const Problem& problem, const PlanOptions& options) {
  // More would keep a GPU busier, but training is short of memory.
  constexpr int64_t kAmple = int64_t{1} << 30;
  Passes passes(problem);
  const attention::Params& base = passes.sizes();
  const int64_t slot_bytes =
      base.value_dim *
      static_cast<int64_t>(sizeof(ColumnTerms) + 2 * sizeof(float) * base.head_dim);
  const int64_t chunks = Chunks().Count(base);
  if (slot_bytes > 0 && chunks > (int64_t{1} << 60) / slot_bytes) {
    return ResourceExhausted("the states of one head need more than 2^60 bytes of workspace");
  }
  passes.head_bytes_ = chunks * slot_bytes;
  const int64_t room =
      std::min(options.workspace_limit, kAmple) / std::max<int64_t>(passes.head_bytes_, 1);
  passes.heads_ = std::max<int64_t>(std::min(room, base.q_heads), 1);
  if (problem.has_input(kDFinalState)) passes.d_final_dtype_ = problem.input(kDFinalState).dtype;
  return passes;
}

Pass Passes::Bind(const LaunchArgs& args) const {
  return {binder_.BindInputs(args), d_final_dtype_,
          args.inputs[kDOut],       args.inputs[kDFinalState],
          args.outputs[kQ],         args.outputs[kK],
          args.outputs[kV],         args.outputs[kG],
          args.outputs[kBeta],      args.outputs[kDInitialState]};
}

Status Passes::ForEach(const LaunchArgs& args,
                       const std::function<Status(const Pass&)>& run) const {
  Pass p = Bind(args);
  for (; p.first_head < p.base.q_heads; p.first_head += heads_) {
    p.heads = std::min(heads_, p.base.q_heads - p.first_head);
    p.slots = Chunks().Count(p.base) * p.heads;
    const int64_t columns = p.slots * p.base.value_dim;
    p.terms = args.workspace_at<ColumnTerms>(0);
    p.states = args.workspace_at<float>(columns * int64_t{sizeof(ColumnTerms)});
    p.d_states = p.states + columns * p.base.head_dim;
    KS_RETURN_IF_ERROR(run(p));
  }
  return {};
}

}  // namespace kernelserve::kda::gradients
