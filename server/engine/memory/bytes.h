// Runs of bytes, and who keeps them alive.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace kernelserve::engine {

struct ByteRange {
  int64_t begin = 0;
  int64_t end = 0;

  bool operator==(const ByteRange&) const = default;
};

using BytePiece = std::span<const std::byte>;

// Bytes in ordinary host memory, in the pieces in which they arrived.
struct HostBytes {
  std::vector<BytePiece> pieces;
  std::shared_ptr<const void> owner;

  int64_t size() const {
    int64_t size = 0;
    for (const BytePiece piece : pieces) size += std::ssize(piece);
    return size;
  }
};

inline int64_t TotalBytes(std::span<const HostBytes> payloads) {
  int64_t bytes = 0;
  for (const HostBytes& payload : payloads) bytes += payload.size();
  return bytes;
}

// Bytes in pinned memory, which count against the host budget until the owner dies.
struct PinnedBytes {
  BytePiece bytes;
  std::shared_ptr<const void> owner;
};

}  // namespace kernelserve::engine
