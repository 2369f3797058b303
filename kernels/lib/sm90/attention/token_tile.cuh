// A tile of tokens in shared memory, and the TMA loads that fill it.
#pragma once

#include "kernels/lib/sm90/attention/token_map.h"
#include "kernels/lib/sm90/sync.cuh"
#include "kernels/lib/sm90/tma.cuh"
#include "kernels/lib/sm90/wgmma.cuh"

namespace kernelserve::attention::fmha {

// Tokens by channels, as one swizzled tile for each 64 channels.
template <int kTokens, int kChannels>
struct alignas(1024) TokenTile {
  static constexpr int kChunks = kChannels / kChunkColumns;
  static constexpr int kChunkBytes = kTokens * sm90::kRowBytes;

  uint8_t chunks[kChunks][kChunkBytes];

  __device__ uint32_t address() const { return sm90::SharedAddress(chunks); }

  // The step-th run of 16 channels, for an operand that starts in the first chunk.
  __device__ static sm90::KMajor KStep(sm90::KMajor first, int step) {
    constexpr int kChunkSteps = kChunkColumns / 16;
    return first.Offset(step / kChunkSteps * kChunkBytes).KStep(step % kChunkSteps);
  }
};

// One box of a TokenMap.
struct Box {
  int outer;
  int token;
  int wanted;  // Tokens; zeros follow them. May be negative, or more than the box holds.
  int head;
  int column = 0;
};

// Calls visit(chunk, its coordinates) for the first kChunks of the box.
template <int kChunks, typename Visit>
__device__ inline void ForEachChunk(const TokenMap& tokens, const Box& box, Visit visit) {
  const int real = max(0, min(box.wanted, tokens.box));
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const int at[] = {box.column + chunk * kChunkColumns, TokenMap::kFar - real, box.token + real,
                      TokenMap::kFar, box.outer * tokens.outer_planes + box.head};
    visit(chunk, at);
  }
}

// Brings a box into L2 only.
template <int kChannels>
__device__ inline void PrefetchBox(const TokenMap& tokens, const Box& box) {
  ForEachChunk<kChannels / kChunkColumns>(
      tokens, box, [&](int /*chunk*/, const int (&at)[5]) { sm90::TmaPrefetch(tokens.map, at); });
}

// Fills the rows of `tile` from `row` on.
template <typename Tile>
__device__ inline void LoadBox(Tile& tile, int row, const TokenMap& tokens, const Box& box,
                               sm90::Barrier& done) {
  ForEachChunk<Tile::kChunks>(tokens, box, [&](int chunk, const int (&at)[5]) {
    sm90::TmaLoad(tile.address() + chunk * Tile::kChunkBytes + row * sm90::kRowBytes, tokens.map,
                  at, done);
  });
}

}  // namespace kernelserve::attention::fmha
