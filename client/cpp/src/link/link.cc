#include "client/cpp/src/link/link.h"

#include <grpcpp/support/byte_buffer.h>

#include <algorithm>
#include <charconv>
#include <vector>

#include "proto/wire_channel.h"
#include "proto/wire_convert.h"

namespace kernelserve::client::internal {
namespace {

enum FrameType : uint8_t {
  kData = 0,
  kHeaders = 1,
  kResetStream = 3,
  kSettings = 4,
  kPing = 6,
  kGoAway = 7,
  kWindowUpdate = 8,
};
enum Flag : uint8_t { kEndStream = 1, kAck = 1, kEndHeaders = 4, kPadded = 8, kHasPriority = 32 };
enum Setting : uint8_t { kInitialWindowSize = 4, kMaxFrameSize = 5 };

constexpr std::string_view kPreface = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
constexpr size_t kFrameHeadBytes = 9;
constexpr size_t kMessageHeadBytes = 5;
constexpr size_t kSettingBytes = 6;
constexpr size_t kMostControlBytes = 16 << 10;
constexpr uint32_t kReceiveWindow = 1U << 30;  // TCP's own window does the pacing.
constexpr uint32_t kReceiveFrameBytes = 4U << 20;
constexpr int64_t kLastStream = int64_t{1} << 30;
// The server may end a call for its deadline just before this clock gets there.
constexpr std::chrono::milliseconds kClockSlack(20);

void AppendNumber(uint64_t number, int bytes, std::string& out) {
  while (bytes-- > 0) out += static_cast<char>(number >> (8 * bytes));
}

uint32_t NumberIn(std::string_view bytes) {
  uint32_t number = 0;
  for (const char byte : bytes) number = (number << 8) | static_cast<uint8_t>(byte);
  return number;
}

void AppendFrameHead(size_t size, FrameType type, int flags, int64_t stream, std::string& out) {
  AppendNumber(size, 3, out);
  AppendNumber(type, 1, out);
  AppendNumber(flags, 1, out);
  AppendNumber(stream, 4, out);
}

void AppendWindowUpdate(int64_t stream, size_t size, std::string& out) {
  AppendFrameHead(4, kWindowUpdate, 0, stream, out);
  AppendNumber(size, 4, out);
}

std::string PingFrame(int flags, std::string_view body) {
  std::string frame;
  AppendFrameHead(body.size(), kPing, flags, 0, frame);
  return frame += body;
}

// gRPC allows eight digits.
std::string TimeoutHeader(Deadline deadline) {
  const int64_t milliseconds = std::max<int64_t>(
      std::chrono::ceil<std::chrono::milliseconds>(deadline - Deadline::clock::now()).count(), 1);
  return milliseconds < 100'000'000 ? std::to_string(milliseconds) + "m"
                                    : std::to_string((milliseconds / 60'000) + 1) + "M";
}

std::string DecodePercents(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    uint8_t byte = 0;
    const bool is_coded =
        text[i] == '%' && i + 2 < text.size() &&
        std::from_chars(&text[i + 1], &text[i + 1] + 2, byte, 16).ptr == &text[i + 1] + 2;
    decoded += is_coded ? static_cast<char>(byte) : text[i];
    if (is_coded) i += 2;
  }
  return decoded;
}

Status Unusual(const char* what) { return Unavailable("it does not speak plain gRPC: ", what); }

}  // namespace

Link::Link(FileDescriptor connected, std::string_view authority)
    : socket_(std::move(connected), PingFrame(0, "kernelsv")), unsent_(kPreface) {
  AppendHeader(":method", "POST", common_headers_);
  AppendHeader(":scheme", "http", common_headers_);
  AppendHeader(":authority", authority, common_headers_);
  AppendFrameHead(2 * kSettingBytes, kSettings, 0, 0, unsent_);
  AppendNumber(kInitialWindowSize, 2, unsent_);
  AppendNumber(kReceiveWindow, 4, unsent_);
  AppendNumber(kMaxFrameSize, 2, unsent_);
  AppendNumber(kReceiveFrameBytes, 4, unsent_);
  AppendWindowUpdate(0, kReceiveWindow - kFirstWindow, unsent_);
}

Status Link::Greet(const Patience& patience) {
  socket_.set_patience(patience);
  return ReadFrame();  // A server's first is its settings.
}

bool Link::Resume() {
  socket_.set_patience({.stall_timeout = Seconds(0)});
  return CatchUp().ok() && is_idle();
}

void Link::Start(const CallHead& head, const Patience& patience) {
  socket_.set_patience(patience);
  stream_ += 2;
  stream_window_ = initial_window_;
  ending_.reset();
  is_sending_ = true;
  is_spent_ = is_spent_ || stream_ > kLastStream;

  std::string block = common_headers_;
  AppendHeader(":path", head.path, block);
  AppendHeader("content-type", "application/grpc", block);
  AppendHeader("te", "trailers", block);
  head.VisitMetadata(
      [&](const char* name, std::string_view value) { AppendHeader(name, value, block); });
  if (head.deadline != Deadline::max()) {
    AppendHeader("grpc-timeout", TimeoutHeader(head.deadline), block);
  }
  AppendFrameHead(block.size(), kHeaders, kEndHeaders, stream_, unsent_);
  unsent_ += block;
}

Status Link::Send(std::span<const std::string_view> pieces, bool last) {
  // A long series of messages must notice a refusal, and answer the pings that widen its window.
  if (unsent_.empty()) KS_RETURN_IF_ERROR(CatchUp());
  int64_t left = 0;
  for (const std::string_view piece : pieces) left += std::ssize(piece);
  std::string head(1, '\0');  // Not compressed.
  AppendNumber(left, 4, head);
  left += kMessageHeadBytes;

  std::string_view piece = head;
  std::vector<iovec> frame;
  while (left > 0) {
    const int64_t size = std::min({left, largest_frame_, window_, stream_window_});
    if (size <= 0 || ending_) {
      KS_RETURN_IF_ERROR(ReadFrameOfCall());
      continue;
    }
    window_ -= size;
    stream_window_ -= size;
    left -= size;
    AppendFrameHead(size, kData, last && left == 0 ? kEndStream : 0, stream_, unsent_);
    frame.assign(1, {});
    for (size_t wanted = size; wanted > 0; wanted -= frame.back().iov_len) {
      for (; piece.empty(); pieces = pieces.subspan(1)) piece = pieces.front();
      frame.push_back({const_cast<char*>(piece.data()), std::min(wanted, piece.size())});
      piece.remove_prefix(frame.back().iov_len);
    }
    KS_RETURN_IF_ERROR(Flush(frame));
    socket_.NoteProgress();
  }
  is_sending_ = !last;
  return {};
}

Result<std::optional<size_t>> Link::NextMessage() {
  while (unread_ == 0 && !ending_) KS_RETURN_IF_ERROR(ReadFrame());
  if (unread_ == 0) {
    KS_RETURN_IF_ERROR(*ending_);
    return std::optional<size_t>();
  }
  std::array<char, kMessageHeadBytes> head{};
  KS_RETURN_IF_ERROR(Read(head));
  if (head[0] != 0) return Spoil(Unusual("a message is compressed"));
  return std::optional<size_t>(NumberIn({&head[1], 4}));
}

Status Link::Read(std::span<char> destination) {
  while (!destination.empty()) {
    while (unread_ == 0) KS_RETURN_IF_ERROR(ReadFrameOfCall());
    const size_t size = std::min(destination.size(), unread_);
    KS_RETURN_IF_ERROR(Spoil(socket_.Read(destination.first(size))));
    socket_.NoteProgress();
    unread_ -= size;
    destination = destination.subspan(size);
  }
  return {};
}

Result<grpc::ByteBuffer> Link::AwaitReply(Seconds spin) {
  const Deadline end = std::min(DeadlineAfter(spin), socket_.patience().deadline);
  while (Deadline::clock::now() < end && !socket_.HasInput()) {
  }
  KS_ASSIGN_OR_RETURN(const std::optional<size_t> size, NextMessage());
  if (!size) return Internal("the server sent no reply");
  const grpc::Slice reply(*size);
  KS_RETURN_IF_ERROR(Read({reinterpret_cast<char*>(const_cast<uint8_t*>(reply.begin())), *size}));
  KS_ASSIGN_OR_RETURN(const std::optional<size_t> another, NextMessage());
  if (another) return Spoil(Unusual("a call has two replies"));
  return grpc::ByteBuffer(&reply, 1);
}

Status Link::Spoil(Status status) {
  is_spent_ = is_spent_ || !status.ok();
  return status;
}

Status Link::Flush(std::span<iovec> pieces) {
  pieces.front() = {unsent_.data(), unsent_.size()};
  Status status = Spoil(socket_.Write(pieces));
  unsent_.clear();
  return status;
}

Status Link::Flush() {
  iovec piece = {};
  return Flush({&piece, 1});
}

Status Link::CatchUp() {
  while (socket_.HasInput()) KS_RETURN_IF_ERROR(ReadFrame());
  return {};
}

Status Link::ReadFrameOfCall() {
  if (!ending_) return ReadFrame();
  return ending_->ok() ? Internal("the server ended the call too soon") : *ending_;
}

Status Link::ReadFrame() {
  if (unread_ > 0) return Spoil(Unusual("it answers a call that is still sending"));
  // The server may be waiting for these bytes.
  if (!unsent_.empty()) KS_RETURN_IF_ERROR(Flush());
  std::array<char, kFrameHeadBytes> head{};
  KS_RETURN_IF_ERROR(Spoil(socket_.Read(head)));
  const size_t size = NumberIn({head.data(), 3});
  Frame frame = {static_cast<uint8_t>(head[3]), static_cast<uint8_t>(head[4]),
                 NumberIn({&head[5], 4})};
  if (frame.type == kData) {
    if (ending_ || frame.stream != stream_ || (frame.flags & (kPadded | kEndStream)) != 0) {
      return Spoil(Unusual("a frame is out of place"));
    }
    unread_ = size;
    received_ += size;
    if (received_ < kReceiveWindow / 2) return {};
    AppendWindowUpdate(0, received_, unsent_);
    AppendWindowUpdate(stream_, std::exchange(received_, 0), unsent_);
    return Flush();
  }
  if (size > kMostControlBytes || frame.stream > std::max<int64_t>(stream_, 0)) {
    return Spoil(Unusual("a frame is malformed"));
  }
  std::string body(size, '\0');
  KS_RETURN_IF_ERROR(Spoil(socket_.Read(body)));
  frame.body = body;
  return Spoil(ActOn(frame));
}

Status Link::ActOn(const Frame& frame) {
  const bool is_ack = (frame.flags & kAck) != 0;
  const uint32_t word = NumberIn(frame.body.substr(0, 4));
  switch (frame.type) {
    case kHeaders:
      return TakeHeaders(frame);
    case kWindowUpdate:
      if (frame.stream == 0) window_ += word;
      if (frame.stream == stream_) stream_window_ += word;
      return {};
    case kPing:
      if (is_ack) return {};
      unsent_ += PingFrame(kAck, frame.body);
      return Flush();
    case kSettings:
      if (is_ack) return {};
      TakeSettings(frame.body);
      AppendFrameHead(0, kSettings, kAck, 0, unsent_);
      return Flush();
    case kGoAway:
      is_spent_ = true;
      return !ending_ && word < stream_ ? Dropped() : Status();
    case kResetStream:
      if (ending_ || frame.stream != stream_) return {};
      return Dropped(socket_.patience().deadline - kClockSlack);
    default:
      return {};
  }
}

Status Link::TakeHeaders(const Frame& frame) {
  std::optional<int> code;
  std::string message;
  int32_t retry_ms = 0;
  const auto note = [&](std::string_view name, std::string_view value) {
    if (name == "grpc-message") message = DecodePercents(value);
    if (name == wire::kRetryAfterKey) std::from_chars(value.begin(), value.end(), retry_ms);
    if (int number = 0; name == "grpc-status" &&
                        std::from_chars(value.begin(), value.end(), number).ec == std::errc()) {
      code = number;
    }
  };
  if ((frame.flags & (kEndHeaders | kPadded | kHasPriority)) != kEndHeaders ||
      !decoder_.Decode(frame.body, note)) {
    return Unusual("its headers are malformed");
  }
  if (ending_ || frame.stream != stream_ || (frame.flags & kEndStream) == 0) return {};
  if (!code) return Unusual("a call's status cannot be read");
  ending_ = Status(wire::CodeFromNumber(*code), message).WithRetryAfterMs(std::max(retry_ms, 0));
  // We did not cancel: gRPC says so of a call that comes as the server stops listening.
  if (ending_->code() == StatusCode::kCancelled) {
    ending_ = Dropped(socket_.patience().deadline - kClockSlack);
  }
  return {};
}

void Link::TakeSettings(std::string_view settings) {
  for (; settings.size() >= kSettingBytes; settings.remove_prefix(kSettingBytes)) {
    const uint32_t name = NumberIn(settings.substr(0, 2));
    const int64_t value = NumberIn(settings.substr(2, 4));
    if (name == kMaxFrameSize) largest_frame_ = std::clamp<int64_t>(value, 16'384, (1 << 24) - 1);
    if (name == kInitialWindowSize) stream_window_ += value - std::exchange(initial_window_, value);
  }
}

}  // namespace kernelserve::client::internal
