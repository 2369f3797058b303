// A client's servers: which one takes a call, and whether a failed call is sent again.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "client/cpp/src/connection.h"
#include "kernelserve/client/info.h"
#include "kernelserve/client/run.h"

namespace kernelserve::client::internal {

// What limits a call's choice of server. It refers to the call's arguments.
struct Placement {
  // It makes tensors or regions, or asks about them. One replica gets all such calls while it
  // serves, so that what they make can be used together.
  bool at_home = false;
  bool may_wait = true;  // Before a retry.
  bool bound = false;    // It names tensors or regions, which a lost session takes with it.
  std::string_view replica = {};  // Where it must run, if not empty.
  std::string_view other = {};    // A second such place, which is an error among replicas.
  std::span<const Step> steps = {};

  static Placement Of(std::span<const Step> steps);
  void Require(std::string_view address);
  void Bind(std::string_view address);
  Status CheckAgreement() const;
};

// Thread-safe. A single server is a set of one.
class ReplicaSet {
 public:
  using Attempt = std::function<Status(Connection&, const Scope&)>;

  // Succeeds if any server answers.
  static Result<std::shared_ptr<ReplicaSet>> Open(const std::string& addresses,
                                                  const ClientOptions& options);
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
  Status Route(Placement placement, const CallOptions& options, const Attempt& attempt);

  // The same for attempts that return a Result<T>.
  template <typename T, typename Body>
  Result<T> Call(const Placement& placement, const CallOptions& options, const Body& body) {
    std::optional<T> value;
    const auto attempt = [&](Connection& connection, const Scope& scope) -> Status {
      Result<T> result = body(connection, scope);
      if (result.ok()) value.emplace(*std::move(result));
      return result.status();
    };
    KS_RETURN_IF_ERROR(Route(placement, options, std::cref(attempt)));
    return *std::move(value);
  }

 private:
  struct Replica;
  using Replicas = std::vector<std::shared_ptr<Replica>>;

  // Resolves the names again, and connects to the new records. Returns the first error if it
  // could reach none of those.
  Status Refresh();
  void CloseUnlisted();
  void KeepRefreshing();
  Result<std::shared_ptr<Replica>> Find(const Placement& placement) const;
  std::shared_ptr<Replica> Pick(bool at_home, const Replicas& tried);

  const std::vector<Endpoint> endpoints_;
  const ClientOptions options_;
  const Credentials credentials_;
  const bool replicated_;
  std::vector<std::vector<Endpoint>> records_;  // By endpoint: the last answer. For Refresh alone.

  mutable std::mutex mutex_;
  Replicas replicas_;  // Never empty once open.
  std::shared_ptr<Replica> home_;
  size_t turn_;
  bool closed_ = false;
  std::condition_variable closing_;
  std::thread refresher_;
};

}  // namespace kernelserve::client::internal
