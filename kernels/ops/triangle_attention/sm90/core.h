// Triangle attention's core on Hopper, which runs alone and inside the sublayer.
#pragma once

#include <cstdint>

#include "kernels/core/kernel.h"
#include "kernels/ops/triangle_attention/op.h"

namespace kernelserve::triangle_attention {

inline constexpr int kHeadSize = 32;  // Smaller heads are padded with zeros as they are loaded.

// A task is one head, kTaskQueries queries and kTaskRows rows. It takes its keys in tiles.
inline constexpr int kTaskQueries = 128;
inline constexpr int kTaskRows = 4;
inline constexpr int kTaskWarps = kTaskQueries / 16;
inline constexpr int kTileKeys = 32;

// A tensor of any dtype, with strides in elements.
struct Strided {
  const void* data = nullptr;
  DType dtype = DType::kBool;
  int64_t batch = 0;
  int64_t head = 0;
  int64_t line = 0;  // From query to query in a bias, and from row to row in a mask.
  int64_t key = 0;

  Strided At(const void* place) const { return {place, dtype, batch, head, line, key}; }
};

struct CoreTiling {
  int key_tiles = 0;
  int query_tiles = 0;
  int row_groups = 0;
  int64_t tasks = 0;
};

class Core {
 public:
  static Result<Core> Make(const CoreParams& params, const DeviceInfo& device);

  int64_t workspace_bytes() const { return workspace_bytes_; }

  // Leaves the bias and the mask, which may be absent, in the workspace for Attend.
  Status Pack(Stream* stream, const Strided& bias, const Strided& mask, void* workspace) const;
  // The tensors are contiguous.
  Status Attend(Stream* stream, const void* q, const void* k, const void* v, void* out,
                void* workspace) const;

 private:
  CoreParams params_;
  CoreTiling tiling_;
  int processors_ = 0;
  // The workspace starts with the bias.
  int64_t mask_at_ = 0;
  int64_t clear_tiles_at_ = 0;
  int64_t failed_at_ = 0;
  int64_t any_failed_at_ = 0;
  int64_t workspace_bytes_ = 0;
};

}  // namespace kernelserve::triangle_attention
