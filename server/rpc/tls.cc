#include "server/rpc/tls.h"

#include <grpcpp/security/tls_certificate_provider.h>
#include <grpcpp/security/tls_credentials_options.h>
#include <openssl/err.h>
#include <openssl/pem.h>

#include "server/rpc/tokens.h"

namespace kernelserve::rpc {
namespace {

constexpr unsigned kReloadSeconds = 5;

// The first object in a PEM file. A pass phrase is never asked for.
template <typename T>
Result<std::shared_ptr<T>> ReadPem(std::string_view what, const std::string& path,
                                   T* (*read)(BIO*, T**, pem_password_cb*, void*),
                                   void (*free)(T*)) {
  KS_ASSIGN_OR_RETURN(const std::string text, ReadSmallFile(what, path));
  const std::shared_ptr<BIO> source(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())),
                                    BIO_free);
  T* const object = read(source.get(), nullptr, [](char*, int, int, void*) { return -1; }, nullptr);
  ERR_clear_error();
  if (object != nullptr) return std::shared_ptr<T>(object, free);
  return InvalidArgument(Quote(path), " does not hold ", what, " in unencrypted PEM");
}

Status CheckFiles(const SecurityOptions& security) {
  if (security.tls_cert.empty() || security.tls_key.empty()) {
    return InvalidArgument("TLS needs both --tls-cert and --tls-key");
  }
  KS_ASSIGN_OR_RETURN(const auto certificate, ReadPem("the TLS certificate", security.tls_cert,
                                                      PEM_read_bio_X509, X509_free));
  KS_ASSIGN_OR_RETURN(const auto key, ReadPem("the TLS key", security.tls_key,
                                              PEM_read_bio_PrivateKey, EVP_PKEY_free));
  const bool matches = X509_check_private_key(certificate.get(), key.get()) == 1;
  ERR_clear_error();
  if (!matches) {
    return InvalidArgument("the TLS key ", Quote(security.tls_key),
                           " is not that of the certificate ", Quote(security.tls_cert));
  }
  if (security.tls_client_ca.empty()) return {};
  return ReadPem("the clients' CA certificate", security.tls_client_ca, PEM_read_bio_X509,
                 X509_free)
      .status();
}

}  // namespace

Result<std::shared_ptr<grpc::ServerCredentials>> MakeCredentials(const SecurityOptions& security) {
  if (security.tls_cert.empty() && security.tls_key.empty() && security.tls_client_ca.empty()) {
    return grpc::InsecureServerCredentials();
  }
  KS_RETURN_IF_ERROR(CheckFiles(security));
  grpc::experimental::TlsServerCredentialsOptions options(
      std::make_shared<grpc::experimental::FileWatcherCertificateProvider>(
          security.tls_key, security.tls_cert, security.tls_client_ca, kReloadSeconds));
  options.watch_identity_key_cert_pairs();
  if (!security.tls_client_ca.empty()) {
    options.watch_root_certs();
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return grpc::experimental::TlsServerCredentials(options);
}

}  // namespace kernelserve::rpc
