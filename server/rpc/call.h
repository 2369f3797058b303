// One call, as the code of a method sees it. Nothing here waits.
#pragma once

#include <absl/functional/function_ref.h>
#include <grpcpp/support/byte_buffer.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <utility>

#include "kernelserve/status.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"
#include "server/rpc/authenticator.h"
#include "server/rpc/options.h"
#include "server/rpc/polling_policy.h"

namespace kernelserve::rpc {

using engine::Clock;

class LocalSocket;

inline Status ShuttingDown() { return engine::NotRun(Unavailable("the server is shutting down")); }

// What all calls share.
struct Service {
  engine::Engine& engine;
  metrics::Metrics& metrics;
  const RpcOptions options;
  Authenticator authenticator;
  LocalSocket* socket = nullptr;
  Clock::time_point started = Clock::now();
  std::atomic<bool> leaving = false;   // Not ready, so that balancers look elsewhere.
  std::atomic<bool> draining = false;  // Accepted calls finish, and no more work is taken.
  PollingPolicy polling{options.threads};
  std::atomic<int> unanswered_calls = 0;
  std::atomic<uint64_t> unnamed_requests = 0;
  // Network threads that may run requests at once. The others never wait for the device.
  engine::Budget inline_threads{options.threads / 2};
  engine::Budget health_watches{4096};  // They need no token, and last for any time.
  // Parsed, a message with the most steps takes hundreds of megabytes, so few are read at once.
  engine::Budget long_messages{2};

  Status health() const { return leaving || draining ? ShuttingDown() : engine.health(); }
  // A result can be fetched only from a device that still works.
  bool delivering() const { return engine.store().has_undelivered() && engine.health().ok(); }
};

// For the metrics and the log. Both labels come from fixed sets.
struct CallOutcome {
  std::string_view rpc;
  std::string_view op;
  std::string_view request_id;
  const Status& status;
  Clock::time_point arrival;
};

struct Outgoing {
  grpc::ByteBuffer message;
  // Called if the call ends before the message is handed to gRPC.
  std::function<void()> on_dropped = nullptr;
  // An error here ends the call in place of the message, when its turn comes.
  Status error = {};
};

// Its functions may be called only from a Handler's, or from a callback made by Bind: those hold
// the call's lock. Once the call has ended they do nothing.
class Call : public std::enable_shared_from_this<Call> {
 public:
  enum class ReadTimeout : uint8_t {
    kStall,  // The caller owes a message, and is dropped if it stalls.
    kNone,   // The stream may be idle.
  };

  virtual ~Call() = default;

  virtual Service& service() = 0;
  virtual const Peer& peer() const = 0;
  // Empty for the default session.
  virtual std::string_view session_name() const = 0;
  // The first value of a metadata key; empty if there is none.
  virtual std::string_view header(const char* key) const = 0;
  // True if the call came after the shutdown began, and so may only fetch a result.
  virtual bool is_late() const = 0;
  // For a request that arrives now.
  virtual Result<engine::Caller> MakeCaller() = 0;

  // From OnMessage, with a run's caller: this thread does the run itself afterwards, if it can.
  virtual void OfferToRunInline(engine::Caller& caller) = 0;

  // Asks for the next message, unless it is asked for already or there are no more.
  virtual void Read(ReadTimeout timeout) = 0;

  // Messages leave in the order in which their slots were taken, whenever those are filled.
  virtual uint64_t TakeSlot() = 0;
  virtual void Send(uint64_t slot, Outgoing outgoing) = 0;
  // Slots that are taken and have not left yet.
  virtual size_t unsent() const = 0;

  // Ends the call once every slot has left.
  virtual void Finish(Status status) = 0;

  // The call's labels in the metrics. An empty `rpc` leaves it uncounted.
  virtual void set_rpc_label(std::string_view rpc) = 0;
  virtual void set_op_label(std::string_view op) = 0;
  virtual void set_request_id(std::string id) = 0;
  // Counts and logs one request of a stream.
  virtual void Report(const CallOutcome& outcome) = 0;

  // Sends the last message and ends with OK, in one write.
  void Reply(Outgoing outgoing) {
    const uint64_t slot = TakeSlot();
    Finish({});
    Send(slot, std::move(outgoing));
  }

  // An engine callback that keeps the call and its handler alive, and runs `body` as if it were
  // one of the handler's functions, even if the call has ended.
  template <typename T, typename Body>
  engine::Callback<T> Bind(Body body) {
    return [self = shared_from_this(), body = std::move(body)](Result<T> result) {
      self->RunLocked([&] { return body(std::move(result)); });
    };
  }

 private:
  virtual void RunLocked(absl::FunctionRef<Status()> body) = 0;
};

// The logic of one method for one call. An error or exception from any function ends the call at
// once, and cancels its requests.
class Handler {
 public:
  explicit Handler(Call& call) : call_(call) {}
  virtual ~Handler() = default;

  virtual void OnStart() { call_.Read(Call::ReadTimeout::kStall); }
  virtual Status OnMessage(const grpc::ByteBuffer& message) = 0;
  // Instead of a message, when the caller sends no more.
  virtual Status OnHalfClose() { return InvalidArgument("the call has no request message"); }
  // A slot has left.
  virtual Status OnSent() { return {}; }
  // Several times a second, and when the server starts to drain.
  virtual Status OnTick() { return {}; }

 protected:
  // A thread that ran such a call's request itself could not read the next one meanwhile.
  virtual bool is_pipelined() const { return false; }

  Status Run(engine::Caller caller, engine::RunRequest request,
             engine::Callback<engine::RunResult> done) {
    if (call_.is_late() && !OnlyFetchesResults(caller, request)) return ShuttingDown();
    if (!is_pipelined()) call_.OfferToRunInline(caller);
    return engine().Run(std::move(caller), std::move(request), std::move(done));
  }

  Call& call() const { return call_; }
  engine::Engine& engine() const { return call_.service().engine; }
  bool draining() const { return call_.service().draining; }

 private:
  // True if the request has resident inputs, and all of them are undelivered results.
  bool OnlyFetchesResults(const engine::Caller& caller, const engine::RunRequest& request) const;

  Call& call_;
};

}  // namespace kernelserve::rpc
