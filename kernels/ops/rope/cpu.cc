#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/lib/cpu/row_math.h"
#include "kernels/ops/rope/op.h"

namespace kernelserve::rope {
namespace {

using row_math::Row;

// `weights` is scratch memory of the head's size.
void Normalise(const Params& p, const void* norm_weight, Row values, Row weights) {
  double squares = 0;
  for (const double value : values) squares += value * value;
  row_math::Affine(values, static_cast<float>(1 / std::sqrt(squares / p.head_dim + p.eps)));
  row_math::Load(norm_weight, p.dtype, 0, weights);
  row_math::MultiplyBy(values, weights.data());
}

void Rotate(const Params& p, int64_t position, Row values) {
  const int64_t pairs = p.rotary_dim / 2;
  const float* const angles = p.cos_sin + position * p.rotary_dim;
  for (int64_t i = 0; i < pairs; ++i) {
    float& real = values[p.interleaved ? 2 * i : i];
    float& imaginary = values[p.interleaved ? 2 * i + 1 : pairs + i];
    const float turned = real * angles[i] - imaginary * angles[pairs + i];
    imaginary = imaginary * angles[i] + real * angles[pairs + i];
    real = turned;
  }
}

void RunToken(const Params& p, int64_t token, ErrorWord* error) {
  const int64_t position = p.PositionOf(token);
  const auto [row, bad] = p.Place(token, position, p.cached);
  if (bad.code != 0) ReportError(error, bad.code, bad.position, bad.value);
  std::array<float, size_t{2} * kMaxHeadDim> buffer = {};
  const Row values = Row(buffer).first(p.head_dim);
  for (int i = 0; i < p.heads(); ++i) {
    const Head head = p.HeadAt(i);
    if (p.HasAngles(position)) {
      row_math::Load(p.qkv, p.dtype, (token * p.heads() + i) * p.head_dim, values);
      if (head.norm_weight != nullptr) {
        Normalise(p, head.norm_weight, values, Row(buffer).last(p.head_dim));
      }
      if (head.rotates) Rotate(p, position, values.subspan(p.rotary_start));
    }
    if (head.out != nullptr)
      row_math::Store(values, head.out, p.dtype, (token * head.count + head.index) * p.head_dim);
    if (head.cache != nullptr && row != kAbsent)
      row_math::Store(values, head.cache, p.dtype, p.CacheRow(row, head) * p.head_dim);
  }
}

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& /*options*/) {
  const auto run = [params = ParamsOf(problem)](const LaunchArgs& args) {
    constexpr int64_t kTokensPerTask = 16;
    if (args.earlier.Skip(args.error)) return;
    const Params p = params.Bind(args);
    ParallelRanges(p.tokens, kTokensPerTask, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) RunToken(p, token, args.error);
    });
  };
  return Plan{.estimated_seconds = EstimateSeconds(problem.cost, device, 0.005),
              .launch = OnCpuStream(run),
              .skips_after_error = true};
}

const bool kRegistered = RegisterCpuKernel("rope", "Threaded.", PlanCpu);

}  // namespace
}  // namespace kernelserve::rope
