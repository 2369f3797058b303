#include <algorithm>
#include <array>
#include <span>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/ops/embedding_backward/op.h"
#include "kernelserve/convert.h"

namespace kernelserve::embedding_backward {
namespace {

constexpr int64_t kPiece = 256;  // A task sums this many columns of one row.

void SumPiece(const Params& p, const LaunchArgs& args, std::span<const Token> sorted, int64_t row,
              int64_t column) {
  const int64_t count = std::min(kPiece, p.width - column);
  std::array<double, kPiece> sums = {};
  std::array<float, kPiece> values;
  for (const Token& token : std::ranges::equal_range(sorted, row, {}, &Token::id)) {
    if (row == p.padding_idx) break;
    ToFloats(args.inputs[kDOut], p.dtype, token.position * p.width + column, count, values.data());
    for (int64_t i = 0; i < count; ++i) sums[i] += values[i];
  }
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(sums[i]);
  FromFloats(values.data(), count, args.outputs[0], p.out_dtype, row * p.width + column);
}

void Run(const Params& p, const LaunchArgs& args) {
  *args.error = p.ids.FindBad(args.inputs[kIds]);
  if (args.error->code != 0) return;
  const std::span tokens(args.workspace_at<Token>(0), p.ids.count);
  for (int64_t i = 0; i < p.ids.count; ++i) {
    tokens[i] = {LoadIndex(args.inputs[kIds], p.ids.dtype, i), i};
  }
  std::ranges::sort(tokens, std::less<>());
  const int64_t pieces = CeilDiv(p.width, kPiece);
  ParallelRanges(p.ids.limit * pieces, 8, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      SumPiece(p, args, tokens, task / pieces, task % pieces * kPiece);
    }
  });
}

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device, const PlanOptions&) {
  constexpr double kSearchSeconds = 2e-7;  // To sort one token, or to find one row's.
  const Params p = ParamsOf(problem);
  const auto searches = static_cast<double>(p.ids.count + p.ids.limit * CeilDiv(p.width, kPiece));
  return Plan{
      .workspace_bytes = p.ids.count * int64_t{sizeof(Token)},
      .estimated_seconds = EstimateSeconds(problem.cost, device, 0.002) + kSearchSeconds * searches,
      .launch = OnCpuStream([p](const LaunchArgs& args) { Run(p, args); })};
}

const bool kRegistered =
    RegisterCpuKernel("embedding_backward", "Sorts the ids, and sums each row.", PlanCpu);

}  // namespace
}  // namespace kernelserve::embedding_backward
