// Describes a tensor and a tile of it to the TMA unit.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

#include "kernelserve/dtype.h"
#include "kernelserve/status.h"

namespace kernelserve::sm90 {

struct MapAxis {
  int64_t size;    // From 1 to 2^32. Loads past it give zeros, and stores past it are dropped.
  int64_t stride;  // In elements: 1 for the first axis, a multiple of 16 bytes for the others.
  int box;         // The tile's size, up to 256.
};

// The value is the most bytes that the box's first axis may span.
enum class Swizzle : uint8_t { kNone = 0, k32 = 32, k64 = 64, k128 = 128 };

// How much L2 fetches from memory on a miss. Two lines suit long rows that are walked in order and
// start at multiples of 256 bytes.
enum class Fetch : uint8_t { kOneLine, kTwoLines };

// TMA can round f32 values to TF32 as it loads them.
enum class Rounding : uint8_t { kNone, kToTf32 };

// Up to five axes, the contiguous one first. Cheap enough to call at each launch. A kernel takes
// the map as (part of) a `const __grid_constant__` parameter.
Result<CUtensorMap> MakeTensorMap(const void* data, DType dtype,
                                  std::initializer_list<MapAxis> axes,
                                  Swizzle swizzle = Swizzle::k128, Fetch fetch = Fetch::kOneLine,
                                  Rounding rounding = Rounding::kNone);

}  // namespace kernelserve::sm90
