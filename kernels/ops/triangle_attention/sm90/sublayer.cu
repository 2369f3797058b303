// Plans the whole sublayer on Hopper: which widths it takes, its slices, and its launches.
#include <algorithm>
#include <cmath>

#include "kernels/lib/gpu/registration.cuh"
#include "kernels/ops/triangle_attention/sm90/core.h"
#include "kernels/ops/triangle_attention/sm90/passes.h"

namespace kernelserve::triangle_attention {
namespace {

// All slices have one size, so the last may overlap the one before it.
class Sublayer {
 public:
  Sublayer(const Passes& passes, const Core& core, int64_t batches, int64_t rows)
      : p_(passes.p), passes_(passes), core_(core), batches_(batches), rows_(rows) {
    BufferLayout layout;
    layout.Add(core.workspace_bytes());
    projected_at_ = layout.Add((StoresGate(p_.channels) ? 4 : 3) * tensor_bytes());
    attended_at_ = layout.Add(tensor_bytes());
    bias_at_ = layout.Add(batches * p_.heads * p_.n * p_.n * sizeof(float));
    workspace_bytes_ = layout.bytes();
  }

  int64_t workspace_bytes() const { return workspace_bytes_; }

  Status operator()(const LaunchArgs& args) const {
    for (int64_t batch = 0; batch < p_.batch; batch += batches_) {
      const int64_t first_batch = std::min(batch, p_.batch - batches_);
      if (rows_ < p_.n) {
        // Every row needs the whole bias.
        KS_RETURN_IF_ERROR(passes_.Project(args, {first_batch, 0, batches_, p_.n},
                                           {.bias = args.workspace_at<float>(bias_at_)}));
      }
      for (int64_t row = 0; row < p_.n; row += rows_) {
        KS_RETURN_IF_ERROR(Run(args, {first_batch, std::min(row, p_.n - rows_), batches_, rows_}));
      }
    }
    return {};
  }

 private:
  int64_t tensor_bytes() const { return batches_ * rows_ * p_.n * p_.heads * p_.head_size * 2; }

  Status Run(const LaunchArgs& args, const Slice& slice) const {
    const int64_t n = p_.n;
    auto* q = args.workspace_at<std::byte>(projected_at_);
    auto* biases = args.workspace_at<float>(bias_at_);
    const Intermediates buffers = {q, rows_ == n ? biases : nullptr,
                                   args.workspace_at<void>(attended_at_)};
    KS_RETURN_IF_ERROR(passes_.Project(args, slice, buffers));

    Strided bias = {biases, DType::kF32, p_.heads * n * n, n * n, n, 1};
    // Project has already transposed the ending node's.
    if (p_.transposed_bias != p_.ending) std::swap(bias.line, bias.key);
    const TensorRef given = passes_.operands.input(args, kMask);
    Strided mask = {nullptr, given.dtype, n * n, 0, n, 1};
    if (p_.ending) std::swap(mask.line, mask.key);
    if (given.data != nullptr) {
      mask.data =
          static_cast<const std::byte*>(given.data) +
          (slice.first_batch * mask.batch + slice.first_row * mask.line) * SizeOf(given.dtype);
    }
    KS_RETURN_IF_ERROR(core_.Pack(args.stream, bias, mask, args.workspace));
    KS_RETURN_IF_ERROR(core_.Attend(args.stream, q, q + tensor_bytes(), q + 2 * tensor_bytes(),
                                    buffers.attended, args.workspace));
    return passes_.Finish(args, slice, buffers);
  }

  Params p_;
  Passes passes_;
  Core core_;
  int64_t batches_ = 0;
  int64_t rows_ = 0;
  // The workspace starts with the core's.
  int64_t projected_at_ = 0;
  int64_t attended_at_ = 0;
  int64_t bias_at_ = 0;
  int64_t workspace_bytes_ = 0;
};

Status CheckTaken(const Params& p) {
  constexpr int64_t kMaxN = int64_t{1} << 15;  // Keeps a count of pairs within 32 bits.
  const int64_t width = p.heads * p.head_size;
  if (p.product != DType::kBF16) return Decline("it multiplies in bf16");
  if (p.channels != 64 && p.channels != 128 && p.channels != 256) {
    return Decline("it needs C of 64, 128 or 256");
  }
  if (p.heads > kMaxHeads || (p.head_size != 16 && p.head_size != 32) || width % kChunkWidth != 0) {
    return Decline("it needs 2, 4, 6 or 8 heads of 32, or 4 or 8 heads of 16");
  }
  if (p.n > kMaxN) return Decline("it needs N up to 32,768");
  return {};
}

Result<Plan> PlanSublayer(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& options) {
  constexpr double kShareOfF32Peak = 2;
  // The GPU is full long before a slice has this many pairs.
  constexpr int64_t kAmplePairs = int64_t{1} << 22;
  const Params p = ParamsOf(problem);
  KS_RETURN_IF_ERROR(CheckTaken(p));
  const Passes passes = {p, Operands(problem), device.processors};
  const auto scale = static_cast<float>(1 / std::sqrt(p.head_size));
  const int64_t padded_pairs = RoundUp(p.n, kTaskQueries) * RoundUp(p.n, kTileKeys);
  // Whole batch entries if one fits, and otherwise rows of one.
  int64_t batch_parts = CeilDiv(p.batch, std::max<int64_t>(1, kAmplePairs / padded_pairs));
  int64_t row_parts = CeilDiv(p.n * p.n, kAmplePairs);
  for (;;) {
    const int64_t batches = CeilDiv(p.batch, batch_parts);
    const int64_t rows = std::min(p.n, RoundUp(CeilDiv(p.n, row_parts), kTaskRows));
    KS_ASSIGN_OR_RETURN(
        const Core core,
        Core::Make({batches, rows, p.heads, p.n, p.n, p.head_size, scale, p.product}, device));
    const Sublayer layer(passes, core, batches, rows);
    if (layer.workspace_bytes() <= options.workspace_limit || (batches == 1 && rows <= kTaskRows)) {
      return Plan{.config = rows < p.n ? StrCat("slices_of_", rows) : "",
                  .workspace_bytes = layer.workspace_bytes(),
                  .estimated_seconds = EstimateSeconds(problem.cost, device, kShareOfF32Peak),
                  .launch = layer,
                  .packing = passes.PackWeights()};
    }
    int64_t& parts = batches > 1 ? batch_parts : row_parts;
    parts += CeilDiv(parts, 4);
  }
}

const bool kSm90Registered = gpu::RegisterSm90Kernel(
    "triangle_attention",
    "One pass that normalises and projects, the Hopper core, and one pass for the rest.",
    PlanSublayer);

}  // namespace
}  // namespace kernelserve::triangle_attention
