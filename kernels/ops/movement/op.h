// The operators that only move bytes, as their kernels see them.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "kernels/core/op.h"
#include "kernels/lib/id_range.h"

namespace kernelserve::movement {

inline constexpr std::array kOperators = {"transpose", "reshape",   "slice",
                                          "concat",    "embedding", "gather"};

inline constexpr int kMaxParts = 16;  // Of a concat.

// Part of one input on its way to the output. Neighbouring axes are merged where they can be, and
// everything is counted in units: the most bytes, up to 16, that every address is aligned to.
struct Copy {
  struct Offsets {
    int64_t from = 0;
    int64_t to = 0;
  };
  struct Axis {
    int64_t size = 1;
    Offsets stride = {1, 1};
  };
  static constexpr int kMaxAxes = kMaxRank + 1;
  static constexpr int kTile = 64;

  int input = 0;
  int unit = 1;
  int64_t units = 0;
  Offsets start;
  Axis axes[kMaxAxes];  // NOLINT(modernize-avoid-c-arrays): also device code. Innermost first.
  int rank = 1;
  // Axis 0 is dense in the output and axis 1 in the input, so squares of them move together.
  bool tiled = false;

  bool dense() const { return rank == 1 && axes[0].stride.from == 1 && axes[0].stride.to == 1; }

  // Of unit number `index`, counted over the axes from `first_axis` on.
  KS_HOST_DEVICE Offsets Locate(int64_t index, int first_axis = 0) const {
    Offsets at = start;
#ifdef __CUDA_ARCH__
#pragma unroll 1  // Unrolled, it takes so many registers that fewer loads are in flight.
#endif
    for (int i = first_axis; i < rank; ++i) {
      const int64_t rest = i + 1 == rank ? 0 : index / axes[i].size;
      at.from += (index - rest * axes[i].size) * axes[i].stride.from;
      at.to += (index - rest * axes[i].size) * axes[i].stride.to;
      index = rest;
    }
    return at;
  }

  struct Tile {
    Offsets at;
    int size0 = 0;
    int size1 = 0;
  };

  KS_HOST_DEVICE int64_t TilesAlong(int axis) const { return CeilDiv(axes[axis].size, kTile); }
  int64_t tiles() const {
    return units / axes[0].size / axes[1].size * TilesAlong(0) * TilesAlong(1);
  }

  KS_HOST_DEVICE Tile TileAt(int64_t index) const {
    const int64_t first0 = index % TilesAlong(0) * kTile;
    const int64_t first1 = index / TilesAlong(0) % TilesAlong(1) * kTile;
    const Offsets plane = Locate(index / TilesAlong(0) / TilesAlong(1), 2);
    const auto cut = [](int64_t left) { return left < kTile ? static_cast<int>(left) : kTile; };
    return {{plane.from + first0 * axes[0].stride.from + first1,
             plane.to + first0 + first1 * axes[1].stride.to},
            cut(axes[0].size - first0),
            cut(axes[1].size - first1)};
  }
};

// For every operator but the lookups. None of them is empty.
std::vector<Copy> CopiesOf(const Problem& problem);

// embedding and gather take each part of the output from the place in a table that an id names.
enum LookupInput : uint8_t { kTable, kIds };

struct Lookup {
  IdRange ids;
  // Over the output's units. `from` is the offset in the table for an id of 0, and `to` is the id's
  // position. With rows of no bytes the unit is 0, and the walk only checks the ids.
  Copy walk;
  int64_t id_stride = 0;  // In the table.
};

inline bool IsLookup(const Problem& problem) { return problem.op->describe_error != nullptr; }
Lookup LookupOf(const Problem& problem);

}  // namespace kernelserve::movement
