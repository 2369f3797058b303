#include "kernels/ops/trimul/pipeline.h"

namespace kernelserve::trimul {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);
constexpr int64_t kPaddingBytes = 7 * kAlignment;
// Chunks and sides of a multiple of this keep the products' rows aligned for vector loads.
constexpr int64_t kGrain = 4;

int64_t RoundDownToGrain(int64_t size) { return size < kGrain ? size : size / kGrain * kGrain; }

}  // namespace

Result<Pipeline> Pipeline::Make(const Problem& problem, int64_t workspace_limit,
                                int64_t max_chunk) {
  Pipeline pipeline;
  const Params& p = pipeline.p_ = ParamsOf(problem);
  for (int i = 0; i < kInputCount; ++i) {
    if (problem.has_input(i)) pipeline.inputs_[i].dtype = problem.input(i).dtype;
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

}  // namespace kernelserve::trimul
