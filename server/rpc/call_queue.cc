#include "server/rpc/call_queue.h"

namespace kernelserve::rpc {
namespace {

// Calls are requested ahead, so that a burst finds them waiting.
constexpr size_t kListenersPerThread = 8;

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
  std::unique_lock lock(mutex_);
  emptied_.wait(lock, [this] { return calls_.empty(); });
}

std::vector<std::shared_ptr<GrpcCall>> CallQueue::Calls() const {
  std::vector<std::shared_ptr<GrpcCall>> calls;
  const std::scoped_lock lock(mutex_);
  calls.reserve(calls_.size());
  for (const auto& [address, call] : calls_) calls.push_back(call);
  return calls;
}

void CallQueue::Listen() {
  const auto call = std::make_shared<GrpcCall>(service_);
  {
    const std::scoped_lock lock(mutex_);
    calls_.emplace(call.get(), call);
  }
  call->Listen(generic_, *queue_);
}

void CallQueue::Poll() {
  void* tag = nullptr;
  bool ok = false;
  while (queue_->Next(&tag, &ok)) {
    const auto [call, event] = *static_cast<const GrpcCall::Tag*>(tag);
    if (event == GrpcCall::Event::kAccepted && ok) {
      const auto method = methods_.find(call->path());
      call->Accept(method == methods_.end() ? nullptr : &method->second);
      Listen();
    }
    if (call->Handle(event, ok)) {
      std::shared_ptr<GrpcCall> finished;  // Dies outside the lock.
      const std::scoped_lock lock(mutex_);
      finished = std::move(calls_.extract(call).mapped());
      if (calls_.empty()) emptied_.notify_all();
    }
  }
}

}  // namespace kernelserve::rpc
