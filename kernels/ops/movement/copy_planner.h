// From strides to the Copy that moves the most bytes at a time.
#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "kernels/ops/movement/op.h"

namespace kernelserve::movement {

// The largest power of two, up to 16, that divides all the numbers whose bits are in `bits`.
inline int UnitOf(int64_t bits) { return 1 << std::countr_zero(static_cast<uint64_t>(bits | 16)); }

// `axes` come outermost first, and none is empty. They and `start` are counted in elements.
inline Copy PlanCopy(int input, DType dtype, const std::vector<Copy::Axis>& axes,
                     Copy::Offsets start) {
  // In bytes to begin with, where the bytes of an element are one more axis.
  const int64_t bytes = SizeOf(dtype);
  std::vector<Copy::Axis> merged = {{bytes}};
  int64_t bits = (start.from | start.to) * bytes;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    if (axis->size == 1) continue;
    const Copy::Offsets stride = {axis->stride.from * bytes, axis->stride.to * bytes};
    Copy::Axis& inner = merged.back();
    if (stride.from == inner.size * inner.stride.from &&
        stride.to == inner.size * inner.stride.to) {
      inner.size *= axis->size;
    } else {
      merged.push_back({axis->size, stride});
      bits |= stride.from | stride.to;
    }
  }

  Copy copy = {.input = input, .unit = UnitOf(bits | merged[0].size), .units = 1, .rank = 0};
  copy.start = {start.from * bytes / copy.unit, start.to * bytes / copy.unit};
  merged[0] = {merged[0].size / copy.unit, {copy.unit, copy.unit}};
  for (const auto& [size, stride] : merged) {
    if (size == 1) continue;
    copy.axes[copy.rank++] = {size, {stride.from / copy.unit, stride.to / copy.unit}};
    copy.units *= size;
  }
  copy.rank = std::max(copy.rank, 1);

  constexpr int kLeastSide = 8;  // Below this, most of a tile would be idle.
  if (copy.unit == 16 || copy.axes[0].stride.to != 1 || copy.axes[0].size < kLeastSide) return copy;
  for (int i = 1; i < copy.rank && !copy.tiled; ++i) {
    copy.tiled = copy.axes[i].stride.from == 1 && copy.axes[i].size >= kLeastSide;
    if (copy.tiled) std::swap(copy.axes[1], copy.axes[i]);
  }
  return copy;
}

}  // namespace kernelserve::movement
