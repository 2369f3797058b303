// Sorts the blocks of a mask, so that a main loop can skip those that it hides and need not read
// those that it shows whole. One launch reads the mask once, in its own shape, and writes a byte
// for each block.
#pragma once

#include "kernels/lib/attention/device.cuh"
#include "kernels/lib/gpu/pack.cuh"

namespace kernelserve::attention {

// What a mask does to some pairs. Joining two sets of pairs is a bitwise or.
enum Coverage : uint8_t {
  kNoPairs = 0,
  kShown = 1,   // It changes no score.
  kMasked = 2,  // It hides every pair. A finite bias hides nothing, however low it is.
  kMixed = kShown | kMasked,
};

class MaskBlocks {
 public:
  static constexpr int kSize = 64;  // A block's queries, and its keys.

  explicit MaskBlocks(const Params& p);

  // Of the workspace, and 0 without a mask.
  int64_t bytes() const { return batch_ * heads_ * query_blocks_ * key_blocks_; }

  // Launches the kernel that fills `workspace`. This object then reads from there.
  Status Classify(const Params& p, void* workspace, Stream* stream);

  // Where the blocks of one sequence under one head start.
  __device__ int64_t Plane(int64_t sequence, int64_t head) const {
    return ((batch_ > 1 ? sequence : 0) * heads_ + (heads_ > 1 ? head : 0)) * query_blocks_ *
           key_blocks_;
  }

  // Of the block that holds a pair, which must lie inside its sequence. There must be a mask.
  __device__ Coverage At(int64_t plane, unsigned query, unsigned key) const {
    return blocks_[plane + (query_blocks_ > 1 ? query / kSize : 0) * key_blocks_ +
                   (key_blocks_ > 1 ? key / kSize : 0)];
  }

  // The kernel's body: a thread block takes one block of the mask.
  __device__ void ClassifyBlock(const Mask& mask) const;

 private:
  // An axis along which the mask is broadcast has a size of 1.
  int64_t batch_;
  int64_t heads_;
  int64_t queries_;
  int64_t keys_;
  int64_t query_blocks_;
  int64_t key_blocks_;
  Coverage* blocks_ = nullptr;
};

// What the mask adds to the scores of `count` keys from `key` on, in the row at `mask_row`. It is
// kHidden for a key that is hidden, and after those `count`.
__device__ __forceinline__ gpu::Pack LoadBias(const Mask& mask, int64_t mask_row, int64_t key,
                                              int count) {
  const int64_t first = mask_row + key;
  const bool whole = count == gpu::kPack && mask.key_stride == 1 && first % gpu::kPack == 0;
  if (whole && mask.additive) {
    return gpu::DecodePack(gpu::FetchWholePack(mask.data, mask.dtype, first), mask.dtype);
  }
  gpu::Pack bias = {};
  if (whole && (mask.dtype == DType::kBool || mask.dtype == DType::kU8)) {
    const uint64_t bytes = static_cast<const uint64_t*>(mask.data)[first / gpu::kPack];
#pragma unroll
    for (int i = 0; i < gpu::kPack; ++i) bias.values[i] = (bytes >> 8 * i & 255) != 0 ? 0 : kHidden;
    return bias;
  }
  // Shifting keeps the values in registers, with one copy of the code for each dtype.
#pragma unroll 1
  for (int i = 0; i < gpu::kPack; ++i) {
#pragma unroll
    for (int j = 1; j < gpu::kPack; ++j) bias.values[j - 1] = bias.values[j];
    bias.values[gpu::kPack - 1] = i < count ? ApplyMask(mask, mask_row, key + i, 0) : kHidden;
  }
  return bias;
}

}  // namespace kernelserve::attention
