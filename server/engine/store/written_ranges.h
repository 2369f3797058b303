// Which bytes of a tensor have been written.
#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "kernelserve/status.h"
#include "server/engine/memory/bytes.h"

namespace kernelserve::engine {

class WrittenRanges {
 public:
  explicit WrittenRanges(int64_t bytes) : bytes_(bytes) {}

  // The range must lie inside the tensor, and may overlap earlier ones. RESOURCE_EXHAUSTED when
  // the written bytes would lie in so many separate pieces that the record outgrows its use.
  Status Add(ByteRange range);

  // Nothing when every byte is written.
  std::optional<ByteRange> FirstGap() const;

 private:
  int64_t bytes_;
  std::map<int64_t, int64_t> pieces_;  // Begin to end. No two touch.
};

}  // namespace kernelserve::engine
