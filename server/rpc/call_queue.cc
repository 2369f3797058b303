#include "server/rpc/call_queue.h"

#include <algorithm>

namespace kernelserve::rpc {
namespace {

// Calls are requested ahead, so that a burst finds them waiting.
constexpr size_t kListenersPerThread = 8;

// A caller in a loop is soon back, and a sleeping thread is slow to wake. After a longer call the
// caller's own caches are cold, so it gets as long as that call took. On few cores, polling for it
// would take the one that it needs.
Clock::duration SpinTime(Clock::duration last_call) {
  constexpr Clock::duration kLeast = std::chrono::microseconds(150);
  constexpr Clock::duration kMost = std::chrono::milliseconds(1);
  static const bool has_cores = std::thread::hardware_concurrency() >= 4;
  return has_cores ? std::clamp(last_call, kLeast, kMost) : Clock::duration();
}

}  // namespace

CallQueue::CallQueue(Service& service, const MethodTable& methods,
                     grpc::AsyncGenericService& generic,
                     std::unique_ptr<grpc::ServerCompletionQueue> queue, int threads)
    : service_(service), methods_(methods), generic_(generic), queue_(std::move(queue)) {
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Poll(); });
}

CallQueue::~CallQueue() { queue_->Shutdown(); }

void CallQueue::Start() {
  for (size_t i = 0; i < kListenersPerThread * threads_.size(); ++i) Listen();
}

// No operation may start on a queue that is shut down, and only a listed call starts any.
void CallQueue::AwaitLastCall() {
  const auto is_empty = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return calls_.empty(); };
  const absl::MutexLock lock(&mutex_, absl::Condition(&is_empty));
}

std::vector<std::shared_ptr<GrpcCall>> CallQueue::Calls() const {
  std::vector<std::shared_ptr<GrpcCall>> calls;
  const absl::MutexLock lock(&mutex_);
  calls.reserve(calls_.size());
  for (const auto& [address, call] : calls_) calls.push_back(call);
  return calls;
}

void CallQueue::Listen() {
  const auto call = std::make_shared<GrpcCall>(service_);
  {
    const absl::MutexLock lock(&mutex_);
    calls_.emplace(call.get(), call);
  }
  call->Listen(generic_, *queue_);
}

void CallQueue::Poll() {
  for (std::optional<Completion> next;;) {
    if (!next) {
      next.emplace();
      if (!service_.polling.PollOrPark([&] { return queue_->Next(&next->tag, &next->ok); })) return;
    }
    const std::optional<Clock::duration> ended = Dispatch(*next);
    next = ended && service_.polling.single_threaded() ? SpinAfterCall(*ended) : std::nullopt;
  }
}

std::optional<CallQueue::Completion> CallQueue::TryNext() {
  Completion found;
  const auto status = queue_->AsyncNext(&found.tag, &found.ok, gpr_inf_past(GPR_CLOCK_MONOTONIC));
  if (status != grpc::CompletionQueue::GOT_EVENT) return std::nullopt;
  return found;
}

std::optional<CallQueue::Completion> CallQueue::SpinAfterCall(Clock::duration call) {
  std::optional<Completion> first = TryNext();
  if (!first) {
    if (service_.polling.has_poller()) return std::nullopt;
    const Clock::time_point end = Clock::now() + SpinTime(call);
    while (!first && Clock::now() < end) first = TryNext();
    return first;
  }
  // One thread never sees short calls overlap, but it can find two of them waiting.
  std::optional<Completion> second = TryNext();
  if (!second) return first;
  service_.polling.NoteOverlappingCalls();
  // The second counts as a call meanwhile, or this thread might wait for the device and hold it up.
  ++service_.unanswered_calls;
  Dispatch(*first);
  --service_.unanswered_calls;
  return second;
}

std::optional<Clock::duration> CallQueue::Dispatch(const Completion& completion) {
  const auto [call, event] = *static_cast<const GrpcCall::Tag*>(completion.tag);
  const bool ok = completion.ok;
  service_.polling.NoteEvent();
  if (event == GrpcCall::Event::kAccepted && ok) {
    const auto found = methods_.find(call->path());
    const Method* const method = found == methods_.end() ? nullptr : &found->second;
    const bool alone = service_.unanswered_calls == 0;
    alone ? service_.polling.NoteLoneCall() : service_.polling.NoteOverlappingCalls();
    // Enough others are listening for this one's replacement to wait until it has been answered.
    // Only one may wait so, since a caller who does not read can put that off for long.
    const bool brief = method == nullptr || !method->is_background;
    const bool defers = alone && brief && !deferring_.exchange(true);
    call->set_replaced(!defers);
    call->Accept(method);
    if (!defers) Listen();
  }
  if (!call->Handle(event, ok)) return std::nullopt;
  if (!call->replaced()) {
    Listen();
    deferring_ = false;
  }
  std::shared_ptr<GrpcCall> finished;  // Dies outside the lock.
  const absl::MutexLock lock(&mutex_);
  finished = std::move(calls_.extract(call).mapped());
  return Clock::now() - finished->arrival();
}

}  // namespace kernelserve::rpc
