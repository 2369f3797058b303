// The Store of fp8_kernel.cuh for a plain product, with an optional addend.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/lib/quantized/sm90/fp8_kernel.cuh"

namespace kernelserve::sm90::gemm::fp8 {

inline constexpr int kWarpRows = 16;  // Of a unit.

// [rows,columns], where the columns are a multiple of 8.
struct Output {
  CUtensorMap map;  // Only for 16-bit values.
  void* data;
  int columns;
  DType dtype;
  const void* addend = nullptr;
  int addend_pitch = 0;
  DType addend_dtype = DType::kF32;

  static Result<Output> Make(void* data, DType dtype, int64_t rows, int64_t columns) {
    Output made = {{}, data, static_cast<int>(columns), dtype};
    if (dtype != DType::kF32) {
      KS_ASSIGN_OR_RETURN(
          made.map,
          MakeTensorMap(data, dtype, {{columns, 1, kSubtile}, {rows, columns, kWarpRows}}));
    }
    return made;
  }
};

// In a tall tile, each warp stages its 16 rows of a unit for TMA, so that they leave during the
// next tile. A stage is worth more than room for both units, so the second borrows the last stage.
// Ragged rows, f32 and narrow tiles go straight from the registers.
template <typename Shape>
class PlainStore {
 public:
  using Target = Output;
  static constexpr bool kBorrowsStage = Shape::kUnits == 2;
  static constexpr int kUnitBytes = kBorrowsStage ? 2 * kSubtileBytes : 0;
  // The first consumer's room is the end of the stages, and the second has the usual staging.
  static constexpr int kPipelineBytes = kStagesBytes - kUnitBytes;

  static StageLayout Stages(int a_rows, int b_rows) {
    StageLayout layout = StageLayout::For(a_rows, b_rows);
    layout.count = std::min(layout.count, kPipelineBytes / layout.bytes);
    return layout;
  }

  template <typename Storage>
  __device__ PlainStore(const Output& to, Storage& shared, int consumer)
      : to_(to),
        staging_(SharedAddress(consumer == 0 ? shared.stages + kPipelineBytes : shared.staging[0])),
        consumer_(consumer) {}

  __device__ __forceinline__ void Start(typename Shape::Sums& sums,
                                        const WarpgroupTile& tile) const {
    if (to_.addend == nullptr) return;
#pragma unroll
    for (int unit = 0; unit < Shape::kUnits; ++unit) {
      AddAddend(sums[unit], UnitOf(tile, unit).ForThread(0));
    }
  }

  __device__ __forceinline__ void Write(typename Shape::Sums& sums, const WarpgroupTile& tile,
                                        uint32_t x) const {
    if constexpr (kBorrowsStage) {
      WaitStoresRead();
      NamedSync(1 + consumer_, kWarpgroupSize);  // No MMA reads x any more.
      const WarpgroupTile second = UnitOf(tile, 1);
      if (second.rows > 0) WriteUnit(sums[1], second, x, Shape::kRowStep * kRowBytes);
    }
    WriteUnit(sums[0], tile, staging_, kSubtileBytes);
  }

  // The second unit's stores were the first of two groups.
  __device__ static void AwaitStage() {
    WaitStoresRead<1>();
    __syncwarp();
  }

 private:
  static constexpr int kCount = Shape::kWidth / 2;

  __device__ static WarpgroupTile UnitOf(const WarpgroupTile& tile, int unit) {
    const int skipped = unit * Shape::kRowStep;
    return {0, tile.row + skipped, tile.column, tile.rows - skipped, tile.columns};
  }

  // Its two subtiles may be staged at `buffer`, and `step` bytes on.
  __device__ __forceinline__ void WriteUnit(const float (&sums)[kCount], const WarpgroupTile& unit,
                                            uint32_t buffer, uint32_t step) const {
    const WarpgroupTile mine = unit.ForThread(0);
    if (to_.dtype == DType::kF32) {
      ForEachPair(static_cast<float2*>(to_.data), to_.columns, mine,
                  [&](float2* at, int i) { *at = {sums[i], sums[i + 1]}; });
      return;
    }
    uint32_t pairs[kCount / 8][4];
    if (to_.dtype == DType::kF16) {
      Round<gpu::Half>(pairs, sums);
    } else {
      Round<gpu::BFloat16>(pairs, sums);
    }
    const int first_row = WarpIndex() % 4 * kWarpRows;
    if (!kBorrowsStage || first_row + kWarpRows > unit.rows) {
      ForEachPair(static_cast<uint32_t*>(to_.data), to_.columns, mine,
                  [&](uint32_t* at, int i) { *at = pairs[i / 8][i / 2 % 4]; });
      return;
    }
    buffer += first_row * kRowBytes;
    const uint32_t offset = SwizzledOffset(LaneIndex() % 16, LaneIndex() / 16);
#pragma unroll
    for (int i = 0; i < kCount / 8; ++i) {
      StoreMatrices(buffer + i / 4 * step + (offset ^ (i % 4 * 32)), pairs[i]);
    }
    FenceSharedForAsync();
    __syncwarp();
    if (ElectOne()) {
      TmaStore(to_.map, {unit.column, unit.row + first_row}, buffer);
      if (unit.columns > kSubtile) {
        TmaStore(to_.map, {unit.column + kSubtile, unit.row + first_row}, buffer + step);
      }
      CommitStores();
    }
  }

  template <typename T>
  __device__ __forceinline__ static void Round(uint32_t (&pairs)[kCount / 8][4],
                                               const float (&sums)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount / 8; ++i) PackFragment<T>(pairs[i], sums, i);
  }

  // Calls visit(address in `matrix`, i) for the accumulators i and i + 1 that lie in the tile.
  template <typename Pair, typename Visit>
  __device__ __forceinline__ static void ForEachPair(Pair* matrix, int64_t pitch,
                                                     const WarpgroupTile& mine, Visit visit) {
    Pair* const first = matrix + (mine.row * pitch + mine.column) / 2;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      Pair* const row = first + WarpgroupTile::RowOf(i) / 2 * pitch;
      if (mine.Holds(i)) visit(row + WarpgroupTile::ColumnOf(i) / 2, i);
    }
    __syncwarp();  // Or ptxas takes the main loop for divergent.
  }

  __device__ __forceinline__ void AddAddend(float (&sums)[kCount],
                                            const WarpgroupTile& mine) const {
    // Adding ends these loads. Left pending, they would share a scoreboard with the main loop's
    // loads of scales, and each promotion would wait for those.
    const auto add = [&](int i, float2 pair) {
      sums[i] += pair.x;
      sums[i + 1] += pair.y;
    };
    if (to_.addend_dtype == DType::kF32) {
      ForEachPair(static_cast<const float2*>(to_.addend), to_.addend_pitch, mine,
                  [&](const float2* at, int i) { add(i, __ldg(at)); });
      return;
    }
    uint32_t pairs[kCount / 2] = {};
    ForEachPair(static_cast<const uint32_t*>(to_.addend), to_.addend_pitch, mine,
                [&](const uint32_t* at, int i) { pairs[i / 2] = __ldg(at); });
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      add(i, to_.addend_dtype == DType::kF16 ? gpu::Unpack2<gpu::Half>(pairs[i / 2])
                                             : gpu::Unpack2<gpu::BFloat16>(pairs[i / 2]));
    }
  }

  const Output& to_;
  uint32_t staging_;
  int consumer_;
};

}  // namespace kernelserve::sm90::gemm::fp8
