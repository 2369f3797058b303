// Places buffers with known lifetimes in one block, so that a dead one's bytes are used again.
// That is safe because one stream runs a request's steps in order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>
#include <utility>

#include "kernels/core/arith.h"
#include "kernels/core/device.h"
#include "server/engine/memory/bytes.h"

namespace kernelserve::engine {

class ScratchLayout {
 public:
  // Returns an aligned offset, in the smallest hole that fits. They stay taken through `last_step`.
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
    if (const auto fit = by_size_.lower_bound({bytes, 0}); fit != by_size_.end()) {
      const ByteRange hole = RemoveHole(holes_.find(fit->second));
      if (hole.end - hole.begin > bytes) AddHole({hole.begin + bytes, hole.end});
      return hole.begin;
    }
    live_end_ += bytes;
    bytes_ = std::max(bytes_, live_end_);
    return live_end_ - bytes;
  }

  void Free(ByteRange range) {
    if (const auto after = holes_.find(range.end); after != holes_.end()) {
      range.end = RemoveHole(after).end;
    }
    const auto next = holes_.lower_bound(range.begin);
    if (next != holes_.begin() && std::prev(next)->second == range.begin) {
      range.begin = RemoveHole(std::prev(next)).begin;
    }
    if (range.end == live_end_) {
      live_end_ = range.begin;
    } else {
      AddHole(range);
    }
  }

  void AddHole(ByteRange hole) {
    holes_.emplace(hole.begin, hole.end);
    by_size_.emplace(hole.end - hole.begin, hole.begin);
  }

  ByteRange RemoveHole(std::map<int64_t, int64_t>::iterator position) {
    const ByteRange hole = {position->first, position->second};
    holes_.erase(position);
    by_size_.erase({hole.end - hole.begin, hole.begin});
    return hole;
  }

  std::multimap<int, ByteRange> live_;             // By last step.
  std::map<int64_t, int64_t> holes_;               // Begin to end, below live_end_. No two touch.
  std::set<std::pair<int64_t, int64_t>> by_size_;  // Their sizes and beginnings.
  int64_t live_end_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace kernelserve::engine
