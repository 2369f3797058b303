// triangle_attention_block: the sublayers of a Pairformer block that follow its TriMuls, as one
// operator, so that a kernel can go from one to the next without a pass over the pairs.
#pragma once

#include <optional>

#include "kernels/lib/pairformer/parts.h"
#include "kernels/lib/pairformer/steps.h"

namespace kernelserve::triangle_attention {

enum BlockOutput : uint8_t { kBlockOut, kBlockBias };

struct BlockParts {
  pairformer::Part starting;
  pairformer::Part ending;
  pairformer::Part transition;
  std::optional<pairformer::Part> pair_bias;  // If its weights are given.
};

Result<BlockParts> PartsOf(const Problem& block);

// One part after another, each on the device's best kernel for it.
Result<Plan> ComposeBlock(pairformer::StepRunner run, const Problem& problem,
                          const DeviceInfo& device, const PlanOptions& options);

}  // namespace kernelserve::triangle_attention
