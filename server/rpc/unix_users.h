// Tells the Unix socket's users apart.
#pragma once

#include <grpcpp/server_builder.h>
#include <grpcpp/server_context.h>
#include <sys/types.h>

#include <memory>
#include <optional>
#include <vector>

namespace kernelserve::rpc {

// Gives an accepted connection to gRPC.
using Acceptor = grpc::experimental::ExternalConnectionAcceptor;
std::unique_ptr<Acceptor> AddAcceptor(grpc::ServerBuilder& builder,
                                      std::shared_ptr<grpc::ServerCredentials> credentials);
void HandOver(Acceptor& acceptor, int listener, int connection);

// gRPC does not say which connection a call came by. It does let each acceptor's credentials label
// its calls, so every user other than the server's own gets an acceptor, from a fixed supply.
class UnixUsers {
 public:
  static constexpr size_t kMaxOtherUsers = 128;

  // Without `others_may_connect`, every caller counts as the server's own user.
  UnixUsers(grpc::ServerBuilder& builder, bool others_may_connect);

  // Gives the connection to gRPC. If its user is one too many, closes it and returns false. Only
  // one thread may call it.
  bool Take(int listener, int connection);

  // The user of a call that came by the socket, unless that is the server's own.
  static std::optional<uid_t> OtherUserOf(const grpc::ServerContext& context);

 private:
  class Labeller;
  struct OtherUser {
    std::shared_ptr<Labeller> labeller;
    std::unique_ptr<Acceptor> acceptor;
  };

  std::unique_ptr<Acceptor> own_user_;
  std::vector<OtherUser> other_users_;
};

}  // namespace kernelserve::rpc
