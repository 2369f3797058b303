// What the copies of one Program share.
#pragma once

#include <absl/synchronization/mutex.h>

#include <memory>
#include <string>
#include <vector>

#include "client/cpp/src/placement.h"
#include "client/cpp/src/server_copies.h"
#include "kernelserve/client/program.h"

namespace kernelserve::client::internal {

class ReplicaSet;

// Thread-safe.
class ProgramState {
 public:
  static Result<Program> Create(ReplicaSet& replicas, ProgramDefinition given,
                                const CallOptions& options);
  // For one that the server has already, and that this client does not own.
  static Program Attach(ProgramInfo info);
  static ProgramState& Of(const Program& program) { return *program.state_; }

  const ProgramInfo& info() const { return info_; }
  // Of the program's own tensors, whatever a call binds.
  Placement placement() const;

  // Stores the program, with its weights, on a server that lacks it.
  Result<std::string> HandleOn(Connection& connection, const CallContext& context);
  void NoteFailure(Connection& connection, const std::string& handle, const Status& status);
  Status Release();

 private:
  static Result<ProgramInfo> Store(const ProgramDefinition& definition, Connection& connection,
                                   const CallContext& context);

  // These are set before a second thread can have the program.
  ProgramInfo info_;
  bool owned_ = false;
  std::string replica_;  // The one that has its resident tensors, if it names any.
  bool changes_a_tensor_ = false;

  absl::Mutex mutex_;
  std::shared_ptr<const ProgramDefinition> definition_
      ABSL_GUARDED_BY(mutex_);             // Null once released.
  ServerCopies copies_{Stored::kProgram};  // Last, so that they are released before the weights.
};

}  // namespace kernelserve::client::internal
