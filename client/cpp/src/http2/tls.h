// TLS for links, by OpenSSL. It accepts the servers that a channel accepts.
#pragma once

#include <absl/functional/function_ref.h>
#include <sys/uio.h>

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "kernelserve/status.h"

struct bio_st;
struct ssl_st;
struct ssl_ctx_st;

namespace kernelserve::client::internal {

// The contents of PEM files.
struct TlsFiles {
  std::string ca;  // Empty trusts the system's.
  std::string certificate;
  std::string key;
};

// What a client's links share. Thread-safe.
using TlsContext = std::shared_ptr<ssl_ctx_st>;

// Null when `files` has no CA and only gRPC knows the roots, so that channels must carry the calls.
Result<TlsContext> NewTlsContext(const TlsFiles& files);

// The encryption of one connection, for one thread at a time. It does no waiting itself: encrypted
// bytes pass through two buffers, so that one system call moves several records.
class TlsSession {
 public:
  // Each moves encrypted bytes. The first sends all, and the second says how many it has received.
  using Sender = absl::FunctionRef<Status(std::span<char>)>;
  using Receiver = absl::FunctionRef<Result<size_t>(std::span<char>)>;

  // The certificate must be for the host of `authority`, which is HOST:PORT.
  TlsSession(const TlsContext& context, std::string_view authority);

  Status Handshake(Sender send, Receiver receive);
  // Decrypts what has arrived, and receives only if that is nothing. Returns 0 if `receive` does.
  Result<size_t> Read(std::span<char> destination, Receiver receive);
  Status Write(std::span<const iovec> pieces, Sender send);

  // Whether TLS itself has failed, as for a bad certificate, and not the connection below it.
  bool has_failed() const { return has_failed_; }

 private:
  Status Encrypt(std::string_view bytes, Sender send);
  Status Flush(Sender send);
  Result<size_t> Refill(Receiver receive);
  // For a call into OpenSSL that did not succeed. OK if it only waits for one of the buffers.
  Status Check(int result);
  Status Fail(std::string_view cause);
  // The checks that gRPC makes beyond OpenSSL's.
  Status CheckPeer();

  std::string host_;
  bool host_is_number_ = false;
  bool has_failed_ = false;
  std::string gathered_;  // Small pieces that wait to share a record.
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
  std::unique_ptr<bio_st, void (*)(bio_st*)> wire_;  // The network's end of the buffers.
};

}  // namespace kernelserve::client::internal
