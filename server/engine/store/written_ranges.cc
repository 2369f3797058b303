#include "server/engine/store/written_ranges.h"

#include <algorithm>

namespace kernelserve::engine {

Status WrittenRanges::Add(ByteRange range) {
  if (range.begin == range.end) return {};
  auto first = pieces_.upper_bound(range.begin);
  if (first != pieces_.begin() && std::prev(first)->second >= range.begin) --first;
  const auto last = pieces_.upper_bound(range.end);

  const int64_t max_pieces = std::min<int64_t>(256 + (bytes_ / 4096), 65536);
  if (first != last) {
    range = {std::min(range.begin, first->first), std::max(range.end, std::prev(last)->second)};
    pieces_.erase(first, last);
  } else if (std::ssize(pieces_) >= max_pieces) {
    return ResourceExhausted("the written bytes would lie in more than ", max_pieces,
                             " separate pieces; write larger chunks, or write them in order");
  }
  pieces_.emplace(range.begin, range.end);
  return {};
}

std::optional<ByteRange> WrittenRanges::FirstGap() const {
  auto next = pieces_.begin();
  const int64_t begin = next != pieces_.end() && next->first == 0 ? (next++)->second : 0;
  if (begin == bytes_) return std::nullopt;
  return ByteRange{begin, next == pieces_.end() ? bytes_ : next->first};
}

}  // namespace kernelserve::engine
