// The MXFP8 operators, as their kernels see them.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/core/kernel.h"
#include "kernels/lib/grouped/params.h"
#include "kernels/lib/mxfp8/format.h"

namespace kernelserve::mxfp8 {

// Each operator has the first few of these. mm_mxfp8 calls x and w `a` and `b`.
enum Input : uint8_t { kX, kXScale, kW, kWScale, kSplitSizes };
// Of quantize_mxfp8.
enum Output : uint8_t { kElements, kScales };

// An input of rank 1 or more, as a stack of matrices in the problem's sf_layout.
Layout LayoutOf(const Problem& problem, int input);

// mm_mxfp8 is the grouped GEMM with a single expert and no split_sizes.
struct GemmParams {
  grouped::Params shape;
  Layout x;
  Layout w;
  bool x_is_quantized = true;  // Otherwise it has the floating dtype shape.dtype, and no scales.
};

GemmParams GemmParamsOf(const Problem& problem);

// For the schemas of operators with MXFP8 inputs.
std::vector<DType> ElementDTypes();
std::vector<DType> ElementOrFloatDTypes();
std::vector<DType> ScaleDTypes();
AttrDef LayoutAttr();

// Checks that input `scale` is there exactly when input `elements` is MXFP8, and fits `layout`.
Status ExpectScales(const Problem& problem, int elements, int scale, const Layout& layout);

// The portable GEMM, to follow one in bf16. It does nothing while the uint32_t at `inexact_at`
// in the workspace is 0, and keeps a GroupTable at the workspace's start.
Result<Plan> PlanExactRedo(const GemmParams& params, int64_t inexact_at, const DeviceInfo& device);

}  // namespace kernelserve::mxfp8
