#include "server/rpc/unix_users.h"

#include <absl/synchronization/mutex.h>
#include <grpcpp/security/auth_metadata_processor.h>
#include <grpcpp/security/server_credentials.h>
#include <sys/socket.h>
#include <unistd.h>

#include <optional>
#include <string>
#include <utility>

namespace kernelserve::rpc {
namespace {

constexpr const char* kUserProperty = "kernelserve_unix_user";

}  // namespace

std::unique_ptr<Acceptor> AddAcceptor(grpc::ServerBuilder& builder,
                                      std::shared_ptr<grpc::ServerCredentials> credentials) {
  return builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      std::move(credentials));
}

void HandOver(Acceptor& acceptor, int listener, int connection) {
  Acceptor::NewConnectionParameters parameters;
  parameters.listener_fd = listener;
  parameters.fd = connection;
  acceptor.HandleNewConnection(&parameters);
}

// gRPC calls it at the start of each call that came through its acceptor.
class UnixUsers::Labeller final : public grpc::AuthMetadataProcessor {
 public:
  // Takes on the first user that it is offered, for good. False for any other.
  bool Claim(uid_t user) {
    const absl::MutexLock lock(&mutex_);
    if (label_.empty()) label_ = std::to_string(user);
    return label_ == std::to_string(user);
  }

  bool IsBlocking() const override { return false; }

  // All calls of a connection share the context, so only the first one may change it.
  grpc::Status Process(const InputMetadata& /*metadata*/, grpc::AuthContext* context,
                       OutputMetadata* /*consumed*/, OutputMetadata* /*response*/) override {
    const absl::MutexLock lock(&mutex_);
    if (context->FindPropertyValues(kUserProperty).empty())
      context->AddProperty(kUserProperty, label_);
    return grpc::Status::OK;
  }

 private:
  absl::Mutex mutex_;
  std::string label_ ABSL_GUARDED_BY(mutex_);
};

UnixUsers::UnixUsers(grpc::ServerBuilder& builder, bool others_may_connect)
    : own_user_(AddAcceptor(builder, grpc::InsecureServerCredentials())),
      other_users_(others_may_connect ? kMaxOtherUsers : 0) {
  for (auto& [labeller, acceptor] : other_users_) {
    // Local credentials add nothing to the wire, but unlike insecure ones they take a processor.
    auto credentials = grpc::experimental::LocalServerCredentials(UDS);
    labeller = std::make_shared<Labeller>();
    credentials->SetAuthMetadataProcessor(labeller);
    acceptor = AddAcceptor(builder, std::move(credentials));
  }
}

bool UnixUsers::Take(int listener, int connection) {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0) {
    if (other_users_.empty() || peer.uid == geteuid()) {
      HandOver(*own_user_, listener, connection);
      return true;
    }
    for (const auto& [labeller, acceptor] : other_users_) {
      if (!labeller->Claim(peer.uid)) continue;
      HandOver(*acceptor, listener, connection);
      return true;
    }
  }
  close(connection);
  return false;
}

std::optional<uid_t> UnixUsers::OtherUserOf(const grpc::ServerContext& context) {
  const std::shared_ptr<const grpc::AuthContext> facts = context.auth_context();
  if (facts == nullptr) return std::nullopt;
  const std::vector<grpc::string_ref> labels = facts->FindPropertyValues(kUserProperty);
  if (labels.empty()) return std::nullopt;
  return std::stoul(std::string(labels[0].data(), labels[0].size()));
}

}  // namespace kernelserve::rpc
