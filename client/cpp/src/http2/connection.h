// An HTTP/2 connection that carries gRPC calls one after another, in the caller's thread. The docs
// and ClientOptions call it a link.
//
// The gRPC library receives into buffers of its own, which costs a copy of every byte, and hands
// calls between threads. A link does its own reads and writes, so a tensor's bytes move straight
// between the socket and the caller's memory. nghttp2 does the framing, HPACK and flow control.
#pragma once

#include <absl/container/inlined_vector.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "client/cpp/src/http2/response.h"
#include "client/cpp/src/http2/socket.h"

struct nghttp2_session;

namespace grpc {
class ByteBuffer;
}  // namespace grpc

namespace kernelserve::client::internal {

// One thread uses it at a time. A call that the server ends early fails its next operation, with
// the server's status.
class Http2Connection {
 public:
  // Without `tls`, it is plain.
  Http2Connection(FileDescriptor connected, std::string authority, const TlsContext& tls);
  Http2Connection(const Http2Connection&) = delete;
  Http2Connection& operator=(const Http2Connection&) = delete;

  // Exchanges settings, which shows that the server keeps the new connection.
  Status Handshake(const Timeouts& timeouts);
  bool tls_has_failed() const { return socket_.tls_has_failed(); }
  // Whether it can carry another call.
  bool is_idle() const;
  // Takes in what arrived while the link was idle, and says whether it still is.
  bool Resume();

  // The headers leave with the first message.
  void Start(const CallHeaders& headers, const Timeouts& timeouts);
  // The pieces make up one message.
  Status Send(std::span<const std::string_view> pieces, bool last);
  // The size of the next message, which must then be read. None after the last.
  Result<std::optional<size_t>> NextMessage();
  Status Read(std::span<char> destination);
  // The rest of a call with one reply, for which it polls for `spin` before it sleeps.
  Result<grpc::ByteBuffer> AwaitReply(absl::Duration spin = absl::ZeroDuration());

  // The connection proves that the failed call did not run: the peer refused its stream, by
  // REFUSED_STREAM or GOAWAY, or the link broke before a whole message had left.
  bool never_ran() const { return call_.refused || (poisoned_ && !call_.sent_a_message); }

 private:
  // nghttp2's callbacks, which keep `call_` up to date.
  struct Callbacks;

  struct Call {
    int32_t stream = 0;
    bool stream_is_open = false;
    bool refused = false;

    // What is left of the message that is being sent, with its next piece last.
    absl::InlinedVector<std::string_view, 8> unsent_pieces;
    size_t unsent_bytes = 0;
    bool sending_last = false;
    bool sent_a_message = false;

    ResponseHeaders response;
    size_t frame_bytes_due = 0;    // The next bytes in the socket that are all message bytes.
    std::optional<Status> status;  // Set once the response has ended.
  };

  // Every failure of the connection passes through here, so that the link is not used again.
  Status Poison(Status status);
  // Writes the frames that nghttp2 has ready.
  Status Flush();
  // Writes `outbox_`, and then the next `message_bytes` of the message.
  void Write(size_t message_bytes);
  // Passes received bytes to nghttp2, and sends what they call for. With none, it sends a ping.
  Status Process(std::span<const char> received);
  Status AwaitInput();
  Status TakeWaitingInput();
  // Receives message bytes into their final place, and returns how many.
  Result<size_t> ReceiveInPlace(std::span<char> destination);
  // For a call whose response ended while more was to be sent or read.
  Status EndedEarly() const;

  Socket socket_;
  const std::string authority_;
  const std::string_view scheme_;
  Call call_;
  bool has_settings_ = false;
  bool poisoned_ = false;
  bool receiving_in_place_ = false;
  Status write_error_;
  std::string outbox_;  // Frames that wait to share a system call with a message's bytes.
  std::string inbox_;   // Message bytes that came through `buffer_`, from `inbox_read_` on.
  size_t inbox_read_ = 0;
  std::array<char, 16 << 10> buffer_;
  std::unique_ptr<nghttp2_session, void (*)(nghttp2_session*)> session_;
};

}  // namespace kernelserve::client::internal
