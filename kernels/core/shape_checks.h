// Checks for OpDef::infer, with messages that name the input, what came and what was expected.
#pragma once

#include <span>
#include <string_view>

#include "kernels/core/op.h"

namespace kernelserve {

// "input 'b' is bf16[5,7]; expected <expected>".
Status BadInput(const Problem& problem, int input, std::string_view expected);

// Each of these passes when the input is absent. `meaning` names the sizes, as in "[H,D]".
Status ExpectRank(const Problem& problem, int input, int rank, std::string_view meaning);
Status ExpectShape(const Problem& problem, int input, const Shape& shape, std::string_view meaning);
Status ExpectSameDType(const Problem& problem, int input, int like);
Status ExpectBroadcastsTo(const Problem& problem, int input, const Shape& shape,
                          std::string_view meaning);

// NumPy's broadcasting; nothing when the shapes do not fit together. The result may be too
// large: validate it before multiplying its sizes.
std::optional<Shape> BroadcastShapes(std::span<const int64_t> a, std::span<const int64_t> b);

// Element strides for reading a dense `from` as the shape `to`: 0 along broadcast axes.
Shape BroadcastStrides(std::span<const int64_t> from, std::span<const int64_t> to);

}  // namespace kernelserve
