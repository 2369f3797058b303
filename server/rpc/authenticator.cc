#include "server/rpc/authenticator.h"

#include <grpc/grpc_security_constants.h>
#include <grpcpp/security/auth_context.h>
#include <grpcpp/server_context.h>
#include <unistd.h>

#include "server/rpc/unix_users.h"

namespace kernelserve::rpc {
namespace {

// No token's name has a space, and no certificate may claim this one.
constexpr const char* kSocketIdentity = "local socket";

Result<std::string> NameInCertificate(const grpc::ServerContext& context) {
  const std::shared_ptr<const grpc::AuthContext> facts = context.auth_context();
  for (const char* property :
       {GRPC_PEER_URI_PROPERTY_NAME, GRPC_PEER_DNS_PROPERTY_NAME, GRPC_X509_CN_PROPERTY_NAME}) {
    if (facts == nullptr) break;
    for (const grpc::string_ref& name : facts->FindPropertyValues(property)) {
      if (!name.empty() && name != kSocketIdentity) return std::string(name.data(), name.size());
    }
  }
  return Unauthenticated("the client's certificate has no URI, DNS or common name");
}

}  // namespace

std::string_view Header(const grpc::ServerContext& context, const char* key) {
  const auto& metadata = context.client_metadata();
  const auto found = metadata.lower_bound(key);
  if (found == metadata.end() || found->first != key) return {};
  return {found->second.data(), found->second.size()};
}

Result<Authenticator> Authenticator::Create(const RpcOptions& options) {
  using enum engine::Sharing;
  Authenticator authenticator;
  if (!options.security.tokens.empty()) {
    KS_ASSIGN_OR_RETURN(authenticator.tokens_, Tokens::Load(options.security.tokens));
  }
  authenticator.checks_certificates_ = !options.security.tls_client_ca.empty();
  authenticator.socket_is_shared_ = options.socket_is_shared();
  authenticator.own_user_ = geteuid();
  authenticator.on_network_ = options.share_over_network ? kAny : kNone;
  authenticator.on_socket_ =
      options.share_over_network || !options.socket_is_shared() ? kAny : kProven;
  return authenticator;
}

Status Authenticator::Admit(const grpc::ServerContext& context, Peer& peer) const {
  const bool on_socket = peer.address.starts_with("unix");
  if (tokens_) {
    KS_ASSIGN_OR_RETURN(peer.owner.identity, tokens_->Identify(Header(context, "authorization")));
  } else if (on_socket) {
    const auto other = socket_is_shared_ ? UnixUsers::OtherUserOf(context) : std::nullopt;
    peer.owner = {checks_certificates_ ? kSocketIdentity : "", other.value_or(own_user_)};
  } else if (checks_certificates_) {
    KS_ASSIGN_OR_RETURN(peer.owner.identity, NameInCertificate(context));
  }
  peer.sharing = on_socket ? on_socket_ : on_network_;
  return {};
}

Status Authenticator::CheckAgain(const grpc::ServerContext& context) const {
  return tokens_ ? tokens_->Identify(Header(context, "authorization")).status() : Status();
}

}  // namespace kernelserve::rpc
