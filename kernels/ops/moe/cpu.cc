#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "kernels/backends/cpu/cpu_device.h"
#include "kernels/backends/cpu/parallel.h"
#include "kernels/core/index.h"
#include "kernels/ops/moe/layer.h"
#include "kernelserve/convert.h"

namespace kernelserve::moe {
namespace {

constexpr int64_t kPiece = 256;
constexpr int64_t kPiecesPerTask = 64;
using Piece = std::array<float, kPiece>;

// Runs body(row, first column, count) over a [rows,width] matrix, in parallel.
void ForEachPiece(int64_t rows, int64_t width,
                  const std::function<void(int64_t, int64_t, int64_t)>& body) {
  const int64_t across = CeilDiv(width, kPiece);
  ParallelRanges(rows * across, kPiecesPerTask, [&](int64_t begin, int64_t end) {
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t column = piece % across * kPiece;
      body(piece / across, column, std::min(kPiece, width - column));
    }
  });
}

// A counting sort, in which `sizes` holds each expert's next free row for a while.
void Sort(const Params& params, const Buffers& buffers) {
  int64_t* const sizes = buffers.sizes;
  std::fill_n(sizes, params.experts, 0);
  for (int64_t pair = 0; pair < params.pairs(); ++pair) {
    const int64_t id = LoadIndex(buffers.ids, params.id_dtype, pair);
    const bool valid = id >= 0 && id < params.experts;
    if (!valid && id != kNoExpert) ReportError(buffers.error, kBadId, pair, id);
    buffers.experts[pair] = static_cast<int32_t>(valid ? id : params.experts);
    if (valid) ++sizes[id];
  }
  std::exclusive_scan(sizes, sizes + params.experts, sizes, int64_t{0});
  for (int64_t pair = 0; pair < params.pairs(); ++pair) {
    const int32_t expert = buffers.experts[pair];
    buffers.rows[pair] = expert < params.experts ? sizes[expert]++ : kNoRow;
  }
  std::adjacent_difference(sizes, sizes + params.experts, sizes);
}

void Scatter(const Params& params, const Buffers& buffers) {
  Sort(params, buffers);
  const int64_t size = SizeOf(params.dtype);
  ForEachPiece(params.pairs(), params.hidden, [&](int64_t pair, int64_t column, int64_t count) {
    if (buffers.rows[pair] == kNoRow) return;
    const int64_t from = pair / params.choices * params.hidden + column;
    const int64_t to = buffers.rows[pair] * params.hidden + column;
    std::memcpy(static_cast<std::byte*>(buffers.hidden) + to * size,
                static_cast<const std::byte*>(buffers.x) + from * size, count * size);
  });
}

void AddPiece(const void* data, DType dtype, int64_t first, int64_t count, Piece& sums) {
  Piece addend = {};
  ToFloats(data, dtype, first, count, addend.data());
  for (int64_t i = 0; i < count; ++i) sums[i] += addend[i];
}

void Activate(const Gating& g) {
  ForEachPiece(g.count, g.inner, [&](int64_t item, int64_t column, int64_t count) {
    const int64_t row = g.RowOf(item);
    if (row == kNoRow) return;
    const auto load = [&](int64_t first) {
      Piece piece = {};
      ToFloats(g.gate_up, g.dtype, 2 * row * g.inner + first, count, piece.data());
      if (g.bias != nullptr)
        AddPiece(g.bias, g.dtype, 2 * g.inner * g.experts[item] + first, count, piece);
      return piece;
    };
    const Piece gate = load(column);
    Piece up = load(g.inner + column);
    for (int64_t i = 0; i < count; ++i) up[i] = g.activation(gate[i], up[i]);
    FromFloats(up.data(), count, g.out, g.dtype, row * g.inner + column);
  });
}

void Combine(const Params& params, const Buffers& buffers) {
  ForEachPiece(params.tokens, params.hidden, [&](int64_t token, int64_t column, int64_t count) {
    const auto add = [&](const void* matrix, int64_t row, Piece& to) {
      if (matrix != nullptr)
        AddPiece(matrix, params.dtype, row * params.hidden + column, count, to);
    };
    Piece sums = {};
    Piece result = {};
    add(buffers.shared, token, sums);
    for (int64_t pair = token * params.choices; pair < (token + 1) * params.choices; ++pair) {
      if (buffers.rows[pair] == kNoRow) continue;
      const auto weight =
          static_cast<float>(LoadElement(buffers.weights, params.weight_dtype, pair));
      ToFloats(buffers.hidden, params.dtype, buffers.rows[pair] * params.hidden + column, count,
               result.data());
      add(buffers.down_bias, buffers.experts[pair], result);
      for (int64_t i = 0; i < count; ++i) sums[i] += weight * result[i];
    }
    FromFloats(sums.data(), count, buffers.out, params.dtype, token * params.hidden + column);
  });
}

template <typename... Data>
auto OnStream(void (*body)(const Data&...)) {
  return [body](const Data&... data, const LaunchArgs& args) {
    return OnCpuStream([=](const LaunchArgs& /*args*/) { body(data...); })(args);
  };
}

Result<Plan> PlanCpu(const Problem& problem, const DeviceInfo& device, const PlanOptions& options) {
  constexpr double kSecondsPerPair = 1e-7;
  const Steps steps = {OnStream(Scatter), OnStream(Activate), OnStream(Combine),
                       static_cast<double>(ParamsOf(problem).pairs()) * kSecondsPerPair};
  return PlanLayer(problem, steps, device, options);
}

const bool kRegistered =
    RegisterCpuKernel("moe", "Sorts the tokens by expert, and runs two grouped GEMMs.", PlanCpu);

}  // namespace
}  // namespace kernelserve::moe
