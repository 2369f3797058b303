#include "server/engine/plan/loop.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "server/engine/plan/round.h"

namespace kernelserve::engine {
namespace {

// These bound a slice's events, and keep it well inside the time that the watchdog gives one round.
constexpr uint64_t kMostRoundsInSlice = 2048;
constexpr double kLongestSliceSeconds = 1;

double SliceSeconds(const Limits& limits) {
  return limits.watchdog_seconds > 0 ? std::min(kLongestSliceSeconds, limits.watchdog_seconds / 4)
                                     : kLongestSliceSeconds;
}

}  // namespace

class Loop::Slice final : public PlannedJob {
 public:
  Slice(std::shared_ptr<Loop> loop, PlannedCall call, Reservation reply,
        std::function<bool()> others_wait, RoundCallback on_round, Callback<uint64_t> done)
      : PlannedJob(KindFor(*loop->call_.plan), loop->context_, loop->caller_, std::move(call),
                   std::move(reply)),
        loop_(std::move(loop)),
        others_wait_(std::move(others_wait)),
        on_round_(std::move(on_round)),
        done_(std::move(done)) {}

  Status Execute(StreamWorker& worker) override {
    if (loop_->stopped_) return {};
    CaptureIfDue(worker);
    end_time_ = Clock::now() + FromSeconds(SliceSeconds(context().limits));
    // After one round of these, the next slice is faster.
    const uint64_t most = is_warm_up() || plan().autotunes ? 1 : kMostRoundsInSlice;
    end_round_ = std::min(loop_->options_.rounds, loop_->rounds_ + most);
    const bool runs_ahead = plan().loop && plan().loop->runs_ahead;
    in_flight_.emplace_back(*this, worker).Enqueue(host(), true);
    while (!in_flight_.empty()) {
      if (runs_ahead && in_flight_.front().is_enqueued()) EnqueueNextIfDue(worker);
      KS_ASSIGN_OR_RETURN(const bool stops, DeliverOldest());
      if (stops) {
        loop_->Stop();
        return worker.Synchronize();  // A round that ran ahead changes nothing.
      }
      if (in_flight_.empty()) EnqueueNextIfDue(worker);
    }
    CachePackedWeights();
    KS_RETURN_IF_ERROR(caller().StillWaiting());
    return loop_->is_over() ? Status() : SaveCarried(worker);
  }

  Reply TakeReply() override { return ReplyWith(std::move(done_), loop_->rounds()); }

 private:
  void EnqueueNextIfDue(StreamWorker& worker) {
    const uint64_t round = loop_->rounds_ + in_flight_.size();
    const Clock::time_point now = Clock::now();
    if (round >= std::min(end_round_, loop_->allowed_.load()) || loop_->stopped_ ||
        now >= end_time_ || !caller().StillWaiting(now).ok() || others_wait_()) {
      return;
    }
    Result<Reservation> reply =
        context().memory.ReserveHost(BlockBytes(plan().reply_bytes), caller().client);
    if (!reply.ok()) return;
    const Round* const running = in_flight_.empty() ? nullptr : &in_flight_.back();
    in_flight_.emplace_back(*this, worker).Enqueue(*reply, false, running);
  }

  // Returns whether the round's stop flag ends the loop.
  Result<bool> DeliverOldest() {
    Round& round = in_flight_.front();
    const uint64_t number = loop_->rounds_;
    if (const Status status = round.Finish(); !status.ok()) {
      return status.WithContext(StrCat("round ", number));
    }
    KS_ASSIGN_OR_RETURN(RunResult result, round.Collect(number == 0 && call().list_steps));
    const bool stops = round.stops_loop();
    in_flight_.pop_front();
    const Clock::time_point now = Clock::now();
    result.timing.total_us = ToMicros(now - std::exchange(loop_->last_delivery_, now));
    ++loop_->rounds_;
    on_round_(std::move(result));
    return stops;
  }

  Status SaveCarried(StreamWorker& worker) {
    if (loop_->carried_.empty()) return {};
    for (const auto& [input, tensor] : loop_->carried_) {
      KS_RETURN_IF_ERROR(
          worker.Gather({tensor->data(), AddressOf(plan().inputs[input]), tensor->spec().bytes()}));
    }
    KS_RETURN_IF_ERROR(worker.Flush());
    return worker.Synchronize();
  }

  const std::shared_ptr<Loop> loop_;
  const std::function<bool()> others_wait_;
  const RoundCallback on_round_;
  Callback<uint64_t> done_;
  Clock::time_point end_time_;
  uint64_t end_round_ = 0;
  std::deque<Round> in_flight_;
};

Loop::Loop(const Context& context, Caller caller, RunRequest request, LoopOptions options)
    : context_(context),
      caller_(std::move(caller)),
      request_(std::move(request)),
      options_(std::move(options)),
      last_delivery_(caller_.arrival) {}

Result<std::shared_ptr<Loop>> Loop::Create(const Context& context, Caller caller,
                                           RunRequest request, LoopOptions options) {
  if (!request.call) return InvalidArgument("a loop needs a call of a stored program");
  if (options.rounds == 0) return InvalidArgument("a loop's rounds is 0; expected 1 or more");
  if (request.profile) return InvalidArgument("a loop cannot be profiled; profile a single call");
  std::string program = request.call->program;
  std::shared_ptr<Loop> loop(
      new Loop(context, std::move(caller), std::move(request), std::move(options)));
  loop->program_ = std::move(program);
  KS_ASSIGN_OR_RETURN(loop->call_,
                      PlanCall(context, loop->caller_, loop->request_, &loop->options_));
  const ProgramPlan& plan = *loop->call_.plan;
  loop->reply_bytes_ = plan.reply_bytes;
  for (int i = 0; i < std::ssize(plan.inputs); ++i) {
    if (!plan.values[plan.inputs[i]].is_carried) continue;
    KS_ASSIGN_OR_RETURN(
        std::shared_ptr<Tensor> tensor,
        context.store.NewTensor(*loop->caller_.session, loop->call_.bindings.inputs[i].spec));
    loop->carried_.push_back({i, std::move(tensor)});
  }
  KS_ASSIGN_OR_RETURN(loop->host_,
                      context.memory.ReserveHost(loop->call_.host_bytes, loop->caller_.client));
  return loop;
}

Result<std::unique_ptr<Job>> Loop::MakeSlice(const std::shared_ptr<Loop>& loop,
                                             std::function<bool()> others_wait,
                                             RoundCallback on_round, Callback<uint64_t> done) {
  const Context& context = loop->context_;
  const bool is_first = loop->rounds_ == 0;
  // A loop may be endless, so it must not keep what its owner has released.
  KS_RETURN_IF_ERROR(FindProgram(context, *loop->caller_.session, loop->program_).status());
  if (!is_first && loop->call_.plan->autotunes) {
    KS_ASSIGN_OR_RETURN(loop->call_,
                        PlanCall(context, loop->caller_, loop->request_, &loop->options_));
  }
  PlannedCall call = loop->call_;
  for (const auto& [input, tensor] : loop->carried_) {
    if (is_first) {
      call.bindings.new_tensors.push_back(tensor);
    } else {
      call.bindings.inputs[input] = {.spec = tensor->spec(), .tensor = tensor};
    }
  }
  KS_ASSIGN_OR_RETURN(
      Reservation reply,
      context.memory.ReserveHost(BlockBytes(call.plan->reply_bytes), loop->caller_.client));
  return std::make_unique<Slice>(loop, std::move(call), std::move(reply), std::move(others_wait),
                                 std::move(on_round), std::move(done));
}

}  // namespace kernelserve::engine
