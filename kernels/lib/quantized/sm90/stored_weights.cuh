// Quantised weights as operand A of the Hopper GEMM, for bf16 activations. They reach shared memory
// as they are stored, and become bf16 in the registers, as MXFP8 weights do.
//
// A stage holds kPanels * 64 values of each of the tile's rows, then their scales, and then x.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "kernels/lib/mxfp8/sm90/mma.cuh"
#include "kernels/lib/quantized/format.h"
#include "kernels/lib/sm90/copy_async.cuh"
#include "kernels/lib/sm90/gemm/loader.cuh"

namespace kernelserve::sm90::gemm::stored {

using quantized::Format;

// FP8 has one scale for a stage. MXFP4 has up to four bytes for each row, at any alignment, so each
// row gets the two words that they lie in. Four more words give the bits to skip, by row % 4.
inline constexpr int kScaleBytes = 16 * kRowBytes;
inline constexpr int kSkipsOffset = kTileRows * 8;

KS_HOST_DEVICE constexpr int LineBytes(Format format, int panels) {
  return panels * kBlockK / (format == Format::kFp8 ? 1 : 2);
}

inline StageLayout Stages(Format format, int width) {
  const int panels = PanelsFor(width);
  return StageLayout::For((kTileRows * LineBytes(format, panels) + kScaleBytes) / kRowBytes,
                          (panels - 1) * kPanelBytes / kRowBytes + width);
}

template <int kPanels>
struct Loader {
  CUtensorMap map;
  TmaOperand x;
  quantized::Weights w;
  L2Hint hint;

  static Result<Loader> Make(const quantized::Weights& w, int64_t matrices, const TmaOperand& x,
                             bool read_once) {
    const int line = LineBytes(w.format, kPanels);
    const int64_t pitch = w.Row(0, 1) - w.values;
    KS_ASSIGN_OR_RETURN(
        const CUtensorMap map,
        MakeTensorMap(w.values, DType::kU8,
                      {{pitch, 1, line}, {w.rows, pitch, kTileRows}, {matrices, w.rows * pitch, 1}},
                      static_cast<Swizzle>(line),
                      pitch % 256 == 0 ? Fetch::kTwoLines : Fetch::kOneLine));
    return Loader{map, x, w, read_once ? L2Hint::kEvictFirst : L2Hint::kNormal};
  }

  __device__ void Prefetch() const {
    PrefetchMap(map);
    PrefetchMap(x.map);
  }

  template <typename Storage>
  __device__ __forceinline__ void Load(int warp, const WorkTile& tile, const StageLayout& layout,
                                       Storage& shared, PipelineState& state) const {
    if (warp != 0) {
      return LoadOperand<kBlockK, kPanels>(x, {tile.column, tile.columns, 0, layout.a_bytes}, tile,
                                           layout, shared, state);
    }
    const int row = WarpUniform(tile.row);
    const int matrix = WarpUniform(tile.a_matrix);
    const bool fp8 = w.format == Format::kFp8;
    const int line = LineBytes(w.format, kPanels);
    const int own_row = fp8 ? 0 : LaneIndex() / 2;
    const int64_t first_scale = w.FirstScale(matrix, row + own_row);
    const StageWalk<Storage> walk = {tile, layout, shared, state};
    walk(0, [&](int block, uint32_t stage, Barrier& full) {
      // These bytes may land before they are announced, as the phase still waits for this warp.
      if (ElectOne()) TmaLoad(stage, map, {block * line, row, matrix}, full, hint);
      const uint32_t to = stage + kTileRows * line;
      if (!fp8) {
        CopyByteScales(to, first_scale, block, tile.rows - own_row);
      } else if (LaneIndex() == 0 && tile.rows > 0) {
        CopyWord(to, (first_scale + block * kPanels / 2) * sizeof(float), sizeof(float));
      }
      HoldForCopies(full);
      __syncwarp();
      if (ElectOne()) full.ArriveExpecting(kTileRows * line);
    });
  }

 private:
  // The scales' word at `offset`, with zeros after its first `bytes`.
  __device__ void CopyWord(uint32_t to, int64_t offset, int bytes) const {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to),
                 "l"(static_cast<const char*>(w.scales) + offset), "r"(bytes)
                 : "memory");
  }

  // Two lanes take a row, and every 16th after it, all of which have the same alignment. Past the
  // row's end they give zeros, since the next row may start with a NaN.
  __device__ __forceinline__ void CopyByteScales(uint32_t to, int64_t row_start, int block,
                                                 int rows) const {
    const int pitch = static_cast<int>(w.k) / quantized::kMxfp4Block;
    const int column = block * kPanels * kRowScales;
    const int skipped = (static_cast<int>(row_start) + column) & 3;
    const int word = column - skipped + LaneIndex() % 2 * 4;
    const int bytes = min(max(pitch - word, 0), 4);
    int64_t offset = bytes > 0 ? row_start + word : row_start & ~3;
#pragma unroll
    for (int row = 0; row < kTileRows; row += 16, offset += 16 * int64_t{pitch}) {
      if (row < rows) CopyWord(to + 8 * row + 4 * LaneIndex(), offset, bytes);
    }
    if (LaneIndex() < 8 && LaneIndex() % 2 == 0) {
      asm volatile("st.shared.u32 [%0], %1;" ::"r"(to + kSkipsOffset + 2 * LaneIndex()),
                   "r"(8 * skipped)
                   : "memory");
    }
  }
};

// The two kinds of OperandA for RegisterMma. The main loop's `a` is for rows of 16-bit values, so
// all places follow from `b`.

__device__ inline int ConsumerThread() { return threadIdx.x - kWarpgroupSize; }

template <int kPanels>
class Fp8Weights {
 public:
  using Element = gpu::BFloat16;
  static constexpr int kLine = LineBytes(Format::kFp8, kPanels);
  static constexpr int kSteps = kPanels * kBlockK / 16;

  __device__ Fp8Weights(uint32_t /*a*/, uint32_t b)
      : elements_(b - kScaleBytes - kTileRows * kLine),
        scale_(std::bit_cast<float>(LoadSharedWord(b - kScaleBytes))) {}

  __device__ __forceinline__ void Load(uint32_t (&words)[4], int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] =
          LoadSharedWord<16>(ElementPairAddress(elements_, kLine, ConsumerThread(), step, i));
    }
  }

  __device__ __forceinline__ void Convert(uint32_t (&words)[4], int /*step*/) const {
#pragma unroll
    for (uint32_t& word : words) {
      const float2 pair = gpu::UnpackE4M3(static_cast<uint16_t>(word));
      word = gpu::Pack2<Element>(pair.x * scale_, pair.y * scale_);
    }
  }

 private:
  uint32_t elements_;
  float scale_;
};

template <int kPanels>
class Mxfp4Weights {
 public:
  using Element = gpu::BFloat16;
  static constexpr int kLine = LineBytes(Format::kMxfp4, kPanels);
  static constexpr int kSteps = kPanels * kBlockK / 16;

  __device__ Mxfp4Weights(uint32_t /*a*/, uint32_t b) {
    const uint32_t scales = b - kScaleBytes;
    const uint32_t row = ConsumerThread() / 32 * 16 + LaneIndex() / 4;
    const uint32_t swizzle = row * kLine / 8 & (kLine - 16);
    first_ = scales - kTileRows * kLine + row * kLine + swizzle + LaneIndex() % 4;
    const uint32_t skip = LoadSharedWord(scales + kSkipsOffset + row % 4 * 4);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t words = scales + 8 * (row + 8 * i);
      scales_[i] = __funnelshift_r(LoadSharedWord(words), LoadSharedWord(words + 4), skip);
    }
  }

  // A byte is the two values of a fragment's register.
  __device__ __forceinline__ void Load(uint32_t (&words)[4], int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t chunk = first_ ^ step / 2 * 16;
      words[i] = LoadSharedWord<8>(chunk + step % 2 * 8 + i / 2 * 4 + i % 2 * 8 * kLine);
    }
  }

  __device__ __forceinline__ void Convert(uint32_t (&words)[4], int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // With its magnitude in bits 6 to 8 of a bf16, a nibble stands for its value over 2^126,
      // subnormals included.
      const uint32_t spread = words[i] * (1U << 6 | 1U << 18);
      const uint32_t tiny = (spread & 0x01c001c0U) | (spread << 6 & 0x80008000U);
      const float scale = mxfp8::ScaleValue(__byte_perm(scales_[i % 2], 0, 0x4440 + step / 2));
      words[i] = TimesBf16(TimesBf16(tiny, ScaleAsBf16(127 + 126)),
                           __byte_perm(__float_as_uint(scale), 0, 0x3232));
    }
  }

 private:
  uint32_t first_;
  uint32_t scales_[2];
};

// Each format has four widths, which keeps the compile time down.
template <int kPanels>
struct Dispatcher {
  static constexpr int kWidths = 4;
  static constexpr int kStep = kWidest<kPanels> / kWidths;

  Format format;

  __device__ int MmaIndex(int columns) const {
    if (columns <= 0) return 2 * kWidths;
    return (format == Format::kFp8 ? 0 : kWidths) + (columns - 1) / kStep;
  }

  template <typename Loop>
  __device__ __forceinline__ static void DispatchMma(int mma_index, Loop& loop) {
    if (mma_index == 2 * kWidths) return loop(NoMma());
    Bisect<0, 2 * kWidths - 1>(mma_index, [&]<int kIndex>() __attribute__((always_inline)) {
      using Weights =
          std::conditional_t<(kIndex < kWidths), Fp8Weights<kPanels>, Mxfp4Weights<kPanels>>;
      RegisterMma<Weights, (kIndex % kWidths + 1) * kStep>::RunIn(loop);
    });
  }
};

}  // namespace kernelserve::sm90::gemm::stored
