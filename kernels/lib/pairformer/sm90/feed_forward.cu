#include "kernels/lib/pairformer/sm90/feed_forward.cuh"
#include "kernels/lib/sm90/pair_rows.cuh"

namespace kernelserve::pairformer {
namespace {

struct FeedForwardWeights {
  TensorRef gate;
  TensorRef up;
  TensorRef down;
  int channels;
  int inner;
  int vector;
};

// Writes the chunks that feed_forward.cuh describes. Past the inner width they hold zeros.
__global__ void PackChunks(const FeedForwardWeights w, std::byte* packed) {
  const int64_t elements = int64_t{RoundUp(w.inner, kChunk)} * 3 * w.channels;
  for (int64_t i = gpu::GlobalThread(); i < elements; i += gpu::GridThreads()) {
    const int channel = i % w.channels;
    const int matrix = i / w.channels % 3;
    const int64_t unit = i / w.channels / 3;
    const int column = sm90::ColumnOf(channel, w.vector);
    const bool narrows = matrix == 2;
    const TensorRef from = narrows ? w.down : matrix == 1 ? w.up : w.gate;
    const int64_t at = narrows ? int64_t{channel} * w.inner + unit : unit * w.channels + channel;
    const float value = unit < w.inner ? gpu::LoadFloat(from.data, from.dtype, at) : 0;
    const int tile = narrows ? NarrowOffset(w.channels) + column / 64 * kNarrowTileBytes
                             : column / 64 * kWidenTileBytes;
    const int row = unit % kChunk + (matrix == 1 ? kChunk : 0);
    gpu::StoreFloat(packed + unit / kChunk * ChunkBytes(w.channels) + tile +
                        sm90::SwizzledOffset(row, column % 64 / 8),
                    DType::kBF16, column % 8, matrix == 0 ? value / 2 : value);
  }
}

}  // namespace

Packing PackFeedForward(const Problem& problem, int gate_weight) {
  const DType dtype = problem.input(0).dtype;
  const auto inner = static_cast<int>(problem.input(gate_weight).dim(0));
  const auto channels = static_cast<int>(problem.input(gate_weight).dim(1));
  const int64_t bytes = int64_t{CeilDiv(inner, kChunk)} * ChunkBytes(channels);
  const auto pack = [=, operands = Operands(problem)](const LaunchArgs& args) {
    return gpu::Launch(PackChunks, gpu::StridingGrid(bytes / 2), args.stream,
                       {operands.input(args, gate_weight), operands.input(args, gate_weight + 1),
                        operands.input(args, gate_weight + 2), channels, inner, 16 / SizeOf(dtype)},
                       static_cast<std::byte*>(args.packed));
  };
  return {
      {gate_weight, gate_weight + 1, gate_weight + 2}, std::string(DTypeName(dtype)), bytes, pack};
}

}  // namespace kernelserve::pairformer
