#include "client/cpp/src/http2/connection.h"

#include <absl/strings/str_cat.h>
#include <arpa/inet.h>
#include <grpcpp/support/byte_buffer.h>
#include <nghttp2/nghttp2.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <utility>

namespace kernelserve::client::internal {
namespace {

constexpr int32_t kReceiveWindow = 1 << 30;  // TCP's own window does the pacing.
constexpr uint32_t kReceiveFrameBytes = 4U << 20;
constexpr size_t kFrameHeaderBytes = 9;

// Before each gRPC message: whether it is compressed, and its size in four big-endian bytes.
using MessagePrefix = std::array<char, 5>;

// The header allows eight digits.
std::string GrpcTimeout(absl::Time deadline) {
  const int64_t milliseconds = std::max<int64_t>(
      absl::ToInt64Milliseconds(absl::Ceil(deadline - absl::Now(), absl::Milliseconds(1))), 1);
  return milliseconds < 100'000'000 ? absl::StrCat(milliseconds, "m")
                                    : absl::StrCat((milliseconds / 60'000) + 1, "M");
}

std::string_view AsText(const uint8_t* bytes, size_t size) {
  return {reinterpret_cast<const char*>(bytes), size};
}

nghttp2_nv Header(std::string_view name, std::string_view value, uint8_t flags = 0) {
  // nghttp2 copies both, but does not declare them constant.
  const auto bytes = [](std::string_view text) {
    return reinterpret_cast<uint8_t*>(const_cast<char*>(text.data()));
  };
  return {bytes(name), bytes(value), name.size(), value.size(), flags};
}

Status ProtocolError(std::string_view what) {
  return Unavailable("it does not speak gRPC: ", what);
}

}  // namespace

struct Http2Connection::Callbacks {
  static Http2Connection& Of(void* link) { return *static_cast<Http2Connection*>(link); }

  static int OnBeginFrame(nghttp2_session*, const nghttp2_frame_hd* header, void* link) {
    Call& call = Of(link).call_;
    const bool is_all_message = header->type == NGHTTP2_DATA && header->stream_id == call.stream &&
                                (header->flags & NGHTTP2_FLAG_PADDED) == 0;
    call.frame_bytes_due = is_all_message ? header->length : 0;
    return 0;
  }

  static int OnData(nghttp2_session*, uint8_t, int32_t stream, const uint8_t* bytes, size_t size,
                    void* self) {
    Http2Connection& link = Of(self);
    if (stream != link.call_.stream || link.call_.status) return 0;
    link.call_.frame_bytes_due -= std::min(size, link.call_.frame_bytes_due);
    if (!link.receiving_in_place_) link.inbox_ += AsText(bytes, size);
    link.socket_.NoteProgress();
    return 0;
  }

  static int OnHeader(nghttp2_session*, const nghttp2_frame* frame, const uint8_t* name,
                      size_t name_size, const uint8_t* value, size_t value_size, uint8_t,
                      void* link) {
    Call& call = Of(link).call_;
    if (frame->hd.stream_id != call.stream) return 0;
    call.response.Add(AsText(name, name_size), AsText(value, value_size));
    return 0;
  }

  static int OnFrameEnd(nghttp2_session*, const nghttp2_frame* frame, void* self) {
    Http2Connection& link = Of(self);
    Call& call = link.call_;
    const nghttp2_frame_hd& header = frame->hd;
    if (header.type == NGHTTP2_SETTINGS) link.has_settings_ = true;
    const bool is_response = header.stream_id == call.stream &&
                             (header.type == NGHTTP2_HEADERS || header.type == NGHTTP2_DATA);
    if (!is_response || call.status) return 0;
    if ((header.flags & NGHTTP2_FLAG_END_STREAM) != 0 || !call.response.is_grpc()) {
      call.status = call.response.ToStatus(link.socket_.timeouts().deadline);
    }
    return 0;
  }

  // nghttp2 also reports REFUSED_STREAM for a stream above a GOAWAY's last one.
  static int OnStreamClose(nghttp2_session*, int32_t stream, uint32_t error_code, void* self) {
    Http2Connection& link = Of(self);
    Call& call = link.call_;
    if (stream != call.stream) return 0;
    call.stream_is_open = false;
    if (call.status) return 0;
    call.refused = error_code == NGHTTP2_REFUSED_STREAM;
    call.status = StatusOfReset(error_code, link.socket_.timeouts().deadline);
    return 0;
  }

  // Without this, frames would have 16 KiB. nghttp2 cuts the size down to what the peer allows.
  static ssize_t LargestFrame(nghttp2_session*, uint8_t, int32_t, int32_t, int32_t, uint32_t,
                              void* link) {
    return static_cast<ssize_t>(std::max<size_t>(Of(link).call_.unsent_bytes, 1));
  }

  // Gives only the size of the next DATA frame. SendFrame then writes it from the caller's memory.
  static ssize_t PlanFrame(nghttp2_session*, int32_t, uint8_t*, size_t room, uint32_t* flags,
                           nghttp2_data_source*, void* link) {
    const Call& call = Of(link).call_;
    if (call.unsent_bytes == 0) return NGHTTP2_ERR_DEFERRED;
    *flags |= NGHTTP2_DATA_FLAG_NO_COPY;
    if (call.sending_last && room >= call.unsent_bytes) *flags |= NGHTTP2_DATA_FLAG_EOF;
    return static_cast<ssize_t>(std::min(room, call.unsent_bytes));
  }

  static int SendFrame(nghttp2_session*, nghttp2_frame*, const uint8_t* header, size_t size,
                       nghttp2_data_source*, void* self) {
    Http2Connection& link = Of(self);
    link.outbox_ += AsText(header, kFrameHeaderBytes);
    link.Write(size);
    // Any other error would end the session, which must still read the peer's last words.
    return link.write_error_.ok() ? 0 : NGHTTP2_ERR_WOULDBLOCK;
  }

  static nghttp2_session* NewSession(Http2Connection& link) {
    nghttp2_session_callbacks* callbacks = nullptr;
    if (nghttp2_session_callbacks_new(&callbacks) != 0) throw std::bad_alloc();
    nghttp2_session_callbacks_set_on_begin_frame_callback(callbacks, OnBeginFrame);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, OnData);
    nghttp2_session_callbacks_set_on_header_callback(callbacks, OnHeader);
    nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, OnFrameEnd);
    nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, OnStreamClose);
    nghttp2_session_callbacks_set_data_source_read_length_callback(callbacks, LargestFrame);
    nghttp2_session_callbacks_set_send_data_callback(callbacks, SendFrame);
    nghttp2_session* session = nullptr;
    const int error = nghttp2_session_client_new(&session, callbacks, &link);
    nghttp2_session_callbacks_del(callbacks);
    if (error != 0) throw std::bad_alloc();
    return session;
  }
};

Http2Connection::Http2Connection(FileDescriptor connected, std::string authority,
                                 const TlsContext& tls)
    : socket_(std::move(connected), tls ? std::make_unique<TlsSession>(tls, authority) : nullptr),
      authority_(std::move(authority)),
      scheme_(tls ? "https" : "http"),
      session_(Callbacks::NewSession(*this), nghttp2_session_del) {}

Status Http2Connection::Handshake(const Timeouts& timeouts) {
  socket_.set_timeouts(timeouts);
  KS_RETURN_IF_ERROR(socket_.Handshake());
  constexpr auto kSettings = std::to_array<nghttp2_settings_entry>(
      {{NGHTTP2_SETTINGS_ENABLE_PUSH, 0},
       {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, kReceiveWindow},
       {NGHTTP2_SETTINGS_MAX_FRAME_SIZE, kReceiveFrameBytes}});
  nghttp2_submit_settings(session_.get(), NGHTTP2_FLAG_NONE, kSettings.data(), kSettings.size());
  nghttp2_session_set_local_window_size(session_.get(), NGHTTP2_FLAG_NONE, 0, kReceiveWindow);
  KS_RETURN_IF_ERROR(Flush());
  while (!has_settings_) KS_RETURN_IF_ERROR(AwaitInput());
  return {};
}

bool Http2Connection::is_idle() const {
  return !poisoned_ && write_error_.ok() && !call_.stream_is_open &&
         nghttp2_session_check_request_allowed(session_.get()) != 0;
}

bool Http2Connection::Resume() {
  socket_.set_timeouts({.stall = absl::ZeroDuration()});
  return TakeWaitingInput().ok() && is_idle();
}

void Http2Connection::Start(const CallHeaders& headers, const Timeouts& timeouts) {
  socket_.set_timeouts(timeouts);
  call_ = {};
  inbox_.clear();
  inbox_read_ = 0;

  absl::InlinedVector<nghttp2_nv, 10> fields = {
      Header(":method", "POST"),        Header(":scheme", scheme_),
      Header(":authority", authority_), Header(":path", headers.path),
      Header("te", "trailers"),         Header("content-type", "application/grpc")};
  const bool has_deadline = headers.deadline != kNoDeadline;
  const std::string timeout = has_deadline ? GrpcTimeout(headers.deadline) : "";
  // It differs in each call, so it would only push the other headers out of HPACK's table.
  if (has_deadline) fields.push_back(Header("grpc-timeout", timeout, NGHTTP2_NV_FLAG_NO_INDEX));
  for (const auto& [name, value] : headers.Metadata()) {
    if (!value.empty()) fields.push_back(Header(name, value));
  }

  const nghttp2_data_provider body = {.read_callback = Callbacks::PlanFrame};
  call_.stream =
      nghttp2_submit_request(session_.get(), nullptr, fields.data(), fields.size(), &body, nullptr);
  call_.stream_is_open = call_.stream > 0;
  if (!call_.stream_is_open) call_.status = Poison(Unavailable(nghttp2_strerror(call_.stream)));
}

Status Http2Connection::Send(std::span<const std::string_view> pieces, bool last) {
  // A long series of messages must notice a refusal, and answer the pings that widen its window.
  if (call_.sent_a_message) KS_RETURN_IF_ERROR(TakeWaitingInput());
  if (call_.status) return EndedEarly();

  size_t size = 0;
  for (const std::string_view piece : pieces) size += piece.size();
  MessagePrefix prefix{};
  const uint32_t big_endian_size = htonl(size);
  std::memcpy(&prefix[1], &big_endian_size, sizeof(big_endian_size));
  call_.unsent_pieces.assign(pieces.rbegin(), pieces.rend());
  call_.unsent_pieces.emplace_back(prefix.data(), prefix.size());
  call_.unsent_bytes = prefix.size() + size;
  call_.sending_last = last;

  // Each window update that arrives lets more of the message leave.
  nghttp2_session_resume_data(session_.get(), call_.stream);
  Status status = Flush();
  while (status.ok() && call_.unsent_bytes > 0 && !call_.status) status = AwaitInput();
  // The pieces are the caller's again, so nothing more may be sent from them.
  const bool is_whole = std::exchange(call_.unsent_bytes, 0) == 0;
  return is_whole || !status.ok() ? status : EndedEarly();
}

Result<std::optional<size_t>> Http2Connection::NextMessage() {
  while (inbox_.empty() && !call_.status) KS_RETURN_IF_ERROR(AwaitInput());
  if (inbox_.empty()) {
    KS_RETURN_IF_ERROR(*call_.status);
    return std::optional<size_t>();
  }
  MessagePrefix prefix{};
  KS_RETURN_IF_ERROR(Read(prefix));
  if (prefix[0] != 0) return Poison(ProtocolError("a message is compressed"));
  uint32_t big_endian_size = 0;
  std::memcpy(&big_endian_size, &prefix[1], sizeof(big_endian_size));
  return std::optional<size_t>(ntohl(big_endian_size));
}

Status Http2Connection::Read(std::span<char> destination) {
  while (!destination.empty()) {
    size_t size = 0;
    if (!inbox_.empty()) {
      size = inbox_.copy(destination.data(), destination.size(), inbox_read_);
      inbox_read_ += size;
      if (inbox_read_ == inbox_.size()) inbox_.erase(0, std::exchange(inbox_read_, 0));
    } else if (call_.status) {
      return EndedEarly();
    } else if (const size_t due = std::min(destination.size(), call_.frame_bytes_due);
               due >= buffer_.size()) {
      KS_ASSIGN_OR_RETURN(size, ReceiveInPlace(destination.first(due)));
    } else {
      KS_RETURN_IF_ERROR(AwaitInput());
    }
    destination = destination.subspan(size);
  }
  return {};
}

Result<grpc::ByteBuffer> Http2Connection::AwaitReply(absl::Duration spin) {
  if (spin > absl::ZeroDuration()) {
    const absl::Time end = std::min(absl::Now() + spin, socket_.timeouts().deadline);
    while (inbox_.empty() && !call_.status && absl::Now() < end) {
      KS_RETURN_IF_ERROR(TakeWaitingInput());
    }
  }
  KS_ASSIGN_OR_RETURN(const std::optional<size_t> size, NextMessage());
  if (!size) return Internal("the server sent no reply");
  const grpc::Slice reply(*size);
  KS_RETURN_IF_ERROR(Read({reinterpret_cast<char*>(const_cast<uint8_t*>(reply.begin())), *size}));
  KS_ASSIGN_OR_RETURN(const std::optional<size_t> another, NextMessage());
  if (another) return Poison(ProtocolError("a call has two replies"));
  return grpc::ByteBuffer(&reply, 1);
}

Status Http2Connection::Poison(Status status) {
  poisoned_ = true;
  return status;
}

Status Http2Connection::Flush() {
  while (write_error_.ok()) {
    const uint8_t* frames = nullptr;
    const ssize_t size = nghttp2_session_mem_send(session_.get(), &frames);
    if (size < 0) return Poison(ProtocolError(nghttp2_strerror(static_cast<int>(size))));
    if (size == 0) break;
    outbox_ += AsText(frames, size);
  }
  if (write_error_.ok() && !outbox_.empty()) Write(0);
  // A peer that has hung up may first have sent a GOAWAY or a whole response, so reading goes on.
  if (write_error_.ok() || write_error_.code() == StatusCode::kUnavailable) return {};
  return Poison(write_error_);
}

void Http2Connection::Write(size_t message_bytes) {
  absl::InlinedVector<iovec, 8> pieces = {{outbox_.data(), outbox_.size()}};
  for (size_t wanted = message_bytes; wanted > 0; wanted -= pieces.back().iov_len) {
    std::string_view& piece = call_.unsent_pieces.back();
    pieces.push_back({const_cast<char*>(piece.data()), std::min(wanted, piece.size())});
    piece.remove_prefix(pieces.back().iov_len);
    if (piece.empty()) call_.unsent_pieces.pop_back();
  }
  write_error_ = socket_.Send(pieces);
  outbox_.clear();
  if (!write_error_.ok() || message_bytes == 0) return;
  socket_.NoteProgress();
  call_.unsent_bytes -= message_bytes;
  if (call_.unsent_bytes == 0) call_.sent_a_message = true;
}

Status Http2Connection::Process(std::span<const char> received) {
  if (received.empty()) {
    nghttp2_submit_ping(session_.get(), NGHTTP2_FLAG_NONE, nullptr);
    return Flush();
  }
  const ssize_t result = nghttp2_session_mem_recv(
      session_.get(), reinterpret_cast<const uint8_t*>(received.data()), received.size());
  if (result < 0) return Poison(ProtocolError(nghttp2_strerror(static_cast<int>(result))));
  KS_RETURN_IF_ERROR(Flush());
  if (call_.status || nghttp2_session_want_read(session_.get()) != 0) return {};
  return Poison(ProtocolError("it broke or ended the HTTP/2 connection"));
}

Status Http2Connection::AwaitInput() {
  const Result<size_t> size = socket_.Receive(buffer_, /*fill=*/false);
  return size.ok() ? Process(std::span(buffer_).first(*size)) : Poison(size.status());
}

Status Http2Connection::TakeWaitingInput() {
  const bool was_running = !call_.status;
  // It stops at the response's first bytes, so that the rest can be received in place.
  while (!was_running || (!call_.status && inbox_.empty())) {
    const Result<size_t> size = socket_.ReceiveWithoutWaiting(buffer_);
    if (!size.ok()) return Poison(size.status());
    if (*size == 0) break;
    KS_RETURN_IF_ERROR(Process(std::span(buffer_).first(*size)));
  }
  return {};
}

// nghttp2 only counts a DATA frame's bytes, so it can be shown them where they already lie.
Result<size_t> Http2Connection::ReceiveInPlace(std::span<char> destination) {
  Result<size_t> size = socket_.Receive(destination, /*fill=*/true);
  if (!size.ok()) return Poison(size.status());
  receiving_in_place_ = true;
  const Status status = Process(destination.first(*size));
  receiving_in_place_ = false;
  KS_RETURN_IF_ERROR(status);
  return size;
}

Status Http2Connection::EndedEarly() const {
  return call_.status->ok() ? Internal("the server ended the call too soon") : *call_.status;
}

}  // namespace kernelserve::client::internal
