#include "client/cpp/src/credentials.h"

#include <absl/strings/ascii.h>
#include <absl/strings/strip.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <system_error>

namespace kernelserve::client::internal {
namespace {

// Several times a system's whole bundle of certificates.
constexpr size_t kMaxFileBytes = size_t{4} << 20;
constexpr size_t kMaxTokenBytes = 4096;

Result<std::string> ReadFile(std::string_view what, const std::string& path) {
  const auto unreadable = [&](int error) {
    return InvalidArgument("cannot read ", what, " ", Quote(path), ": ",
                           std::generic_category().message(error));
  };
  FILE* const file = std::fopen(path.c_str(), "rbe");
  if (file == nullptr) return unreadable(errno);
  std::string content(kMaxFileBytes + 1, '\0');
  content.resize(std::fread(content.data(), 1, content.size(), file));
  const int error = std::ferror(file) != 0 ? errno : 0;
  static_cast<void>(std::fclose(file));
  if (error != 0) return unreadable(error);
  if (content.size() > kMaxFileBytes) return unreadable(EFBIG);
  content.shrink_to_fit();
  return content;
}

// Empty for an empty path.
Result<std::string> ReadPem(std::string_view what, const std::string& path,
                            std::string_view label) {
  if (path.empty()) return std::string();
  KS_ASSIGN_OR_RETURN(std::string content, ReadFile(what, path));
  if (content.find(StrCat(label, "-----")) != std::string::npos) return content;
  return InvalidArgument(what, " ", Quote(path), " holds no PEM ", label);
}

// The message leaves the token out, since it may reach a log.
Status CheckToken(const std::string& token) {
  if (token.size() <= kMaxTokenBytes && IsPrintableWord(token)) return {};
  return InvalidArgument("a token must be one word of at most ", kMaxTokenBytes,
                         " printable ASCII characters");
}

}  // namespace

std::string Variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets any.
  return value == nullptr ? "" : value;
}

bool IsPrintableWord(std::string_view text) {
  return std::ranges::all_of(text, absl::ascii_isgraph);
}

Result<std::string> ReadTokenFile(const std::string& path) {
  // Windows' editors start a file with this.
  constexpr absl::string_view kByteOrderMark = "\xEF\xBB\xBF";
  KS_ASSIGN_OR_RETURN(const std::string content, ReadFile("the token file", path));
  std::string token(absl::StripAsciiWhitespace(absl::StripPrefix(content, kByteOrderMark)));
  if (token.empty()) return InvalidArgument("the token file ", Quote(path), " is empty");
  KS_RETURN_IF_ERROR(CheckToken(token).WithContext(
      StrCat("the token file ", Quote(path), " must hold only the token, saved as UTF-8")));
  return token;
}

Result<Credentials> Credentials::Load(const ClientOptions& options,
                                      std::span<const Endpoint> endpoints) {
  const auto setting = [&](const std::string& given, const char* variable) {
    return given.empty() && options.use_environment ? Variable(variable) : given;
  };
  Credentials loaded = {options.token, options.token_file};
  // Either option outranks both variables.
  if (loaded.token.empty() && loaded.token_file.empty()) {
    loaded = {setting({}, "KERNELSERVE_TOKEN"), setting({}, "KERNELSERVE_TOKEN_FILE")};
  }
  if (loaded.token.empty() && !loaded.token_file.empty()) {
    KS_ASSIGN_OR_RETURN(loaded.token, ReadTokenFile(loaded.token_file));
  } else {
    loaded.token_file.clear();
    KS_RETURN_IF_ERROR(CheckToken(loaded.token));
  }

  const std::string ca = setting(options.tls_ca, "KERNELSERVE_TLS_CA");
  const std::string certificate = setting(options.client_cert, "KERNELSERVE_CLIENT_CERT");
  const std::string key = setting(options.client_key, "KERNELSERVE_CLIENT_KEY");
  if (certificate.empty() != key.empty()) {
    return InvalidArgument("mutual TLS needs a client certificate and its key, but the ",
                           key.empty() ? "key" : "certificate", " is not given");
  }
  KS_ASSIGN_OR_RETURN(loaded.tls.ca, ReadPem("the CA file", ca, "CERTIFICATE"));
  KS_ASSIGN_OR_RETURN(loaded.tls.certificate,
                      ReadPem("the client certificate", certificate, "CERTIFICATE"));
  KS_ASSIGN_OR_RETURN(loaded.tls.key, ReadPem("the client key", key, "PRIVATE KEY"));
  if (std::ranges::any_of(endpoints, [&](const Endpoint& each) { return loaded.UsesTls(each); })) {
    KS_ASSIGN_OR_RETURN(loaded.tls_context, NewTlsContext(loaded.tls));
  }
  return loaded;
}

// The Unix socket is never encrypted.
bool Credentials::UsesTls(const Endpoint& endpoint) const {
  const bool is_wanted = endpoint.tls || !tls.ca.empty() || !tls.certificate.empty();
  return is_wanted && SocketPath(endpoint.address).empty();
}

}  // namespace kernelserve::client::internal
