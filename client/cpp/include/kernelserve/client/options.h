// Settings for a client, and for one call.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace kernelserve::client {

using Seconds = std::chrono::duration<double>;

// For ClientOptions::session: the one that the server's callers share when they name none.
inline constexpr const char* kDefaultSession = "";

struct ClientOptions {
  // A session to join: another client's session(), or kDefaultSession. When absent, the client
  // opens its own, keeps it alive, and closes it on destruction.
  std::optional<std::string> session = std::nullopt;
  // How long the client's own session outlives a client that died without closing it.
  Seconds session_idle{60};

  // For calls that give none. When absent, they have no deadline.
  std::optional<Seconds> timeout = std::nullopt;
  Seconds connect_timeout{5};
  // An upload or a download fails when one chunk takes this long.
  Seconds stall_timeout{120};

  // Tensors travel inside a request, or a reply, up to this total. The rest go in chunks.
  int64_t inline_bytes = int64_t{4} << 20;
  // Connections for chunks. 0 means half of the cores, from 2 to 8.
  int connections = 0;
  // Raises glibc's thresholds for giving freed memory back, for the whole process, when the
  // first tensor travels in chunks. Without it, gRPC faults its buffers in again for each chunk.
  bool tune_allocator = true;
};

struct CallOptions {
  // For the whole call, uploads and downloads included.
  std::optional<Seconds> timeout = std::nullopt;
};

}  // namespace kernelserve::client
