// A completion queue, its threads, and the calls that they drive.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/generic/async_generic_service.h>

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <thread>
#include <vector>

#include "server/rpc/grpc_call.h"
#include "server/rpc/methods.h"

namespace kernelserve::rpc {

using MethodTable = std::map<std::string_view, Method>;  // By path.

// At least half of the threads never wait for the device or for memory, so a probe is answered
// however busy the engine is. They share one queue, so the thread that reads a message also handles
// it, and one that is slow to plan a request holds up no other call.
class CallQueue {
 public:
  CallQueue(Service& service, const MethodTable& methods, grpc::AsyncGenericService& generic,
            std::unique_ptr<grpc::ServerCompletionQueue> queue, int threads);
  ~CallQueue();

  // Call once the server has started.
  void Start();
  // After Start, call this between the server's shutdown and its destruction.
  void AwaitLastCall();

  // Those that gRPC is not done with.
  std::vector<std::shared_ptr<GrpcCall>> Calls() const;

 private:
  struct Completion {
    void* tag = nullptr;
    bool ok = false;
  };

  void Listen();
  void Poll();
  // These two never sleep.
  std::optional<Completion> TryNext();
  std::optional<Completion> SpinAfterCall(Clock::duration call);
  // How long the call took, if that ended it.
  std::optional<Clock::duration> Dispatch(const Completion& completion);

  Service& service_;
  const MethodTable& methods_;
  grpc::AsyncGenericService& generic_;
  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::atomic<bool> deferring_ = false;  // A call's listener is yet to be replaced.

  mutable absl::Mutex mutex_;
  absl::flat_hash_map<GrpcCall*, std::shared_ptr<GrpcCall>> calls_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::jthread> threads_;
};

}  // namespace kernelserve::rpc
