#include "kernels/ops/trimul/pipeline.h"

#include <algorithm>

namespace kernelserve::trimul {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);
constexpr int64_t kPaddingBytes = 7 * kAlignment;
// Chunks and sides of a multiple of this keep the products' rows aligned for vector loads.
constexpr int64_t kGrain = 4;

int64_t RoundDownToGrain(int64_t size) { return size < kGrain ? size : size / kGrain * kGrain; }

}  // namespace

// One launch.
class Pipeline::Pass {
 public:
  Pass(const Pipeline& plan, const LaunchArgs& args, Steps& steps)
      : plan_(plan), p_(plan.p_), args_(args), steps_(steps) {}

  // Rows [i, i + rows) of some batches, slice by slice.
  Status RunRows(int64_t batch, int64_t batches, int64_t i, int64_t rows) {
    const int64_t n = p_.n;
    const auto lines = [&](int64_t first, int64_t count) {
      return Window{
          batch * n * n + (p_.incoming ? first : first * n), batches, count, n, n, p_.incoming};
    };
    KS_RETURN_IF_ERROR(Project(lines(i, rows), kLeftProjWeight, kLeftGateWeight, left_));
    for (int64_t j = 0; j < n; j += plan_.side_) {
      const int64_t columns = std::min(plan_.side_, n - j);
      KS_RETURN_IF_ERROR(Project(lines(j, columns), kRightProjWeight, kRightGateWeight, right_));
      KS_RETURN_IF_ERROR(steps_.Run(ProductStep{.a = {{left_}, 0, n, 1, rows * n},
                                                .b = {{right_}, 0, n, 1, columns * n},
                                                .m = rows,
                                                .n = columns,
                                                .k = n,
                                                .batches = p_.h * batches,
                                                .out = sums_,
                                                .out_stride = columns}));
      const Window slice = {(batch * n + i) * n + j, batches, rows, columns, n, false};
      for (int64_t first = 0; first < slice.size(); first += plan_.chunk_) {
        KS_RETURN_IF_ERROR(Finish(slice, first, std::min(plan_.chunk_, slice.size() - first)));
      }
    }
    return {};
  }

 private:
  Array Input(int index) const { return {args_.inputs[index], plan_.dtypes_[index]}; }
  Norm NormOf(int weight, int64_t width) const {
    return {Input(weight), Input(weight + 1), width, p_.eps};
  }

  Status Gather(const Window& window, int64_t first, int64_t count) {
    return steps_.Run(GatherStep{Input(kX), Input(kMask), NormOf(kNormWeight, p_.d), window, first,
                                 count, z_, masks_, pairs_});
  }

  // A linear layer on the gathered pairs, as [H,count].
  ProductStep ChannelMajor(int weight, int64_t count) const {
    return {.a = {Input(weight), 0, p_.d},
            .b = {{z_}, 0, p_.d},
            .m = p_.h,
            .n = count,
            .k = p_.d,
            .row_bias = Input(weight + 1)};
  }

  // A linear layer as [count,D].
  ProductStep PairMajor(const Operand& in, int64_t width, int weight, int64_t count) const {
    return {.a = in,
            .b = {Input(weight), 0, width},
            .m = count,
            .n = p_.d,
            .k = width,
            .column_bias = Input(weight + 1)};
  }

  Status StoreGate(ProductStep logits) {
    logits.sigmoid = true;
    logits.out = gate_;
    logits.out_stride = logits.n;
    return steps_.Run(logits);
  }

  // Fills `out`, [H,window.size()], with one side's gated and masked projections.
  Status Project(const Window& window, int weight, int gate_weight, void* out) {
    for (int64_t first = 0; first < window.size(); first += plan_.chunk_) {
      const int64_t count = std::min(plan_.chunk_, window.size() - first);
      KS_RETURN_IF_ERROR(Gather(window, first, count));
      KS_RETURN_IF_ERROR(StoreGate(ChannelMajor(gate_weight, count)));
      ProductStep projection = ChannelMajor(weight, count);
      projection.gate = gate_;
      projection.column_scale = masks_;
      projection.out = out;
      projection.out_first = first;
      projection.out_stride = window.size();
      KS_RETURN_IF_ERROR(steps_.Run(projection));
    }
    return {};
  }

  // From a chunk of a slice's sums to the output.
  Status Finish(const Window& slice, int64_t first, int64_t count) {
    KS_RETURN_IF_ERROR(Gather(slice, first, count));
    KS_RETURN_IF_ERROR(StoreGate(p_.gate_after
                                     ? PairMajor({{z_}, 0, p_.d}, p_.d, kOutGateWeight, count)
                                     : ChannelMajor(kOutGateWeight, count)));
    KS_RETURN_IF_ERROR(
        steps_.Run(NormalizeStep{sums_ + first, slice.size(), count, NormOf(kToOutNormWeight, p_.h),
                                 p_.gate_after ? nullptr : gate_}));
    ProductStep out = PairMajor({{sums_}, first, 1, slice.size()}, p_.h, kToOutWeight, count);
    if (p_.gate_after) out.gate = gate_;
    if (p_.residual) out.residual = Input(kX);
    out.out = args_.outputs[kOut];
    out.out_dtype = p_.out_dtype;
    out.out_stride = p_.d;
    out.out_rows = pairs_;
    return steps_.Run(out);
  }

  const Pipeline& plan_;
  const Params& p_;
  const LaunchArgs& args_;
  Steps& steps_;
  float* left_ = args_.workspace_at<float>(plan_.offsets_.left);
  float* right_ = args_.workspace_at<float>(plan_.offsets_.right);
  float* sums_ = args_.workspace_at<float>(plan_.offsets_.sums);
  float* z_ = args_.workspace_at<float>(plan_.offsets_.z);
  float* gate_ = args_.workspace_at<float>(plan_.offsets_.gate);
  float* masks_ = args_.workspace_at<float>(plan_.offsets_.masks);
  int64_t* pairs_ = args_.workspace_at<int64_t>(plan_.offsets_.pairs);
};

Result<Pipeline> Pipeline::Make(const Problem& problem, int64_t workspace_limit,
                                int64_t max_chunk) {
  Pipeline pipeline;
  const Params& p = pipeline.p_ = ParamsOf(problem);
  for (int i = 0; i < kInputCount; ++i) {
    pipeline.dtypes_.push_back(problem.has_input(i) ? problem.input(i).dtype : DType::kF32);
  }
  if (pipeline.SliceBytes(1) > 0x1p56) {
    return ResourceExhausted("N = ", p.n, " with H = ", p.h, " needs more memory than exists");
  }
  // Even without a limit, stay in proportion to the inputs and the output.
  const auto ample = static_cast<int64_t>(std::max(4 * problem.cost.bytes, 0x1p28));
  const int64_t budget = std::min(workspace_limit, ample) - kPaddingBytes;
  const int64_t chunk = std::min(max_chunk, budget / 8 / pipeline.BytesPerChunkPair());
  pipeline.chunk_ = std::clamp<int64_t>(RoundDownToGrain(chunk), 1, p.batch * p.n * p.n);
  pipeline.ChooseSlices(budget - pipeline.chunk_ * pipeline.BytesPerChunkPair());
  pipeline.LayOut();
  pipeline.Estimate(problem.cost);
  return pipeline;
}

int64_t Pipeline::BytesPerChunkPair() const {
  return (p_.d + gate_width() + 1) * kFloatBytes + int64_t{sizeof(int64_t)};
}

double Pipeline::SliceBytes(int64_t side) const {
  return static_cast<double>(kFloatBytes * p_.h) * static_cast<double>(side * (2 * p_.n + side));
}

void Pipeline::ChooseSlices(int64_t budget) {
  const auto room = static_cast<double>(budget);
  int64_t widest = 1;
  for (int64_t step = int64_t{1} << 22; step > 0; step /= 2) {
    if (widest + step <= p_.n && SliceBytes(widest + step) <= room) widest += step;
  }
  if (widest == p_.n) {
    side_ = p_.n;
    const double fitting = room / std::max(SliceBytes(side_), 1.0);
    batches_ = static_cast<int64_t>(std::clamp(fitting, 1.0, static_cast<double>(p_.batch)));
  } else {
    // Slices of one size, rather than wide ones and a sliver.
    widest = RoundDownToGrain(widest);
    side_ = std::min(widest, RoundUp(CeilDiv(p_.n, CeilDiv(p_.n, widest)), kGrain));
  }
}

void Pipeline::LayOut() {
  const int64_t line_bytes = batches_ * p_.h * side_ * kFloatBytes;
  BufferLayout layout;
  offsets_ = {.left = layout.Add(line_bytes * p_.n),
              .right = layout.Add(line_bytes * p_.n),
              .sums = layout.Add(line_bytes * side_),
              .z = layout.Add(chunk_ * p_.d * kFloatBytes),
              .gate = layout.Add(chunk_ * gate_width() * kFloatBytes),
              .masks = layout.Add(chunk_ * kFloatBytes),
              .pairs = layout.Add(chunk_ * int64_t{sizeof(int64_t)})};
  workspace_bytes_ = layout.bytes();
}

void Pipeline::Estimate(const Cost& least) {
  const auto pairs = static_cast<double>(p_.batch * p_.n * p_.n);
  const auto across = static_cast<double>(CeilDiv(p_.n, side_));
  const double gathered = (across + 2) * pairs;  // Once left, once to finish, and the rest right.
  const double right_flops = 4 * pairs * static_cast<double>(p_.d * p_.h);
  cost_ = {least.flops + (across - 1) * right_flops,
           least.bytes + 4 * gathered * static_cast<double>(BytesPerChunkPair())};
  const double slices = static_cast<double>(CeilDiv(p_.batch, batches_)) * across * across;
  step_count_ = 11 * slices + 4 * gathered / static_cast<double>(chunk_);
}

Status Pipeline::Run(const LaunchArgs& args, Steps& steps) const {
  Pass pass(*this, args, steps);
  for (int64_t batch = 0; batch < p_.batch; batch += batches_) {
    for (int64_t i = 0; i < p_.n; i += side_) {
      KS_RETURN_IF_ERROR(
          pass.RunRows(batch, std::min(batches_, p_.batch - batch), i, std::min(side_, p_.n - i)));
    }
  }
  return {};
}

}  // namespace kernelserve::trimul
