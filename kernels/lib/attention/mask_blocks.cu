#include "kernels/lib/attention/mask_blocks.cuh"

namespace kernelserve::attention {
namespace {

constexpr int kClassifyThreads = 128;

}  // namespace

__device__ __forceinline__ void MaskBlocks::ClassifyBlock(const Mask& mask) const {
  constexpr int kRuns = kSize / gpu::kPack;
  const int64_t plane = blockIdx.x / (query_blocks_ * key_blocks_);
  const int64_t top = blockIdx.x / key_blocks_ % query_blocks_ * kSize;
  const int64_t key = blockIdx.x % key_blocks_ * kSize + threadIdx.x % kRuns * gpu::kPack;
  const int count = gpu::PackCount(keys_ - key);
  int coverage = kNoPairs;
  // A bias is seen to be mixed from its first rows, and the rest is then not read.
#pragma unroll 1
  for (int64_t row = top; row < Clamp(top + kSize, 0, queries_) && coverage != kMixed;
       row += kClassifyThreads / kRuns) {
    const int64_t query = row + threadIdx.x / kRuns;
    const int own = query < queries_ ? count : 0;
    const gpu::Pack bias =
        LoadBias(mask, mask.Row(plane / heads_, plane % heads_, query), key, own);
    bool shows = false;
    bool changes = false;
#pragma unroll
    for (int i = 0; i < gpu::kPack; ++i) {
      shows |= bias.values[i] != kHidden;
      changes |= i < own && bias.values[i] != 0;
    }
    if (__syncthreads_or(shows) != 0) coverage |= kShown;
    if (__syncthreads_or(changes) != 0) coverage |= kMasked;
  }
  if (threadIdx.x == 0) blocks_[blockIdx.x] = static_cast<Coverage>(coverage);
}

namespace {

__global__ void ClassifyMaskKernel(const MaskBlocks blocks, const Mask mask) {
  gpu::PdlLaunchDependents();
  blocks.ClassifyBlock(mask);
}

}  // namespace

MaskBlocks::MaskBlocks(const Params& p)
    : batch_(p.mask.batch_stride != 0 ? p.batch : int64_t{p.mask.present}),
      heads_(p.mask.head_stride != 0 ? p.q_heads : 1),
      queries_(p.mask.query_stride != 0 ? p.max_queries : 1),
      keys_(p.mask.key_stride != 0 ? p.max_keys : 1),
      query_blocks_(CeilDiv(queries_, kSize)),
      key_blocks_(CeilDiv(keys_, kSize)) {}

Status MaskBlocks::Classify(const Params& p, void* workspace, Stream* stream) {
  blocks_ = static_cast<Coverage*>(workspace);
  return gpu::Launch(ClassifyMaskKernel, {bytes(), kClassifyThreads}, stream, *this, p.mask);
}

}  // namespace kernelserve::attention
