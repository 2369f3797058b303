// The schema of a backward operator, made from that of its forward operator.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/core/op.h"

namespace kernelserve::backward {

// It has the inputs and attributes of `forward`, and then the input d_out.
OpDef BackwardOf(OpDef forward, std::vector<OutputDef> outputs, decltype(OpDef::infer) infer);

inline int DOutOf(const Problem& problem) { return problem.op->InputIndex("d_out"); }

// The outputs of a sublayer's backward operator. Only one with an input z has kDz.
enum SublayerOutput : uint8_t { kDx, kDWeights, kDz };

// Registers a sublayer, whose first input is x, and its backward operator.
bool RegisterSublayer(const OpDef& forward);
// The same for one that is trained with dropout, which its backward operator takes as an input.
bool RegisterDroppedSublayer(const OpDef& forward);

// Where the gradient of an input starts in d_weights: after those of the earlier weights and biases
// that the call has.
int64_t GradientOffset(const Problem& problem, int input);

}  // namespace kernelserve::backward
