// What a stopping server can tell about its TCP connections.
#include "server/rpc/listener.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include "tests/engine/support/rig.h"

namespace kernelserve::testing {
namespace {

TEST(Listener, KnowsOfAReplyUntilASlowPeerHasTakenIt) {
  const auto listener = *rpc::Listener::Bind("127.0.0.1:0");
  std::promise<int> accepted;
  std::future<int> connection_of_server = accepted.get_future();
  listener->Start(1, 60, {[&](int /*from*/, int connection) { accepted.set_value(connection); }});
  const FileDescriptor client(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const sockaddr_in address = {AF_INET, htons(listener->port()), {htonl(INADDR_LOOPBACK)}};
  ASSERT_EQ(connect(client.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)), 0);
  const FileDescriptor server(connection_of_server.get());
  listener->Stop();
  EXPECT_FALSE(listener->HasUnsentReplies());

  std::string block(kMiB, 'x');
  while (send(server.get(), block.data(), block.size(), MSG_DONTWAIT) > 0) {
  }
  EXPECT_TRUE(listener->HasUnsentReplies());
  EXPECT_TRUE(Eventually([&] {
    recv(client.get(), block.data(), block.size(), MSG_DONTWAIT);
    return !listener->HasUnsentReplies();
  }));
}

}  // namespace
}  // namespace kernelserve::testing
