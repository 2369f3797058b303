// Who a caller is, and what its connection allows.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "server/engine/schedule/caller.h"
#include "server/engine/store/tensor_store.h"
#include "server/rpc/options.h"
#include "server/rpc/tokens.h"

namespace grpc {
class ServerContext;
}  // namespace grpc

namespace kernelserve::rpc {

struct Peer {
  std::string address = {};  // "ipv4:10.0.0.7:41234" or "unix:".
  engine::Owner owner = {};
  engine::Sharing sharing = engine::Sharing::kNone;
};

// The first value of a call's metadata key; empty if there is none.
std::string_view Header(const grpc::ServerContext& context, const char* key);

// Safe to call from any thread.
class Authenticator {
 public:
  static Result<Authenticator> Create(const RpcOptions& options);

  // Fills in the rest of a peer whose address is set. UNAUTHENTICATED for one that may not enter.
  Status Admit(const grpc::ServerContext& context, Peer& peer) const;
  // Whether the token of an admitted call is still in force.
  Status CheckAgain(const grpc::ServerContext& context) const;

  // Only one thread may call it.
  Status ReloadTokens() { return tokens_ ? tokens_->Reload() : Status(); }

 private:
  Authenticator() = default;

  std::unique_ptr<Tokens> tokens_;
  bool checks_certificates_ = false;
  bool socket_is_shared_ = false;
  uint32_t own_user_ = 0;
  engine::Sharing on_socket_ = engine::Sharing::kNone;
  engine::Sharing on_network_ = engine::Sharing::kNone;
};

}  // namespace kernelserve::rpc
