// How the gRPC server listens, whom it lets in, and what it tells its owner.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "kernelserve/status.h"
#include "server/models/model_signature.h"

namespace kernelserve::rpc {

// Paths of files; empty for none. docs/security.md has the formats.
struct SecurityOptions {
  std::string tls_cert = {};
  std::string tls_key = {};
  std::string tls_client_ca = {};  // Callers must then show a certificate that it signed.
  std::string tokens = {};         // Callers must then show one of its bearer tokens.

  bool authenticates() const { return !tls_client_ca.empty() || !tokens.empty(); }
};

// An answered call, or one request of a pipelined stream. The views last only for the callback.
// `request_id` and the status's message hold the caller's text.
struct CallRecord {
  std::string_view rpc;
  std::string_view op;
  std::string_view identity;
  std::string_view peer;
  std::string_view request_id;  // The request's own, else one that the server made.
  std::string_view trace_id;    // From a valid W3C `traceparent`, else empty.
  std::string_view span_id;
  const Status& status;
  double seconds = 0;
};

struct RpcOptions {
  std::string listen = "127.0.0.1:0";  // Empty for the Unix socket alone.
  std::string socket = {};             // The path of a Unix socket; empty for none.
  unsigned socket_mode = 0600;
  bool share_over_network = false;  // Otherwise only the Unix socket's callers may use regions.
  SecurityOptions security = {};
  int threads = 2;
  int connections = 4096;  // Over TCP.
  double stall_seconds = 60;
  // Called on the network's and the engine's threads, so it must not wait.
  std::function<void(const CallRecord&)> on_answer = nullptr;
  std::function<void(const std::string&)> on_warning = nullptr;
  models::ModelSignatures models = {};  // Of those that the engine has loaded.

  bool socket_is_shared() const { return (socket_mode & 077) != 0; }
};

}  // namespace kernelserve::rpc
