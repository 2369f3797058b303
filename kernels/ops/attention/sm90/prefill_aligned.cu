#include "kernels/backends/gpu/launch.cuh"
#include "kernels/backends/sm90/sync.cuh"
#include "kernels/ops/attention/sm90/prefill_aligned.h"
#include "kernels/ops/gemm/sm90/factor.cuh"

namespace kernelserve::attention::prefill {
namespace {

sm90::matmul::FactorLayout LayoutOf(int64_t rows, int64_t dim) { return {.rows = rows, .k = dim}; }

void Widen(Strides& strides, int64_t dim, int64_t pitch) {
  strides = {strides.outer / dim * pitch, strides.token / dim * pitch, strides.head / dim * pitch};
}

__global__ void CloseGaps(const uint16_t* from, uint16_t* to, int64_t rows, int dim, int pitch) {
  constexpr int kLanes = sm90::kWarpSize;  // To a row.
  for (int64_t row = gpu::GlobalThread() / kLanes; row < rows; row += gpu::GridThreads() / kLanes) {
    for (int i = threadIdx.x % kLanes; i < dim; i += kLanes) {
      to[row * dim + i] = from[row * pitch + i];
    }
  }
}

}  // namespace

AlignedCopies::AlignedCopies(const Problem& problem, BufferLayout& workspace) {
  const auto plan = [&](const TensorSpec& spec) {
    const int64_t dim = spec.dim(-1);
    const int64_t rows = spec.elements() / dim;
    return Copy{rows, dim, workspace.Add(LayoutOf(rows, dim).repacked_bytes())};
  };
  q_ = plan(problem.input(kQ));
  k_ = plan(problem.input(kK));
  v_ = plan(problem.input(kV));
  out_ = plan(*problem.outputs[kOut]);
}

Status AlignedCopies::CopyIn(const LaunchArgs& args, Params& p) const {
  const auto copy_in = [&](const Copy& copy, const void*& data, Strides& strides) -> Status {
    const auto layout = LayoutOf(copy.rows, copy.dim);
    Widen(strides, copy.dim, layout.pitch());
    KS_ASSIGN_OR_RETURN(data, sm90::matmul::Repacked(
                                  data, layout, args.workspace_at<void>(copy.offset), args.stream));
    return {};
  };
  KS_RETURN_IF_ERROR(copy_in(q_, p.q, p.q_strides));
  KS_RETURN_IF_ERROR(copy_in(k_, p.k, p.k_strides));
  KS_RETURN_IF_ERROR(copy_in(v_, p.v, p.v_strides));
  const int64_t pitch = LayoutOf(out_.rows, out_.dim).pitch();
  Widen(p.out_strides, out_.dim, pitch);
  if (pitch != out_.dim) p.out = args.workspace_at<void>(out_.offset);
  return {};
}

Status AlignedCopies::CopyOut(const LaunchArgs& args) const {
  const int64_t pitch = LayoutOf(out_.rows, out_.dim).pitch();
  if (pitch == out_.dim) return {};
  return gpu::Launch(CloseGaps, gpu::StridingGrid(out_.rows * sm90::kWarpSize), args.stream,
                     args.workspace_at<uint16_t>(out_.offset),
                     static_cast<uint16_t*>(args.outputs[kOut]), out_.rows, out_.dim, pitch);
}

}  // namespace kernelserve::attention::prefill
