#include "client/cpp/src/server_copies.h"

#include <utility>

namespace kernelserve::client::internal {

ServerCopies::Copy& ServerCopies::CopyOn(Connection& connection) {
  for (const auto& copy : copies_) {
    if (copy->connection.lock().get() == &connection) return *copy;
  }
  std::erase_if(copies_, [](const auto& copy) { return copy->connection.expired(); });
  return *copies_.emplace_back(std::make_unique<Copy>(Copy{connection.weak_from_this()}));
}

Result<std::string> ServerCopies::FindOrMake(Connection& connection, const CallContext& context,
                                             absl::FunctionRef<Result<std::string>()> make) {
  const absl::MutexLock lock(&mutex_);
  Copy& copy = CopyOn(connection);
  while (copy.making) {
    if (made_.WaitWithDeadline(&mutex_, context.deadline)) {
      return DeadlineExceeded("another call is still uploading ",
                              kind_ == Stored::kProgram ? "the program" : "these weights");
    }
  }
  if (!copy.handle.empty() && copy.session_number == connection.session_number()) {
    return copy.handle;
  }
  copy.handle.clear();
  copy.making = true;
  mutex_.Unlock();
  const Result<std::string> handle = make();
  if (handle.ok()) connection.ReleaseOnClose(*handle, kind_);
  mutex_.Lock();
  copy.making = false;
  made_.SignalAll();
  KS_ASSIGN_OR_RETURN(copy.handle, handle);
  copy.session_number = connection.session_number();
  return copy.handle;
}

std::string ServerCopies::HandleOn(Connection& connection) {
  const absl::MutexLock lock(&mutex_);
  return CopyOn(connection).handle;
}

void ServerCopies::Forget(Connection& connection, const std::string& handle) {
  const absl::MutexLock lock(&mutex_);
  connection.NoteRenewal();
  if (Copy& copy = CopyOn(connection); copy.handle == handle) copy.handle.clear();
}

Status ServerCopies::Release() {
  std::vector<Copy> made;
  {
    const absl::MutexLock lock(&mutex_);
    for (const auto& copy : copies_) {
      if (!copy->handle.empty()) made.push_back(*copy);
      copy->handle.clear();
    }
  }
  Status first_error;
  for (const Copy& copy : made) {
    const std::shared_ptr<Connection> connection = copy.connection.lock();
    const Status status = connection ? connection->Release(copy.handle, kind_) : Status();
    // A copy that the server has lost is as good as released.
    if (first_error.ok() && status.code() != StatusCode::kNotFound) first_error = status;
  }
  return first_error;
}

}  // namespace kernelserve::client::internal
