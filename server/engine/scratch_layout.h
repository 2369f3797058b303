// Places buffers with known lifetimes in one block, so that a dead one's bytes are used again.
// That is safe because one stream runs a request's steps in order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>

#include "kernels/core/arith.h"
#include "kernels/core/device.h"

namespace kernelserve::engine {

class ScratchLayout {
 public:
  // Returns the lowest aligned offset at which `bytes` fit. They stay taken through `last_step`.
  int64_t Place(int64_t bytes, int last_step) {
    if (bytes == 0) return 0;
    bytes = RoundUp(bytes, kAlignment);
    // Buffers placed one after another, as a request's inputs are, need no search.
    const int64_t offset = live_bytes_ == bytes_ ? bytes_ : FirstFit(bytes);
    live_.emplace(offset, Piece{bytes, last_step});
    live_bytes_ += bytes;
    bytes_ = std::max(bytes_, offset + bytes);
    return offset;
  }

  // Frees the buffers whose last step this is.
  void EndStep(int step) {
    std::erase_if(live_, [&](const auto& entry) {
      if (entry.second.last_step > step) return false;
      live_bytes_ -= entry.second.bytes;
      return true;
    });
  }

  // The size of the block.
  int64_t bytes() const { return bytes_; }
  // Everything from here on is free.
  int64_t live_end() const {
    return live_.empty() ? 0 : live_.rbegin()->first + live_.rbegin()->second.bytes;
  }

 private:
  struct Piece {
    int64_t bytes = 0;
    int last_step = 0;
  };

  int64_t FirstFit(int64_t bytes) const {
    int64_t offset = 0;
    for (const auto& [begin, piece] : live_) {
      if (begin - offset >= bytes) break;
      offset = begin + piece.bytes;
    }
    return offset;
  }

  std::map<int64_t, Piece> live_;  // By offset.
  int64_t live_bytes_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace kernelserve::engine
