// The client's own HTTP/2 connection, against a peer whose every byte the test chooses.
#include <grpcpp/support/byte_buffer.h>
#include <nghttp2/nghttp2.h>
#include <sys/socket.h>

#include <random>
#include <thread>

#include "client/cpp/src/http2/connection.h"
#include "proto/wire_channel.h"
#include "tests/client/support.h"

namespace kernelserve::test {
namespace {

using client::Seconds;
using client::internal::DeadlineAfter;
using client::internal::Http2Connection;
using std::string_literals::operator""s;

std::string Number(uint32_t number, int bytes = 4) {
  std::string text;
  while (bytes-- > 0) text += static_cast<char>(number >> (8 * bytes));
  return text;
}

std::string Frame(int type, int flags, int stream, const std::string& body = "") {
  return Number(body.size(), 3) + Number(type, 1) + Number(flags, 1) + Number(stream) + body;
}

std::string Data(const std::string& bytes, int stream = 1) { return Frame(0, 0, stream, bytes); }
std::string Reset(uint32_t code) { return Frame(3, 0, 1, Number(code)); }
std::string Message(const std::string& text) { return '\0' + Number(text.size()) + text; }
std::string GoAway(int last_stream) { return Frame(7, 0, 0, Number(last_stream) + Number(0)); }

using Fields = std::vector<std::pair<std::string, std::string>>;

// Huffman-coded, and indexed in HPACK's static table, as a proxy sends them.
std::string Headers(Fields fields, bool ends_stream, int stream = 1) {
  std::vector<nghttp2_nv> coded;
  for (auto& [name, value] : fields) {
    coded.push_back({reinterpret_cast<uint8_t*>(name.data()),
                     reinterpret_cast<uint8_t*>(value.data()), name.size(), value.size(),
                     NGHTTP2_NV_FLAG_NO_INDEX});
  }
  nghttp2_hd_deflater* deflater = nullptr;
  EXPECT_EQ(nghttp2_hd_deflate_new(&deflater, 4096), 0);
  std::string block(4096, '\0');
  block.resize(nghttp2_hd_deflate_hd(deflater, reinterpret_cast<uint8_t*>(block.data()),
                                     block.size(), coded.data(), coded.size()));
  nghttp2_hd_deflate_del(deflater);
  return Frame(1, ends_stream ? 5 : 4, stream, block);
}

std::string Begin(int stream = 1) {
  return Headers({{":status", "200"}, {"content-type", "application/grpc"}}, false, stream);
}

std::string End(const std::string& code = "0", const std::string& message = "", int stream = 1) {
  return Headers({{"grpc-status", code},
                  {"grpc-message", message},
                  {wire::kRetryAfterKey, "25"},
                  {wire::kReasonKey, "NOT_RUN"}},
                 true, stream);
}

std::string Answer(const std::string& text, int stream = 1) {
  return Begin(stream) + Data(Message(text), stream) + End("0", "", stream);
}

// What the peer will say is written beforehand, so one thread plays both ends.
class Conversation {
 public:
  explicit Conversation(const std::string& script) {
    std::array<int, 2> ends{};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
    link_.emplace(FileDescriptor(ends[0]), "peer", nullptr);
    peer_ = FileDescriptor(ends[1]);
    Say(Frame(4, 0, 0) + Frame(4, 1, 0));  // Its settings, and its acknowledgement of the link's.
    EXPECT_TRUE(IsOk(link_->Handshake({})));
    Say(script);
  }

  Http2Connection& link() { return *link_; }
  void Say(const std::string& bytes) const {
    EXPECT_EQ(write(peer_.get(), bytes.data(), bytes.size()), bytes.size());
  }
  void HangUp() const { shutdown(peer_.get(), SHUT_WR); }

  std::string Heard() const {
    std::string bytes(1 << 18, '\0');
    bytes.resize(std::max<ssize_t>(read(peer_.get(), bytes.data(), bytes.size()), 0));
    return bytes;
  }

  Result<std::string> Call(std::string_view request = "ask", Seconds timeout = Seconds(60)) {
    link_->Start({.path = "/path"}, {DeadlineAfter(timeout)});
    KS_RETURN_IF_ERROR(link_->Send({&request, 1}, /*last=*/true));
    KS_ASSIGN_OR_RETURN(const grpc::ByteBuffer reply, link_->AwaitReply());
    grpc::Slice slice;
    EXPECT_TRUE(reply.DumpToSingleSlice(&slice).ok());
    return std::string(slice.begin(), slice.end());
  }

 private:
  std::optional<Http2Connection> link_;
  FileDescriptor peer_;
};

TEST(Http2, JoinsAReplyFromFramesAndAnswersPingsBetweenThem) {
  const std::string reply = Message("answer");
  Conversation talk(Begin() + Data(reply.substr(0, 2)) + Frame(6, 0, 0, "12345678") + Data("") +
                    Data(reply.substr(2)) + End());
  EXPECT_EQ(Must(talk.Call()), "answer");
  EXPECT_THAT(talk.Heard(),
              testing::EndsWith(Frame(0, 1, 1, Message("ask")) + Frame(6, 1, 0, "12345678")));
  ASSERT_TRUE(talk.link().Resume());
  talk.Say(Answer("", 3));
  EXPECT_EQ(Must(talk.Call()), "");
}

TEST(Http2, ReceivesLargeFramesWithAndWithoutPadding) {
  std::string text;
  for (int i = 0; text.size() < 150'000; ++i) text += StrCat(i, ' ');
  const std::string reply = Message(text);
  const std::string padded = "\x07" + reply.substr(70'000, 40'000) + std::string(7, '\0');
  Conversation talk(Begin() + Data(reply.substr(0, 70'000)) + Frame(0, 8, 1, padded) +
                    Data(reply.substr(110'000)) + End());
  EXPECT_TRUE(Must(talk.Call()) == text);
}

TEST(Http2, GivesTheServersStatusAndStaysUsable) {
  Conversation talk(Begin() + End("8", "50%25 full, %zz %4"));
  const Status status = talk.Call().status();
  EXPECT_EQ(status.code(), StatusCode::kResourceExhausted);
  EXPECT_EQ(status.message(), "50% full, %zz %4");
  EXPECT_EQ(status.retry_after_ms(), 25);
  EXPECT_EQ(status.reason(), ErrorReason::kNotRun);
  EXPECT_TRUE(talk.link().Resume());
}

TEST(Http2, SendsNoMoreThanTheWindowsAllow) {
  const std::string request = std::string(65'530, 'a') + "bbbcc";
  Conversation talk(Frame(8, 0, 0, Number(100)) + Frame(8, 0, 1, Number(3)));
  EXPECT_TRUE(Fails(talk.Call(request, Seconds(0.5)), StatusCode::kDeadlineExceeded));
  EXPECT_THAT(talk.Heard(), testing::EndsWith(Data(std::string(16'383, 'a')) + Data("bbb")));
  EXPECT_TRUE(talk.link().never_ran()) << "the request is incomplete";
  EXPECT_FALSE(talk.link().is_idle());

  Conversation refusal(Begin() + End("3", "too long"));
  EXPECT_TRUE(IsInvalid(refusal.Call(request), {"too long"}));
  EXPECT_FALSE(refusal.link().is_idle()) << "its stream is still open";
}

TEST(Http2, IsNotUsedAgainOnceTheServerLeaves) {
  const std::string answer = Answer("last");
  for (const std::string& script : {GoAway(1) + answer, answer + GoAway(1), answer}) {
    Conversation talk(script);
    EXPECT_EQ(Must(talk.Call()), "last");
    if (script == answer) talk.HangUp();
    EXPECT_FALSE(talk.link().Resume());
  }
}

TEST(Http2, KnowsWhichFailedCallsNeverRan) {
  const std::vector<std::tuple<std::string, StatusCode, bool>> cases = {
      {GoAway(0), StatusCode::kUnavailable, true},
      {Reset(NGHTTP2_REFUSED_STREAM), StatusCode::kUnavailable, true},
      {GoAway(1), StatusCode::kUnavailable, false},
      {Reset(NGHTTP2_CANCEL), StatusCode::kUnavailable, false},
      {Reset(NGHTTP2_ENHANCE_YOUR_CALM), StatusCode::kResourceExhausted, false},
      {Frame(1, 5, 1, "\xff"), StatusCode::kUnavailable, false},
      {Begin() + Data("\1\0\0\0\0"s), StatusCode::kUnavailable, false},
      {Begin() + Data(Message("a") + Message("b")), StatusCode::kUnavailable, false},
      {Begin() + Data(Message("cut")), StatusCode::kUnavailable, false},
      {"HTTP/1.1 400 Bad Request\r\n\r\n", StatusCode::kUnavailable, false}};
  for (const auto& [script, code, never_ran] : cases) {
    Conversation talk(script);
    talk.HangUp();
    EXPECT_TRUE(Fails(talk.Call(), code)) << Quote(script);
    EXPECT_EQ(talk.link().never_ran(), never_ran) << Quote(script);
    EXPECT_FALSE(talk.link().Resume());
  }
}

TEST(Http2, MapsAProxysPageByItsHttpStatus) {
  using enum StatusCode;
  const std::map<std::string, StatusCode> codes = {
      {"200", kUnknown},          {"400", kInternal},      {"401", kUnauthenticated},
      {"403", kPermissionDenied}, {"404", kUnimplemented}, {"413", kUnknown},
      {"429", kUnavailable},      {"502", kUnavailable},   {"503", kUnavailable},
      {"504", kUnavailable}};
  for (const auto& [http_status, code] : codes) {
    Conversation talk(Headers({{":status", http_status}, {"content-type", "text/html"}}, false) +
                      Frame(0, 1, 1, "<html>"));
    EXPECT_TRUE(Fails(talk.Call(), code, {http_status}));
    EXPECT_FALSE(talk.link().never_ran());
  }
}

TEST(Http2, ADeadlineEndsAWaitInsideAFrame) {
  Conversation talk(Begin() + Data(Message("slow")).substr(0, 12));
  EXPECT_TRUE(Fails(talk.Call("ask", Seconds(0.01)), StatusCode::kDeadlineExceeded));
  EXPECT_FALSE(talk.link().is_idle());
}

TEST(Http2, PingsAreNoProgress) {
  Conversation talk("");
  talk.link().Start({.path = "/path"}, {DeadlineAfter(Seconds(60)), absl::Milliseconds(50)});
  ASSERT_TRUE(IsOk(talk.link().Send({}, /*last=*/true)));
  const std::jthread pinger([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(Seconds(0.005))) {
      talk.Say(Frame(6, 1, 0, "12345678"));
    }
  });
  EXPECT_TRUE(Fails(talk.link().NextMessage(), StatusCode::kDeadlineExceeded, {"no progress"}));
}

TEST(Http2, DamagedBytesEndTheCallAndNeverGiveALongerReply) {
  const std::string good = Frame(4, 0, 0, Number(4, 2) + Number(1 << 20)) + Answer("answer");
  const size_t message_size_at = good.find(Message("answer")) + 1;  // It is trusted.
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 500; ++round) {
    std::string script = good;
    const size_t at = random() % script.size();
    if (at != message_size_at) script[at] = static_cast<char>(random());
    Conversation talk(script);
    talk.HangUp();
    const Result<std::string> reply = talk.Call();
    EXPECT_TRUE(!reply.ok() || reply->size() == 6) << Quote(script);
  }
}

}  // namespace
}  // namespace kernelserve::test
