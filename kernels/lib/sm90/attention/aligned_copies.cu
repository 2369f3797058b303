#include <algorithm>
#include <utility>

#include "kernels/backends/gpu/launch.cuh"
#include "kernels/lib/attention/sequence.h"
#include "kernels/lib/sm90/attention/aligned_copies.h"
#include "kernels/lib/sm90/gemm/operand.cuh"
#include "kernels/lib/sm90/sync.cuh"

namespace kernelserve::attention::fmha::prefill {
namespace {

sm90::gemm::OperandLayout LayoutOf(int64_t rows, int64_t dim) { return {.rows = rows, .k = dim}; }

void Widen(Strides& strides, int64_t dim, int64_t pitch) {
  strides = {strides.outer / dim * pitch, strides.token / dim * pitch, strides.head / dim * pitch};
}

// By a whole warp, into the workspace.
__device__ void CopyRow(const void* from, int64_t from_at, const void* to, int64_t to_at, int dim) {
  const uint16_t* __restrict__ source = static_cast<const uint16_t*>(from) + from_at;
  uint16_t* __restrict__ target = static_cast<uint16_t*>(const_cast<void*>(to)) + to_at;
#pragma unroll 4
  for (int i = sm90::LaneIndex(); i < dim; i += sm90::kWarpSize) target[i] = source[i];
}

__global__ void CloseGaps(const uint16_t* from, uint16_t* to, int64_t rows, int dim, int pitch) {
  constexpr int kLanes = sm90::kWarpSize;  // To a row.
  for (int64_t row = gpu::GlobalThread() / kLanes; row < rows; row += gpu::GridThreads() / kLanes) {
    for (int i = threadIdx.x % kLanes; i < dim; i += kLanes) {
      to[row * dim + i] = from[row * pitch + i];
    }
  }
}

// `parts` blocks share a sequence, and a warp takes one head of one key at a time. Sequences with a
// page in common may both write it, with the same values.
__global__ void CopyVisibleKeys(const Params from, const Params to, int parts) {
  const Sequence source = ResolveSequence(from, blockIdx.x / parts);
  const Sequence target = ResolveSequence(to, source.index);
  const Range keys = VisibleKeys(from, source, 0, source.queries - 1);
  const int warps = blockDim.x / sm90::kWarpSize;
  for (int64_t row = blockIdx.x % parts * warps + threadIdx.x / sm90::kWarpSize;
       row < keys.size() * from.kv_heads; row += parts * warps) {
    const int64_t key = keys.begin + row / from.kv_heads;
    const int64_t head = row % from.kv_heads;
    const KeyPlace read = LocateKey(from, source, key);
    const KeyPlace written = LocateKey(to, target, key);
    CopyRow(from.k, read.Offset(from.k_strides, head), to.k, written.Offset(to.k_strides, head),
            from.head_dim);
    CopyRow(from.v, read.Offset(from.v_strides, head), to.v, written.Offset(to.v_strides, head),
            from.value_dim);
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
  const Params p = ParamsOf(problem);
  if (NeedsPageCopy(p)) {
    const Params copy = WithCopiedPages(p);
    const int64_t outer = copy.paged() ? copy.pages : copy.kv_batch;
    k_.offset = workspace.Add(outer * copy.k_strides.outer * SizeOf(p.dtype));
    v_.offset = workspace.Add(outer * copy.v_strides.outer * SizeOf(p.dtype));
    page_bytes_ = workspace.bytes() - k_.offset;
  } else {
    k_ = plan(problem.input(kK));
    v_ = plan(problem.input(kV));
  }
  out_ = plan(*problem.outputs[kOut]);
}

Status AlignedCopies::CopyIn(const LaunchArgs& args, Params& p) const {
  const auto copy_in = [&](const Copy& copy, const void*& data, Strides& strides) -> Status {
    const auto layout = LayoutOf(copy.rows, copy.dim);
    Widen(strides, copy.dim, layout.pitch());
    KS_ASSIGN_OR_RETURN(data, sm90::gemm::Repacked(
                                  data, layout, args.workspace_at<void>(copy.offset), args.stream));
    return {};
  };
  KS_RETURN_IF_ERROR(copy_in(q_, p.q, p.q_strides));
  if (page_bytes_ == 0) {
    KS_RETURN_IF_ERROR(copy_in(k_, p.k, p.k_strides));
    KS_RETURN_IF_ERROR(copy_in(v_, p.v, p.v_strides));
  }
  const int64_t pitch = LayoutOf(out_.rows, out_.dim).pitch();
  Widen(p.out_strides, out_.dim, pitch);
  if (pitch != out_.dim) p.out = args.workspace_at<void>(out_.offset);
  return {};
}

Status AlignedCopies::CopyPages(const LaunchArgs& args, Params& p) const {
  constexpr int kThreads = 256;
  constexpr int64_t kEnoughBlocks = 8192;
  if (page_bytes_ == 0) return {};
  // The kernel may load keys beside the visible ones, or find other lengths in memory that a client
  // shares and changes. It must not meet what the workspace held before.
  KS_RETURN_IF_ERROR(args.stream->FillBytes(args.workspace_at<void>(k_.offset), 0, page_bytes_));
  const Params cache = std::exchange(p, WithCopiedPages(p));
  p.k = args.workspace_at<void>(k_.offset);
  p.v = args.workspace_at<void>(v_.offset);
  const int64_t parts = std::min(CeilDiv(kEnoughBlocks, p.batch),
                                 CeilDiv(p.max_keys * p.kv_heads, kThreads / sm90::kWarpSize));
  return gpu::Launch(CopyVisibleKeys, {p.batch * parts, kThreads}, args.stream, cache, p, parts);
}

Status AlignedCopies::CopyOut(const LaunchArgs& args) const {
  const int64_t pitch = LayoutOf(out_.rows, out_.dim).pitch();
  if (pitch == out_.dim) return {};
  return gpu::Launch(CloseGaps, gpu::StridingGrid(out_.rows * sm90::kWarpSize), args.stream,
                     args.workspace_at<uint16_t>(out_.offset),
                     static_cast<uint16_t*>(args.outputs[kOut]), out_.rows, out_.dim, pitch);
}

}  // namespace kernelserve::attention::fmha::prefill
