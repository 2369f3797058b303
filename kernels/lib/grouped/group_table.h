// Checked split sizes, as a table that maps a tile's number to its expert and its rows.
#pragma once

#include <cstdint>

#include "kernels/core/kernel.h"
#include "kernels/lib/grouped/params.h"

namespace kernelserve::grouped {

// Up to tile_rows consecutive rows of x, all of one expert.
struct RowTile {
  int64_t group;
  int64_t first_row;
  int64_t rows;
};

// Where an expert starts. Entry `groups` holds the totals.
struct GroupStart {
  int64_t row;
  int64_t tile;

  KS_HOST_DEVICE GroupStart operator+(const GroupStart& other) const {
    return {row + other.row, tile + other.tile};
  }
};

// Lies in the workspace, so it cannot change once checked. Bad sizes leave it with no tiles.
struct GroupTable {
  GroupStart* starts = nullptr;
  int64_t groups = 0;
  int64_t tile_rows = 0;

  static constexpr int64_t Bytes(int64_t groups) {
    return (groups + 1) * int64_t{sizeof(GroupStart)} + int64_t{sizeof(int64_t)};
  }

  // The most row tiles that any sizes can make.
  static constexpr int64_t MaxTiles(int64_t groups, int64_t rows, int64_t tile_rows) {
    const int64_t used = groups < rows ? groups : rows;
    return used + (rows - used) / tile_rows;
  }

  KS_HOST_DEVICE int64_t tiles() const { return starts[groups].tile; }
  // Of all experts. Any later rows of x are padding.
  KS_HOST_DEVICE int64_t rows() const { return starts[groups].row; }

  // For a GPU kernel that deals out its tiles as it runs. LaunchFillTable sets it to 0.
  KS_HOST_DEVICE int* counter() const { return reinterpret_cast<int*>(starts + groups + 1); }

  // `tile` must be below tiles().
  KS_HOST_DEVICE RowTile Find(int64_t tile) const {
    const int64_t group = LastStartingBy<&GroupStart::tile>(tile);
    const int64_t first_row = starts[group].row + (tile - starts[group].tile) * tile_rows;
    const int64_t left = starts[group + 1].row - first_row;
    return {group, first_row, left < tile_rows ? left : tile_rows};
  }

  // `row` must be below rows().
  KS_HOST_DEVICE int64_t GroupOfRow(int64_t row) const {
    return LastStartingBy<&GroupStart::row>(row);
  }

  // The last expert that starts at or before a row or a tile, so never an empty one.
  template <int64_t GroupStart::* kUnit>
  KS_HOST_DEVICE int64_t LastStartingBy(int64_t place) const {
    int64_t group = 0;
    for (int64_t end = groups; end - group > 1;) {
      const int64_t middle = (group + end) / 2;
      (starts[middle].*kUnit <= place ? group : end) = middle;
    }
    return group;
  }
};

// Reads and checks split sizes on the GPU, so that they never travel to the host.
// Enqueues a kernel that fills `table` from `sizes`, or reports them and leaves it with no tiles.
Status LaunchFillTable(const Params& params, const void* sizes, const GroupTable& table,
                       const LaunchArgs& args);

}  // namespace kernelserve::grouped
