// The server's TLS credentials.
#pragma once

#include <grpcpp/security/server_credentials.h>

#include <memory>

#include "server/rpc/options.h"

namespace kernelserve::rpc {

// Plain ones where `security` names no certificate. The files are checked here, since gRPC would
// only fail every handshake, and are then read again every few seconds.
Result<std::shared_ptr<grpc::ServerCredentials>> MakeCredentials(const SecurityOptions& security);

}  // namespace kernelserve::rpc
