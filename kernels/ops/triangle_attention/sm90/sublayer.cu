// Plans the whole sublayer on Hopper, alone and in a block: which widths it takes, its slices, and
// its launches.
#include <algorithm>
#include <cmath>

#include "kernels/lib/gpu/registration.cuh"
#include "kernels/lib/pairformer/sm90/feed_forward.cuh"
#include "kernels/ops/attention_pair_bias/op.h"
#include "kernels/ops/transition/op.h"
#include "kernels/ops/triangle_attention/block.h"
#include "kernels/ops/triangle_attention/sm90/core.h"
#include "kernels/ops/triangle_attention/sm90/fused_passes.h"

namespace kernelserve::triangle_attention {
namespace {

constexpr double kSublayerShareOfF32Peak = 2;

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

  const Passes& passes() const { return passes_; }
  int64_t batches() const { return batches_; }
  int64_t rows() const { return rows_; }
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
        const Slice slice = {first_batch, std::min(row, p_.n - rows_), batches_, rows_};
        KS_RETURN_IF_ERROR(passes_.Project(args, slice, Buffers(args)));
        KS_RETURN_IF_ERROR(Attend(args, slice));
        KS_RETURN_IF_ERROR(passes_.Finish(args, slice, Buffers(args)));
      }
    }
    return {};
  }

  Intermediates Buffers(const LaunchArgs& args) const {
    return {args.workspace_at<void>(projected_at_),
            rows_ == p_.n ? args.workspace_at<float>(bias_at_) : nullptr,
            args.workspace_at<void>(attended_at_)};
  }

  // What stands between the two passes.
  Status Attend(const LaunchArgs& args, const Slice& slice) const {
    const int64_t n = p_.n;
    auto* q = args.workspace_at<std::byte>(projected_at_);
    Strided bias = {args.workspace_at<float>(bias_at_), DType::kF32, p_.heads * n * n, n * n, n, 1};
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
    return core_.Attend(args.stream, q, q + tensor_bytes(), q + 2 * tensor_bytes(),
                        args.workspace_at<void>(attended_at_), args.workspace);
  }

 private:
  int64_t tensor_bytes() const { return batches_ * rows_ * p_.n * p_.heads * p_.head_size * 2; }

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

Result<Sublayer> SliceSublayer(const Problem& problem, const DeviceInfo& device,
                               const PlanOptions& options) {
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
      return layer;
    }
    int64_t& parts = batches > 1 ? batch_parts : row_parts;
    parts += CeilDiv(parts, 4);
  }
}

Result<Plan> PlanSublayer(const Problem& problem, const DeviceInfo& device,
                          const PlanOptions& options) {
  KS_ASSIGN_OR_RETURN(const Sublayer layer, SliceSublayer(problem, device, options));
  return Plan{.config = layer.rows() < layer.passes().p.n ? StrCat("slices_of_", layer.rows()) : "",
              .workspace_bytes = layer.workspace_bytes(),
              .estimated_seconds = EstimateSeconds(problem.cost, device, kSublayerShareOfF32Peak),
              .launch = layer,
              .packing = layer.passes().PackWeights()};
}

// Both nodes share one workspace. Between them, the pairs wait in the output.
struct FusedBlock {
  struct Part {
    pairformer::PartArgs args_of;
    Operands operands;

    TensorRef Input(const LaunchArgs& whole, int input) const {
      return operands.input(args_of(whole, nullptr, nullptr), input);
    }

    // Both operators have their norm in the same place.
    FusedSublayer Weights(const LaunchArgs& whole) const {
      static_assert(int{kNormWeight} == int{transition::kNormWeight});
      return {Input(whole, kNormWeight), Input(whole, kNormBias),
              args_of(whole, nullptr, nullptr).packed};
    }
  };

  Sublayer starting_layer, ending_layer;
  Part starting, ending, feed_forward;
  int inner;
  std::optional<Part> pair_bias = std::nullopt;
  int bias_heads = 0;

  Status operator()(const LaunchArgs& args) const {
    const int64_t batch = starting_layer.passes().p.batch;
    const int64_t batches = starting_layer.batches();
    for (int64_t first = 0; first < batch; first += batches) {
      KS_RETURN_IF_ERROR(
          Run(args, {std::min(first, batch - batches), 0, batches, starting_layer.rows()}));
    }
    return {};
  }

  Status Run(const LaunchArgs& args, const Slice& slice) const {
    const Passes& passes = starting_layer.passes();
    const Params& p = passes.p;
    const auto in_slice = [&](void* tensor, int64_t pair_bytes) -> void* {
      if (tensor == nullptr) return nullptr;
      return static_cast<std::byte*>(tensor) + slice.first_batch * p.n * p.n * pair_bytes;
    };
    FusedPairs pairs = {p.dtype,
                        static_cast<int>(slice.batches),
                        static_cast<int>(p.n),
                        p.eps,
                        in_slice(args.inputs[kX], p.channels * SizeOf(p.dtype)),
                        in_slice(args.outputs[kBlockOut], p.channels * SizeOf(p.dtype)),
                        starting_layer.Buffers(args)};
    const LaunchArgs first = starting.args_of(args, args.inputs[kX], args.outputs[kBlockOut]);
    KS_RETURN_IF_ERROR(passes.Project(first, slice, pairs.buffers));
    KS_RETURN_IF_ERROR(starting_layer.Attend(first, slice));
    KS_RETURN_IF_ERROR(TurnNodes(args.stream, passes.processors, pairs, starting.Weights(args),
                                 ending.Weights(args)));
    KS_RETURN_IF_ERROR(ending_layer.Attend(ending.args_of(args, nullptr, nullptr), slice));

    BlockEnd end = {ending.Weights(args), feed_forward.Weights(args), inner,
                    feed_forward.Input(args, transition::kMask)};
    end.mask.data = in_slice(end.mask.data, SizeOf(end.mask.dtype));
    if (pair_bias) {
      end.bias_norm_weight = pair_bias->Input(args, attention_pair_bias::kBiasNormWeight);
      end.bias_norm_bias = pair_bias->Input(args, attention_pair_bias::kBiasNormBias);
      end.bias_weight = pair_bias->Input(args, attention_pair_bias::kBiasProjWeight);
      end.bias_heads = bias_heads;
      end.bias = in_slice(args.outputs[kBlockBias], bias_heads * SizeOf(p.product));
    }
    pairs.x = pairs.out;
    return EndBlock(args.stream, passes.processors, pairs, end);
  }
};

Result<Plan> PlanBlock(const Problem& problem, const DeviceInfo& device,
                       const PlanOptions& options) {
  KS_ASSIGN_OR_RETURN(const BlockParts parts, PartsOf(problem));
  KS_ASSIGN_OR_RETURN(const Sublayer starting,
                      SliceSublayer(parts.starting.problem, device, options));
  KS_ASSIGN_OR_RETURN(const Sublayer ending, SliceSublayer(parts.ending.problem, device, options));
  for (const Params& p : {starting.passes().p, ending.passes().p}) {
    if (p.channels != kFusedChannels || p.heads != kFusedHeads || p.head_size != kHeadSize) {
      return Decline("it needs C of 128, and 4 heads of 32");
    }
  }
  if (starting.rows() < starting.passes().p.n) return Decline("it takes no slices of rows");
  const int64_t inner = transition::ParamsOf(parts.transition.problem).inner;
  const int64_t bias_heads =
      problem.has_output(kBlockBias) ? problem.output(kBlockBias).dim(-3) : 0;
  if (inner > 1 << 20 || bias_heads > kMaxBiasHeads) {
    return Decline("it takes an inner width of at most 2^20, and a bias of at most 16 heads");
  }

  pairformer::JoinedPacking packing;
  const auto add = [&](const pairformer::Part& part, const std::optional<Packing>& weights) {
    return FusedBlock::Part{packing.Add(part, "", weights), Operands(part.problem)};
  };
  FusedBlock block = {starting,
                      ending,
                      add(parts.starting, starting.passes().PackWeights()),
                      add(parts.ending, ending.passes().PackWeights()),
                      add(parts.transition, pairformer::PackFeedForward(parts.transition.problem,
                                                                        transition::kGateWeight)),
                      static_cast<int>(inner)};
  if (parts.pair_bias && bias_heads > 0) {
    block.pair_bias = add(*parts.pair_bias, std::nullopt);
    block.bias_heads = static_cast<int>(bias_heads);
  }
  return Plan{.workspace_bytes = starting.workspace_bytes(),
              .estimated_seconds = EstimateSeconds(problem.cost, device, kSublayerShareOfF32Peak),
              .launch = block,
              .packing = packing.Finish()};
}

const bool kSm90BlockRegistered = gpu::RegisterSm90Kernel(
    "triangle_attention_block", "Three passes over the pairs, and the two cores between them.",
    PlanBlock);
const bool kSm90Registered = gpu::RegisterSm90Kernel(
    "triangle_attention",
    "One pass that normalises and projects, the Hopper core, and one pass for the rest.",
    PlanSublayer);

}  // namespace
}  // namespace kernelserve::triangle_attention
