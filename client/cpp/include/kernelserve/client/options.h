// Settings for a client, and for one call.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "kernelserve/status.h"

namespace kernelserve::client {

using Seconds = std::chrono::duration<double>;

// For ClientOptions::session: the one that the server's callers share when they name none.
inline constexpr const char* kDefaultSession = "";

struct ClientOptions {
  // A session to join: another client's session(), or kDefaultSession. When absent, the client
  // opens its own, holds it open, and closes it on destruction.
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
  // Calls go on sockets of the client's own where they can, which spares a copy of each byte.
  // Without this, or with an HTTP proxy, gRPC's channels carry them.
  bool links = true;
  // Raises glibc's thresholds for giving freed memory back, for the whole process, when a channel
  // first carries a large tensor. Without it, gRPC faults its buffers in again for each chunk.
  bool tune_allocator = true;
  // A call polls for its reply this long before it sleeps, which trades a core for a wake-up.
  Seconds spin{0};

  // Each of these, when empty, comes from the variable beside it. The last three are PEM files,
  // and any of them turns TLS on.
  std::string token = {};        // KERNELSERVE_TOKEN
  std::string token_file = {};   // KERNELSERVE_TOKEN_FILE; read again when its token is refused.
  std::string tls_ca = {};       // KERNELSERVE_TLS_CA
  std::string client_cert = {};  // KERNELSERVE_CLIENT_CERT
  std::string client_key = {};   // KERNELSERVE_CLIENT_KEY
  bool use_environment = true;

  // A call that is safe to repeat is sent again at most this often, and waits to do so only while
  // that keeps it within `retry_time` of its first wait, and within its deadline.
  int retries = 5;
  Seconds retry_time{10};

  // How often replicas are checked, and their DNS names resolved.
  Seconds refresh_period{1};
  // Gives the HOST:PORT of each replica behind a NAME:PORT, in place of the system's resolver.
  // Also called from a background thread.
  std::function<Result<std::vector<std::string>>(const std::string&)> resolver = nullptr;
};

// The numbers are those of the protocol's Priority.
enum class Priority : uint8_t { kNormal = 0, kLow = 1, kHigh = 2 };

struct CallOptions {
  // For the whole call, with its uploads, downloads and retries.
  std::optional<Seconds> timeout = std::nullopt;
  // These three are for runs.
  Priority priority = Priority::kNormal;
  bool profile = false;         // Fills StepResult::launches.
  std::string request_id = {};  // For the server's log.
  // A W3C trace context, sent with everything that the call sends.
  std::string traceparent = {};
  // The address of the replica to call. When empty, the client chooses.
  std::string replica = {};
};

}  // namespace kernelserve::client
