// What a client shows to its servers, and what it trusts.
#pragma once

#include <string>

#include "kernelserve/client/options.h"
#include "kernelserve/status.h"

namespace kernelserve::client::internal {

// The contents of PEM files.
struct TlsFiles {
  std::string ca;  // Empty trusts the system's.
  std::string certificate;
  std::string key;
};

struct Credentials {
  std::string token;
  std::string token_file;  // Where the token came from, if from a file.
  TlsFiles tls;

  // From the options, and where they are silent from the environment.
  static Result<Credentials> Load(const ClientOptions& options);

  bool wants_tls() const { return !tls.ca.empty() || !tls.certificate.empty(); }
};

Result<std::string> ReadTokenFile(const std::string& path);

// Empty when it is not set.
std::string Variable(const char* name);

// gRPC aborts on metadata that is not printable ASCII.
bool IsPrintableWord(std::string_view text);

}  // namespace kernelserve::client::internal
