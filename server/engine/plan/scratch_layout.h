// Places buffers with known lifetimes in one block, so that a dead one's bytes are used again.
// That is safe because one stream runs a request's steps in order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>

#include "kernels/core/arith.h"
#include "kernels/core/device.h"
#include "server/engine/memory/bytes.h"

namespace kernelserve::engine {

class ScratchLayout {
 public:
  // Returns the lowest aligned offset at which `bytes` fit. They stay taken through `last_step`.
  int64_t Place(int64_t bytes, int last_step) {
    if (bytes == 0) return 0;
    bytes = RoundUp(bytes, kAlignment);
    const int64_t offset = Take(bytes);
    live_.emplace(last_step, ByteRange{offset, offset + bytes});
    return offset;
  }

  // Frees the buffers whose last step this is.
  void EndStep(int step) {
    for (; !live_.empty() && live_.begin()->first <= step; live_.erase(live_.begin())) {
      Free(live_.begin()->second);
    }
  }

  // The size of the block.
  int64_t bytes() const { return bytes_; }
  // Everything from here on is free.
  int64_t live_end() const { return live_end_; }

 private:
  int64_t Take(int64_t bytes) {
    const auto fit = std::ranges::find_if(
        holes_, [&](const auto& hole) { return hole.second - hole.first >= bytes; });
    if (fit != holes_.end()) {
      const auto [begin, end] = *fit;
      holes_.erase(fit);
      if (end - begin > bytes) holes_.emplace(begin + bytes, end);
      return begin;
    }
    live_end_ += bytes;
    bytes_ = std::max(bytes_, live_end_);
    return live_end_ - bytes;
  }

  void Free(ByteRange range) {
    if (const auto after = holes_.extract(range.end)) range.end = after.mapped();
    const auto next = holes_.lower_bound(range.begin);
    if (next != holes_.begin() && std::prev(next)->second == range.begin) {
      range.begin = holes_.extract(std::prev(next)).key();
    }
    if (range.end == live_end_) {
      live_end_ = range.begin;
    } else {
      holes_.emplace(range.begin, range.end);
    }
  }

  std::multimap<int, ByteRange> live_;  // By last step.
  std::map<int64_t, int64_t> holes_;    // Begin to end, below live_end_. No two touch.
  int64_t live_end_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace kernelserve::engine
