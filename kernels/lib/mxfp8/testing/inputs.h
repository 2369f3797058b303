// MXFP8 inputs for cases.
#pragma once

#include <optional>
#include <string>
#include <utility>

#include "kernels/harness/fills.h"
#include "kernels/harness/suite.h"

namespace kernelserve::mxfp8 {

inline const char* LayoutName(bool blocked) { return blocked ? "cublas_blocked" : "natural"; }

// Elements that span most of E4M3's range.
inline CaseInput RandomElements(std::string name, Shape shape, uint64_t seed) {
  const RandomFill draws = {.scale = 90, .seed = seed};
  Fill fill = Product(shape) > (1 << 28) ? Pooled(draws) : Random(draws);
  return {std::move(name), {DType::kE4M3, std::move(shape)}, std::move(fill)};
}

// The block, counted in the order of the elements, whose scale is byte `index` of the blocked
// scales of [...,matrix_rows,k]. Nothing for padding.
inline std::optional<int64_t> BlockAtByte(int64_t index, int64_t matrix_rows, int64_t k) {
  const int64_t c4 = CeilDiv(k, 128);
  const int64_t matrix_bytes = CeilDiv(matrix_rows, 128) * c4 * 512;
  const int64_t tile = index % matrix_bytes / 512;
  const int64_t row = tile / c4 * 128 + index % 16 / 4 * 32 + index % 512 / 16;
  const int64_t column = tile % c4 * 4 + index % 4;
  if (row >= matrix_rows || column >= k / 32) return std::nullopt;
  return (index / matrix_bytes * matrix_rows + row) * (k / 32) + column;
}

// The scales of elements of `shape`, where `bytes` gives each block's. Padding is all NaN.
inline CaseInput Scales(std::string name, Shape shape, bool blocked, Fill bytes) {
  const int64_t k = std::exchange(shape.back(), shape.back() / 32);
  if (!blocked) return {std::move(name), {DType::kU8, std::move(shape)}, std::move(bytes)};
  int64_t rows = 1;
  if (shape.size() > 1) rows = shape[shape.size() - 2];
  shape.resize(shape.size() > 2 ? shape.size() - 2 : 0);
  const int64_t size = Product(shape) * CeilDiv(rows, 128) * CeilDiv(k, 128) * 512;
  return {std::move(name), {DType::kU8, {size}}, [=](int64_t index) {
            const std::optional<int64_t> block = BlockAtByte(index, rows, k);
            return block ? bytes(*block) : 0xff;
          }};
}

// Scale bytes that bring RandomElements to about 1.
inline Fill UsualScales(uint64_t seed) { return Integers(seed, 119, 122); }

}  // namespace kernelserve::mxfp8
