// A client's servers: which one takes a call, and whether a failed call is sent again.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/synchronization/mutex.h>

#include <memory>
#include <thread>
#include <vector>

#include "client/cpp/src/connection.h"
#include "client/cpp/src/placement.h"
#include "kernelserve/client/info.h"

namespace kernelserve::client::internal {

// Thread-safe. A single server is a set of one.
class ReplicaSet {
 public:
  using Attempt = absl::FunctionRef<Status(Connection&, const CallContext&)>;

  // Succeeds if any server answers.
  static Result<std::shared_ptr<ReplicaSet>> Open(const std::string& addresses,
                                                  const ClientOptions& options);
  // Succeeds at the first server whose health check passes.
  static Status Probe(const std::string& addresses, const ClientOptions& options);
  ReplicaSet(std::vector<Endpoint> endpoints, ClientOptions options, Credentials credentials);
  ReplicaSet(const ReplicaSet&) = delete;
  ReplicaSet& operator=(const ReplicaSet&) = delete;
  // Closes every connection.
  ~ReplicaSet();

  // It was given several addresses, or a name that may have several records.
  bool replicated() const { return replicated_; }
  std::shared_ptr<Connection> Home();
  std::vector<ReplicaInfo> Describe() const;

  // Makes attempts until one succeeds or no more are allowed, and returns the last one's status.
  Status Route(Placement placement, const CallOptions& options, Attempt attempt);

  // The same for attempts that return a Result<T>.
  template <typename T, typename Body>
  Result<T> Call(const Placement& placement, const CallOptions& options, const Body& body) {
    std::optional<T> value;
    const auto attempt = [&](Connection& connection, const CallContext& context) -> Status {
      Result<T> result = body(connection, context);
      if (!result.ok()) return result.status();
      value.emplace(*std::move(result));
      return {};
    };
    KS_RETURN_IF_ERROR(Route(placement, options, attempt));
    return *std::move(value);
  }

 private:
  struct Replica;
  using Replicas = std::vector<std::shared_ptr<Replica>>;

  // Resolves the names again, and connects to the new records. Returns the first error if it
  // could reach none of those.
  Status Refresh();
  void CloseUnlisted();
  // False once the set is closed.
  bool AwaitNextRefresh();
  void KeepRefreshing();
  Result<std::shared_ptr<Replica>> Find(const Placement& placement) const;
  std::shared_ptr<Replica> Pick(bool at_home, const Replicas& tried);

  const std::vector<Endpoint> endpoints_;
  const ClientOptions options_;
  const Credentials credentials_;
  const bool replicated_;
  std::vector<std::vector<Endpoint>> records_;  // By endpoint: the last answer. For Refresh alone.

  mutable absl::Mutex mutex_;
  Replicas replicas_ ABSL_GUARDED_BY(mutex_);  // Never empty once open.
  std::shared_ptr<Replica> home_ ABSL_GUARDED_BY(mutex_);
  size_t turn_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread refresher_;
};

}  // namespace kernelserve::client::internal
