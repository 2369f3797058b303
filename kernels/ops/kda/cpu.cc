// kda.cpu: the recurrence itself. A task keeps some columns of one state in the nearest cache,
// where chunks would save nothing.
#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/lib/attention/check.h"
#include "kernels/lib/cpu/host_elements.h"
#include "kernels/ops/kda/op.h"

namespace kernelserve::kda {
namespace {

constexpr int kColumns = 32;
using Row = std::array<float, kColumns>;

int64_t ValueSlices(const attention::Params& base) { return CeilDiv(base.value_dim, kColumns); }

void RunColumns(const Params& p, int64_t sequence, int64_t head, int first) {
  const attention::Params& base = p.base;
  const attention::Sequence s = ResolveSequence(base, sequence);
  const int dim = base.head_dim;
  const int columns = std::min(kColumns, base.value_dim - first);
  std::array<Row, kMaxKeyDim> state;
  for (int c = 0; c < dim; ++c) {
    state[c] = {};
    if (p.initial_state == nullptr) continue;
    ToFloats(p.initial_state, p.initial_dtype, p.StateOffset(sequence, head, c) + first, columns,
             state[c].data());
  }
  std::array<float, kMaxKeyDim> q;
  std::array<float, kMaxKeyDim> k;
  std::array<float, kMaxKeyDim> g;
  for (int64_t token = 0; token < s.queries; ++token) {
    const int64_t at = s.QueryOffset(base.q_strides, token, head);
    const int64_t value_at = s.QueryOffset(base.out_strides, token, head) + first;
    ToFloats(base.q, base.dtype, at, dim, q.data());
    ToFloats(base.k, base.dtype, at, dim, k.data());
    ToFloats(p.g, p.g_dtype, at, dim, g.data());
    Row update = {};
    for (int c = 0; c < dim; ++c) {
      const float decay = std::exp(g[c]);
      for (int j = 0; j < kColumns; ++j) {
        state[c][j] *= decay;
        update[j] += state[c][j] * k[c];
      }
    }
    Row v = {};
    ToFloats(base.v, base.dtype, value_at, columns, v.data());
    const float beta = HostElements::Load(p.beta, p.beta_dtype, p.BetaOffset(s, token, head));
    for (int j = 0; j < kColumns; ++j) update[j] = beta * (v[j] - update[j]);
    Row out = {};
    for (int c = 0; c < dim; ++c) {
      for (int j = 0; j < kColumns; ++j) {
        state[c][j] += k[c] * update[j];
        out[j] += state[c][j] * q[c];
      }
    }
    for (float& value : out) value *= base.scale;
    FromFloats(out.data(), columns, base.out, base.dtype, value_at);
  }
  for (int c = 0; c < dim; ++c) {
    std::copy_n(state[c].begin(), columns,
                p.final_state + p.StateOffset(sequence, head, c) + first);
  }
}

void Run(const Params& p) {
  const attention::Params& base = p.base;
  CheckIndices(base, {}, *base.error);
  if (base.error->code != 0) return;
  FillPadding(base, {.out = base.out}, {});
  ParallelFor(base.batch * base.q_heads * ValueSlices(base), [&](int64_t task, int /*worker*/) {
    const int64_t sequence_head = task / ValueSlices(base);
    RunColumns(p, sequence_head / base.q_heads, sequence_head % base.q_heads,
               static_cast<int>(task % ValueSlices(base)) * kColumns);
  });
}

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device,
                     const PlanOptions& /*options*/) {
  const Binder binder(problem);
  const attention::Params& base = binder.params().base;
  // The tokens of a sequence come one after another, however many threads there are.
  const double step_seconds = 1e-7 + 3e-8 * base.head_dim;
  const double steps = static_cast<double>(base.total_queries() + base.batch) *
                       static_cast<double>(base.q_heads) * static_cast<double>(ValueSlices(base));
  const double longest = std::min(steps, static_cast<double>(base.max_queries));
  return Plan{.estimated_seconds = EstimateSeconds(problem.cost, device, 1) +
                                   step_seconds * std::max(steps / device.processors, longest),
              .launch = OnCpuStream([binder](const LaunchArgs& args) { Run(binder.Bind(args)); })};
}

const bool kRegistered = RegisterCpuKernel(
    "kda", "The recurrence in f32, threaded over sequences, heads and value channels.", PlanCpu);

}  // namespace
}  // namespace kernelserve::kda
