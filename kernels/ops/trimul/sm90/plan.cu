// Plans the Hopper TriMul: which widths it takes, how it divides a problem that does not fit its
// workspace, and the order of the passes.
#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/sm90/sync.cuh"
#include "kernels/ops/trimul/sm90/passes.h"

namespace kernelserve::trimul {
namespace {

// Batches beyond this much workspace wait their turn; the GPU is long full by then.
constexpr int64_t kAmpleWorkspace = int64_t{2} << 30;
// Keeps counts of tiles within 32 bits. One channel of such a plane is already 8 GiB.
constexpr int64_t kMaxN = int64_t{1} << 16;
constexpr int64_t kMaxBatch = int64_t{1} << 30;

// The output is computed in slices of `batches` by `edge` by `edge` pairs.
struct Slicing {
  int batches;
  int edge;
};

// The pairs whose projections are summed for these rows (a) or columns (b) of the output.
PairWindow OperandWindow(const Params& params, Span batches, Span edge) {
  const Span all = {0, static_cast<int>(params.n)};
  return params.incoming ? PairWindow{batches, all, edge} : PairWindow{batches, edge, all};
}

struct Workspace {
  int64_t a, b, t, gate, mask_maxima, bytes;

  Workspace(const Context& context, Slicing slicing) {
    const Span batches = {0, slicing.batches};
    const Span edge = {0, slicing.edge};
    const PairWindow operand = OperandWindow(context.params, batches, edge);
    const PairWindow result = {batches, edge, edge};
    BufferLayout layout;
    a = layout.Add(operand.Bytes(context.params.h));
    b = layout.Add(operand.Bytes(context.params.h));
    t = layout.Add(result.Bytes(context.params.h));
    gate = layout.Add(context.stores_gate ? result.Bytes(context.layout.gate_width) : 0);
    mask_maxima = layout.Add(context.mask_dtype == DType::kBool ? 0 : kMaskSlots * sizeof(float));
    bytes = layout.bytes();
  }
};

// Whole batches if one fits. Otherwise the fewest equal squares that do, which costs the right
// side's projections once for each row of squares.
Slicing ChooseSlicing(const Context& context, int64_t limit) {
  const auto n = static_cast<int>(context.params.n);
  const int64_t one_batch = Workspace(context, {1, n}).bytes;
  if (one_batch <= limit) {
    const int64_t batches = std::min(limit, kAmpleWorkspace) / one_batch;
    return {static_cast<int>(std::clamp<int64_t>(batches, 1, context.params.batch)), n};
  }
  int edge = n;
  for (int parts = 2; edge > kTilePairs && Workspace(context, {1, edge}).bytes > limit; ++parts) {
    edge = RoundUp(CeilDiv(n, parts), kTilePairs);
  }
  return {1, edge};
}

class PassSequence {
 public:
  PassSequence(const Context& planned, Slicing slicing, const LaunchArgs& args,
               FallbackState* fallback)
      : context_(planned), slicing_(slicing) {
    const Workspace offsets(planned, slicing);
    context_.stream = args.stream;
    context_.x = args.inputs[kX];
    context_.mask = args.inputs[kMask];
    context_.packed = args.packed;
    context_.fallback = fallback;
    context_.out = args.outputs[kOut];
    context_.gate = args.workspace_at<void>(offsets.gate);
    if (context_.mask_dtype != DType::kBool)
      context_.mask_maxima = args.workspace_at<float>(offsets.mask_maxima);
    a_ = {args.workspace_at<void>(offsets.a), {}, context_.layout.h, /*interleaved=*/true};
    b_ = {args.workspace_at<void>(offsets.b), {}, context_.layout.h, /*interleaved=*/true};
    t_ = {args.workspace_at<void>(offsets.t), {}, context_.layout.h, /*interleaved=*/false};
  }

  Status Run() {
    if (context_.mask_maxima != nullptr) KS_RETURN_IF_ERROR(MeasureMask(context_));
    const auto batch = static_cast<int>(context_.params.batch);
    for (int first = 0; first < batch; first += slicing_.batches) {
      const Span batches = {first, std::min(slicing_.batches, batch - first)};
      KS_RETURN_IF_ERROR(slicing_.edge == context_.params.n ? RunWhole(batches)
                                                            : RunSquares(batches));
    }
    return {};
  }

 private:
  // One read of x serves both sides and the gate.
  Status RunWhole(Span batches) {
    const Span all = {0, slicing_.edge};
    a_.window = b_.window = t_.window = {batches, all, all};
    const PackedLayout& layout = context_.layout;
    KS_RETURN_IF_ERROR(ProjectChunks(
        t_.window, 0, context_.stores_gate ? layout.input_chunks() : layout.gate_chunk()));
    KS_RETURN_IF_ERROR(Contract(context_, a_, b_, t_));
    return Finish(context_, t_);
  }

  Status RunSquares(Span batches) {
    const auto n = static_cast<int>(context_.params.n);
    const PackedLayout& layout = context_.layout;
    for (int i = 0; i < n; i += slicing_.edge) {
      const Span rows = {i, std::min(slicing_.edge, n - i)};
      a_.window = b_.window = OperandWindow(context_.params, batches, rows);
      KS_RETURN_IF_ERROR(ProjectChunks(a_.window, 0, layout.side_chunks()));
      for (int j = 0; j < n; j += slicing_.edge) {
        const Span columns = {j, std::min(slicing_.edge, n - j)};
        b_.window = OperandWindow(context_.params, batches, columns);
        t_.window = {batches, rows, columns};
        KS_RETURN_IF_ERROR(ProjectChunks(b_.window, layout.side_chunks(), layout.gate_chunk()));
        if (context_.stores_gate) {
          KS_RETURN_IF_ERROR(ProjectChunks(t_.window, layout.gate_chunk(), layout.input_chunks()));
        }
        KS_RETURN_IF_ERROR(Contract(context_, a_, b_, t_));
        KS_RETURN_IF_ERROR(Finish(context_, t_));
      }
    }
    return {};
  }

  Status ProjectChunks(const PairWindow& window, int begin, int end) {
    return Project(context_, window, {begin, end - begin}, a_, b_, std::exchange(is_first_, false));
  }

  Context context_;
  Slicing slicing_;
  Planes a_, b_, t_;
  bool is_first_ = true;
};

Status CheckTaken(const Params& params) {
  constexpr std::array<int64_t, 4> kWidths = {64, 128, 256, 384};
  if (params.exact) return Decline("it keeps f16 intermediates, which precision=exact rules out");
  if (std::ranges::count(kWidths, params.d) == 0 && params.d != kMaxD) {
    return Decline("it needs D of 64, 128, 256, 384 or 768");
  }
  if (std::ranges::count(kWidths, params.h) == 0)
    return Decline("it needs H of 64, 128, 256 or 384");
  if (params.n > kMaxN || params.batch > kMaxBatch)
    return Decline("it needs N up to 65,536 and B up to 2^30");
  return {};
}

Result<Plan> PlanTriMul(const Problem& problem, const DeviceInfo& device,
                        const PlanOptions& options) {
  constexpr double kShareOfF32Peak = 3;
  const Params params = ParamsOf(problem);
  KS_RETURN_IF_ERROR(CheckTaken(params));
  const Context context = {
      .params = params,
      .layout = PackedLayout(params),
      .processors = device.processors,
      .cache_bytes = device.cache_bytes,
      .mask_dtype = problem.has_input(kMask) ? problem.input(kMask).dtype : DType::kBool,
      .stores_gate = !CanRecomputeGate(params)};
  const Slicing slicing = ChooseSlicing(context, options.workspace_limit - kFallbackBytes);
  // Small planes are padded to a whole tile of the middle pass.
  const double padding = std::pow(static_cast<double>(RoundUp(params.n, kTilePairs)) / params.n, 2);
  const auto repeats = static_cast<double>(CeilDiv(params.n, slicing.edge));
  Plan plan = {.config = slicing.edge < params.n ? StrCat("slices_of_", slicing.edge) : "",
               .workspace_bytes = Workspace(context, slicing).bytes,
               .estimated_seconds =
                   EstimateSeconds(problem.cost, device, kShareOfF32Peak) * padding * repeats,
               .packing = MakePacking(problem)};
  return WithF32Fallback(problem, device, std::move(plan),
                         [context, slicing](const LaunchArgs& args, FallbackState* fallback) {
                           return PassSequence(context, slicing, args, fallback).Run();
                         });
}

const bool kRegistered = gpu::RegisterSm90Kernel(
    "trimul", "Three fused tensor-core passes with f16 intermediates.", PlanTriMul);

}  // namespace
}  // namespace kernelserve::trimul
