// The client's own HTTP/2, against a peer whose every byte the test chooses.
#include "client/cpp/src/link/link.h"

#include <grpcpp/support/byte_buffer.h>
#include <sys/socket.h>

#include <random>
#include <thread>

#include "proto/wire_channel.h"
#include "tests/client/support.h"

namespace kernelserve::test {
namespace {

using client::Seconds;
using client::internal::AppendHeader;
using client::internal::DeadlineAfter;
using client::internal::HeaderDecoder;
using client::internal::Link;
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
std::string Message(const std::string& text) { return '\0' + Number(text.size()) + text; }
std::string GoAway(int last_stream) { return Frame(7, 0, 0, Number(last_stream) + Number(0)); }

std::string Trailers(const std::string& code, const std::string& message = "", int stream = 1) {
  std::string block;
  AppendHeader("grpc-status", code, block);
  AppendHeader("grpc-message", message, block);
  AppendHeader(wire::kRetryAfterKey, "25", block);
  return Frame(1, 5, stream, block);
}

// What the peer will say is written beforehand, so one thread plays both ends.
class Conversation {
 public:
  explicit Conversation(const std::string& script) {
    std::array<int, 2> ends{};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
    link_.emplace(FileDescriptor(ends[0]), "peer");
    peer_ = FileDescriptor(ends[1]);
    Say(script);
  }

  Link& link() { return *link_; }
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
  std::optional<Link> link_;
  FileDescriptor peer_;
};

TEST(Link, JoinsAReplyFromFramesAndAnswersPingsBetweenThem) {
  const std::string reply = Message("answer");
  Conversation talk(Data(reply.substr(0, 2)) + Frame(6, 0, 0, "12345678") + Data("") +
                    Data(reply.substr(2)) + Trailers("0"));
  EXPECT_EQ(Must(talk.Call()), "answer");
  EXPECT_THAT(talk.Heard(),
              testing::EndsWith(Frame(0, 1, 1, Message("ask")) + Frame(6, 1, 0, "12345678")));
  ASSERT_TRUE(talk.link().Resume());
  talk.Say(Data(Message(""), 3) + Trailers("0", "", 3));
  EXPECT_EQ(Must(talk.Call()), "");
}

TEST(Link, GivesTheServersStatusAndStaysUsable) {
  Conversation talk(Trailers("8", "50%25 full, %zz %4"));
  const Status status = talk.Call().status();
  EXPECT_EQ(status.code(), StatusCode::kResourceExhausted);
  EXPECT_EQ(status.message(), "50% full, %zz %4");
  EXPECT_EQ(status.retry_after_ms(), 25);
  EXPECT_TRUE(talk.link().Resume());
}

TEST(Link, SendsNoMoreThanTheWindowsAllow) {
  const std::string request = std::string(65'530, 'a') + "bbbcc";
  const std::string windows = Frame(8, 0, 0, Number(100)) + Frame(8, 0, 1, Number(3));
  Conversation talk(windows + Trailers("3", "too long"));
  EXPECT_TRUE(IsInvalid(talk.Call(request), {"too long"}));
  const std::string heard = talk.Heard();
  EXPECT_THAT(heard, testing::EndsWith(Data(std::string(16'383, 'a')) + Data("bbb")));
  EXPECT_FALSE(talk.link().is_idle()) << "its stream is still open";
}

TEST(Link, IsNotUsedAgainOnceTheServerLeaves) {
  const std::string answer = Data(Message("last")) + Trailers("0");
  for (const std::string& script : {GoAway(1) + answer, answer + GoAway(1), answer}) {
    Conversation talk(script);
    EXPECT_EQ(Must(talk.Call()), "last");
    if (script == answer) talk.HangUp();
    EXPECT_FALSE(talk.link().Resume());
  }
}

TEST(Link, AnythingUnusualIsUnavailable) {
  const std::string huffman_status = Frame(1, 5, 1, "\0\x81x\x01"s + "0");
  for (const std::string& script :
       {GoAway(0), Frame(3, 0, 1, Number(8)), huffman_status, Frame(1, 5, 1, "\xff"), Data("x", 3),
        Data("\1\0\0\0\0"s), Data(Message("a") + Message("b")), Data(Message("cut")),
        "HTTP/1.1 400 Bad Request\r\n\r\n"s}) {
    Conversation talk(script);
    talk.HangUp();
    EXPECT_TRUE(Fails(talk.Call(), StatusCode::kUnavailable)) << Quote(script);
    EXPECT_FALSE(talk.link().got_status());
    EXPECT_FALSE(talk.link().is_idle());
  }
}

TEST(Link, ADeadlineEndsAWaitInsideAFrame) {
  Conversation talk(Data(Message("slow")).substr(0, 12));
  EXPECT_TRUE(Fails(talk.Call("ask", Seconds(0.01)), StatusCode::kDeadlineExceeded));
  EXPECT_FALSE(talk.link().is_idle());
}

TEST(Link, PingsAreNoProgress) {
  Conversation talk("");
  talk.link().Start({.path = "/path"}, {DeadlineAfter(Seconds(60)), Seconds(0.05)});
  ASSERT_TRUE(IsOk(talk.link().Send({}, /*last=*/true)));
  const std::jthread pinger([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(Seconds(0.005))) {
      talk.Say(Frame(6, 1, 0, "12345678"));
    }
  });
  EXPECT_TRUE(Fails(talk.link().NextMessage(), StatusCode::kDeadlineExceeded, {"no progress"}));
}

TEST(Link, DamagedBytesEndTheCallAndNeverGiveALongerReply) {
  const std::string good = Frame(4, 0, 0, Number(4, 2) + Number(1 << 20)) + Frame(1, 4, 1, "\x88") +
                           Data(Message("answer")) + Trailers("0");
  const size_t message_size_at = good.find(Message("answer")) + 1;  // It is trusted.
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 2000; ++round) {
    std::string script = good;
    const size_t at = random() % script.size();
    if (at != message_size_at) script[at] = static_cast<char>(random());
    Conversation talk(script);
    talk.HangUp();
    const Result<std::string> reply = talk.Call();
    EXPECT_TRUE(!reply.ok() || reply->size() == 6) << Quote(script);
  }
}

TEST(HeaderDecoder, KeepsItsTableBetweenBlocks) {
  HeaderDecoder decoder;
  const auto decode = [&](const std::string& block) {
    std::string seen;
    const bool valid = decoder.Decode(block, [&](std::string_view name, std::string_view value) {
      seen += StrCat(name, "=", value, ";");
    });
    return valid ? seen : "malformed";
  };
  EXPECT_EQ(decode("\x3f\xe1\x1f\x40\x01k\x01v"), "k=v;");
  EXPECT_EQ(decode("\x7e\x01w\xbe\xbf\x0f\x2f\x01x"), "k=w;k=w;k=v;k=x;");
  EXPECT_EQ(decode("\xbf"), "k=v;");
  for (const char* block : {"\xc0", "\x40\x05k", "\x40\x01k", "\xff\xff\xff\xff\xff\xff\xff"}) {
    EXPECT_EQ(decode(block), "malformed");
  }
  for (const size_t size : {126, 127, 128, 255, 5000}) {
    std::string block;
    AppendHeader("long", std::string(size, 'x'), block);
    EXPECT_EQ(decode(block), "long=" + std::string(size, 'x') + ";");
  }
}

}  // namespace
}  // namespace kernelserve::test
