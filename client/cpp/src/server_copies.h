// The copies of a tensor or a program that the client makes on each server that needs one.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/synchronization/mutex.h>

#include <memory>
#include <string>
#include <vector>

#include "client/cpp/src/connection.h"

namespace kernelserve::client::internal {

// Thread-safe. Copies for different servers are made at once, and each server gets one. This may
// outlive any number of clients, so it keeps none of their connections alive.
class ServerCopies {
 public:
  explicit ServerCopies(Stored kind) : kind_(kind) {}
  ServerCopies(const ServerCopies&) = delete;
  ServerCopies& operator=(const ServerCopies&) = delete;
  ~ServerCopies() { static_cast<void>(Release()); }

  // Both this and `make` give a handle.
  Result<std::string> FindOrMake(Connection& connection, const CallContext& context,
                                 absl::FunctionRef<Result<std::string>()> make);
  // Empty when the server has none.
  std::string HandleOn(Connection& connection);
  // For a handle that the server has lost. The failed call may then be sent again.
  void Forget(Connection& connection, const std::string& handle);
  Status Release();

 private:
  struct Copy {
    std::weak_ptr<Connection> connection;
    bool making = false;
    std::string handle = {};
    uint64_t session_number = 0;
  };

  // It stays valid while the connection lives.
  Copy& CopyOn(Connection& connection) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Stored kind_;
  absl::Mutex mutex_;
  absl::CondVar made_;
  std::vector<std::unique_ptr<Copy>> copies_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kernelserve::client::internal
