#include "client/cpp/src/http2/tls.h"

#include <absl/strings/match.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <array>
#include <new>

#include "client/cpp/src/call.h"
#include "client/cpp/src/credentials.h"

namespace kernelserve::client::internal {
namespace {

constexpr size_t kTlsBufferBytes = 256 << 10;  // Each way. It stays in a core's own cache.
constexpr size_t kGatheredBytes = 4 << 10;     // A smaller piece is cheaper to copy than to seal.
constexpr std::array<uint8_t, 3> kAlpnHttp2 = {2, 'h', '2'};
constexpr const char* kTls12Ciphers = "ECDHE+AESGCM:ECDHE+CHACHA20";  // As HTTP/2 demands.

// Empties this thread's queue of errors, which gRPC and the application read too.
std::string TakeOpenSslError() {
  const char* const reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason == nullptr ? "unknown error" : reason;
}

int RefusePassPhrase(char*, int, int, void*) { return -1; }

std::shared_ptr<BIO> PemSource(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free};
}

// Gives each certificate of `pem` to `use`. False if there is none, or if that refuses one.
bool ForEachCertificate(const std::string& pem, absl::FunctionRef<bool(X509*, int index)> use) {
  const std::shared_ptr<BIO> source = PemSource(pem);
  for (int index = 0;; ++index) {
    const std::shared_ptr<X509> certificate(
        PEM_read_bio_X509_AUX(source.get(), nullptr, RefusePassPhrase, nullptr), X509_free);
    if (!certificate && index > 0) ERR_clear_error();  // The end of the text counts as an error.
    if (!certificate) return index > 0;
    if (!use(certificate.get(), index)) return false;
  }
}

bool TrustSystemRoots(SSL_CTX* context) {
  constexpr std::array kGrpcsOwnRoots = {"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
                                         "GRPC_SYSTEM_SSL_ROOTS_DIR",
                                         "GRPC_NOT_USE_SYSTEM_SSL_ROOTS"};
  const auto is_set = [](const char* name) { return !Variable(name).empty(); };
  const bool is_loaded =
      std::ranges::none_of(kGrpcsOwnRoots, is_set) &&
      SSL_CTX_load_verify_locations(context, X509_get_default_cert_file(), nullptr) == 1;
  ERR_clear_error();
  return is_loaded;
}

Status ShowCertificate(SSL_CTX* context, const TlsFiles& files) {
  const auto show = [&](X509* certificate, int index) {
    return index == 0 ? SSL_CTX_use_certificate(context, certificate) == 1
                      : SSL_CTX_add1_chain_cert(context, certificate) == 1;
  };
  if (!ForEachCertificate(files.certificate, show)) {
    return InvalidArgument("cannot use the client certificate: ", TakeOpenSslError());
  }
  const std::shared_ptr<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(PemSource(files.key).get(), nullptr, RefusePassPhrase, nullptr),
      EVP_PKEY_free);
  const bool fits = key &&
                    X509_check_private_key(SSL_CTX_get0_certificate(context), key.get()) == 1 &&
                    SSL_CTX_use_PrivateKey(context, key.get()) == 1;
  ERR_clear_error();
  if (fits) return {};
  return InvalidArgument("the client key is ",
                         key ? "not that of the client certificate" : "encrypted or damaged");
}

// OpenSSL tries each common name unless there is a DNS name. gRPC tries only the first, and only if
// there is no alternative name of any kind.
bool ReliesOnWrongCommonName(const X509* certificate, const std::string& host) {
  const std::shared_ptr<GENERAL_NAMES> names(
      static_cast<GENERAL_NAMES*>(
          X509_get_ext_d2i(certificate, NID_subject_alt_name, nullptr, nullptr)),
      GENERAL_NAMES_free);
  const int count = sk_GENERAL_NAME_num(names.get());
  for (int i = 0; i < count; ++i) {
    if (sk_GENERAL_NAME_value(names.get(), i)->type == GEN_DNS) return false;
  }
  if (count > 0) return true;
  const X509_NAME* const subject = X509_get_subject_name(certificate);
  const int first = X509_NAME_get_index_by_NID(subject, NID_commonName, -1);
  if (X509_NAME_get_index_by_NID(subject, NID_commonName, first) < 0) return false;
  const ASN1_STRING* const name = X509_NAME_ENTRY_get_data(X509_NAME_get_entry(subject, first));
  return !absl::EqualsIgnoreCase(host, {reinterpret_cast<const char*>(ASN1_STRING_get0_data(name)),
                                        static_cast<size_t>(ASN1_STRING_length(name))});
}

std::string HostOfAuthority(std::string_view authority) {
  std::string_view host = authority.substr(0, authority.rfind(':'));
  if (host.starts_with('[')) host = host.substr(1, host.find_first_of("%]") - 1);
  if (host.ends_with('.')) host.remove_suffix(1);
  return std::string(host);
}

}  // namespace

Result<TlsContext> NewTlsContext(const TlsFiles& files) {
  TlsContext made(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
  SSL_CTX* const context = made.get();
  if (context == nullptr) return Internal("cannot start TLS: ", TakeOpenSslError());
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
  if (SSL_CTX_set_cipher_list(context, kTls12Ciphers) != 1) {
    return Internal("cannot start TLS: ", TakeOpenSslError());
  }
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION);
  if (SSL_CTX_set_alpn_protos(context, kAlpnHttp2.data(), kAlpnHttp2.size()) != 0) {
    throw std::bad_alloc();
  }
  if (!files.certificate.empty()) KS_RETURN_IF_ERROR(ShowCertificate(context, files));
  if (files.ca.empty()) return TrustSystemRoots(context) ? made : TlsContext();
  // As in gRPC, a certificate of the CA file need be no root.
  X509_VERIFY_PARAM_set_flags(SSL_CTX_get0_param(context), X509_V_FLAG_PARTIAL_CHAIN);
  const auto trust = [&](X509* certificate, int) {
    return X509_STORE_add_cert(SSL_CTX_get_cert_store(context), certificate) == 1;
  };
  if (ForEachCertificate(files.ca, trust)) return made;
  return InvalidArgument("cannot use the CA file: ", TakeOpenSslError());
}

TlsSession::TlsSession(const TlsContext& context, std::string_view authority)
    : host_(HostOfAuthority(authority)),
      ssl_(SSL_new(context.get()), SSL_free),
      wire_(nullptr, BIO_vfree) {
  BIO* inner = nullptr;
  BIO* outer = nullptr;
  if (!ssl_ || BIO_new_bio_pair(&inner, kTlsBufferBytes, &outer, kTlsBufferBytes) != 1) {
    throw std::bad_alloc();
  }
  SSL_set_bio(ssl_.get(), inner, inner);
  wire_.reset(outer);
}

Status TlsSession::Handshake(Sender send, Receiver receive) {
  SSL* const ssl = ssl_.get();
  X509_VERIFY_PARAM* const wanted = SSL_get0_param(ssl);
  X509_VERIFY_PARAM_set_hostflags(wanted, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
  host_is_number_ = X509_VERIFY_PARAM_set1_ip_asc(wanted, host_.c_str()) == 1;
  // OpenSSL would check no name for an empty one, and any below it for one that starts with a dot.
  if (!host_is_number_ && (host_.empty() || host_.starts_with('.') ||
                           X509_VERIFY_PARAM_set1_host(wanted, host_.data(), host_.size()) != 1 ||
                           SSL_set_tlsext_host_name(ssl, host_.c_str()) != 1)) {
    return Fail(StrCat(Quote(host_), " is not a host's name"));
  }
  while (true) {
    ERR_clear_error();
    const int result = SSL_connect(ssl);
    const Status status = result == 1 ? CheckPeer() : Check(result);
    const bool needs_input = SSL_want_read(ssl);
    const Status sent = Flush(send);  // After a failure, this tells the server why.
    KS_RETURN_IF_ERROR(status);
    KS_RETURN_IF_ERROR(sent);
    if (result == 1) return {};
    if (needs_input) KS_RETURN_IF_ERROR(Refill(receive).status());
  }
}

Result<size_t> TlsSession::Read(std::span<char> destination, Receiver receive) {
  ERR_clear_error();
  size_t done = 0;
  while (done < destination.size()) {
    size_t size = 0;
    if (SSL_read_ex(ssl_.get(), &destination[done], destination.size() - done, &size) == 1) {
      done += size;
      continue;
    }
    const Status status = Check(0);
    if (done > 0) break;  // They may be the peer's last words. A failure comes again.
    KS_RETURN_IF_ERROR(status);
    KS_ASSIGN_OR_RETURN(const size_t received, Refill(receive));
    if (received == 0) break;
  }
  return done;
}

Status TlsSession::Write(std::span<const iovec> pieces, Sender send) {
  ERR_clear_error();
  gathered_.clear();
  for (const iovec& piece : pieces) {
    const std::string_view bytes(static_cast<const char*>(piece.iov_base), piece.iov_len);
    if (bytes.size() < kGatheredBytes) {
      gathered_ += bytes;
      continue;
    }
    KS_RETURN_IF_ERROR(Encrypt(gathered_, send));
    gathered_.clear();
    KS_RETURN_IF_ERROR(Encrypt(bytes, send));
  }
  KS_RETURN_IF_ERROR(Encrypt(gathered_, send));
  return Flush(send);
}

// OpenSSL remembers how far it has come, and wants the same arguments until all is written.
Status TlsSession::Encrypt(std::string_view bytes, Sender send) {
  size_t size = 0;
  while (!bytes.empty() && SSL_write_ex(ssl_.get(), bytes.data(), bytes.size(), &size) != 1) {
    KS_RETURN_IF_ERROR(Check(0));
    if (!SSL_want_write(ssl_.get())) return Fail("the peer started another handshake");
    KS_RETURN_IF_ERROR(Flush(send));
  }
  return {};
}

Status TlsSession::Flush(Sender send) {
  char* bytes = nullptr;
  for (int size = 0; (size = BIO_nread0(wire_.get(), &bytes)) > 0;) {
    KS_RETURN_IF_ERROR(send({bytes, static_cast<size_t>(size)}));
    BIO_nread(wire_.get(), &bytes, size);
  }
  return {};
}

// OpenSSL asks for input only once it has emptied the buffer, so all of that is free.
Result<size_t> TlsSession::Refill(Receiver receive) {
  char* room = nullptr;
  const int size = BIO_nwrite0(wire_.get(), &room);
  if (size <= 0) return Fail("the peer sends without reading");
  KS_ASSIGN_OR_RETURN(const size_t received, receive({room, static_cast<size_t>(size)}));
  BIO_nwrite(wire_.get(), &room, static_cast<int>(received));
  return received;
}

Status TlsSession::Check(int result) {
  const int error = SSL_get_error(ssl_.get(), result);
  if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE) return {};
  if (error == SSL_ERROR_ZERO_RETURN) return Dropped();
  const auto verdict = SSL_get_verify_result(ssl_.get());
  return Fail(verdict == X509_V_OK ? TakeOpenSslError() : X509_verify_cert_error_string(verdict));
}

Status TlsSession::Fail(std::string_view cause) {
  ERR_clear_error();
  has_failed_ = true;
  return Unavailable("TLS failed: ", cause);
}

Status TlsSession::CheckPeer() {
  const uint8_t* protocol = nullptr;
  unsigned size = 0;
  SSL_get0_alpn_selected(ssl_.get(), &protocol, &size);
  if (!std::ranges::equal(std::span(protocol, size), std::span(kAlpnHttp2).subspan(1))) {
    return Fail("the peer does not offer HTTP/2");
  }
  const X509* const certificate = SSL_get0_peer_certificate(ssl_.get());
  if (certificate == nullptr) return Fail("the peer has no certificate");
  if (!host_is_number_ && ReliesOnWrongCommonName(certificate, host_)) {
    return Fail(X509_verify_cert_error_string(X509_V_ERR_HOSTNAME_MISMATCH));
  }
  return {};
}

}  // namespace kernelserve::client::internal
