// What a client shows to its servers, and what it trusts.
#pragma once

#include <span>
#include <string>

#include "client/cpp/src/endpoint.h"
#include "client/cpp/src/http2/tls.h"
#include "kernelserve/client/options.h"
#include "kernelserve/status.h"

namespace kernelserve::client::internal {

struct Credentials {
  std::string token;
  std::string token_file;  // Where the token came from, if from a file.
  TlsFiles tls = {};
  TlsContext tls_context = {};  // The same, for links. Null if no endpoint needs it.

  // From the options, and where they are silent from the environment.
  static Result<Credentials> Load(const ClientOptions& options,
                                  std::span<const Endpoint> endpoints);

  bool UsesTls(const Endpoint& endpoint) const;
};

Result<std::string> ReadTokenFile(const std::string& path);

// Empty when it is not set.
std::string Variable(const char* name);

// gRPC aborts on metadata that is not printable ASCII.
bool IsPrintableWord(std::string_view text);

}  // namespace kernelserve::client::internal
