// gRPC calls, one after another, on a plain socket and in the caller's own thread.
//
// gRPC's client and HTTP/2 libraries receive into buffers of their own, which costs a copy of every
// byte and as much memory as the sender likes. A link receives straight into the tensor. It is only
// as much of HTTP/2 as gRPC's own servers use.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "client/cpp/src/link/hpack.h"
#include "client/cpp/src/link/socket.h"

namespace kernelserve::client::internal {

// A call that the server ends early fails its next operation, with the server's status.
class Link {
 public:
  Link(FileDescriptor connected, std::string_view authority);

  // Its last call ended cleanly, so it can carry another.
  bool is_idle() const { return ending_ && !is_sending_ && !is_spent_; }
  // The call that was started got a status that could be read. A proxy may code it in another way.
  bool got_status() const { return ending_.has_value(); }
  // Waits for a sign that the server keeps the new connection.
  Status Greet(const Patience& patience);
  // Catches up with an idle link. False if the server has closed it.
  bool Resume();

  // Sends nothing yet.
  void Start(const CallHead& head, const Patience& patience);
  // The pieces make up one message.
  Status Send(std::span<const std::string_view> pieces, bool last);
  // The size of the next message, which must then be read. None after the last.
  Result<std::optional<size_t>> NextMessage();
  Status Read(std::span<char> destination);

  // The rest of a call with one reply, for which it polls for `spin` before it sleeps.
  Result<grpc::ByteBuffer> AwaitReply(Seconds spin = Seconds(0));

 private:
  struct Frame {
    uint8_t type = 0;
    uint8_t flags = 0;
    uint32_t stream = 0;
    std::string_view body = {};
  };

  // Any failure of the connection passes through here.
  Status Spoil(Status status);
  // Whatever is unsent, and then `pieces`, whose first is left free for that.
  Status Flush(std::span<iovec> pieces);
  Status Flush();
  // Acts on a control frame, and leaves a DATA frame's body in the socket.
  Status ReadFrame();
  Status ReadFrameOfCall();
  Status CatchUp();
  Status ActOn(const Frame& frame);
  Status TakeHeaders(const Frame& frame);
  void TakeSettings(std::string_view settings);

  static constexpr int64_t kFirstWindow = 65'535;

  Socket socket_;
  HeaderDecoder decoder_;
  std::string common_headers_;
  std::string unsent_;
  int64_t stream_ = -1;
  // What may be sent: on the connection, on this stream, and on a new one.
  int64_t window_ = kFirstWindow;
  int64_t stream_window_ = kFirstWindow;
  int64_t initial_window_ = kFirstWindow;
  int64_t largest_frame_ = 16'384;
  size_t unread_ = 0;                        // Of the present DATA frame.
  size_t received_ = 0;                      // Since the last window update.
  std::optional<Status> ending_ = Status();  // None during a call.
  bool is_sending_ = false;
  bool is_spent_ = false;
};

}  // namespace kernelserve::client::internal
