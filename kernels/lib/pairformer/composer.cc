#include "kernels/lib/pairformer/composer.h"

#include <numeric>
#include <string>
#include <utility>

namespace kernelserve::pairformer {

Result<Buffer> Composer::Add(const TensorSpec& spec, Use use) {
  KS_RETURN_IF_ERROR(spec.Validate().WithContext("an intermediate result"));
  if (use == kEachSlice) slice_bytes_ += spec.bytes();
  return Buffer{spec, buffers_.Add(spec.bytes())};
}

Result<InnerCall> Composer::Call(std::string_view op, const NamedSpecs& inputs, const Attrs& attrs,
                                 Use use) {
  KS_ASSIGN_OR_RETURN(InnerCall call,
                      InnerCall::Make(op, inputs, attrs, device_, limit_ - inner_at()));
  inner_bytes_ = std::max(inner_bytes_, call.workspace_bytes());
  seconds_ += static_cast<double>(use == kOnce ? 1 : slices_) * call.estimated_seconds();
  return call;
}

Plan Composer::Finish(LaunchFn launch) const {
  // The steps move about twice what a slice's buffers hold.
  const Cost steps = {.bytes =
                          2 * static_cast<double>(slices_) * static_cast<double>(slice_bytes_)};
  return {.workspace_bytes = inner_at() + inner_bytes_,
          .estimated_seconds = seconds_ + EstimateSeconds(steps, device_, 1),
          .launch = std::move(launch)};
}

Attrs LinearAttrs(DType out) {
  return {{"trans_b", true}, {"out_dtype", std::string(DTypeName(out))}};
}

Result<Plan> PlanInSlices(int64_t rows, const DeviceInfo& device, const PlanOptions& options,
                          const std::function<Result<Plan>(Composer&, Slices)>& plan) {
  // Larger slices than this, in bytes, are no faster.
  constexpr int64_t kAmple = int64_t{1} << 30;
  for (int64_t count = 1;; count += CeilDiv(count, 2)) {
    const Slices slices = {rows, CeilDiv(rows, count)};
    Composer composer(device, options.workspace_limit, slices.count());
    KS_ASSIGN_OR_RETURN(Plan made, plan(composer, slices));
    const bool fits = made.workspace_bytes <= options.workspace_limit;
    if ((fits && composer.slice_bytes() <= kAmple) || slices.size == 1) return made;
  }
}

int64_t PackedWeights::Stack(std::initializer_list<int> inputs, int64_t elements) {
  const int64_t offset = layout_.Add(std::ssize(inputs) * elements * SizeOf(dtype_));
  int64_t first = offset / SizeOf(dtype_);
  for (const int input : inputs) {
    pieces_.push_back({input, first, elements});
    first += elements;
  }
  return offset;
}

Packing PackedWeights::Finish(StepRunner run) const {
  Packing packing = {.key = std::string(DTypeName(dtype_)), .bytes = layout_.bytes()};
  for (const Piece& piece : pieces_) {
    if (piece.input >= 0) packing.inputs.push_back(piece.input);
  }
  packing.pack = [*this, run](const LaunchArgs& args) -> Status {
    for (const Piece& piece : pieces_) {
      const int64_t width = std::gcd(piece.elements, 256);
      const Lines lines = {{1, 1, 1, piece.elements / width}, width};
      const TensorRef from = piece.input >= 0 ? operands_.input(args, piece.input) : TensorRef();
      KS_RETURN_IF_ERROR(run(args, Combine{lines, Dense({args.packed, dtype_}, lines, piece.first),
                                           Dense(from, lines)}));
    }
    return {};
  };
  return packing;
}

}  // namespace kernelserve::pairformer
